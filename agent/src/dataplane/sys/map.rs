//! Map commands on bytes. A map knows its own sizes, and checks each buffer against them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use aya_obj::generated::{BPF_ANY, BPF_EXIST, BPF_NOEXIST, bpf_cmd, bpf_map_type};
use bytemuck::{Pod, Zeroable};

use super::{Kind, bpf, bpf_fd, count, info, input, kind, number, object_name, output};

/// How many entries one system call reads.
pub const PAGE: usize = 1024;

/// What a program and its map must agree on.
#[repr(C)]
#[derive(Clone, Copy, Debug, Eq, PartialEq, Pod, Zeroable)]
pub struct Shape {
    pub map_type: u32,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
    pub flags: u32,
}

impl Shape {
    pub(in crate::dataplane) fn is(&self, map_type: bpf_map_type) -> bool {
        self.map_type == map_type as u32
    }

    pub fn differs_only_in_size(&self, other: &Self) -> bool {
        *self == Self { max_entries: self.max_entries, ..*other }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ElementAttr {
    fd: u32,
    padding: u32,
    key: u64,
    value: u64,
    flags: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct BatchAttr {
    from: u64,
    next: u64,
    keys: u64,
    values: u64,
    count: u32,
    fd: u32,
}

/// A map of any type.
#[derive(Clone, Debug)]
pub struct RawMap {
    fd: Arc<OwnedFd>,
    id: u32,
    shape: Shape,
    value_length: usize,
}

impl AsFd for RawMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl RawMap {
    pub fn from_fd(fd: OwnedFd) -> io::Result<Self> {
        if kind(fd.as_fd())? != Kind::Map {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "not a map"));
        }
        let [map_type, id, key_size, value_size, max_entries, flags] = info(fd.as_fd())?;
        let shape = Shape { map_type, key_size, value_size, max_entries, flags };
        let per_cpu = shape.is(bpf_map_type::BPF_MAP_TYPE_PERCPU_ARRAY)
            || shape.is(bpf_map_type::BPF_MAP_TYPE_PERCPU_HASH)
            || shape.is(bpf_map_type::BPF_MAP_TYPE_LRU_PERCPU_HASH)
            || shape.is(bpf_map_type::BPF_MAP_TYPE_PERCPU_CGROUP_STORAGE);
        let mut value_length = value_size as usize;
        if per_cpu {
            let cpus = aya::util::nr_cpus().map_err(|(_, error)| error)?;
            value_length = value_length.next_multiple_of(8) * cpus;
        }
        Ok(Self { fd: Arc::new(fd), id, shape, value_length })
    }

    /// Makes an array for maps that differ from `like` only in size. aya keeps this call private.
    pub(in crate::dataplane) fn array_of(like: &Self, name: &str, slots: u32) -> io::Result<Self> {
        #[repr(C)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        struct Attr {
            shape: Shape,
            inner_fd: u32,
            numa_node: u32,
            name: [u8; 16],
        }
        let map_type = bpf_map_type::BPF_MAP_TYPE_ARRAY_OF_MAPS as u32;
        let shape = Shape { map_type, key_size: 4, value_size: 4, max_entries: slots, flags: 0 };
        let inner_fd = number(like.as_fd());
        let mut attr = Attr { shape, inner_fd, numa_node: 0, name: object_name(name) };
        // SAFETY: the attributes hold no address, and the command returns a new descriptor.
        Self::from_fd(unsafe { bpf_fd(bpf_cmd::BPF_MAP_CREATE, &mut attr) }?)
    }

