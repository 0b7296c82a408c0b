//! The packets that a known flow cannot just forward: those that change its state, and about one a
//! second, which checks that its backend and next hop still hold.

use weir_abi::{
    Flow, FlowKey, Forwarding, Frontend, Reason, flow_kind, protocol, side, state as states,
    tcp::Event, tunnel::kind,
};

use super::{scratch::Scratch, step::Step};
use crate::{
    clock,
    conntrack::{demote, ports, socket, state, table, update},
    context::Hook,
    forward::{plan, source},
    lb,
    maps::{self, Only, RUNTIME},
    packet::{Packet, shape},
    report,
};

#[inline(always)]
pub fn find(hook: &Hook, scratch: &mut Scratch) -> Step {
    let next = find_and_check(hook, scratch);
    let concerns_tunnel = hook.at_ingress()
        && next == Step::Classify
        && (scratch.passage.arrival != 0
            || maps::port_use(scratch.packet.key.destination_port).is_tunnelled());
    if concerns_tunnel { Step::Enter } else { next }
}

#[inline(always)]
fn find_and_check(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, route, new_flow, passage, selection, .. } = scratch;
    (new_flow.follows_ended, new_flow.is_chosen) = (false, false);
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
        && is_of_later_connection(packet, &connection.flow, &mut selection.frontend)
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

/// Whether the segment is of a connection that began at another node, after this flow had ended.
#[inline(always)]
fn is_of_later_connection(packet: &Packet, flow: &Flow, frontend: &mut Frontend) -> bool {
    flow.state >= states::CLOSED
        && flow.reply == 0
        && packet.key.protocol == protocol::TCP
        && packet.has_transport_header()
        && !packet.opens()
        && flow.is_beyond_its_end(&packet.segment)
        && maps::port_use(packet.key.destination_port).is_tunnelled()
        && lb::frontend::find_of_any_node(&packet.key, frontend)
        && frontend.balancing().tunnels()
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
    let Scratch { packet, connection, route, selection, draft, .. } = scratch;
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
        let ended = match &peer {
            Some(peer) => packet.opens() && update::has_ended(packet, connection, peer),
            // The other direction was evicted. A confirmed flow's is being replaced.
            None => !connection.flow.is_confirmed() || packet.opens(),
        };
        if ended && peer.is_some() && update::is_reusable(packet, &connection.flow) {
            scratch.new_flow.follows_ended = true;
            return Step::Classify;
        }
        if ended || !fresh && must_move(hook, packet, &connection.flow, &mut selection.frontend) {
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
    match peer.map(|peer| update::advance(hook, packet, connection, entry, peer)) {
        Some(Event::Challenged) if ports::is_borrowed(&packet.key, &connection.flow) => {
            // The client would answer with an RST, which would end the other connection.
            table::remove(&packet.key, &connection.flow);
            scratch.fail(Reason::PortInUse)
        }
        Some(Event::Leftover) if connection.flow.kind != flow_kind::FOREIGN => {
            scratch.fail(Reason::UnknownFlow)
        }
        _ => Step::Forward,
    }
}

/// Whether this is a UDP flow that has lost its frontend, backend or source address.
#[inline(never)]
pub(super) fn must_move(
    hook: &Hook,
    packet: &Packet,
    flow: &Flow,
    frontend: &mut Frontend,
) -> bool {
    let key = &packet.key;
    if key.protocol != protocol::UDP || flow.reply != 0 {
        return false;
    }
    let has_node_source = match flow.forwarding() {
        Forwarding::Hairpin
        | Forwarding::RedirectToIngress
        | Forwarding::IntoTunnel
        | Forwarding::FromTunnel => false,
        Forwarding::Stack | Forwarding::Direct => flow.to.source != key.source,
    };
    let moves = has_node_source && maps::local_address(&flow.to.source, key.family).is_none()
        || has_lost_backend(hook, key, flow, frontend);
    if moves {
        report::count(Reason::FlowMoved);
    }
    moves
}

#[inline(always)]
fn has_lost_backend(hook: &Hook, key: &FlowKey, flow: &Flow, frontend: &mut Frontend) -> bool {
    let translated = if hook.at_ingress() { None } else { socket::of_packet(hook.skb, key) };
    let found = match translated {
        Some(last) => lb::frontend::find_at(&last.frontend, last.frontend_port, key, frontend),
        None if hook.at_ingress() && flow.forwarding() == Forwarding::FromTunnel => {
            lb::frontend::find_of_any_node(key, frontend)
        }
        None if flow.kind == flow_kind::SERVICE => lb::frontend::find(key, frontend),
        None => return false,
    };
    if found {
        !lb::still_serves(frontend, &flow.to.destination, flow.to.destination_port)
    } else {
        flow.kind == flow_kind::SERVICE
    }
}
