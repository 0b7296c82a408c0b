//! The part of the backend's node: it checks what the entry node chose, and follows the flow.

use weir_abi::{
    Backend, Flow, Forwarding, Reason,
    health::Failure,
    protocol, tick,
    tunnel::{EntryNode, Header, flag, kind},
};

use super::{
    super::{
        scratch::{Exit, Scratch},
        step::Step,
    },
    mouth,
};
use crate::{
    conntrack::{Connection, table, update},
    context::{Bypass, Hook},
    forward,
    hooks::entering,
    lb::{self, Selection},
    maps::{self, Only, RUNTIME},
    nat::mss,
    packet::{Packet, shape},
    tunnel::{self, envelope},
};

/// For so long after it was last in step with the cluster, a node is about to learn what it lacks.
const IN_STEP: u32 = 3 * tick::SECOND;
/// A client that has acknowledged nothing for so long may have lost its entry node.
const SILENCE: u32 = 2 * tick::SECOND;

#[inline(always)]
pub fn accept(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, envelope, selection, new_flow, .. } = scratch;
    let (key, header, Selection { frontend, backend }) =
        (&packet.key, &envelope.header, &mut *selection);
    if packet.shape == shape::LATER_FRAGMENT {
        return scratch.fail_untracked(0, Reason::OrphanFragment);
    }
    if !packet.opens() || !header.has(flag::OPENS) {
        return send_back(hook, scratch, kind::UNCLAIMED);
    }
    let (address, port) = (envelope.destination, u16::from_be(header.port));
    *backend = Backend { address, port, local: 1, ..Backend::default() };
    // The node would take a packet from its own address for a forged one.
    let can_serve = entering::is_open(key)
        && forward::tunnel::is_usable(key.family)
        && maps::local_address(&key.source, key.family).is_none();
    let is_known = lb::frontend::find_of_any_node(key, frontend);
    let service = if is_known { frontend.service } else { 0 };
    if is_known && !lb::admits(key, frontend) {
        return scratch.fail_untracked(service, Reason::SourceRange);
    }
    if !is_known || frontend.has_endpoints == 0 {
        // The client's next try keeps its address, which a refusal would cost it.
        if can_serve && tick::since(RUNTIME.only().synced, connection.now) <= IN_STEP {
            return scratch.fail_untracked(service, Reason::Unclaimed);
        }
    } else if can_serve
        && frontend.balancing().tunnels()
        && lb::still_serves(frontend, &backend.address, port)
    {
        // Only this node sees the errors that a datagram draws.
        let is_udp = key.protocol == protocol::UDP;
        if is_udp && header.has(flag::MAY_MOVE) && selection.is_avoided(key) {
            return refuse(hook, scratch, Some(Failure::Refuses));
        }
        (new_flow.is_chosen, new_flow.from_socket) = (true, false);
        return Step::Balance;
    }
    refuse(hook, scratch, None)
}

/// Has the entry node choose again.
#[inline(always)]
pub fn refuse(hook: &Hook, scratch: &mut Scratch, failure: Option<Failure>) -> Step {
    scratch.envelope.header.state = failure.map_or(0, |failure| failure as u8);
    send_back(hook, scratch, kind::REFUSED)
}

#[inline(never)]
fn send_back(hook: &Hook, scratch: &mut Scratch, kind: u8) -> Step {
    let Scratch { packet, connection, envelope, .. } = scratch;
    envelope.turn_back(kind);
    match envelope::wrap(hook, packet, connection.digest, envelope) {
        Some(()) => mouth::bounce(hook),
        None => scratch.fail_untracked(0, Reason::RewriteFailed),
    }
}

#[inline(always)]
pub fn attend(hook: &Hook, scratch: &mut Scratch) -> Step {
    scratch.passage.exit = Exit::Stack;
    if hook.at_ingress() { attend_request(hook, scratch) } else { attend_reply(hook, scratch) }
}

