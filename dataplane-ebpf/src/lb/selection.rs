//! A frontend and one of its backends, and what can be asked of the pair.
//!
//! These are global functions, which the verifier checks once, and which keep their keys off their
//! callers' stacks.

use weir_abi::{Backend, BackendId, BackendKey, FlowKey, Frontend, balancing::Algorithm, protocol};

use super::{health, load, timing};
use crate::{
    maps,
    sys::{self, non_null, non_null_mut},
};

#[repr(C)]
#[derive(Default)]
pub struct Selection {
    pub frontend: Frontend,
    pub backend: Backend,
}

impl Selection {
    /// Fills in the backend in this slot of the Local set, or of the Cluster set if `local` is zero.
    #[inline(always)]
    pub(super) fn take(&mut self, tuple: &FlowKey, local: u32, slot: u32) -> bool {
        weir_take(self, tuple, local, slot) != 0
    }

    #[inline(always)]
    pub(super) fn keep_port(&mut self, tuple: &FlowKey) {
        if self.frontend.key.is_range() {
            self.backend.port = tuple.destination_port;
        }
    }

    /// Whether the backend is ejected, or has just failed this client.
    #[inline(always)]
    pub fn is_avoided(&self, tuple: &FlowKey) -> bool {
        weir_is_avoided(self, tuple) != 0
    }

    #[inline(always)]
    pub(super) fn open_flows(&self) -> u32 {
        weir_open_flows(self)
    }

    /// Tells the algorithm, the failover and the timing of a new flow to the backend.
    #[inline(always)]
    pub fn note_opening(&self, tuple: &FlowKey) {
        weir_note_opening(self, tuple.source_port.into());
    }

    #[inline(always)]
    fn id(&self) -> BackendId {
        BackendId::of(&self.frontend, &self.backend)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_take(selection: &mut Selection, tuple: &FlowKey, local: u32, slot: u32) -> u32 {
    let mut take = || {
        let selection = non_null_mut(selection)?;
        let set = selection.frontend.backend_set(local != 0).0;
        (slot != u32::MAX).then_some(())?;
        selection.backend = *maps::backend(&BackendKey { set, slot, reserved: 0 })?;
        selection.keep_port(non_null(tuple)?);
        Some(())
    };
    take().is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_is_avoided(selection: &Selection, tuple: &FlowKey) -> u32 {
    let (Some(selection), Some(tuple)) = (non_null(selection), non_null(tuple)) else { return 0 };
    if !selection.frontend.balancing().failover || !health::is_troubled(selection.frontend.service)
    {
        return 0;
    }
    let client = health::client(&tuple.source);
    health::is_avoided(&mut selection.id(), client).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_open_flows(selection: &Selection) -> u32 {
    non_null(selection).map_or(0, |selection| load::open_flows(&selection.id()))
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn weir_note_opening(selection: &Selection, client_port: u32) -> u32 {
    let Some(selection) = non_null(selection) else { return 0 };
    let (balancing, mut id) = (selection.frontend.balancing(), selection.id());
    if balancing.algorithm == Algorithm::LeastConnections {
        load::add_flow(&id);
    }
    // An entry node may never hear the answer to a datagram.
    if id.protocol != protocol::UDP || !balancing.tunnels() || selection.backend.local != 0 {
        timing::note_opening(&id, client_port as u16);
    }
    health::note_opening(&mut id, selection.backend.port);
    // Hidden, or the function would return nothing, which a global one may not.
    sys::opaque(0) as u32
}
