//! Finishes at egress what `connect` or `sendmsg` could not do for one of the node's sockets.

use weir_abi::{device_role, flow_kind, policy::Client, protocol};

use super::scratch::Scratch;
use crate::{
    conntrack::{
        create,
        socket::{Translation, flag},
        table,
    },
    context::Hook,
    forward::source,
    lb::{self, Selection},
    maps::{DEVICES, Lookup, Only, RUNTIME},
};

#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    /// It has none yet, or its own has left. The frontend is filled in.
    Backend,
    /// The flow that masquerades it has been begun.
    Source,
    /// The same for a flow that changes nothing, and is only counted and watched.
    Watching,
}

#[inline(always)]
pub fn check(hook: &Hook, scratch: &mut Scratch, last: &mut Translation) -> Needs {
    let Scratch { packet, connection, selection, route, new_flow, .. } = scratch;
    let (key, Selection { frontend, backend }) = (&packet.key, &mut *selection);
    // Read first: a bump from here on is for the next packet to see.
    let generation = RUNTIME.only().generation;
    if core::mem::take(&mut new_flow.follows_ended) {
        table::retire(key, &connection.flow);
    }
    let here = hook.skb.ifindex();
    let is_udp = key.protocol == protocol::UDP;
    let mut masquerade = false;
    if last.has(flag::MASQUERADE) && !hook.is_loopback() {
        // An unbound socket has its route's source, but equal paths may take it to another uplink.
        let doubtful = last.has(flag::BOUND)
            || DEVICES.find(&here).is_some_and(|device| device.role == device_role::UPLINK);
        if doubtful {
            create::begin(packet, connection, flow_kind::SERVICE);
            masquerade = source::masquerade(hook, packet, &mut connection.flow, route, here)
                .is_ok()
                && connection.flow.to.source != key.source;
        }
    }
    if last.has(flag::POD)
        || !lb::frontend::find_at(&last.frontend, last.frontend_port, key, frontend)
    {
        last.set_checked(generation);
        return Needs::Nothing;
    }
    (backend.address, backend.port) = (key.destination, key.destination_port);
    if last.has(flag::STAND_IN)
        || new_flow.has_moved
        || is_udp && !lb::still_serves(frontend, &key.destination, key.destination_port)
        || is_udp && !hook.is_loopback() && selection.is_avoided(key)
    {
        route.forget();
        return Needs::Backend;
    }
    // Loopback has no hook for the replies.
    if hook.is_loopback() {
        last.set_checked(generation);
        return Needs::Nothing;
    }
    if !masquerade {
        create::begin(packet, connection, flow_kind::SERVICE);
    }
    let may_move = lb::may_move(packet, connection.digest, Client::Node, selection);
    selection.note_opening(&packet.key);
    let (flow, frontend) = (&mut connection.flow, &selection.frontend);
    (flow.service, flow.traffic_slot) = (frontend.service, frontend.traffic_slot);
    flow.set_marks(may_move, frontend.key.is_range());
    if masquerade { Needs::Source } else { Needs::Watching }
}
