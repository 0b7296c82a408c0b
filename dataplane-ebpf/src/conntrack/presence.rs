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

/// Where an entry is stored.
#[derive(Clone, Copy)]
pub(super) enum Place {
    FirstSegment,
    Elsewhere,
}

/// Comes before the entry is stored. Returns whether its key may have an entry elsewhere.
#[inline(never)]
pub(super) fn announce(key: &FlowKey, flow: &Flow, place: Place) -> bool {
    if let Some(requests) = flow.masquerade_key(key) {
        stamp(&requests, place);
    }
    stamp(key, place)
}

#[inline(always)]
fn stamp(key: &FlowKey, place: Place) -> bool {
    let epoch = (RUNTIME.only().epoch as u8).max(1);
    let Some(slot) = slot(key.digest()) else { return false };
    match place {
        Place::FirstSegment => slot.confirmed = epoch,
        Place::Elsewhere => slot.pending = epoch,
    }
    slot.pending != 0
}
