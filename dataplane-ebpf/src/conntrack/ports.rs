//! SNAT port allocation. Storing a flow's reply entry is what takes the port.

use weir_abi::{Flow, FlowKey, Reason, device_role, protocol, side, state as states, tick};

use super::{foreign, presence, state, table};
use crate::{
    context::Hook,
    maps::{self, CONFIG, DEVICES, Lookup, Only},
    report,
    sys::{self, Step},
};

/// At random, so a backend with 95% of its ports taken refuses one new flow in 700.
const ATTEMPTS: u32 = 128;
/// The backend may still be in TIME-WAIT for a finished flow, so free ports come first.
const ATTEMPTS_ON_FREE: u32 = 8;
/// After these, a flow that was never confirmed is evicted: it is most likely a flood's.
const ATTEMPTS_ON_FINISHED: u32 = 32;

/// The source port that a new flow should have.
#[derive(Clone, Copy, PartialEq)]
pub enum SourcePort {
    /// The client's, which is its own to use.
    Own,
    /// The client's, unless the translated tuple is in use.
    Preferred,
    Any,
}

/// A new flow's reply entry, while it has no key yet.
#[repr(C)]
pub struct Draft {
    /// The tuple that requests are given.
    pub(super) translated: FlowKey,
    /// The tuple that replies are given.
    pub(super) untranslated_reply: FlowKey,
    pub(super) reply_key: FlowKey,
    pub(super) reply: Flow,
    pub(super) reply_side: u8,
}

struct Search<'a> {
    hook: &'a Hook<'a>,
    draft: &'a mut Draft,
}

/// Sets the draft's source port, and stores its reply entry.
#[inline(always)]
pub fn allocate(hook: &Hook, draft: &mut Draft, port: SourcePort) -> Result<(), Reason> {
    if port != SourcePort::Any {
        let free = port == SourcePort::Own || !is_in_foreign_use(hook, draft);
        if free && try_port(draft, ATTEMPTS_ON_FREE) {
            return Ok(());
        }
        if port == SourcePort::Own {
            return Err(Reason::FlowNotStored);
        }
        report::count(Reason::FlowRenumbered);
    }
    draft.translated.source_port = 0;
    sys::repeat(ATTEMPTS, &mut Search { hook, draft }, try_random_port);
    if draft.translated.source_port == 0 { Err(Reason::PortsExhausted) } else { Ok(()) }
}

extern "C" fn try_random_port(attempt: u32, search: &mut Search) -> Step {
    let config = CONFIG.only();
    let port = config.snat_first_port + sys::random_below(config.snat_port_count.into()) as u16;
    search.draft.translated.source_port = port;
    if maps::port_use(port).node_port == 0
        && !is_in_foreign_use(search.hook, search.draft)
        && try_port(search.draft, attempt)
    {
        return Step::Break;
    }
    search.draft.translated.source_port = 0;
    Step::Continue
}

/// Whether the translated tuple already belongs to a flow that went straight to the backend.
#[inline(never)]
fn is_in_foreign_use(hook: &Hook, draft: &mut Draft) -> bool {
    let (to, reply_side) = (&mut draft.translated, draft.reply_side);
    to.side = side::opposite(reply_side);
    if foreign::is_noted(to.digest()) {
        return true;
    }
    // A pod's connection may be idle for longer than a note lasts, but its socket tells.
    if !hook.at_ingress() || to.protocol != protocol::TCP || reply_side != side::EGRESS {
        return false;
    }
    draft.reply_key = to.reversed(reply_side);
    DEVICES.find(&hook.skb.ifindex()).is_some_and(|device| {
        device.role == device_role::POD_LINK
            && u32::try_from(device.peer_netns)
                .is_ok_and(|netns| hook.skb.has_connection(netns, &draft.reply_key))
    })
}

#[inline(always)]
fn try_port(draft: &mut Draft, attempt: u32) -> bool {
    draft.reply_key = draft.translated.reversed(draft.reply_side);
    set_nat(&mut draft.reply, &draft.reply_key, &draft.untranslated_reply);
    make_room(&draft.reply_key, attempt, draft.reply.created)
        && table::insert(&draft.reply_key, &draft.reply) == 0
}

#[inline(never)]
pub(super) fn set_nat(flow: &mut Flow, key: &FlowKey, to: &FlowKey) {
    flow.set_nat(key, to);
}

/// Removes the flow that holds the reply key, if it may be removed by now.
#[inline(never)]
fn make_room(key: &FlowKey, attempt: u32, now: u32) -> bool {
    let Some((holder, confirmed)) = table::lookup(key, presence::of(key.digest())) else {
        return true;
    };
    if attempt < ATTEMPTS_ON_FREE {
        return false;
    }
    let removable = state::is_over(holder)
        || attempt >= ATTEMPTS_ON_FINISHED && !confirmed && holder.state <= states::REPLIED
        || match table::find_peer(key, holder) {
            Some(peer) => CONFIG.only().timeouts.has_expired(key.protocol, holder, peer, now),
            // Another CPU may be about to add it.
            None => tick::since(holder.created, now) >= tick::SECOND,
        };
    if removable {
        table::remove(key, holder);
    }
    removable
}
