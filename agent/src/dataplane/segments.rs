//! A map that grows with use.
//!
//! A hash map pays for its buckets when it is made, and cannot be resized. So a large one starts as
//! a small segment, and gets more as it fills. No entry ever moves, and a key is in one segment.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use super::entries;
use super::sys::map::{RawMap, is_full};
use super::{pins, sys};

/// Each segment but the last is this many times as large as all before it.
const GROWTH: u32 = 4;

/// What it takes to add a segment.
pub(super) struct Grower {
    /// The array in which the programs find the later segments.
    pub index: RawMap,
    pub make: Box<dyn Fn(u32) -> anyhow::Result<RawMap> + Send + Sync>,
    /// The first segment's, if the map is pinned.
    pub pin: Option<PathBuf>,
}

/// Clones share the later segments.
#[derive(Clone)]
pub(super) struct Segments {
    pub first: RawMap,
    later: Arc<RwLock<Vec<RawMap>>>,
    /// The most entries that it may come to hold.
    pub limit: u32,
    grower: Option<Arc<Grower>>,
}

impl std::fmt::Debug for Segments {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_list().entries(self.all()).finish()
    }
}

impl From<RawMap> for Segments {
    fn from(first: RawMap) -> Self {
        Self { limit: first.shape().max_entries, first, later: Arc::default(), grower: None }
    }
}

fn beside(pin: &Path, suffix: impl std::fmt::Display) -> PathBuf {
    format!("{}-{suffix}", pin.display()).into()
}

impl Segments {
    /// Finds the rest of the map whose first segment is pinned at `pin`.
    pub fn open(first: RawMap, pin: &Path, read_only: bool) -> Self {
        let open =
            |number| RawMap::from_fd(sys::open_pin(&beside(pin, number), read_only).ok()?).ok();
        let alike = |segment: &RawMap| segment.shape().differs_only_in_size(&first.shape());
        let later = Arc::new(RwLock::new((1..).map_while(open).take_while(alike).collect()));
        let note = std::fs::read_link(beside(pin, "limit")).ok();
        let limit = note.and_then(|note| note.to_str()?.parse().ok()).unwrap_or(0);
        Self { later, ..first.into() }.with_limit(limit)
    }

    /// No lower than what it has room for already.
    pub fn with_limit(self, limit: u32) -> Self {
        Self { limit: limit.max(self.room()), ..self }
    }

    /// Pins all but the first segment, and notes the limit, in the place of any that are there.
    pub fn pin_rest(&self, pin: &Path) -> io::Result<()> {
        let later = self.later();
        for (segment, number) in later.iter().zip(1..) {
            pins::pin(segment.as_fd(), &beside(pin, number))?;
        }
        Self::unpin_from(pin, later.len() + 1)?;
        if self.limit != self.room() {
            std::os::unix::fs::symlink(self.limit.to_string(), beside(pin, "limit"))?;
        }
        Ok(())
    }

    /// Removes the limit, and the pins of the segments from this one on.
    pub fn unpin_from(pin: &Path, number: usize) -> io::Result<()> {
        let present = (number..).map(|number| beside(pin, number)).take_while(|pin| pin.exists());
        present.chain([beside(pin, "limit")]).try_for_each(|pin| pins::remove(&pin))
    }

    pub fn is_pinned(&self, pin: &Path) -> bool {
        pin.is_file() && (1..=self.later().len()).all(|number| beside(pin, number).is_file())
    }

    /// Shows the programs the later segments, and lets the map grow.
    pub fn with_grower(self, grower: Grower) -> io::Result<Self> {
        for (segment, slot) in self.later().iter().zip(0..) {
            grower.index.set_slot(slot, segment)?;
        }
        Ok(Self { grower: Some(Arc::new(grower)), ..self })
    }

