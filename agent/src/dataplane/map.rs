//! Typed handles on maps.

use std::io;
use std::marker::PhantomData;

use aya_obj::generated::bpf_map_type;
use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};

use super::segments::Segments;
use super::sys::map::PAGE;
pub(super) use super::sys::map::is_full;
pub use super::sys::map::{RawMap, Shape};

/// A position in a map is its segment's number, above the kernel's position in that segment.
const SEGMENT_SHIFT: u32 = 29;

fn check_sizes<K, V>(raw: &RawMap) -> io::Result<()> {
    let (key, value) = (raw.key_length(), raw.shape().value_size as usize);
    if (key, value) == (size_of::<K>(), size_of::<V>()) {
        return Ok(());
    }
    Err(io::Error::new(
        io::ErrorKind::InvalidData,
        format!(
            "its keys and values have {key} and {value} bytes, not {} and {}",
            size_of::<K>(),
            size_of::<V>()
        ),
    ))
}

/// A hash map, array or prefix trie. Clones share the descriptors.
#[derive(Clone, Debug)]
pub struct Map<K, V> {
    pub(super) segments: Segments,
    types: PhantomData<fn(K) -> V>,
}

impl<K: Pod, V: Pod> Map<K, V> {
    pub fn new(raw: RawMap) -> io::Result<Self> {
        Self::of(raw.into())
    }

    pub(super) fn of(segments: Segments) -> io::Result<Self> {
        check_sizes::<K, V>(&segments.first)?;
        if segments.first.value_length() != size_of::<V>() {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it has a value for each CPU"));
        }
        Ok(Self { segments, types: PhantomData })
    }

    /// The first segment, of a map that has grown.
    pub fn raw(&self) -> &RawMap {
        &self.segments.first
    }

    /// The most entries that it can come to hold.
    pub fn capacity(&self) -> u32 {
        self.segments.limit
    }

    /// How many it can hold before the agent must add a segment.
    pub fn room(&self) -> u32 {
        self.segments.room()
    }

    /// Adds a segment, and says whether it could.
    pub(crate) fn grow(&self) -> io::Result<bool> {
        self.segments.grow()
    }

    /// Gives back the last segment if it is empty, and says whether it did.
    pub(crate) fn shrink(&self) -> io::Result<bool> {
        self.segments.shrink()
    }

    /// Each segment, as a map of its own.
    pub(crate) fn split(&self) -> Vec<Self> {
        self.segments.all().map(|raw| Self { segments: raw.into(), types: PhantomData }).collect()
    }

    pub fn get(&self, key: &K) -> io::Result<Option<V>> {
        let mut value = V::zeroed();
        let found = self.segments.any(|raw| raw.lookup(bytes_of(key), bytes_of_mut(&mut value)))?;
        Ok(found.then_some(value))
    }

