//! Finishes at egress what `connect` or `sendmsg` could not do for one of the node's sockets.

use weir_abi::{device_role, flow_kind, protocol};

use super::scratch::Scratch;
use crate::{
    conntrack::{
        create,
        socket::{Translation, flag},
        table,
    },
    context::Hook,
    forward::source,
    lb,
    maps::{DEVICES, Lookup, Only, RUNTIME},
};

#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    /// It has none yet, or its own has left. The frontend is filled in.
    Backend,
    /// The flow that masquerades it has been begun.
    Source,
}

#[inline(always)]
pub fn check(hook: &Hook, scratch: &mut Scratch, last: &mut Translation) -> Needs {
    let Scratch { packet, connection, selection, route, new_flow, .. } = scratch;
    let (key, frontend) = (&packet.key, &mut selection.frontend);
    // Read first: a bump from here on is for the next packet to see.
    let generation = RUNTIME.only().generation;
    if core::mem::take(&mut new_flow.follows_ended) {
        table::retire(key, &connection.flow);
    }
    let here = hook.skb.ifindex();
    let may_have_left = key.protocol == protocol::UDP;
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
    if !last.has(flag::POD)
        && (masquerade || may_have_left || last.has(flag::STAND_IN))
        && lb::frontend::find_at(&last.frontend, last.frontend_port, key, frontend)
    {
        if last.has(flag::STAND_IN)
            || may_have_left && !lb::still_serves(frontend, &key.destination, key.destination_port)
        {
            route.forget();
            return Needs::Backend;
        }
        if masquerade {
            connection.flow.service = frontend.service;
            return Needs::Source;
        }
    }
    last.set_checked(generation);
    Needs::Nothing
}
