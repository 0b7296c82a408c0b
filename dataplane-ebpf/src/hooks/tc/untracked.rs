//! Decides whose a packet is when it belongs to no flow.

use weir_abi::{Address, Flow, FlowKey, Reason, digest, flow_kind, frontend_kind, protocol, side};

use super::{
    scratch::Scratch,
    step::Step,
    translated_socket::{self, Needs},
};
use crate::{
    conntrack::{SourcePort, create, foreign, null_binding, presence, socket, table},
    context::Hook,
    forward::{limits, plan, source},
    lb,
    maps::{self, CONFIG, Only, RUNTIME},
    packet::{self, shape},
};

#[inline(always)]
pub fn classify(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, route, new_flow, .. } = scratch;
    let (key, opens) = (&packet.key, packet.opens());
    if packet.shape == shape::ICMP_ERROR
        || !is_unicast(hook, &key.source, key.family)
        || !is_unicast(hook, &key.destination, key.family)
    {
        return Step::Pass;
    }
    if !hook.at_ingress()
        && opens
        && presence::of(connection.digest).is_possible()
        && let Some(parent) = parent_of(key).filter(|parent| parent.masquerade != 0)
    {
        // The source of a Service flow that went through the stack, as in POSTROUTING.
        let service = parent.service;
        create::begin(packet, connection, flow_kind::MASQUERADE);
        connection.flow.service = service;
        return match source::masquerade(
            hook,
            packet,
            &mut connection.flow,
            route,
            hook.skb.ifindex(),
        ) {
            Ok(()) => new_flow.store_as(plan::SNAT),
            Err(reason) => scratch.fail(reason),
        };
    }

    let serving = RUNTIME.only().draining == 0;
    let translated = if hook.at_ingress() { None } else { socket::of_packet(hook.skb, key) };
    new_flow.from_socket = translated.is_some();
    let needs_backend = match translated {
        Some(last) if opens => match translated_socket::check(hook, scratch, last) {
            Needs::Nothing => false,
            Needs::Backend => true,
            Needs::Source => return scratch.new_flow.store_as(plan::SNAT),
            Needs::Watching => return begin_watching(scratch),
        },
        Some(_) => false,
        None => serving && is_for_frontend(hook, scratch),
    };
    if needs_backend {
        return match opens {
            true => Step::Balance,
            false if is_lost(hook, scratch) => stray(scratch),
            false => Step::Pass,
        };
    }

    let Scratch { packet, connection, new_flow, .. } = scratch;
    if new_flow.follows_ended {
        table::retire(&packet.key, &connection.flow);
    }
    if opens
        && serving
        && CONFIG.only().guard_service_ranges != 0
        && let Some(reason) =
            lb::frontend::guard_service_ranges(&packet.key, &mut connection.flow.service)
        && !hook.is_only_bridged()
    {
        return scratch.fail_untracked(scratch.connection.flow.service, reason);
    }
    foreign::note(connection.digest);
    if opens && !hook.is_loopback() { begin_null_binding(hook, scratch) } else { Step::Pass }
}

/// Fills in the frontend.
#[inline(always)]
fn is_for_frontend(hook: &Hook, scratch: &mut Scratch) -> bool {
    let Scratch { packet, connection, selection, .. } = scratch;
    let (key, frontend, digest) = (&packet.key, &mut selection.frontend, connection.digest);
    let segment = !packet.opens() && key.protocol != protocol::UDP;
    let may_be_foreign = if hook.at_ingress() {
        // Such a segment may be kube-proxy's or the node's own, so it gets its chance in the stack.
        segment
    } else if hook.is_loopback() {
        // Replies leave by this device too, and a client's port may have a NodePort's number.
        segment || foreign::is_noted(digest::of_reverse(digest))
    } else {
        // It may predate the frontend, or answer a balancer that probes from the frontend's port.
        segment && (foreign::is_noted(digest) || foreign::is_noted(digest::of_reply(digest)))
    };
    if may_be_foreign || !lb::frontend::find(key, frontend) {
        return false;
    }
    if hook.is_only_bridged() {
        // A bridge's pods may have a router for their gateway, to which a ClusterIP means nothing.
        return hook.at_ingress()
            && frontend.kind == frontend_kind::CLUSTER_IP
            && lb::client::may_be_pod(hook, key);
    }
    // A backend can have the address and port of a frontend, and must not be chosen twice.
    if hook.at_ingress() { !is_reply_in_transit(key) } else { parent_of(key).is_none() }
}

/// A client can send from the address and port of a frontend, as a balancer's probe may.
#[inline(never)]
fn is_reply_in_transit(key: &FlowKey) -> bool {
    let key = FlowKey { side: side::EGRESS, ..*key };
    key.protocol == protocol::UDP && table::find(&key).is_some_and(|flow| flow.reply != 0)
}

/// For a packet at egress: the reply entry of the flow that sent it into the stack.
#[inline(never)]
fn parent_of<'run>(key: &FlowKey) -> Option<&'run mut Flow> {
    table::find(&key.reversed(side::EGRESS)).filter(|parent| parent.reply != 0)
}

/// Whether a packet of no flow, which is addressed to a frontend, has nowhere to go. Otherwise its
/// connection may be older than the frontend, and end elsewhere.
#[inline(always)]
fn is_lost(hook: &Hook, scratch: &mut Scratch) -> bool {
    let Scratch { packet, connection, selection, route, .. } = scratch;
    if hook.at_ingress() || packet.key.protocol == protocol::UDP {
        return true;
    }
    create::begin(packet, connection, flow_kind::SERVICE);
    hook.skb.socket().is_none_or(|own| own.bound_port() != packet.key.source_port)
        && (selection.frontend.kind == frontend_kind::CLUSTER_IP
            || limits::is_about_to_expire(hook, packet)
            || route.leads_back(hook, packet, &mut connection.flow))
}

#[inline(always)]
fn stray(scratch: &mut Scratch) -> Step {
    let later = scratch.packet.shape == shape::LATER_FRAGMENT;
    let reason = if later { Reason::OrphanFragment } else { Reason::UnknownFlow };
    scratch.fail_untracked(scratch.selection.frontend.service, reason)
}

/// Such a flow is its own null binding.
#[inline(always)]
fn begin_watching(Scratch { packet, connection, new_flow, .. }: &mut Scratch) -> Step {
    let collides = null_binding::collides(&packet.key, connection.now);
    new_flow.port = if collides { SourcePort::Any } else { SourcePort::Own };
    new_flow.reply_ifindex = 0;
    Step::Draft
}

#[inline(always)]
fn begin_null_binding(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, selection, new_flow, .. } = scratch;
    let key = &packet.key;
    if !hook.at_ingress() && hook.is_only_bridged() {
        // A switch in user space sends a flow's own packets past this hook a second time.
        return Step::Pass;
    }
    let port = if null_binding::collides(key, connection.now) {
        SourcePort::Any
    } else if !hook.at_ingress()
        && null_binding::leaves_from_shared_port(key)
        && maps::local_address(&key.source, key.family).is_some()
        && (key.protocol != protocol::UDP
            || lb::frontend::find_source(key, &mut selection.frontend))
    {
        SourcePort::Own
    } else {
        return Step::Pass;
    };
    create::begin(packet, connection, flow_kind::FOREIGN);
    (new_flow.port, new_flow.reply_ifindex) = (port, 0);
    Step::Draft
}

#[inline(always)]
fn is_unicast(hook: &Hook, address: &Address, family: u8) -> bool {
    if packet::is_loopback(address, family) {
        hook.is_loopback()
    } else {
        packet::is_routable(address, family)
    }
}
