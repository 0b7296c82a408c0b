//! The planner's cache of one Service map, through which it writes that map.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Bound, RangeInclusive};

use super::{Cursor, SLICE, ServiceMaps, ServiceTable, WriteError};

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error(transparent)]
    Write(#[from] WriteError),
    /// What the maps hold is no longer known, so planning cannot go on.
    #[error(transparent)]
    Read(#[from] io::Error),
}

struct Entry<V> {
    value: V,
    /// Whether the running audit has found it in the table.
    seen: bool,
}

pub(super) struct ServiceMapCache<T: ServiceTable> {
    entries: BTreeMap<T::Key, Entry<T::Value>>,
}

impl<T: ServiceTable> ServiceMapCache<T> {
    pub fn empty() -> Self {
        Self { entries: BTreeMap::new() }
    }

    pub fn adopt(maps: &impl ServiceMaps) -> io::Result<Self> {
        let mut cache = Self::empty();
        maps.read_all::<T>(|key, value| cache.note(*key, Some(*value)))?;
        Ok(cache)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&self, key: &T::Key) -> Option<&T::Value> {
        self.entries.get(key).map(|entry| &entry.value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&T::Key, &T::Value)> {
        self.entries.iter().map(|(key, entry)| (key, &entry.value))
    }

    pub fn keys_in(&self, range: RangeInclusive<T::Key>) -> impl Iterator<Item = &T::Key> {
        self.entries.range(range).map(|(key, _)| key)
    }

    /// Like [`Self::get`], for a table that was not adopted as a whole.
    pub fn fetch(&mut self, maps: &impl ServiceMaps, key: T::Key) -> io::Result<Option<T::Value>> {
        if !self.entries.contains_key(&key) {
            self.note(key, maps.get::<T>(&key)?);
        }
        Ok(self.get(&key).copied())
    }

    /// Writes those of `entries` that differ from what is there.
    pub fn put(
        &mut self,
        maps: &mut impl ServiceMaps,
        entries: impl IntoIterator<Item = (T::Key, T::Value)>,
    ) -> Result<(), Fault> {
        let (keys, values): (Vec<_>, Vec<_>) =
            entries.into_iter().filter(|(key, value)| self.get(key) != Some(value)).unzip();
        if keys.is_empty() {
            return Ok(());
        }
        if let Err(error) = maps.put::<T>(&keys, &values) {
            return Err(self.reread(maps, &keys, error));
        }
        for (key, value) in keys.into_iter().zip(values) {
            self.note(key, Some(value));
        }
        Ok(())
    }

    pub fn delete(
        &mut self,
        maps: &mut impl ServiceMaps,
        keys: impl IntoIterator<Item = T::Key>,
    ) -> Result<(), Fault> {
        let keys: Vec<_> = keys.into_iter().filter(|key| self.entries.contains_key(key)).collect();
        if keys.is_empty() {
            return Ok(());
        }
        if let Err(error) = maps.delete::<T>(&keys) {
            return Err(self.reread(maps, &keys, error));
        }
        for key in keys {
            self.note(key, None);
        }
        Ok(())
    }

    fn note(&mut self, key: T::Key, value: Option<T::Value>) {
        match value {
            Some(value) => self.entries.insert(key, Entry { value, seen: false }),
            None => self.entries.remove(&key),
        };
    }

    /// Finds out how much of a failed batch took effect.
    fn reread(&mut self, maps: &impl ServiceMaps, keys: &[T::Key], error: WriteError) -> Fault {
        for key in keys {
            match maps.get::<T>(key) {
                Ok(value) => self.note(*key, value),
                Err(unreadable) => return unreadable.into(),
            }
        }
        error.into()
    }

    /// The first half of an audit: deletes a page's strays, and notes which entries are right.
    pub fn audit_page(
        &mut self,
        maps: &mut impl ServiceMaps,
        from: Cursor,
        repairs: &mut usize,
    ) -> Result<Option<Cursor>, Fault> {
        let mut strays = Vec::new();
        let next = maps.read_page::<T>(from, |key, value| match self.entries.get_mut(key) {
            Some(entry) => entry.seen = entry.value == *value,
            None => strays.push(*key),
        })?;
        if !strays.is_empty() {
            maps.delete::<T>(&strays)?;
            *repairs += strays.len();
        }
        Ok(next)
    }

    /// The second half: restores a slice of the entries that the first did not find as they should
    /// be, and returns the key to go on after.
    pub fn audit_missing(
        &mut self,
        maps: &mut impl ServiceMaps,
        after: Option<T::Key>,
        repairs: &mut usize,
    ) -> Result<Option<T::Key>, Fault> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let mut last = None;
        for (key, entry) in self.entries.range_mut((start, Bound::Unbounded)).take(SLICE) {
            // An entry that was written during the audit is unseen, but right.
            if !std::mem::take(&mut entry.seen) && maps.get::<T>(key)? != Some(entry.value) {
                maps.put::<T>(&[*key], &[entry.value])?;
                *repairs += 1;
            }
            last = Some(*key);
        }
        Ok(last)
    }
}
