//! The entry node's part: it finds the node that has a flow's backend, and sends the packets there.

use weir_abi::{
    Backend, Flow, Forwarding, Frontend, Load, Reason, digest, flow_kind,
    health::Failure,
    policy::Client,
    protocol,
    rendezvous::Field,
    side, state as states,
    tunnel::{flag, kind},
};

use super::{
    super::{
        moved,
        scratch::{Errand, Scratch},
        step::Step,
    },
    mouth,
};
use crate::{
    allowance, clock,
    conntrack::{Connection, create, foreign, stall, state, table, update},
    context::{Hook, Skb},
    forward,
    hooks::entering::{self, Way},
    lb::{
        self, Selection,
        health::{self, Handshake},
        load, timing,
    },
    maps::{self, CONFIG, Only, RUNTIME},
    packet::{Packet, frame::Frame, shape, tcp_flags},
    report, sys,
    tunnel::{self, notes},
};

/// How many backends' nodes are asked for a segment's flow, and for a datagram's.
const MOST_ASKED: u8 = 16;
const MOST_ASKED_FOR_DATAGRAM: u8 = 8;
/// How many more backends a refused flow is offered to, before it is masqueraded.
const MOST_OFFERS: u8 = 3;
/// How many backends are passed over in one step, for being here or out of the tunnel's reach.
const MOST_SKIPPED: u32 = 64;

/// For a new flow that has its backend.
#[inline(never)]
pub fn way(hook: &Hook, scratch: &Scratch, client: Client) -> Way {
    let (key, arrival) = (&scratch.packet.key, scratch.passage.arrival);
    if arrival == kind::REQUEST {
        return Way::Here;
    }
    if client != Client::Outside || !mouth::is_from_uplink(hook) {
        return Way::Usual;
    }
    let was_refused_by_all =
        arrival == kind::REFUSED && !scratch.new_flow.is_chosen && !scratch.new_flow.has_moved;
    match entering::way_to(&scratch.selection.backend, key) {
        Way::Here if entering::is_open(key) => Way::Here,
        Way::Tunnel if entering::is_open(key) && !was_refused_by_all => Way::Tunnel,
        _ => {
            report::count(Reason::TunnelUnavailable);
            Way::Usual
        }
    }
}

/// Whether the segment is of a connection that began at another node, after this flow had ended.
#[inline(always)]
pub fn is_of_later_connection(packet: &Packet, flow: &Flow, frontend: &mut Frontend) -> bool {
    flow.state >= states::CLOSED
        && flow.reply == 0
        && packet.key.protocol == protocol::TCP
        && packet.has_transport_header()
        && !packet.opens()
        && flow.is_beyond_its_end(&packet.segment)
        && maps::may_be_tunnelled(&packet.key)
        && lb::frontend::find_of_any_node(&packet.key, frontend)
        && frontend.balancing().tunnels()
}

#[inline(always)]
pub fn follow(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, passage, envelope, selection, .. } = scratch;
    let (key, flow, header) = (&packet.key, &connection.flow, &mut envelope.header);
    if passage.arrival == kind::REQUEST {
        // This node was the flow's entry node, and the new one has chosen a backend here.
        if header.has(flag::OPENS) && packet.opens() && flow.reply == 0 {
            table::remove(key, flow);
        }
        return Step::Accept;
    }
    if passage.arrival == kind::CLAIM {
        if flow.forwarding() != Forwarding::IntoTunnel {
        } else if header.state > states::ESTABLISHED {
            end(packet, flow, header.state.max(states::CLOSED));
        } else if flow.awaits_claim()
            && let Some(entry) = table::find(key)
        {
            entry.state = claimed_state(header.state);
            entry.set_awaits_claim(false);
            note_claim(packet, connection);
        }
        return Step::Drop;
    }

    let is_fresh = state::is_checked(flow, RUNTIME.only().generation, connection.now);
    let has_ended = packet.opens()
        && if key.protocol == protocol::UDP {
            !is_fresh && has_lost_its_way(hook, packet, connection, &mut selection.frontend)
        } else if flow.awaits_claim() {
            packet.segment.sequence != flow.last_sequence() || entering::is_dead_end(key, flow)
        } else {
            // This node may have missed the last connection's end.
            !is_fresh || flow.state != states::ESTABLISHED
        };
    let is_disowned = passage.arrival != 0 && (header.has(flag::TRACKED) || flow.awaits_claim());
    if has_ended || is_disowned {
        end(packet, flow, states::RESET);
        table::remove_entry(key);
        notes::forget(connection.digest);
        return Step::Enter;
    }
    // Taking a stray for the end costs little: the flow's next packets keep the entry, or find it again.
    if packet.segment.flags & tcp_flags::RST != 0 {
        end(packet, flow, states::RESET);
    } else if packet.segment.flags & tcp_flags::FIN != 0 {
        end(packet, flow, states::CLOSED);
    }
    (header.tries, header.floor) = (0, 0);
    if !is_fresh {
        if is_repeated(packet, flow) && stall::note(key, flow, flow.last_sequence(), connection.now)
        {
            end(packet, flow, states::RESET);
            return scratch.fail(Reason::BackendGone);
        }
        passage.errand = Errand::Renew;
        return Step::Dispatch;
    }
    envelope.address_to_backend(flow, entering::flags_of_stored(packet, flow));
    Step::Wrap
}

