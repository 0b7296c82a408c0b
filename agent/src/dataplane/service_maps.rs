//! The planner's view of the real maps.

use std::io;

use weir_abi::names;

use super::map::{Map, is_full};
use super::maps::Maps;
use super::segments::Segments;
use super::shared::RuntimeWords;
use crate::plan::{Cursor, ServiceMaps, ServiceTable, WriteError};

#[derive(Clone, Debug)]
pub struct KernelServiceMaps {
    maps: Maps,
    runtime: RuntimeWords,
    seeds: Option<Segments>,
}

impl KernelServiceMaps {
    pub fn new(maps: Maps, runtime: RuntimeWords) -> Self {
        Self { maps, runtime, seeds: None }
    }

    pub(super) fn with_seeds(self, seeds: Segments) -> Self {
        Self { seeds: Some(seeds), ..self }
    }

    fn map<T: ServiceTable>(&self) -> io::Result<Map<T::Key, T::Value>> {
        let segments = match T::NAME {
            names::FRONTENDS => &self.maps.frontends.segments,
            names::BACKENDS => &self.maps.backends.segments,
            names::MEMBERS => &self.maps.members.segments,
            names::RANGES => &self.maps.ranges.segments,
            names::SERVICES => &self.maps.services.segments,
            names::PORTS => &self.maps.ports.segments,
            names::SEEDS => self.seeds.as_ref().ok_or(io::ErrorKind::Unsupported)?,
            other => unreachable!("{other} is not a Service map"),
        };
        Map::of(segments.clone())
    }
}

fn write_error(map: &'static str, source: io::Error) -> WriteError {
    if is_full(&source) { WriteError::Full { map } } else { WriteError::Failed { map, source } }
}

impl ServiceMaps for KernelServiceMaps {
    fn put<T: ServiceTable>(
        &mut self,
        keys: &[T::Key],
        values: &[T::Value],
    ) -> Result<(), WriteError> {
        let written = self.map::<T>().and_then(|map| map.put_all(keys, values));
        written.map_err(|error| write_error(T::NAME, error))
    }

    fn delete<T: ServiceTable>(&mut self, keys: &[T::Key]) -> Result<(), WriteError> {
        let deleted = self.map::<T>().and_then(|map| map.delete_all(keys));
        deleted.map_err(|error| write_error(T::NAME, error))
    }

    fn get<T: ServiceTable>(&self, key: &T::Key) -> io::Result<Option<T::Value>> {
        self.map::<T>()?.get(key)
    }

    fn capacity<T: ServiceTable>(&self) -> usize {
        self.map::<T>().map_or(0, |map| map.capacity() as usize)
    }

    fn read_page<T: ServiceTable>(
        &self,
        from: Cursor,
        visit: impl FnMut(&T::Key, &T::Value),
    ) -> io::Result<Option<Cursor>> {
        // A cursor is the kernel's position plus one, which leaves zero for the start.
        let from = from.0.checked_sub(1).and_then(|position| u32::try_from(position).ok());
        let next = self.map::<T>()?.read_page(from, visit)?;
        Ok(next.map(|position| Cursor(u64::from(position) + 1)))
    }

    fn keep_seeds(&self) -> bool {
        self.seeds.is_some()
    }

    fn bump_generation(&mut self) {
        self.runtime.bump_generation();
    }

    fn reset_traffic(&mut self, slot: u16) -> Result<(), WriteError> {
        self.maps.traffic.reset(slot.into()).map_err(|error| write_error(names::TRAFFIC, error))
    }
}
