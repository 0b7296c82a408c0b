//! When a UDP flow must choose again.

use weir_abi::{Flow, FlowKey, Forwarding, Frontend, Reason, flow_kind, protocol};

use crate::{conntrack::socket, context::Hook, lb, maps, packet::Packet, report};

/// Whether this is a UDP flow that has lost its frontend, backend or source address.
#[inline(never)]
pub fn must_move(hook: &Hook, packet: &Packet, flow: &Flow, frontend: &mut Frontend) -> bool {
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