/// Whether this segment's data was in the last that was checked too, a second or more ago.
#[inline(always)]
fn is_repeated(packet: &Packet, flow: &Flow) -> bool {
    packet.key.protocol == protocol::TCP
        && packet.has_transport_header()
        && packet.segment.end != packet.segment.sequence
        && packet.segment.sequence == flow.last_sequence()
}

/// For a UDP flow. A Service that has left the tunnel has no nodes that answer, but keeps its flows.
#[inline(always)]
fn has_lost_its_way(
    hook: &Hook,
    packet: &Packet,
    connection: &Connection,
    frontend: &mut Frontend,
) -> bool {
    let (flow, family) = (&connection.flow, packet.key.family);
    !CONFIG.only().timeouts.keeps_alive(protocol::UDP, flow, connection.now)
        || moved::must_move(hook, packet, flow, frontend)
        || flow.state == states::OPENING && health::bars_flow(&packet.key, flow)
        || frontend.balancing().tunnels()
            && !(forward::tunnel::is_usable(family) && tunnel::reaches(flow.backend_node(), family))
}

#[inline(never)]
fn end(packet: &Packet, flow: &Flow, state: u8) {
    if let Some(entry) = table::find(&packet.key) {
        if Load::counts(entry.state) {
            load::remove_flow(&packet.key, flow);
        }
        entry.state = state;
    }
    sys::clear_return_register();
}

#[inline(always)]
fn claimed_state(state: u8) -> u8 {
    match state {
        states::OPENING => states::OPENING,
        states::HALF_CLOSED => states::CLOSED,
        _ => states::ESTABLISHED,
    }
}

/// A claim is all that an entry node hears of a handshake.
#[inline(always)]
fn note_claim(packet: &Packet, connection: &Connection) {
    if packet.key.protocol != protocol::UDP {
        health::note_answer(&packet.key, &connection.flow);
        timing::note_answer(&packet.key, &connection.flow);
        health::note_completion(connection.digest, &packet.key.source);
    }
}

/// For a first packet that has come back, since its backend has failed.
#[inline(always)]
fn note_refusal(scratch: &mut Scratch) {
    let Scratch { packet, connection, envelope, selection, .. } = scratch;
    create::begin(packet, connection, flow_kind::SERVICE);
    let (flow, header) = (&mut connection.flow, &envelope.header);
    (flow.to.destination, flow.to.destination_port) = (envelope.source, u16::from_be(header.port));
    flow.service = selection.frontend.service;
    flow.set_marks(true, selection.frontend.key.is_range());
    let handshake = Handshake::new(connection.digest, packet.segment.sequence);
    health::note_failure(&packet.key, flow, Failure::from_number(header.state), handshake);
}

