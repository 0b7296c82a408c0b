//! The two maps that are changed in place, through a memory mapping.

use std::io;
use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use weir_abi::{Flow, FlowKey, Presence, Runtime};

use super::map::RawMap;
use super::maps::Maps;

/// An array's only value, as atomics of type `A`.
#[derive(Debug)]
struct Mapping<A> {
    start: NonNull<A>,
    bytes: usize,
}

// SAFETY: the memory belongs to no thread, and is only reached through shared references.
unsafe impl<A: Sync> Send for Mapping<A> {}
// SAFETY: as above.
unsafe impl<A: Sync> Sync for Mapping<A> {}

impl<A> Mapping<A> {
    /// # Safety
    ///
    /// `A` must be an atomic integer.
    unsafe fn new(map: &RawMap, bytes: usize) -> io::Result<Self> {
        let length = NonZeroUsize::new(bytes).filter(|_| map.value_length() == bytes);
        let length = length.ok_or_else(|| io::Error::other("its value has another size"))?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing of ours.
        let start = unsafe { mmap(None, length, protection, MapFlags::MAP_SHARED, map, 0) }?;
        Ok(Self { start: start.cast(), bytes })
    }

    fn atomics(&self) -> &[A] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`, any bytes are a valid
        // atomic integer, and atomics allow others to write.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.bytes / size_of::<A>()) }
    }
}

impl<A> Drop for Mapping<A> {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping outlives `self`.
        let _ = unsafe { munmap(self.start.cast(), self.bytes) };
    }
}

/// The fields of [`Runtime`], each to be changed on its own.
#[derive(Clone, Debug)]
pub struct RuntimeWords(Arc<Mapping<AtomicU32>>);

macro_rules! words {
    ($($field:ident),*) => {$(
        #[doc = concat!("See [`Runtime::", stringify!($field), "`].")]
        pub fn $field(&self) -> &AtomicU32 {
            &self.0.atomics()[offset_of!(Runtime, $field) / size_of::<u32>()]
        }
    )*};
}

impl RuntimeWords {
    /// The maps must be open for writing.
    pub fn map(maps: &Maps) -> io::Result<Self> {
        Self::map_raw(maps.runtime.raw())
    }

    pub(super) fn map_raw(runtime: &RawMap) -> io::Result<Self> {
        // SAFETY: `AtomicU32` is an atomic integer.
        unsafe { Mapping::new(runtime, size_of::<Runtime>()) }.map(Arc::new).map(Self)
    }

    words!(generation, epoch, heartbeat, trace_until, draining, synced, node_ineligible);
    words!(trace_lost, ports_released, holding);

    /// See [`Runtime::WAITING_SINCE`].
    pub(crate) fn waiting_since(&self) -> &AtomicU32 {
        self.reserved(Runtime::WAITING_SINCE)
    }

    /// See [`Runtime::TROUBLE_AT`].
    pub(crate) fn trouble_at(&self) -> &AtomicU32 {
        self.reserved(Runtime::TROUBLE_AT)
    }

    fn reserved(&self, word: usize) -> &AtomicU32 {
        &self.0.atomics()[offset_of!(Runtime, reserved) / size_of::<u32>() + word]
    }

    pub fn bump_generation(&self) {
        self.generation().fetch_add(1, Ordering::SeqCst);
    }
}

/// Where a flow's entry is, as far as the presence filter tells.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FlowTable {
    /// The first segment of `weir_flows`.
    Confirmed,
    /// Another segment, or `weir_pending`.
    Pending,
}

/// Spares most packets of no flow a lookup in the flow tables; see [`Presence`].
#[derive(Clone, Debug)]
pub struct PresenceFilter(Arc<Mapping<AtomicU8>>);

impl PresenceFilter {
    /// The maps must be open for writing.
    pub fn map(maps: &Maps) -> io::Result<Self> {
        Self::map_raw(&maps.hints)
    }

    pub(super) fn map_raw(filter: &RawMap) -> io::Result<Self> {
        // SAFETY: `AtomicU8` is an atomic integer.
        unsafe { Mapping::new(filter, size_of::<weir_abi::PresenceFilter>()) }
            .map(Arc::new)
            .map(Self)
    }

    fn of(&self, table: FlowTable, key: &FlowKey) -> &AtomicU8 {
        let field = match table {
            FlowTable::Confirmed => offset_of!(Presence, confirmed),
            FlowTable::Pending => offset_of!(Presence, pending),
        };
        &self.0.atomics()[Presence::index(key.digest()) * size_of::<Presence>() + field]
    }

    /// Whether the programs would look for `key` in `table`.
    pub fn is_set(&self, table: FlowTable, key: &FlowKey) -> bool {
        self.of(table, key).load(Ordering::Relaxed) != 0
    }

    /// Makes the programs look for an entry. Do this before adding it.
    pub fn stamp(&self, runtime: &RuntimeWords, table: FlowTable, key: &FlowKey, flow: &Flow) {
        let epoch = runtime.epoch().load(Ordering::Relaxed).to_le_bytes()[0];
        for key in std::iter::once(*key).chain(flow.masquerade_key(key)) {
            let slot = self.of(table, &key);
            // A needless write would take the cache line from the CPUs that forward.
            if slot.load(Ordering::Relaxed) != epoch {
                slot.store(epoch, Ordering::SeqCst);
            }
        }
    }

    /// [`Self::stamp`], for an entry that goes to whichever segment has room.
    pub(crate) fn stamp_anywhere(&self, runtime: &RuntimeWords, key: &FlowKey, flow: &Flow) {
        for table in [FlowTable::Confirmed, FlowTable::Pending] {
            self.stamp(runtime, table, key, flow);
        }
    }

    /// Makes the programs look for every key, until the garbage collector has seen which there are.
    pub(super) fn set_all(&self) {
        for slot in self.0.atomics() {
            slot.store(u8::MAX, Ordering::Relaxed);
        }
    }

    /// Zeroes the slots that carry neither of these epochs.
    pub(crate) fn clear_except(&self, epochs: [u8; 2]) {
        for slot in self.0.atomics() {
            let stamp = slot.load(Ordering::Relaxed);
            if stamp != 0 && !epochs.contains(&stamp) {
                // This fails if a program has just stamped it, and then it must stay.
                let _ = slot.compare_exchange(stamp, 0, Ordering::SeqCst, Ordering::Relaxed);
            }
        }
    }
}
