//! Sends an open, direct flow through the stack, with the source that it already has.
//!
//! Its two entries become the four of a flow that is masqueraded on its way out. The new ones come
//! first, so that each packet finds either the old way or the whole of the new.

use bytemuck::Zeroable;
use weir_abi::{Flow, FlowKey, Forwarding, NextHop, flow_kind, side};

use super::{
    ports::{self, Draft},
    table,
};
use crate::sys;

/// The steps from the client to the backend, and back.
#[derive(Clone, Copy)]
enum Entry {
    Request,
    MasqueradedRequest,
    MasqueradedReply,
    Reply,
}

/// `request` is a copy of the entry for `key`. False if the flow is left as it was.
#[inline(always)]
pub fn to_stack(key: &FlowKey, request: &Flow, reply: &Flow, draft: &mut Draft) -> bool {
    if !write(Entry::Reply, key, request, reply, draft) {
        return false;
    }
    if !write(Entry::MasqueradedRequest, key, request, request, draft) {
        set_keys(Entry::Reply, key, request, draft);
        table::remove_entry(&draft.reply_key);
        return false;
    }
    write(Entry::MasqueradedReply, key, request, reply, draft)
        && write(Entry::Request, key, request, request, draft)
}

/// Stores one of the four, which takes its state from `like`.
#[inline(never)]
fn write(entry: Entry, key: &FlowKey, request: &Flow, like: &Flow, draft: &mut Draft) -> bool {
    set_keys(entry, key, request, draft);
    let flow = &mut draft.reply;
    sys::copy(flow, like);
    flow.set_forwarding(Forwarding::Stack);
    flow.next_hop = NextHop::zeroed();
    match entry {
        Entry::Request | Entry::Reply => flow.masquerade = 1,
        Entry::MasqueradedRequest | Entry::MasqueradedReply => {
            (flow.kind, flow.traffic_slot) = (flow_kind::MASQUERADE, 0);
        }
    }
    ports::set_nat(flow, &draft.reply_key, &draft.translated);
    if draft.reply_key.side == side::EGRESS {
        table::insert(&draft.reply_key, flow) == 0
    } else {
        table::replace(&draft.reply_key, flow)
    }
}

/// Leaves the entry's key in `reply_key`, and what it becomes in `translated`.
#[inline(never)]
fn set_keys(entry: Entry, key: &FlowKey, request: &Flow, draft: &mut Draft) {
    let Draft { reply_key: from, translated: to, untranslated_reply: spare, .. } = draft;
    // The request before and after this entry's step. A reply undoes that step.
    let (first, second) = match entry {
        Entry::Request | Entry::MasqueradedRequest => (&mut *from, &mut *to),
        Entry::MasqueradedReply | Entry::Reply => (&mut *to, &mut *from),
    };
    sys::copy(spare, key);
    (spare.destination, spare.destination_port) =
        (request.to.destination, request.to.destination_port);
    sys::copy(second, spare);
    if matches!(entry, Entry::Request | Entry::Reply) {
        sys::copy(first, key);
    } else {
        sys::copy(first, spare);
        (second.source, second.source_port) = (request.to.source, request.to.source_port);
    }
    if matches!(entry, Entry::MasqueradedReply | Entry::Reply) {
        reverse(from);
        reverse(to);
    }
    from.side = match entry {
        Entry::Request | Entry::MasqueradedReply => side::INGRESS,
        Entry::MasqueradedRequest | Entry::Reply => side::EGRESS,
    };
}

#[inline(always)]
fn reverse(key: &mut FlowKey) {
    core::mem::swap(&mut key.source, &mut key.destination);
    core::mem::swap(&mut key.source_port, &mut key.destination_port);
}
