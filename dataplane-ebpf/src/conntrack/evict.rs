//! Makes room in a full flow table. `weir_abi::eviction` says which flow may go.
//!
//! A hash map cannot be sampled, so each new flow leaves its key in an array that can. The garbage
//! collector adds older flows to it when the table is nearly full.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use weir_abi::{Flow, FlowKey, Reason, eviction};

use super::{ports::Draft, table};
use crate::{
    maps::Lookup,
    report,
    sys::{self, Step},
};

#[btf_map(name = "weir_evictable")]
static EVICTABLE: Array<FlowKey, 1024> = Array::new();

/// The loader sets it to the size of that array.
#[unsafe(no_mangle)]
static WEIR_EVICTABLE_SLOTS: u32 = 0;

pub const NO_SLOT: u32 = u32::MAX;

/// A flow takes the slot of the one that it evicted, so a flood does not use the candidates up.
#[inline(always)]
pub(super) fn enlist(key: &FlowKey, request: &Flow, vacated: u32) {
    let slots = sys::read_once(&WEIR_EVICTABLE_SLOTS);
    let slot = if vacated == NO_SLOT { eviction::slot(request, slots) } else { vacated };
    if let Some(candidate) = EVICTABLE.find(&slot) {
        sys::copy(candidate, key);
    }
}

struct Search<'a>(&'a mut Draft);

/// Evicts one flow for the draft's, if any may go.
#[inline(always)]
pub fn make_room(draft: &mut Draft) -> bool {
    report::count(Reason::FlowTableFull);
    draft.vacated_slot = NO_SLOT;
    sys::repeat(eviction::ATTEMPTS, &mut Search(draft), try_candidate);
    draft.vacated_slot != NO_SLOT
}

extern "C" fn try_candidate(attempt: u32, Search(draft): &mut Search) -> Step {
    let slot = sys::random_below(sys::read_once(&WEIR_EVICTABLE_SLOTS));
    let Some(candidate) = EVICTABLE.find(&slot) else { return Step::Break };
    // The draft has no reply key until it has a port.
    let (now, key) = (draft.reply.created, &mut draft.reply_key);
    sys::copy(key, candidate);
    if let Some(request) = table::find(key)
        && request.reply == 0
        && !is_parent(request, &draft.untranslated_reply)
        && let Some(reason) = eviction::reason(key.protocol, request, attempt, now)
    {
        table::remove(key, request);
        report::count(reason);
        draft.vacated_slot = slot;
        return Step::Break;
    }
    Step::Continue
}

/// Whether `request` sent the packet in hand into the stack, and is yet to be masqueraded.
#[inline(always)]
fn is_parent(request: &Flow, reply: &FlowKey) -> bool {
    request.masquerade != 0
        && request.to.source_port == reply.destination_port
        && request.to.source == reply.destination
}
