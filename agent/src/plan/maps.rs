//! The Service maps as the planner sees them, so that it also runs on a fake.

use std::fmt::Debug;
use std::hash::Hash;
use std::io;

use bytemuck::Pod;
use weir_abi::{
    Backend, BackendKey, Frontend, FrontendKey, Member, MemberKey, PortUse, RangeKey, Service,
    names,
};

/// One of the Service maps, with the types of its entries.
pub trait ServiceTable: 'static {
    type Key: Pod + Debug + Hash + Ord;
    type Value: Pod + Debug + Eq;
    /// One of [`weir_abi::names`].
    const NAME: &'static str;
}

/// The [`ServiceTable`]s.
pub mod table {
    use super::{
        Backend, BackendKey, Frontend, FrontendKey, Member, MemberKey, PortUse, RangeKey, Service,
        ServiceTable, names,
    };

    macro_rules! tables {
        ($($table:ident($name:ident): $key:ty => $value:ty;)*) => {$(
            pub struct $table;

            impl ServiceTable for $table {
                type Key = $key;
                type Value = $value;
                const NAME: &'static str = names::$name;
            }
        )*};
    }

    tables! {
        Frontends(FRONTENDS): FrontendKey => Frontend;
        Backends(BACKENDS): BackendKey => Backend;
        Members(MEMBERS): MemberKey => Member;
        Ranges(RANGES): RangeKey => u32;
        Services(SERVICES): u64 => Service;
        Ports(PORTS): u32 => PortUse;
    }

    /// Only for maps that [`keep_seeds`](super::ServiceMaps::keep_seeds).
    pub(crate) struct Runs;

    impl ServiceTable for Runs {
        type Key = BackendKey;
        type Value = weir_abi::rendezvous::Seeds;
        const NAME: &'static str = names::SEEDS;
    }
}

/// Why a write failed. Any of the entries that it was given may have been written.
#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error("{map} is full")]
    Full { map: &'static str },
    #[error("cannot write to {map}: {source}")]
    Failed { map: &'static str, source: io::Error },
}

/// Where the next page of a table starts. Its meaning is the implementation's.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Cursor(pub u64);

pub trait ServiceMaps {
    /// Adds or replaces entries, each one atomically. The slices are equally long.
    fn put<T: ServiceTable>(
        &mut self,
        keys: &[T::Key],
        values: &[T::Value],
    ) -> Result<(), WriteError>;

    /// Removes entries; one that is already gone is no error. Never called on [`table::Ports`].
    fn delete<T: ServiceTable>(&mut self, keys: &[T::Key]) -> Result<(), WriteError>;

    fn get<T: ServiceTable>(&self, key: &T::Key) -> io::Result<Option<T::Value>>;

    /// The most entries that the table can hold.
    fn capacity<T: ServiceTable>(&self) -> usize;

    /// Shows `visit` the entries from `from` on, about a thousand of them (all of
    /// [`table::Ranges`]), and returns where to go on, or `None` at the end. The default cursor is
    /// the start. An entry that is left alone during a pass is seen exactly once.
    fn read_page<T: ServiceTable>(
        &self,
        from: Cursor,
        visit: impl FnMut(&T::Key, &T::Value),
    ) -> io::Result<Option<Cursor>>;

    /// Makes each UDP flow check its frontend and backend on its next packet.
    fn bump_generation(&mut self);

    /// Zeroes a slot of `weir_traffic` on every CPU.
    fn reset_traffic(&mut self, slot: u16) -> Result<(), WriteError>;

    /// Whether there is a `weir_seeds`, which the first implementations knew nothing of.
    #[doc(hidden)]
    fn keep_seeds(&self) -> bool {
        false
    }

    /// Shows `visit` every entry.
    fn read_all<T: ServiceTable>(
        &self,
        mut visit: impl FnMut(&T::Key, &T::Value),
    ) -> io::Result<()> {
        let mut next = Some(Cursor::default());
        while let Some(from) = next {
            next = self.read_page::<T>(from, &mut visit)?;
        }
        Ok(())
    }
}