#[inline(always)]
pub fn enter(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, passage, envelope, selection, new_flow, .. } = scratch;
    let (key, frontend, arrival) = (&packet.key, &mut selection.frontend, passage.arrival);
    new_flow.from_socket = false;
    match arrival {
        kind::REQUEST => return Step::Accept,
        kind::CLAIM => return take_claim(scratch),
        0 if !mouth::is_from_uplink(hook) => return Step::Classify,
        0 => {
            (envelope.header.tries, envelope.header.floor) = (0, 0);
            if entering::repeat(packet, connection) {
                passage.errand = Errand::Repeat;
                return Step::Dispatch;
            }
        }
        _ => notes::forget(connection.digest),
    }

    let is_found = entering::is_open(key) && lb::frontend::find(key, frontend);
    let tunnels = is_found
        && frontend.balancing().tunnels()
        && lb::client::of_packet(hook, key) == Client::Outside;
    if packet.opens() {
        if tunnels && arrival == kind::REFUSED && envelope.header.state != 0 {
            note_refusal(scratch);
            let header = &mut scratch.envelope.header;
            header.tries += 1;
            // After that many, it is masqueraded.
            scratch.new_flow.has_moved = header.tries <= MOST_OFFERS;
            return Step::Classify;
        }
        let is_sought = tunnels
            && (arrival == kind::REFUSED
                || entering::is_offered_first(packet, frontend, connection.now))
            && lb::admits(key, frontend);
        return if is_sought { Step::Seek } else { Step::Classify };
    }
    let service = if is_found { frontend.service } else { 0 };
    match (arrival, tunnels) {
        (0, false) => Step::Classify,
        (0, true) if packet.shape == shape::LATER_FRAGMENT => Step::Classify,
        (0, true) if belongs_to_stack(hook, packet, connection.digest) => Step::Classify,
        (_, true) if lb::admits(key, frontend) => Step::Seek,
        (_, true) => scratch.fail_untracked(service, Reason::SourceRange),
        (_, false) => scratch.fail_untracked(service, Reason::Unclaimed),
    }
}

/// Whether the connection ends on this node, or its replies have left by it untranslated.
#[inline(never)]
fn belongs_to_stack(hook: &Hook, packet: &Packet, digest: u64) -> bool {
    foreign::is_noted(digest::of_reply(digest))
        || packet.key.protocol == protocol::TCP
            && hook.skb.has_receiver(Skb::THIS_NETNS, &packet.key)
}

#[inline(always)]
fn take_claim(scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, passage, envelope, selection, .. } = scratch;
    let (header, Selection { frontend, backend }) = (&envelope.header, selection);
    if header.state >= states::CLOSED {
        return Step::Drop;
    }
    create::begin(packet, connection, flow_kind::SERVICE);
    *backend =
        Backend { address: envelope.source, port: u16::from_be(header.port), ..Backend::default() };
    backend.set_node(u32::from_be(header.node));
    let flow = &mut connection.flow;
    flow.state = claimed_state(header.state);
    if lb::frontend::find(&packet.key, frontend) {
        flow.set_marks(header.has(flag::MAY_MOVE), frontend.key.is_range());
        flow.service = frontend.service;
        lb::confirm_choice(&packet.key, frontend, backend);
    }
    flow.send_into_tunnel(backend, header.has(flag::RETURNS));
    note_claim(packet, connection);
    passage.errand = Errand::Store;
    Step::Dispatch
}

struct Search<'a> {
    scratch: &'a mut Scratch,
    hash: u64,
    is_found: bool,
}

#[inline(always)]
pub fn seek(_: &Hook, scratch: &mut Scratch) -> Step {
    let (was_refused, opens) = (scratch.passage.arrival == kind::REFUSED, scratch.packet.opens());
    let most = match (was_refused, opens) {
        (true, _) => MOST_OFFERS,
        (false, true) => MOST_ASKED_FOR_DATAGRAM,
        (false, false) => MOST_ASKED,
    };
    let tries = scratch.envelope.header.tries;
    let hash = lb::hash(&scratch.packet.key, &scratch.selection.frontend);
    let mut search = Search { scratch, hash, is_found: false };
    // A segment's first try is its only way to a backend, and no detour.
    if tries < most && (tries == 0 && !opens || allowance::take_seek()) {
        sys::repeat(MOST_SKIPPED, &mut search, next_backend);
    }
    let Search { scratch, is_found, .. } = search;
    let Scratch { packet, connection, passage, envelope, selection, new_flow, .. } = scratch;
    if !is_found {
        (envelope.header.tries, envelope.header.floor) = (0, 0);
        let service = selection.frontend.service;
        return if opens {
            Step::Classify
        } else {
            scratch.fail_untracked(service, Reason::Unclaimed)
        };
    }
    envelope.header.tries = tries + 1;
    if was_refused {
        new_flow.is_chosen = true;
        return Step::Balance;
    }
    report::count(Reason::FlowSought);
    create::begin(packet, connection, flow_kind::SERVICE);
    entering::aim(&mut connection.flow, &selection.frontend, &selection.backend);
    passage.errand = Errand::Ask;
    Step::Dispatch
}

