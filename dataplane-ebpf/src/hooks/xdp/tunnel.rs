//! Wraps the packets that need no search: first packets, those that follow them, and the steady ones
//! of flows that have an entry.

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_ABORTED, XDP_PASS},
        xdp_md,
    },
    btf_maps::PerCpuArray,
    macros::btf_map,
    programs::XdpContext,
};
use weir_abi::{Forwarding, Reason, flow_kind, policy::Client, reach, side, tunnel::Envelope};

use super::exit;
use crate::{
    clock,
    conntrack::{Connection, create, state},
    forward::{self, link, route::Route},
    hooks::entering::{self, Way},
    lb::{self, Selection},
    maps::{DEVICES, Lookup, Only, RUNTIME},
    packet::{self, ETHERNET_LENGTH, Packet, frame::Frame},
    parse, report, sys,
    tunnel::{
        envelope::{self, Wrapped},
        notes,
    },
};

#[btf_map(name = "tunnel_work")]
static SCRATCH: PerCpuArray<Scratch, 1> = PerCpuArray::new();

#[repr(C)]
struct Scratch {
    packet: Packet,
    connection: Connection,
    selection: Selection,
    route: Route,
    envelope: Envelope,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn weir_xdp_tunnel(context: *mut xdp_md) -> u32 {
    let frame = XdpContext::new(context);
    SCRATCH.find(&0).and_then(|scratch| wrap(&frame, scratch)).unwrap_or(XDP_PASS)
}

#[inline(always)]
fn wrap(frame: &XdpContext, scratch: &mut Scratch) -> Option<u32> {
    let Scratch { packet, connection, .. } = scratch;
    let ethernet = frame.header::<ETHERNET_LENGTH>(0)?;
    let (suffix, family) =
        (ethernet.get::<u16, 4>(), packet::family_of(ethernet.get::<u16, 12>())?);
    parse::plain(frame, ETHERNET_LENGTH, family, side::INGRESS, packet)?;
    (packet.end as usize <= sys::opaque(frame.data_end() - frame.data())).then_some(())?;
    connection.start(packet, clock::now());
    let flags = if connection.look_up(packet).is_some() {
        let flow = &connection.flow;
        let is_settled = flow.forwarding() == Forwarding::IntoTunnel
            && flow.next_hop.arrival_suffix() == suffix
            && state::is_steady(flow, packet)
            && state::is_fresh(flow, RUNTIME.only().generation, connection.now);
        is_settled.then_some(entering::flags_of_stored(packet, flow))?
    } else {
        route_untracked(frame, suffix, scratch)
            .then_some(entering::opening_flag(&scratch.packet))?
    };

    let Scratch { packet, connection, envelope, selection, .. } = scratch;
    let (flow, hop) = (&connection.flow, &connection.flow.next_hop);
    (hop.reach == reach::XDP && packet.end - ETHERNET_LENGTH as u32 <= hop.mtu).then_some(())?;
    (envelope.header.tries, envelope.header.floor) = (0, 0);
    envelope.address_to_backend(flow, flags);
    match envelope::wrap_frame(frame, packet, connection.digest, envelope) {
        Wrapped::Untouched => return None,
        Wrapped::Yes if link::write_addresses(frame, hop).is_some() => {}
        Wrapped::Yes | Wrapped::Spoilt => return Some(XDP_ABORTED),
    }
    if connection.opened {
        notes::note(packet, connection.digest, flow);
        selection.note_opening(&packet.key);
    }
    report::count(Reason::Encapsulated);
    if report::is_tracing() {
        exit::trace(frame, packet, flow, Reason::Encapsulated, connection.opened);
    }
    Some(exit::send(frame, hop.ifindex))
}

#[inline(always)]
fn route_untracked(frame: &XdpContext, suffix: u16, scratch: &mut Scratch) -> bool {
    let Scratch { packet, connection, selection, route, .. } = scratch;
    let (key, arrival) = (&packet.key, frame.ingress_ifindex() as u32);
    // Another host's frame, on a bridge or a promiscuous link, is for tc to judge.
    if DEVICES.find(&arrival).is_none_or(|device| device.link_address[4..] != suffix.to_ne_bytes())
    {
        return false;
    }
    if !entering::repeat(packet, connection) {
        if !packet.opens() || !choose(packet, arrival, connection.now, selection) {
            return false;
        }
        create::begin(packet, connection, flow_kind::SERVICE);
        let may_move = lb::may_move(packet, connection.digest, Client::Outside, selection);
        connection.flow.set_marks(may_move, selection.frontend.key.is_range());
        entering::aim(&mut connection.flow, &selection.frontend, &selection.backend);
        connection.opened = true;
    }
    let flow = &mut connection.flow;
    let (end, hop) = (&flow.to.destination, &mut flow.next_hop);
    let source = forward::tunnel::find_way(frame, arrival, key, end, hop, route);
    source.map(|source| flow.to.source = *source).is_ok()
}

/// tc comes to the same backend, if this one is not for the tunnel.
#[inline(always)]
fn choose(packet: &Packet, arrival: u32, now: u32, selection: &mut Selection) -> bool {
    let (key, frontend) = (&packet.key, &mut selection.frontend);
    entering::is_open(key)
        && lb::frontend::find(key, frontend)
        && frontend.balancing().tunnels()
        && frontend.balancing().hashes()
        && !lb::client::is_pod(key, || Some(arrival))
        && !entering::is_offered_first(packet, frontend, now)
        && lb::select_at_entry(key, Client::Outside, selection).is_ok()
        && entering::way_to(&selection.backend, key) == Way::Tunnel
}
