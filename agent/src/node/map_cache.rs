//! A cache of a small map whose whole content the agent dictates.

use std::collections::BTreeMap;
use std::io;

use bytemuck::Pod;

use crate::dataplane::Map;

pub struct MapCache<K, V> {
    map: Map<K, V>,
    /// What the map is believed to hold.
    written: BTreeMap<K, V>,
}

impl<K: Pod + Ord, V: Pod + Eq> MapCache<K, V> {
    pub fn new(map: Map<K, V>) -> io::Result<Self> {
        let written = map.entries().collect::<io::Result<_>>()?;
        Ok(Self { map, written })
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.written.get(key)
    }

    /// Reads the map again, and returns how many entries something else has changed.
    pub fn audit(&mut self) -> io::Result<u64> {
        let found: BTreeMap<K, V> = self.map.entries().collect::<io::Result<_>>()?;
        let changed = self.written.iter().filter(|(key, value)| found.get(key) != Some(value));
        let added = found.keys().filter(|key| !self.written.contains_key(key));
        let differences = changed.count() + added.count();
        self.written = found;
        Ok(differences as u64)
    }

    /// Returns whether the entry was different.
    pub fn put(&mut self, key: K, value: V) -> io::Result<bool> {
        if self.written.get(&key) == Some(&value) {
            return Ok(false);
        }
        self.map.put(&key, &value)?;
        self.written.insert(key, value);
        Ok(true)
    }

    /// Returns whether it removed any entry.
    pub fn retain(&mut self, keep: impl Fn(&K) -> bool) -> io::Result<bool> {
        let unwanted: Vec<K> = self.written.keys().copied().filter(|key| !keep(key)).collect();
        self.map.delete_all(&unwanted)?;
        self.written.retain(|key, _| keep(key));
        Ok(!unwanted.is_empty())
    }
}