    fn later(&self) -> Vec<RawMap> {
        self.later.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// In the order in which the programs look.
    pub fn all(&self) -> impl Iterator<Item = RawMap> + use<> {
        std::iter::once(self.first.clone()).chain(self.later())
    }

    /// How many entries the present segments hold.
    pub fn room(&self) -> u32 {
        self.all().fold(0, |room, segment| room.saturating_add(segment.shape().max_entries))
    }

    pub fn count(&self) -> io::Result<u64> {
        self.all().map(|segment| entries::count(&segment)).sum()
    }

    /// Adds a segment, and says whether it could.
    pub fn grow(&self) -> io::Result<bool> {
        let Some(grower) = &self.grower else { return Ok(false) };
        let mut later = self.later.write().unwrap_or_else(PoisonError::into_inner);
        let sizes = later.iter().chain([&self.first]).map(|segment| segment.shape().max_entries);
        let (room, slot) = (sizes.sum::<u32>(), u32::try_from(later.len()).unwrap_or(u32::MAX));
        let (rest, slots) = (self.limit - room, grower.index.shape().max_entries);
        if rest == 0 || slot >= slots {
            return Ok(false);
        }
        let size = if slot + 1 == slots { rest } else { rest.min(room.saturating_mul(GROWTH)) };
        let segment = (grower.make)(size).map_err(io::Error::other)?;
        // Pinned first, so that no crash loses an entry.
        if let Some(pin) = &grower.pin {
            pins::pin(segment.as_fd(), &beside(pin, slot + 1))?;
        }
        grower.index.set_slot(slot, &segment)?;
        later.push(segment);
        Ok(true)
    }

    /// Gives back the last segment if it is empty, and says whether it did.
    pub fn shrink(&self) -> io::Result<bool> {
        let mut later = self.later.write().unwrap_or_else(PoisonError::into_inner);
        let (Some(grower), Some(last)) = (&self.grower, later.last()) else { return Ok(false) };
        let slot = u32::try_from(later.len() - 1).unwrap_or(u32::MAX);
        if entries::count(last)? != 0 {
            return Ok(false);
        }
        // This waits for the programs that may still be adding to it.
        grower.index.delete(&slot.to_ne_bytes())?;
        if entries::count(last)? != 0 {
            return grower.index.set_slot(slot, last).map(|()| false);
        }
        grower.pin.iter().try_for_each(|pin| pins::remove(&beside(pin, slot + 1)))?;
        later.pop();
        Ok(true)
    }

    /// Asks the segments in turn, until one says yes.
    pub fn any(&self, mut ask: impl FnMut(&RawMap) -> io::Result<bool>) -> io::Result<bool> {
        self.all().try_fold(false, |found, segment| Ok(found || ask(&segment)?))
    }

    /// Adds an entry unless the key has one, and says whether it did.
    pub fn insert_new(&self, key: &[u8], value: &[u8]) -> io::Result<bool> {
        if !self.later().is_empty() && self.any(|segment| segment.contains(key))? {
            return Ok(false);
        }
        self.where_there_is_room(|segment| segment.insert_new(key, value))
    }

    pub fn update(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        if !self.later().is_empty() && self.any(|segment| segment.replace(key, value))? {
            return Ok(());
        }
        self.where_there_is_room(|segment| segment.update(key, value))
    }

    fn where_there_is_room<T>(&self, write: impl Fn(&RawMap) -> io::Result<T>) -> io::Result<T> {
        for segment in self.all() {
            match write(&segment) {
                Err(error) if is_full(&error) => {}
                result => return result,
            }
        }
        if self.grow()? {
            return self.where_there_is_room(write);
        }
        Err(io::Error::from_raw_os_error(libc::E2BIG))
    }

    /// New keys go to the last segment in one call, for as long as it has room.
    pub fn update_batch(&self, keys: &[u8], values: &[u8]) -> io::Result<()> {
        let pairs =
            || keys.chunks(self.first.key_length()).zip(values.chunks(self.first.value_length()));
        let mut earlier: Vec<_> = self.all().collect();
        let last = earlier.pop().unwrap_or_else(|| self.first.clone());
        let written = if earlier.is_empty() {
            last.update_batch(keys, values)
        } else {
            let (mut new_keys, mut new_values) = (Vec::new(), Vec::new());
            for (key, value) in pairs() {
                let replace = |done, it: &RawMap| io::Result::Ok(done || it.replace(key, value)?);
                if !earlier.iter().try_fold(false, replace)? {
                    new_keys.extend(key);
                    new_values.extend(value);
                }
            }
            last.update_batch(&new_keys, &new_values)
        };
        match written {
            Err(error) if is_full(&error) && self.grow()? => self.update_batch(keys, values),
            Err(error) if is_full(&error) && !earlier.is_empty() => {
                pairs().try_for_each(|(key, value)| self.update(key, value))
            }
            written => written,
        }
    }
}
