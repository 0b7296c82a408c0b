//! Decides whose a packet is when it belongs to no flow, and opens one if it needs one.

use weir_abi::{Address, Counter, Flow, FlowKey, digest, family, flow_kind, protocol, side};

use super::scratch::{Scratch, Verdict};
use crate::{
    conntrack::{SourcePort, create, foreign, null_binding, presence, socket::Translation, table},
    context::Hook,
    forward::plan::{self, Plan, Request},
    lb::{self, Selection},
    maps::{ADDRESSES, CONFIG, Lookup, Only, RUNTIME},
    packet::shape,
    report,
};

/// A flow that is ready to be stored.
#[derive(Clone, Copy)]
struct NewFlow {
    port: SourcePort,
    reply_ifindex: u32,
}

impl From<Plan> for NewFlow {
    #[inline(always)]
    fn from(Plan { snat, reply_ifindex }: Plan) -> Self {
        Self { port: if snat { SourcePort::Any } else { SourcePort::Preferred }, reply_ifindex }
    }
}

/// If `ended`, the scratch holds the finished flow that still has this packet's key.
#[inline(never)]
pub fn classify(hook: &Hook, scratch: &mut Scratch, ended: bool) -> Verdict {
    let NewFlow { port, reply_ifindex } = match begin_flow(hook, scratch, ended) {
        Ok(new) => new,
        Err(verdict) => return verdict,
    };
    let Scratch { packet, connection, draft, .. } = scratch;
    let kind = connection.flow.kind;
    let stored = create::store(hook, packet, connection, draft, port, reply_ifindex);
    match (stored, kind) {
        _ if port == SourcePort::Own => return Verdict::Pass,
        (Err(reason), _) => return Verdict::Failed(reason),
        (Ok(()), flow_kind::SERVICE) => count_opened(scratch),
        (Ok(()), flow_kind::FOREIGN) => report::count(Counter::FlowRenumbered),
        (Ok(()), _) => {}
    }
    Verdict::Forward
}

/// The error is the verdict on a packet that needs no new entries.
#[inline(always)]
fn begin_flow(hook: &Hook, scratch: &mut Scratch, ended: bool) -> Result<NewFlow, Verdict> {
    let Scratch { packet, connection, .. } = scratch;
    let (key, opens) = (&packet.key, packet.opens());
    if packet.shape == shape::ICMP_ERROR
        || !is_unicast(&key.source, key.family)
        || !is_unicast(&key.destination, key.family)
    {
        return Err(Verdict::Pass);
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
        let plan = plan::masquerade(packet, &mut connection.flow, hook.skb.ifindex());
        return plan.map(NewFlow::from).map_err(Verdict::Failed);
    }
    let serving = RUNTIME.only().draining == 0;
    if serving && is_for_frontend(hook, scratch) {
        return if opens { begin_service(hook, scratch, ended) } else { Err(stray(scratch)) };
    }

    let Scratch { packet, connection, .. } = scratch;
    if ended {
        table::remove(&packet.key, &connection.flow);
    }
    if opens
        && serving
        && CONFIG.only().guard_service_ranges != 0
        && let Some(reason) = lb::frontend::guard_service_ranges(&packet.key)
    {
        (connection.flow.service, connection.flow.reply) = (0, 0);
        return Err(Verdict::Failed(reason));
    }
    foreign::note(connection.digest);
    if opens { begin_null_binding(hook, scratch) } else { Err(Verdict::Pass) }
}

/// Fills in the frontend.
#[inline(always)]
fn is_for_frontend(hook: &Hook, scratch: &mut Scratch) -> bool {
    let Scratch { packet, connection, selection, .. } = scratch;
    let (key, frontend) = (&packet.key, &mut selection.frontend);
    // Such a segment may be kube-proxy's or the node's own, so it gets its chance in the stack.
    let segment = !packet.opens() && key.protocol != protocol::UDP;
    if hook.at_ingress() {
        return !segment && lb::frontend::find(key, frontend) && !is_reply_in_transit(key);
    }
    // It may predate the frontend, or answer a balancer that probes from the frontend's port.
    let known = segment
        && (foreign::is_noted(connection.digest)
            || foreign::is_noted(digest::of_reply(connection.digest)));
    !known && lb::frontend::find(key, frontend) && !was_translated_before(hook, key)
}

