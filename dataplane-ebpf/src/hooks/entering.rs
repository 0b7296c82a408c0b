//! What tc and XDP both decide for an outside client's packet to a frontend that tunnels.

use weir_abi::{
    Backend, Flow, FlowKey, Frontend,
    balancing::{Algorithm, ExternalTraffic},
    flow_kind, protocol,
    tunnel::flag,
};

use crate::{
    conntrack::{Connection, create},
    forward,
    lb::health,
    maps::{Only, RUNTIME},
    packet::{self, Packet, shape},
    tunnel::{self, notes},
};

/// How a new flow reaches its backend.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// As if the frontend did not tunnel.
    Usual,
    /// On this node, with the client's address.
    Here,
    Tunnel,
}

/// Whether this node takes part in the tunnel, for a packet with these addresses.
#[inline(always)]
pub fn is_open(key: &FlowKey) -> bool {
    tunnel::settings().is_on()
        && RUNTIME.only().draining == 0
        && packet::is_routable(&key.source, key.family)
        // The reply to a link-local client cannot be routed without its link.
        && key.source.octets[0] != 0xfe
}

#[inline(always)]
pub fn way_to(backend: &Backend, key: &FlowKey) -> Way {
    if backend.address == key.source {
        Way::Usual
    } else if backend.local != 0 {
        Way::Here
    } else if forward::tunnel::is_usable(key.family) && tunnel::reaches(backend.node(), key.family)
    {
        Way::Tunnel
    } else {
        Way::Usual
    }
}

/// Whether a datagram is first offered to the nodes that may have its flow. Nothing tells a flow's
/// first datagram from its others, so new flows take that detour too.
#[inline(always)]
pub fn is_offered_first(packet: &Packet, frontend: &Frontend, now: u32) -> bool {
    packet.key.protocol == protocol::UDP
        && packet.shape == shape::WHOLE
        && matches!(frontend.balancing().algorithm, Algorithm::Maglev | Algorithm::SourceHash)
        && notes::is_unsettled(frontend, now)
}

/// Makes a flow that was just begun one into the tunnel. The backend's node counts its traffic.
#[inline(always)]
pub fn aim(flow: &mut Flow, frontend: &Frontend, backend: &Backend) {
    let returns = frontend.balancing().external_traffic != ExternalTraffic::Dsr;
    (flow.service, flow.traffic_slot) = (frontend.service, 0);
    flow.send_into_tunnel(backend, returns);
}

/// Begins a flow that goes where its first packet went, if there is a note of that. A SYN follows it only
/// while that backend may answer.
#[inline(always)]
pub fn repeat(packet: &Packet, connection: &mut Connection) -> bool {
    let Some(first) = notes::recall(packet, connection.digest, connection.now) else {
        return false;
    };
    create::begin(packet, connection, flow_kind::SERVICE);
    let flow = &mut connection.flow;
    flow.service = first.service;
    flow.set_marks(first.may_move, first.keeps_port);
    flow.send_into_tunnel(&first.backend, first.returns);
    !packet.opens() || packet.key.protocol == protocol::UDP || !is_dead_end(&packet.key, flow)
}

/// Whether a SYN that is sent again should go elsewhere. A backend's node that is alive says so itself,
/// since only it knows whether the backend has answered.
#[inline(always)]
pub fn is_dead_end(key: &FlowKey, flow: &Flow) -> bool {
    !tunnel::reaches(flow.backend_node(), key.family) || health::bars_flow(key, flow)
}

#[inline(always)]
pub fn opening_flag(packet: &Packet) -> u8 {
    if packet.opens() { flag::OPENS } else { 0 }
}

/// The envelope's flags for a packet of a flow that has an entry.
#[inline(always)]
pub fn flags_of_stored(packet: &Packet, flow: &Flow) -> u8 {
    opening_flag(packet) | if flow.awaits_claim() { 0 } else { flag::TRACKED }
}
