//! The slow path: every stage in turn, for a packet of any shape.

use aya_ebpf::bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};
use weir_abi::{Counter, FlowKey, Frontend, side};

use super::{
    scratch::{Scratch, Verdict},
    tracked::{self, Tracked},
    untracked,
};
use crate::{
    conntrack::presence,
    context::Hook,
    forward::{self, limits, reject},
    lb, nat,
    packet::{self, Packet, shape},
    parse::{self, fragment},
    report::{self, Decision},
};

/// The steps are not inlined, so that their stacks do not add up.
#[inline(always)]
pub fn run(hook: &Hook) -> i32 {
    let Some(family) = packet::family_of(hook.skb.ethertype()) else { return TC_ACT_UNSPEC };
    let Some(scratch) = Scratch::of_this_cpu() else { return TC_ACT_UNSPEC };
    let outcome = match classify(hook, family, scratch) {
        Verdict::Pass => return TC_ACT_UNSPEC,
        Verdict::Replaced => return TC_ACT_SHOT,
        Verdict::Forward => translate_and_send(hook, scratch),
        Verdict::Failed(reason) => reason,
    };
    conclude(hook, scratch, outcome)
}

#[inline(always)]
fn classify(hook: &Hook, family: u8, scratch: &mut Scratch) -> Verdict {
    if !read_plain(hook, family, &mut scratch.packet)
        && let Err(verdict) = read_general(hook, family, scratch)
    {
        return verdict;
    }
    if hook.is_for_another_device() {
        return Verdict::Pass;
    }
    match tracked::find(hook, scratch) {
        Tracked::Yes => Verdict::Forward,
        Tracked::Unroutable => Verdict::Failed(Counter::NoRoute),
        tracked => untracked::classify(hook, scratch, tracked == Tracked::Ended),
    }
}

#[inline(never)]
fn read_plain(hook: &Hook, family: u8, packet: &mut Packet) -> bool {
    parse::plain(hook.skb, hook.network, family, hook.side(), packet).is_some()
        && packet.end <= hook.skb.length()
}

#[inline(always)]
fn read_general(hook: &Hook, family: u8, scratch: &mut Scratch) -> Result<(), Verdict> {
    let Scratch { packet, layers, selection, .. } = scratch;
    if !parse::general(hook, family, packet, layers) {
        return Err(Verdict::Pass);
    }
    if !matches!(packet.shape, shape::FIRST_FRAGMENT | shape::LATER_FRAGMENT) {
        return Ok(());
    }
    let early = fragment::follow(hook, packet).ok_or(Verdict::Pass)?;
    let replayed = hook.at_ingress()
        && early != 0
        && may_be_translated(&packet.key, &mut selection.frontend)
        && fragment::replay(hook, packet, early);
    if replayed { Err(Verdict::Replaced) } else { Ok(()) }
}

#[inline(never)]
fn may_be_translated(key: &FlowKey, frontend: &mut Frontend) -> bool {
    presence::admits(key)
        || presence::admits(&FlowKey { side: side::EGRESS, ..*key })
        || lb::frontend::find(key, frontend)
}

#[inline(never)]
fn translate_and_send(hook: &Hook, scratch: &mut Scratch) -> Counter {
    let Scratch { packet, connection, layers, route, .. } = scratch;
    let flow = &mut connection.flow;
    let translated = (hook.pull_headers(packet).ok_or(Counter::RewriteFailed))
        .and_then(|()| limits::check(hook, packet, flow))
        .and_then(|hops| nat::translate(hook, packet, layers, &mut flow.to, hops));
    translated.err().unwrap_or_else(|| forward::send(hook, packet, flow, route))
}

/// Counts and traces the outcome, rejects what is refused, and gives tc its action.
#[inline(always)]
fn conclude(hook: &Hook, scratch: &mut Scratch, outcome: Counter) -> i32 {
    report::count(outcome);
    if report::is_tracing() {
        trace(hook, scratch, outcome);
    }
    let Scratch { packet, connection, quote, .. } = scratch;
    if outcome.is_failure() {
        let rejected = reject::send(hook, packet, outcome, connection.flow.next_hop.mtu, quote);
        return if rejected { TC_ACT_REDIRECT } else { TC_ACT_SHOT };
    }
    report::count_packet(connection.flow.traffic_slot, hook.ip_length(packet));
    if outcome == Counter::Stack { TC_ACT_UNSPEC } else { TC_ACT_REDIRECT }
}

#[inline(never)]
fn trace(hook: &Hook, scratch: &Scratch, outcome: Counter) {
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
    };
    report::trace(&packet.key, &flow.to, &decision);
}
