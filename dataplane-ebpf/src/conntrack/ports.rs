//! SNAT port allocation. Storing a flow's reply entry is what takes the port.

use weir_abi::{Flow, FlowKey, Reason, device_role, protocol, side, state, tcp, tick};

use super::{foreign, table};
use crate::{
    context::{Hook, Skb},
    maps::{self, CONFIG, DEVICES, Lookup, Only},
    report,
    sys::{self, ALREADY_EXISTS, Step},
};

/// At random, so a backend with 95% of its ports taken refuses one new flow in 150,000.
const ATTEMPTS: u32 = 256;
/// A finished flow's port may yet get a late packet, so free ports come first.
const ATTEMPTS_ON_FREE: u32 = 8;
/// After these, any unprivileged port will do, unless the operator has chosen the range.
const ATTEMPTS_IN_RANGE: u32 = 24;
/// After these, a handshake that has stalled is evicted: it is most likely a flood's.
const ATTEMPTS_ON_FINISHED: u32 = 64;
const FIRST_UNPRIVILEGED: u32 = 1024;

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
    /// The SYN's; zero for none.
    pub timestamp: u32,
    /// In `weir_evictable`, of the flow that was evicted for this one.
    pub vacated_slot: u32,
    /// The source port before the search.
    pub(super) wished_port: u16,
    pub(super) reply_side: u8,
    outcome: Outcome,
}

#[repr(u8)]
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Taken,
    InUse,
    NoRoom,
}

struct Search<'a> {
    hook: &'a Hook<'a>,
    draft: &'a mut Draft,
    /// Whether the first attempt is for the client's port.
    port: SourcePort,
}

/// Sets the draft's source port, and stores its reply entry.
#[inline(always)]
pub fn allocate(hook: &Hook, draft: &mut Draft, port: SourcePort) -> Result<(), Reason> {
    let attempts = if port == SourcePort::Own { 1 } else { ATTEMPTS };
    sys::repeat(attempts, &mut Search { hook, draft, port }, attempt_port);
    match draft.outcome {
        Outcome::Taken => {
            if port == SourcePort::Preferred && draft.translated.source_port != draft.wished_port {
                report::count(Reason::FlowRenumbered);
            }
            Ok(())
        }
        Outcome::InUse => Err(Reason::PortsExhausted),
        Outcome::NoRoom => Err(Reason::FlowNotStored),
    }
}

extern "C" fn attempt_port(attempt: u32, search: &mut Search) -> Step {
    let (draft, wished) = (&mut *search.draft, attempt == 0 && search.port != SourcePort::Any);
    draft.translated.source_port = if wished { draft.wished_port } else { random_port(attempt) };
    let free = search.port == SourcePort::Own || !is_in_foreign_use(search.hook, draft, wished);
    draft.outcome = Outcome::InUse;
    if free && make_room(draft, if wished { ATTEMPTS_ON_FREE } else { attempt }) {
        set_nat(&mut draft.reply, &draft.reply_key, &draft.untranslated_reply);
        draft.outcome = match table::insert(&draft.reply_key, &draft.reply) {
            0 => Outcome::Taken,
            ALREADY_EXISTS => Outcome::InUse,
            _ => Outcome::NoRoom,
        };
    }
    if draft.outcome == Outcome::InUse { Step::Continue } else { Step::Break }
}

#[inline(always)]
fn random_port(attempt: u32) -> u16 {
    let config = CONFIG.only();
    let (first, count) = if attempt >= ATTEMPTS_IN_RANGE && config.snat_spills() {
        (FIRST_UNPRIVILEGED, (1 << 16) - FIRST_UNPRIVILEGED)
    } else {
        (config.snat_first_port.into(), config.snat_port_count.into())
    };
    (first + sys::random_below(count)) as u16
}

/// Whether the translated tuple belongs to a NodePort, or to a flow that went straight to the
/// backend. A connection may be idle for longer than its note lasts, but its socket tells.
#[inline(never)]
fn is_in_foreign_use(hook: &Hook, draft: &mut Draft, wished: bool) -> bool {
    let (to, reply_side) = (&mut draft.translated, draft.reply_side);
    to.side = side::opposite(reply_side);
    if foreign::is_noted(to.digest()) || !wished && maps::port_use(to.source_port).node_port != 0 {
        return true;
    }
    let netns = if hook.at_ingress() && reply_side == side::EGRESS {
        let pod = DEVICES.find(&hook.skb.ifindex()).filter(|it| it.role == device_role::POD_LINK);
        // A pod's UDP socket is the client itself.
        match pod.filter(|pod| pod.peer_netns >= 0 && to.protocol == protocol::TCP) {
            Some(pod) => pod.peer_netns,
            None => return false,
        }
    } else if wished || CONFIG.only().is_snat_port(to.source_port) {
        // In that range the node's own flows have null bindings.
        return false;
    } else {
        Skb::THIS_NETNS
    };
    draft.reply_key = to.reversed(reply_side);
    hook.skb.has_receiver(netns, &draft.reply_key)
}

#[inline(never)]
pub(super) fn set_nat(flow: &mut Flow, key: &FlowKey, to: &FlowKey) {
    flow.set_nat(key, to);
}

/// Sets the reply key, and removes the flow that holds it, if that may be removed by now.
#[inline(never)]
fn make_room(draft: &mut Draft, attempt: u32) -> bool {
    draft.reply_key = draft.translated.reversed(draft.reply_side);
    let (key, now) = (&draft.reply_key, draft.reply.created);
    let Some(holder) = table::find(key) else { return true };
    if attempt < ATTEMPTS_ON_FREE {
        return false;
    }
    // A late answer to a datagram would reach the new client, who rejects one to a SYN.
    let stalled = attempt >= ATTEMPTS_ON_FINISHED
        && key.protocol != protocol::UDP
        && holder.state <= state::REPLIED
        && tick::since(holder.created, now) >= tick::SECOND;
    let removable = if tcp::is_over(holder, now) {
        key.protocol != protocol::TCP
            || !tcp::may_be_in_time_wait(holder, now)
            || tcp::time_wait_accepts(holder, draft.reply.handshake, draft.timestamp)
    } else {
        stalled || is_abandoned(key, holder, now)
    };
    if removable {
        if stalled {
            report::count(Reason::EvictedUnanswered);
        }
        table::remove(key, holder);
    }
    removable
}

#[inline(always)]
fn is_abandoned(key: &FlowKey, holder: &Flow, now: u32) -> bool {
    let timeouts = &CONFIG.only().timeouts;
    !timeouts.keeps_alive(key.protocol, holder, now)
        && table::find_peer(key, holder)
            .is_none_or(|peer| !timeouts.keeps_alive(key.protocol, peer, now))
}

/// Whether this reply entry's port is outside the range that weir keeps clear. An idle connection
/// that netfilter masquerades may then have it too, which only the backend can tell.
#[inline(always)]
pub fn is_borrowed(key: &FlowKey, reply: &Flow) -> bool {
    key.destination != reply.to.destination && !CONFIG.only().is_snat_port(key.destination_port)
}