    pub fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.segments.update(bytes_of(key), bytes_of(value))
    }

    /// Adds an entry unless the key has one, and says whether it did.
    pub fn put_new(&self, key: &K, value: &V) -> io::Result<bool> {
        self.segments.insert_new(bytes_of(key), bytes_of(value))
    }

    pub fn put_all(&self, keys: &[K], values: &[V]) -> io::Result<()> {
        self.segments.update_batch(cast_slice(keys), cast_slice(values))
    }

    /// Whether there was an entry.
    pub fn delete(&self, key: &K) -> io::Result<bool> {
        self.segments.any(|raw| raw.delete(bytes_of(key)))
    }

    pub fn delete_all(&self, keys: &[K]) -> io::Result<()> {
        self.segments.all().try_for_each(|raw| raw.delete_batch(cast_slice(keys)))
    }

    /// Removes an entry and returns its last value, in one step.
    pub fn take(&self, key: &K) -> io::Result<Option<V>> {
        let mut value = V::zeroed();
        let found = self.segments.any(|raw| raw.take(bytes_of(key), bytes_of_mut(&mut value)))?;
        Ok(found.then_some(value))
    }

    /// Streams the entries in flat memory. One that is left alone meanwhile is seen exactly once.
    pub fn entries(&self) -> Entries<'_, K, V> {
        Entries { map: self, page: Vec::new().into_iter(), from: None, finished: false }
    }

    /// Counts the entries by reading them all.
    pub fn count(&self) -> io::Result<usize> {
        self.entries().try_fold(0, |count, entry| entry.map(|_| count + 1))
    }

    /// Shows `visit` some entries (all of a trie), and returns where to go on unless that is all.
    pub fn read_page(
        &self,
        from: Option<u32>,
        mut visit: impl FnMut(&K, &V),
    ) -> io::Result<Option<u32>> {
        if self.raw().shape().is(bpf_map_type::BPF_MAP_TYPE_LPM_TRIE) {
            return self.walk(visit).map(|()| None);
        }
        let number = from.unwrap_or(0) >> SEGMENT_SHIFT;
        let start = number << SEGMENT_SHIFT;
        let mut segments = self.segments.all().skip(number as usize);
        let Some(raw) = segments.next() else { return Ok(None) };
        let length = PAGE.min(raw.shape().max_entries as usize + 1);
        let (mut keys, mut values) = (vec![K::zeroed(); length], vec![V::zeroed(); length]);
        let from = from.filter(|from| *from != start || number == 0).map(|from| from - start);
        let (count, next) =
            raw.lookup_batch(from, cast_slice_mut(&mut keys), cast_slice_mut(&mut values))?;
        keys.iter().zip(&values).take(count).for_each(|(key, value)| visit(key, value));
        let next_segment = segments.next().map(|_| 1 << SEGMENT_SHIFT);
        Ok(next.or(next_segment).map(|next| start + next))
    }

    fn walk(&self, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
        let (mut previous, mut key) = (None::<K>, K::zeroed());
        while self.raw().next_key(previous.as_ref().map(bytes_of), bytes_of_mut(&mut key))? {
            if let Some(value) = self.get(&key)? {
                visit(&key, &value);
            }
            previous = Some(key);
        }
        Ok(())
    }
}

impl<V: Pod> Map<u32, V> {
    /// The value of an array of one.
    pub fn only(&self) -> io::Result<V> {
        self.get(&0)?.ok_or_else(|| io::ErrorKind::NotFound.into())
    }
}

/// See [`Map::entries`].
pub struct Entries<'a, K, V> {
    map: &'a Map<K, V>,
    page: std::vec::IntoIter<(K, V)>,
    from: Option<u32>,
    finished: bool,
}

impl<K: Pod, V: Pod> Iterator for Entries<'_, K, V> {
    type Item = io::Result<(K, V)>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.page.len() == 0 && !self.finished {
            let mut page = Vec::new();
            let next = self.map.read_page(self.from, |key, value| page.push((*key, *value)));
            self.finished = !matches!(next, Ok(Some(_)));
            match next {
                Ok(next) => (self.from, self.page) = (next, page.into_iter()),
                Err(error) => return Some(Err(error)),
            }
        }
        self.page.next().map(Ok)
    }
}

/// An array with a value for each CPU in each slot.
#[derive(Clone, Debug)]
pub struct PerCpuArray<V> {
    raw: RawMap,
    value: PhantomData<fn() -> V>,
}

impl<V: Pod> PerCpuArray<V> {
    pub fn new(raw: RawMap) -> io::Result<Self> {
        // The kernel pads each CPU's value to eight bytes.
        const { assert!(size_of::<V>().is_multiple_of(8)) };
        check_sizes::<u32, V>(&raw).map(|()| Self { raw, value: PhantomData })
    }

    pub(super) fn of(segments: Segments) -> io::Result<Self> {
        Self::new(segments.first)
    }

    pub fn capacity(&self) -> u32 {
        self.raw.shape().max_entries
    }

    fn zeroes(&self) -> Vec<V> {
        vec![V::zeroed(); self.raw.value_length() / size_of::<V>()]
    }

    /// Each CPU's value; zeroes for a slot past the end.
    pub fn get(&self, slot: u32) -> io::Result<Vec<V>> {
        let mut values = self.zeroes();
        self.raw.lookup(bytes_of(&slot), cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub fn reset(&self, slot: u32) -> io::Result<()> {
        self.raw.update(bytes_of(&slot), cast_slice(&self.zeroes()))
    }
}