    /// Puts a map into a slot of an array of maps.
    pub(in crate::dataplane) fn set_slot(&self, slot: u32, map: &Self) -> io::Result<()> {
        self.update(&slot.to_ne_bytes(), &number(map.as_fd()).to_ne_bytes())
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn key_length(&self) -> usize {
        self.shape.key_size as usize
    }

    /// The bytes of one value; in a per-CPU map, over all CPUs.
    pub fn value_length(&self) -> usize {
        self.value_length
    }

    /// Whether there was an entry.
    pub fn lookup(&self, key: &[u8], value: &mut [u8]) -> io::Result<bool> {
        self.read(bpf_cmd::BPF_MAP_LOOKUP_ELEM, key, value)
    }

    /// Removes an entry and returns its last value, in one step.
    pub fn take(&self, key: &[u8], value: &mut [u8]) -> io::Result<bool> {
        self.read(bpf_cmd::BPF_MAP_LOOKUP_AND_DELETE_ELEM, key, value)
    }

    fn read(&self, command: bpf_cmd, key: &[u8], value: &mut [u8]) -> io::Result<bool> {
        assert_eq!((key.len(), value.len()), (self.key_length(), self.value_length));
        // SAFETY: both buffers have the map's sizes.
        found(unsafe { self.element(command, input(key), output(value), 0) })
    }

    pub fn update(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.write(key, value, BPF_ANY)
    }

    /// Adds an entry unless the key has one, and says whether it did.
    pub fn insert_new(&self, key: &[u8], value: &[u8]) -> io::Result<bool> {
        match self.write(key, value, BPF_NOEXIST) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Changes the key's entry if it has one, and says whether it did.
    pub(in crate::dataplane) fn replace(&self, key: &[u8], value: &[u8]) -> io::Result<bool> {
        found(self.write(key, value, BPF_EXIST))
    }

    pub(in crate::dataplane) fn contains(&self, key: &[u8]) -> io::Result<bool> {
        self.lookup(key, &mut vec![0; self.value_length])
    }

    fn write(&self, key: &[u8], value: &[u8], flags: u32) -> io::Result<()> {
        assert_eq!((key.len(), value.len()), (self.key_length(), self.value_length));
        patiently(|| {
            // SAFETY: both buffers have the map's sizes.
            unsafe { self.element(bpf_cmd::BPF_MAP_UPDATE_ELEM, input(key), input(value), flags) }
        })
    }

    /// Whether there was an entry.
    pub fn delete(&self, key: &[u8]) -> io::Result<bool> {
        assert_eq!(key.len(), self.key_length());
        // SAFETY: the key has the map's size.
        found(unsafe { self.element(bpf_cmd::BPF_MAP_DELETE_ELEM, input(key), 0, 0) })
    }

    /// Finds the key after `key`, or the first.
    pub fn next_key(&self, key: Option<&[u8]>, next: &mut [u8]) -> io::Result<bool> {
        assert!(next.len() == self.key_length() && key.is_none_or(|key| key.len() == next.len()));
        let key = key.map_or(0, input);
        // SAFETY: both keys have the map's size.
        found(unsafe { self.element(bpf_cmd::BPF_MAP_GET_NEXT_KEY, key, output(next), 0) })
    }

    /// Lets the verifier take the contents as constants.
    pub(in crate::dataplane) fn freeze(&self) -> io::Result<()> {
        // SAFETY: the attributes hold no address.
        unsafe { self.element(bpf_cmd::BPF_MAP_FREEZE, 0, 0, 0) }
    }

    /// # Safety
    ///
    /// `key` and `value` must be valid for what `command` does with them.
    unsafe fn element(&self, command: bpf_cmd, key: u64, value: u64, flags: u32) -> io::Result<()> {
        let fd = number(self.as_fd());
        let mut attr = ElementAttr { fd, padding: 0, key, value, flags: flags.into() };
        // SAFETY: passed on to the caller.
        unsafe { bpf(command, &mut attr) }.map(drop)
    }

    /// Fills the buffers from a hash map or an array. Returns the number of entries, and where to
    /// go on unless that was the end.
    pub fn lookup_batch(
        &self,
        from: Option<u32>,
        keys: &mut [u8],
        values: &mut [u8],
    ) -> io::Result<(usize, Option<u32>)> {
        // The position is a bucket or an index; other types of map would use a whole key.
        let words = self.key_length().div_ceil(4).max(1);
        let (previous, mut next) = (vec![from.unwrap_or(0); words], vec![0_u32; words]);
        let mut attr = BatchAttr {
            from: if from.is_some() { input(&previous) } else { 0 },
            next: output(&mut next),
            count: self.entries_in(keys, values),
            keys: output(keys),
            values: output(values),
            fd: number(self.as_fd()),
        };
        // SAFETY: the buffers hold `count` entries, and the positions a whole key each.
        let more = found(unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attr) }.map(drop))?;
        Ok((attr.count as usize, more.then_some(next[0])))
    }

    pub fn update_batch(&self, mut keys: &[u8], mut values: &[u8]) -> io::Result<()> {
        while self.entries_in(keys, values) > 1 {
            let mut attr = BatchAttr {
                keys: input(keys),
                values: input(values),
                count: self.entries_in(keys, values),
                fd: number(self.as_fd()),
                ..BatchAttr::zeroed()
            };
            // SAFETY: the buffers hold `count` entries.
            match unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_BATCH, &mut attr) } {
                Ok(_) => return Ok(()),
                Err(error) if error.kind() != io::ErrorKind::OutOfMemory => return Err(error),
                Err(_) => {}
            }
            // The entry that failed gets the patience of a single write.
            let done = (attr.count as usize).min(keys.len() / self.key_length() - 1);
            let (key, value);
            (key, keys) = keys[done * self.key_length()..].split_at(self.key_length());
            (value, values) = values[done * self.value_length..].split_at(self.value_length);
            self.update(key, value)?;
        }
        if keys.is_empty() { Ok(()) } else { self.update(keys, values) }
    }

    /// Keys that have no entry are skipped.
    pub fn delete_batch(&self, mut keys: &[u8]) -> io::Result<()> {
        while keys.len() >= self.key_length().max(1) {
            let mut attr = BatchAttr {
                keys: input(keys),
                count: count(keys.len() / self.key_length()),
                fd: number(self.as_fd()),
                ..BatchAttr::zeroed()
            };
            // SAFETY: the buffer holds `count` keys.
            if found(unsafe { bpf(bpf_cmd::BPF_MAP_DELETE_BATCH, &mut attr) }.map(drop))? {
                break;
            }
            keys = keys.get((attr.count as usize + 1) * self.key_length()..).unwrap_or_default();
        }
        Ok(())
    }

    fn entries_in(&self, keys: &[u8], values: &[u8]) -> u32 {
        let entries = keys.len() / self.key_length();
        assert_eq!(values.len(), entries * self.value_length);
        count(entries)
    }
}

/// Whether a write found no room, which a hash map and a trie say differently.
pub fn is_full(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::E2BIG | libc::ENOSPC))
}

fn found(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        result => result.map(|()| true),
    }
}

/// The kernel refills its cache of elements in the background, and a burst can outrun it.
fn patiently(mut write: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    for _ in 0..3 {
        match write() {
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            result => return result,
        }
    }
    write()
}