extern "C" fn next_backend(_: u32, search: &mut Search) -> sys::Step {
    let Scratch { packet, passage, envelope, selection, .. } = &mut *search.scratch;
    let was_refused = passage.arrival == kind::REFUSED;
    let field = if was_refused { Field::Active } else { Field::All };
    let mut floor = u32::from_be(envelope.header.floor);
    if lb::next_by_rank(&packet.key, search.hash, field, &mut floor, selection).is_none() {
        return sys::Step::Break;
    }
    envelope.header.floor = floor.to_be();
    let backend = &selection.backend;
    let has_refused = was_refused
        && backend.address == envelope.source
        && backend.port.to_be() == envelope.header.port;
    search.is_found = match entering::way_to(backend, &packet.key) {
        Way::Tunnel => !has_refused,
        Way::Here => was_refused,
        Way::Usual => false,
    };
    if search.is_found { sys::Step::Break } else { sys::Step::Continue }
}

#[inline(always)]
pub fn dispatch(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, passage, envelope, route, .. } = scratch;
    // Read first: a bump from here on is for the next packet to see.
    let (generation, errand) = (RUNTIME.only().generation, passage.errand);
    let (flow, arrival) = (&mut connection.flow, hook.skb.ifindex());
    let (end, hop) = (&flow.to.destination, &mut flow.next_hop);
    match forward::tunnel::find_way(hook.skb, arrival, &packet.key, end, hop, route) {
        Ok(source) => flow.to.source = *source,
        Err(_) if errand == Errand::Store => return Step::Drop,
        Err(reason) => return scratch.fail(reason),
    }
    if let Some(frame) = hook.skb.header::<6>(0) {
        flow.next_hop.set_arrival_suffix(frame.get::<u16, 4>());
    }
    let flags = match errand {
        Errand::Open => {
            notes::note(packet, connection.digest, flow);
            connection.opened = true;
            // No hash would find this choice again. With no room, the note has to do.
            if flow.awaits_claim() {
                flow.set_last_sequence(packet.segment.sequence);
                create::store_alone(packet, connection);
            }
            flag::OPENS
        }
        Errand::Repeat => entering::opening_flag(packet),
        Errand::Ask => 0,
        Errand::Store => {
            if create::store_alone(packet, connection) {
                report::count(Reason::FlowClaimed);
            }
            return Step::Drop;
        }
        Errand::Renew => {
            // Nothing without ports, which is so easily forged, keeps a flow alive.
            if packet.has_transport_header()
                && let Some(entry) = table::find(&packet.key)
                && entry.forwarding() == Forwarding::IntoTunnel
            {
                entry.to.source = flow.to.source;
                if !entry.awaits_claim() {
                    entry.set_last_sequence(packet.segment.sequence);
                }
                update::refresh(entry, connection, generation);
            }
            entering::flags_of_stored(packet, &connection.flow)
        }
    };
    envelope.address_to_backend(&connection.flow, flags);
    Step::Wrap
}

/// Sends a reply on to its client.
#[inline(always)]
pub fn send_back(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, route, stack_tuple: request, .. } = scratch;
    connection.start(packet, clock::now());
    create::begin(packet, connection, flow_kind::SERVICE);
    let flow = &mut connection.flow;
    flow.reply = 1;
    if report::is_tracing() {
        *request = packet.key.reversed(side::INGRESS);
        flow.service = table::find(request).map_or(0, |entry| entry.service);
    }
    scratch.outcome = forward::tunnel::to_client(hook, packet, flow, route);
    Step::Conclude
}
