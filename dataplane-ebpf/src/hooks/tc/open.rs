//! Opens a flow: gives it a backend and a plan, and stores it.

use weir_abi::{
    Flow, Reason, device_role, flow_kind, protocol,
    tunnel::{flag, kind},
};

use super::{
    scratch::{Errand, Scratch},
    step::Step,
    tunnel::entry,
};
use crate::{
    conntrack::{SourcePort, create, evict, ports, table},
    context::Hook,
    forward::{
        plan::{self, Request},
        source,
    },
    hooks::entering::{self, Way},
    lb::{self, Selection},
    maps::{DEVICES, Lookup},
    report,
};

/// As many as the chain has room for.
const MOST_EVICTIONS: u8 = 2;

#[inline(always)]
pub fn draft(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, draft, new_flow, .. } = scratch;
    if let Err(reason) = source::check_encryption(packet, &connection.flow) {
        return scratch.fail(reason);
    }
    create::draft_reply(packet, &connection.flow, draft, new_flow.reply_ifindex);
    new_flow.evictions = 0;
    if packet.key.protocol == protocol::TCP {
        draft.timestamp = hook.tcp_timestamp(packet);
    }
    Step::TakePort
}

#[inline(always)]
pub fn take_port(hook: &Hook, scratch: &mut Scratch) -> Step {
    match ports::allocate(hook, &mut scratch.draft, scratch.new_flow.port) {
        Ok(()) => Step::Store,
        Err(reason) => not_stored(scratch, reason),
    }
}

#[inline(always)]
pub fn evict(_: &Hook, scratch: &mut Scratch) -> Step {
    scratch.new_flow.evictions += 1;
    if evict::make_room(&mut scratch.draft) {
        Step::TakePort
    } else {
        give_up(scratch, Reason::FlowNotStored)
    }
}

#[inline(always)]
fn not_stored(scratch: &mut Scratch, reason: Reason) -> Step {
    if reason == Reason::FlowNotStored && scratch.new_flow.evictions < MOST_EVICTIONS {
        Step::Evict
    } else {
        give_up(scratch, reason)
    }
}

/// A flow that needs no translation can do without its entries.
#[inline(always)]
fn give_up(scratch: &mut Scratch, reason: Reason) -> Step {
    if scratch.connection.flow.kind == flow_kind::MASQUERADE {
        create::forget_parent(&mut scratch.draft);
    }
    if scratch.new_flow.port == SourcePort::Own { Step::Pass } else { scratch.fail(reason) }
}

#[inline(always)]
pub fn store(_: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, draft, new_flow, .. } = scratch;
    let kind = connection.flow.kind;
    match create::store_request(packet, connection, draft) {
        Err(reason) => return not_stored(scratch, reason),
        Ok(()) if new_flow.port == SourcePort::Own && kind == flow_kind::FOREIGN => {
            return Step::Pass;
        }
        Ok(()) if connection.opened => count_opened(scratch),
        Ok(()) if kind == flow_kind::FOREIGN => report::count(Reason::FlowRenumbered),
        Ok(()) => {}
    }
    Step::Forward
}

#[inline(always)]
pub fn balance(hook: &Hook, scratch: &mut Scratch) -> Step {
    let client = lb::client::of_packet(hook, &scratch.packet.key);
    let is_chosen = hook.at_ingress() && scratch.new_flow.is_chosen;
    let selected = if is_chosen {
        Ok(())
    } else if hook.at_ingress() {
        lb::select_at_entry(&scratch.packet.key, client, &mut scratch.selection)
    } else {
        lb::select(&scratch.packet.key, client, &mut scratch.selection)
    };
    let asks_for_tunnel =
        hook.at_ingress() && selected.is_ok() && scratch.selection.frontend.balancing().tunnels();
    let way = if asks_for_tunnel { entry::way(hook, scratch, client) } else { Way::Usual };

    let Scratch { packet, connection, selection, route, new_flow, passage, envelope, .. } = scratch;
    if asks_for_tunnel && way != Way::Tunnel && passage.arrival != kind::REQUEST {
        lb::confirm_choice(&packet.key, &selection.frontend, &selection.backend);
    }
    let masquerade = way == Way::Usual && lb::masquerades(&packet.key, client, selection);
    let may_move = if hook.at_ingress() && passage.arrival == kind::REQUEST {
        envelope.header.has(flag::MAY_MOVE)
    } else {
        selected.is_ok() && lb::may_move(packet, connection.digest, client, selection)
    };
    if selected.is_ok() {
        selection.note_opening(&packet.key);
    }
    if new_flow.follows_ended {
        if selected.is_ok()
            && would_be_the_same(&connection.flow, selection, masquerade)
            && create::reuse(packet, connection, may_move)
        {
            count_opened(scratch);
            return Step::Forward;
        }
        table::retire(&packet.key, &connection.flow);
    }

    create::begin(packet, connection, flow_kind::SERVICE);
    let (flow, Selection { frontend, backend }) = (&mut connection.flow, &*selection);
    (flow.service, flow.traffic_slot) = (frontend.service, frontend.traffic_slot);
    if let Err(reason) = selected {
        return scratch.fail(reason);
    }
    flow.set_marks(may_move, frontend.key.is_range());
    if way == Way::Tunnel {
        entering::aim(flow, frontend, backend);
        flow.set_awaits_claim(frontend.balancing().algorithm.has_memory());
        passage.errand = Errand::Open;
        return Step::Dispatch;
    }
    let from_socket = new_flow.from_socket;
    (flow.to.destination, flow.to.destination_port) = (backend.address, backend.port);
    let request = Request { client, masquerade, backend_is_local: backend.local != 0, from_socket };
    if from_socket && is_pod_link(hook.skb.ifindex()) && packet.key.protocol == protocol::UDP {
        flow.handshake = hook.skb.ifindex();
    }
    connection.opened = true;
    match plan::service(hook, packet, request, flow, route) {
        Ok(plan) => new_flow.store_as(plan),
        Err(reason) => scratch.fail(reason),
    }
}

#[inline(never)]
fn is_pod_link(ifindex: u32) -> bool {
    DEVICES.find(&ifindex).is_some_and(|device| device.role == device_role::POD_LINK)
}

#[inline(never)]
fn would_be_the_same(old: &Flow, selection: &Selection, masquerade: bool) -> bool {
    old.to.destination == selection.backend.address
        && old.to.destination_port == selection.backend.port
        && (old.masquerade != 0) == masquerade
        && old.service == selection.frontend.service
        && old.keeps_port() == selection.frontend.key.is_range()
        && old.traffic_slot == selection.frontend.traffic_slot
}

#[inline(always)]
fn count_opened(scratch: &mut Scratch) {
    scratch.connection.opened = true;
    report::count_flow(scratch.connection.flow.traffic_slot);
}
