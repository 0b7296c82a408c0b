//! The packets that a known flow cannot just forward: those that change its state, and about one a
//! second, which checks that its backend and next hop still hold.

use weir_abi::{
    Flow, Forwarding, Reason, flow_kind, protocol, side, state as states,
    tcp::{self, Event},
    tick,
    tunnel::kind,
};

use super::{
    moved,
    scratch::{Scratch, Sign},
    step::Step,
    tunnel::entry,
};
use crate::{
    clock,
    conntrack::{Connection, demote, ports, state, table, update},
    context::Hook,
    forward::{plan, source},
    maps::{self, Only, RUNTIME},
    packet::{Packet, shape},
    sys,
};

/// A UDP flow whose backend has been silent for so long may move, if that backend is failing.
const UNANSWERED: u32 = 3 * tick::SECOND;

#[inline(always)]
pub fn find(hook: &Hook, scratch: &mut Scratch) -> Step {
    let next = find_and_check(hook, scratch);
    let concerns_tunnel = hook.at_ingress()
        && next == Step::Classify
        && (scratch.passage.arrival != 0 || maps::may_be_tunnelled(&scratch.packet.key));
    if concerns_tunnel { Step::Enter } else { next }
}

#[inline(always)]
fn find_and_check(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, route, new_flow, passage, selection, .. } = scratch;
    (new_flow.follows_ended, new_flow.is_chosen, new_flow.has_moved) = (false, false, false);
    connection.start(packet, clock::now());
    route.forget();
    let mut found = connection.look_up(packet);
    if found.is_none() && packet.shape == shape::ICMP_ERROR && hook.is_loopback() {
        // The node tells itself of a dead next hop, since a direct flow has its address by then.
        packet.key.side = side::INGRESS;
        connection.start(packet, connection.now);
        found = connection.look_up_again(packet).filter(|entry| skips_stack(entry));
    }
    let Some(entry) = found else { return Step::Classify };
    if hook.at_ingress()
        && (connection.flow.forwarding() == Forwarding::IntoTunnel
            || passage.arrival == kind::CLAIM
            || passage.arrival == kind::REQUEST && !connection.flow.may_come_from_tunnel())
    {
        return Step::Follow;
    }
    if hook.at_ingress()
        && entry::is_of_later_connection(packet, &connection.flow, &mut selection.frontend)
    {
        table::retire(&packet.key, &connection.flow);
        return Step::Classify;
    }
    if is_on_another_port(hook, packet, &connection.flow) {
        if state::is_fresh(&connection.flow, RUNTIME.only().generation, connection.now) {
            // The flow takes the copy on another port.
            return Step::Drop;
        }
        entry.handshake = hook.skb.ifindex();
    }
    if connection.is_settled(packet) {
        state::track(entry, packet);
        Step::Forward
    } else {
        check_and_update(hook, scratch, entry)
    }
}

#[inline(always)]
fn skips_stack(flow: &Flow) -> bool {
    match flow.forwarding() {
        Forwarding::Stack
        | Forwarding::Hairpin
        | Forwarding::IntoTunnel
        | Forwarding::FromTunnel => false,
        Forwarding::Direct | Forwarding::RedirectToIngress => true,
    }
}

/// A moved socket still sends to its old backend. Once that has left a bridge, every port gets a copy.
#[inline(always)]
fn is_on_another_port(hook: &Hook, packet: &Packet, flow: &Flow) -> bool {
    !hook.at_ingress()
        && packet.key.protocol == protocol::UDP
        && flow.reply == 0
        && flow.handshake != 0
        && flow.handshake != hook.skb.ifindex()
}

