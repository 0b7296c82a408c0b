//! The planner's view of the real maps.

use std::io;

use bytemuck::cast_slice;
use weir_abi::names;

use super::map::{Map, RawMap, is_full};
use super::maps::Maps;
use super::shared::RuntimeWords;
use crate::plan::{Cursor, ServiceMaps, ServiceTable, WriteError};

#[derive(Clone, Debug)]
pub struct KernelServiceMaps {
    maps: Maps,
    runtime: RuntimeWords,
}

impl KernelServiceMaps {
    pub fn new(maps: Maps, runtime: RuntimeWords) -> Self {
        Self { maps, runtime }
    }

    fn raw<T: ServiceTable>(&self) -> &RawMap {
        match T::NAME {
            names::FRONTENDS => self.maps.frontends.raw(),
            names::BACKENDS => self.maps.backends.raw(),
            names::MEMBERS => self.maps.members.raw(),
            names::RANGES => self.maps.ranges.raw(),
            names::SERVICES => self.maps.services.raw(),
            names::PORTS => self.maps.ports.raw(),
            other => unreachable!("{other} is not a Service map"),
        }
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
        let written = self.raw::<T>().update_batch(cast_slice(keys), cast_slice(values));
        written.map_err(|error| write_error(T::NAME, error))
    }

    fn delete<T: ServiceTable>(&mut self, keys: &[T::Key]) -> Result<(), WriteError> {
        self.raw::<T>().delete_batch(cast_slice(keys)).map_err(|error| write_error(T::NAME, error))
    }

    fn get<T: ServiceTable>(&self, key: &T::Key) -> io::Result<Option<T::Value>> {
        Map::new(self.raw::<T>().clone())?.get(key)
    }

    fn capacity<T: ServiceTable>(&self) -> usize {
        self.raw::<T>().shape().max_entries as usize
    }

    fn read_page<T: ServiceTable>(
        &self,
        from: Cursor,
        visit: impl FnMut(&T::Key, &T::Value),
    ) -> io::Result<Option<Cursor>> {
        // A cursor is the kernel's position plus one, which leaves zero for the start.
        let from = from.0.checked_sub(1).and_then(|position| u32::try_from(position).ok());
        let next = Map::new(self.raw::<T>().clone())?.read_page(from, visit)?;
        Ok(next.map(|position| Cursor(u64::from(position) + 1)))
    }

    fn bump_generation(&mut self) {
        self.runtime.bump_generation();
    }

    fn reset_traffic(&mut self, slot: u16) -> Result<(), WriteError> {
        self.maps.traffic.reset(slot.into()).map_err(|error| write_error(names::TRAFFIC, error))
    }
}