/// A client can send from the address and port of a frontend, as a balancer's probe may.
#[inline(never)]
fn is_reply_in_transit(key: &FlowKey) -> bool {
    let key = FlowKey { side: side::EGRESS, ..*key };
    key.protocol == protocol::UDP && table::find(&key).is_some_and(|flow| flow.reply != 0)
}

/// A backend can have the address and port of a frontend, and must not be chosen twice.
#[inline(always)]
fn was_translated_before(hook: &Hook, key: &FlowKey) -> bool {
    parent_of(key).is_some()
        || (hook.skb.socket().and_then(Translation::of))
            .is_some_and(|last| last.leads_to(key.destination, key.destination_port))
}

/// For a packet at egress: the reply entry of the flow that sent it into the stack.
#[inline(never)]
fn parent_of<'run>(key: &FlowKey) -> Option<&'run mut Flow> {
    table::find(&key.reversed(side::EGRESS)).filter(|parent| parent.reply != 0)
}

#[inline(always)]
fn begin_service(hook: &Hook, scratch: &mut Scratch, ended: bool) -> Result<NewFlow, Verdict> {
    let Scratch { packet, connection, selection, route, .. } = scratch;
    let client = lb::client::of_packet(hook, &packet.key);
    let selected = lb::select(&packet.key, client, selection);
    let masquerade = lb::masquerades(&packet.key, client, selection);
    if ended {
        if selected.is_ok()
            && would_be_the_same(&connection.flow, selection, masquerade)
            && create::reuse(packet, connection)
        {
            count_opened(scratch);
            return Err(Verdict::Forward);
        }
        table::remove(&packet.key, &connection.flow);
    }

    create::begin(packet, connection, flow_kind::SERVICE);
    let (flow, Selection { frontend, backend }) = (&mut connection.flow, &*selection);
    (flow.service, flow.traffic_slot) = (frontend.service, frontend.traffic_slot);
    selected.map_err(Verdict::Failed)?;
    (flow.to.destination, flow.to.destination_port) = (backend.address, backend.port);
    let request = Request { client, masquerade, backend_is_local: backend.local != 0 };
    plan::service(hook, packet, request, flow, route).map(NewFlow::from).map_err(Verdict::Failed)
}

#[inline(never)]
fn would_be_the_same(old: &Flow, selection: &Selection, masquerade: bool) -> bool {
    old.to.destination == selection.backend.address
        && old.to.destination_port == selection.backend.port
        && (old.masquerade != 0) == masquerade
        && old.service == selection.frontend.service
        && old.traffic_slot == selection.frontend.traffic_slot
}

#[inline(always)]
fn count_opened(scratch: &mut Scratch) {
    let Scratch { packet, connection, .. } = scratch;
    connection.opened = true;
    report::count_flow(connection.flow.traffic_slot);
    report::log_new_flow(&packet.key, &connection.flow.to);
}

#[inline(always)]
fn stray(scratch: &mut Scratch) -> Verdict {
    let flow = &mut scratch.connection.flow;
    (flow.service, flow.reply) = (scratch.selection.frontend.service, 0);
    let later = scratch.packet.shape == shape::LATER_FRAGMENT;
    Verdict::Failed(if later { Counter::OrphanFragment } else { Counter::UnknownFlow })
}

#[inline(always)]
fn begin_null_binding(hook: &Hook, scratch: &mut Scratch) -> Result<NewFlow, Verdict> {
    let Scratch { packet, connection, selection, .. } = scratch;
    let key = &packet.key;
    let port = if null_binding::collides(key, connection.now) {
        SourcePort::Any
    } else if !hook.at_ingress()
        && null_binding::leaves_from_shared_port(key)
        && ADDRESSES.find(&key.source).is_some()
        && (key.protocol != protocol::UDP
            || lb::frontend::find_source(key, &mut selection.frontend))
    {
        SourcePort::Own
    } else {
        return Err(Verdict::Pass);
    };
    create::begin(packet, connection, flow_kind::FOREIGN);
    Ok(NewFlow { port, reply_ifindex: 0 })
}

/// No Service's packet has another kind of address: not loopback, multicast, unspecified or mapped.
#[inline(always)]
fn is_unicast(address: &Address, family: u8) -> bool {
    if family == family::IPV4 {
        !matches!(address.octets[12], 0 | 127 | 224..=239)
    } else {
        address.octets[0] != 0xff && address.halves()[0] != 0
    }
}