#[inline(always)]
fn check_and_update(hook: &Hook, scratch: &mut Scratch, entry: &mut Flow) -> Step {
    let Scratch { packet, connection, route, selection, draft, observation, .. } = scratch;
    // Read first: a bump from here on is for the next packet to see.
    let generation = RUNTIME.only().generation;
    let fresh = state::is_checked(&connection.flow, generation, connection.now);
    // Nothing without ports, which is so easily forged, changes a flow or keeps it alive.
    let mut peer = None;
    if packet.has_transport_header() {
        peer = table::find_peer(&packet.key, &connection.flow);
        if peer.is_none() && connection.flow.state == states::CLOSED && !packet.opens() {
            // It only holds a port. The client's ports are another connection's by now.
            return scratch.fail(Reason::UnknownFlow);
        }
        if packet.opens()
            && packet.key.protocol != protocol::UDP
            && peer.as_ref().is_some_and(|peer| {
                tcp::is_retry(&connection.flow, peer, packet.segment.sequence, connection.now)
            })
        {
            return observe(scratch, Sign::Retry);
        }
        let ended = match &peer {
            Some(peer) => packet.opens() && update::has_ended(packet, connection, peer),
            // The other direction was evicted. A confirmed flow's is being replaced.
            None => !connection.flow.is_confirmed() || packet.opens(),
        };
        if ended && peer.is_some() && update::is_reusable(packet, &connection.flow) {
            scratch.new_flow.follows_ended = true;
            return Step::Classify;
        }
        if ended
            || !fresh && moved::must_move(hook, packet, &connection.flow, &mut selection.frontend)
        {
            table::retire(&packet.key, &connection.flow);
            return Step::Classify;
        }
    }

    if !fresh {
        if plan::is_outdated(packet, &connection.flow)
            && let Some(peer) = &peer
        {
            if connection.flow.state != states::OPENING && hook.at_ingress() {
                if demote::to_stack(&packet.key, &connection.flow, peer, draft) {
                    let demoted = connection.look_up_again(packet).is_some();
                    return if demoted { Step::Forward } else { Step::Classify };
                }
            } else if packet.opens() {
                table::remove(&packet.key, &connection.flow);
                return Step::Classify;
            }
        }
        if !route.renew(hook, packet, &mut connection.flow) {
            return scratch.fail(Reason::NoRoute);
        }
        if source::check_encryption(packet, &connection.flow).is_err() {
            return scratch.fail(Reason::Unencrypted);
        }
        if packet.has_transport_header() {
            update::refresh(entry, connection, generation);
        }
    }
    let Some(peer) = peer else {
        let is_told = packet.shape == shape::ICMP_ERROR && connection.flow.reply != 0;
        return observe(scratch, if is_told { Sign::Error } else { Sign::None });
    };
    // In the scratch, where the verifier does not follow each of its values through what comes next.
    observation.sign = if packet.segment.flags == tcp::flags::SYN {
        ignored_syn(packet, connection, peer)
    } else if fresh {
        Sign::None
    } else {
        silence(packet, connection, peer)
    };
    observation.acknowledged = peer.handshake;
    match update::advance(hook, packet, connection, entry, peer) {
        Event::Challenged if ports::is_borrowed(&packet.key, &connection.flow) => {
            // The client would answer with an RST, which would end the other connection.
            table::remove(&packet.key, &connection.flow);
            scratch.fail(Reason::PortInUse)
        }
        Event::Leftover if connection.flow.kind != flow_kind::FOREIGN => {
            scratch.fail(Reason::UnknownFlow)
        }
        _ => {
            observation.state = entry.state;
            let has_changed = observation.state != connection.flow.state;
            let sign = if has_changed { Sign::State } else { sys::read_once(&observation.sign) };
            observe(scratch, sign)
        }
    }
}

#[inline(always)]
fn observe(scratch: &mut Scratch, sign: Sign) -> Step {
    scratch.observation.sign = sign;
    let is_of_service = scratch.connection.flow.kind == flow_kind::SERVICE;
    if sign != Sign::None && is_of_service { Step::Observe } else { Step::Forward }
}

/// For a flow that cannot move. Its backend's silence is still worth telling.
#[inline(always)]
fn ignored_syn(packet: &Packet, connection: &Connection, reply: &Flow) -> Sign {
    let is_ignored =
        tcp::is_ignored(&connection.flow, reply, packet.segment.sequence, connection.now);
    if is_ignored { Sign::Retry } else { Sign::None }
}

/// Whether the packet is a request that follows others to which the backend has said nothing.
#[inline(always)]
fn silence(packet: &Packet, connection: &Connection, reply: &Flow) -> Sign {
    let (flow, now) = (&connection.flow, connection.now);
    let is_silent = || flow.state == states::OPENING || tick::since(reply.seen, now) > UNANSWERED;
    match packet.key.protocol {
        _ if flow.reply != 0 => Sign::None,
        protocol::UDP if flow.may_move() && is_silent() => Sign::Unanswered,
        // In the tunnel, the entry node sees to it.
        protocol::TCP
            if flow.forwarding() != Forwarding::FromTunnel && tcp::is_stalled(flow, reply, now) =>
        {
            Sign::Stalled
        }
        _ => Sign::None,
    }
}
