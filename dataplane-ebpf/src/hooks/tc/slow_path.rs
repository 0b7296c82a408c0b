//! The slow path's first and last steps, for a packet of any shape.

use weir_abi::{Forwarding, Reason, tunnel::kind};

use super::{
    scratch::{Exit, Scratch},
    step::Step,
};
use crate::{
    context::Hook,
    forward::{self, limits, reject},
    nat,
    packet::{self, Packet, shape},
    parse::{
        self,
        fragment::{self, Fate},
    },
    report::{self, Decision},
    tunnel::envelope,
};

#[inline(always)]
pub fn parse(hook: &Hook, scratch: &mut Scratch) -> Step {
    let passage = &mut scratch.passage;
    (passage.arrival, passage.exit) = (core::mem::take(&mut passage.unwrapped), Exit::Usual);
    let Some(family) = packet::family_of(hook.skb.ethertype()) else { return Step::Pass };
    let next = if hook.is_for_another_device() {
        Step::Pass
    } else if read_plain(hook, family, &mut scratch.packet) {
        Step::Track
    } else {
        read_general(hook, family, scratch)
    };
    if !hook.at_ingress() {
        return next;
    }
    match (scratch.passage.arrival, next) {
        (0, Step::Track) if envelope::may_be_one(&scratch.packet) => Step::Receive,
        (kind::RETURN, Step::Track) => Step::Return,
        // What has come out of the tunnel is not the stack's as it is.
        (1.., Step::Pass) => scratch.fail_untracked(0, Reason::Unclaimed),
        _ => next,
    }
}

#[inline(always)]
fn read_plain(hook: &Hook, family: u8, packet: &mut Packet) -> bool {
    parse::plain(hook.skb, hook.network, family, hook.side(), packet).is_some()
        && packet.end <= hook.skb.length()
}

#[inline(always)]
fn read_general(hook: &Hook, family: u8, scratch: &mut Scratch) -> Step {
    let Scratch { packet, layers, passage, .. } = scratch;
    if !parse::general(hook, family, packet, layers) {
        return Step::Pass;
    }
    let needs_ports = !matches!(passage.arrival, kind::RETURN | kind::CLAIM);
    if !needs_ports || !matches!(packet.shape, shape::FIRST_FRAGMENT | shape::LATER_FRAGMENT) {
        return Step::Track;
    }
    match fragment::follow(hook, packet, &layers.outer) {
        Fate::Known => Step::Track,
        Fate::Unknown => Step::Pass,
        Fate::Held => Step::Drop,
    }
}

#[inline(always)]
pub fn translate_and_send(hook: &Hook, scratch: &mut Scratch) -> Step {
    let is_unwrapped = hook.at_ingress() && scratch.passage.arrival != 0;
    let needs_attention = match scratch.connection.flow.forwarding() {
        Forwarding::FromTunnel => true,
        Forwarding::Stack => is_unwrapped,
        Forwarding::Direct
        | Forwarding::Hairpin
        | Forwarding::RedirectToIngress
        | Forwarding::IntoTunnel => false,
    };
    let is_attended = scratch.passage.exit != Exit::Usual;
    if needs_attention && !is_attended {
        return Step::Attend;
    }
    scratch.outcome = match translate(hook, scratch) {
        Ok(()) if is_attended => return Step::Deliver,
        Ok(()) => {
            forward::send(hook, &scratch.packet, &mut scratch.connection.flow, &mut scratch.route)
        }
        Err(reason) => reason,
    };
    Step::Conclude
}

#[inline(always)]
fn translate(hook: &Hook, scratch: &mut Scratch) -> Result<(), Reason> {
    let Scratch { packet, connection, layers, .. } = scratch;
    hook.pull_headers(packet).ok_or(Reason::RewriteFailed)?;
    let hops = limits::check(hook, packet, &connection.flow)?;
    nat::translate(hook, packet, layers, &mut connection.flow.to, hops)
}

/// Counts and traces the outcome, rejects what is refused, and gives tc its action.
#[inline(always)]
pub fn conclude(hook: &Hook, scratch: &mut Scratch) -> Step {
    let outcome = scratch.outcome;
    let has_crossed = hook.at_ingress()
        && matches!(scratch.passage.arrival, kind::REQUEST | kind::RETURN)
        && outcome.is_forward();
    let shown = if has_crossed { Reason::Decapsulated } else { outcome };
    report::count(shown);
    if report::is_tracing() {
        trace(hook, scratch, shown);
    }
    let Scratch { packet, connection, quote, .. } = scratch;
    if connection.opened && !outcome.is_failure() {
        report::log_new_flow(&packet.key, &connection.flow.to);
    }
    let sent = if outcome.is_failure() {
        report::count_drop(connection.flow.service, outcome, &packet.key);
        reject::send(hook, packet, outcome, connection.flow.next_hop.mtu, quote)
    } else {
        report::count_packet(connection.flow.traffic_slot, hook.ip_length(packet));
        Some(outcome)
    };
    match sent {
        Some(Reason::Stack) if hook.at_ingress() && connection.is_due_for_probe(packet) => {
            Step::Probe
        }
        Some(Reason::Stack) => Step::Pass,
        Some(Reason::Redirected | Reason::Encapsulated) => Step::Redirect,
        _ => Step::Drop,
    }
}

#[inline(never)]
fn trace(hook: &Hook, scratch: &Scratch, outcome: Reason) {
    let Scratch { packet, connection, .. } = scratch;
    let flow = &connection.flow;
    let decision = Decision {
        service: flow.service,
        ifindex: hook.skb.ifindex(),
        length: hook.ip_length(packet),
        hook: hook.side(),
        outcome,
        new_flow: connection.opened,
        reply: flow.reply != 0,
        tcp_flags: packet.segment.flags,
    };
    report::trace(&packet.key, &flow.to, &decision);
}
