//! The presence filter in front of the flow tables; `weir_abi::Presence` has its rules.

use weir_abi::{Flow, FlowKey, Presence};

use crate::maps::{Only, PRESENCE, RUNTIME};

#[inline(always)]
fn slot<'run>(digest: u64) -> Option<&'run mut Presence> {
    // Linux 6.1 knows no bound for the result of an `or`, so the check must stay.
    PRESENCE.only().slots.get_mut(crate::sys::opaque(Presence::index(digest)))
}

#[inline(always)]
pub fn of(digest: u64) -> Presence {
    slot(digest).map_or_else(Presence::default, |presence| *presence)
}

/// Out of line, for callers that are short of stack.
#[inline(never)]
pub fn admits(key: &FlowKey) -> bool {
    of(key.digest()).is_possible()
}

/// Comes before the entry is added to its table.
#[inline(never)]
pub(super) fn announce(key: &FlowKey, flow: &Flow, confirmed: bool) {
    stamp(key, confirmed);
    if let Some(requests) = flow.masquerade_key(key) {
        stamp(&requests, confirmed);
    }
}

#[inline(always)]
fn stamp(key: &FlowKey, confirmed: bool) {
    let epoch = (RUNTIME.only().epoch as u8).max(1);
    if let Some(slot) = slot(key.digest()) {
        *(if confirmed { &mut slot.confirmed } else { &mut slot.pending }) = epoch;
    }
}