#[inline(always)]
fn attend_request(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, envelope, passage, .. } = scratch;
    let (header, is_whole) = (&mut envelope.header, packet.shape == shape::WHOLE);
    let is_wrapped = passage.arrival == kind::REQUEST && packet.has_transport_header();
    let mut node = EntryNode::default();
    if is_wrapped {
        (node.address, node.mtu) = (envelope.source, u16::from_be(header.mtu).into());
        node.returns = header.has(flag::RETURNS).into();
    } else if passage.arrival != 0 || !is_whole {
        // A fragment that had to wait for its first has lost its envelope.
        return Step::Forward;
    }
    let Some(request) = table::find(&packet.key).filter(|it| it.may_come_from_tunnel()) else {
        return Step::Forward;
    };
    if let Some(reply) = table::find_peer(&packet.key, &connection.flow) {
        update::follow_entry_node(request, reply, &node);
    }
    if !is_wrapped {
        return Step::Forward;
    }
    connection.flow.set_forwarding(Forwarding::FromTunnel);
    if node.returns != 0 {
        mss::clamp(hook, packet, node.mtu);
    }
    let is_proven =
        !connection.opened && (packet.key.protocol == protocol::UDP || request.is_confirmed());
    if is_proven && !header.has(flag::TRACKED) {
        (header.state, header.port) = (request.state, request.to.destination_port.to_be());
        envelope.destination = request.to.destination;
        if claim(hook, scratch).is_none() {
            return scratch.fail(Reason::RewriteFailed);
        }
    }
    Step::Forward
}

/// A program cannot make a packet, so the claim is a copy of the request.
#[inline(always)]
fn claim(hook: &Hook, Scratch { packet, connection, envelope, .. }: &mut Scratch) -> Option<()> {
    envelope.turn_back(kind::CLAIM);
    envelope::wrap(hook, packet, connection.digest, envelope)?;
    // Without it, the flow's next packet asks again.
    let _ = hook.skb.receive_copy();
    envelope::unwrap(hook, packet.key.family)
}

#[inline(always)]
fn attend_reply(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, envelope, passage, route, .. } = scratch;
    let node = EntryNode::from(connection.flow.next_hop);
    let (mtu, returns) = (node.mtu, node.returns != 0);
    envelope.destination = node.address;
    mss::clamp(hook, packet, mtu);
    if !returns {
        return Step::Forward;
    }
    passage.exit = if is_unacknowledged(packet, connection) { Exit::Both } else { Exit::Tunnel };
    let (here, hop) = (hook.skb.ifindex(), &mut connection.flow.next_hop);
    match forward::tunnel::find_way(hook.skb, here, &packet.key, &envelope.destination, hop, route)
    {
        Ok(source) => envelope.source = *source,
        Err(reason) => return scratch.fail(reason),
    }
    let node = tunnel::settings().node.to_be();
    envelope.header = Header { kind: kind::RETURN, node, ..Header::default() };
    mouth::check_length(hook, scratch).unwrap_or(Step::Forward)
}

/// Only a client's packet can show a new entry node, and a client that gets nothing sends nothing. So
/// about once a second, a segment for a silent client is also sent straight to it.
#[inline(always)]
fn is_unacknowledged(packet: &Packet, connection: &Connection) -> bool {
    let idle = |entry: &Flow| tick::since(entry.seen, connection.now);
    packet.key.protocol == protocol::TCP
        && packet.shape == shape::WHOLE
        && idle(&connection.flow) >= tick::SECOND
        && table::find_peer(&packet.key, &connection.flow).is_some_and(|it| idle(it) >= SILENCE)
}

#[inline(always)]
pub fn deliver(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, passage, route, .. } = scratch;
    if hook.at_ingress() {
        scratch.outcome = forward::tunnel::to_stack(hook, packet, &mut connection.flow, route);
        return Step::Conclude;
    }
    hook.skb.set_bypass(Bypass::Egress);
    match passage.exit {
        Exit::Usual | Exit::Stack => {
            scratch.outcome = Reason::Stack;
            Step::Conclude
        }
        Exit::Tunnel => Step::Wrap,
        Exit::Both => {
            // The bypass keeps the copy out of the scratch. Its loss would be no worse than no copy.
            let _ = hook.skb.send_copy();
            Step::Wrap
        }
    }
}
