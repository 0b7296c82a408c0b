//! The fast path, for nearly all packets: those of established flows, and those that are plainly no
//! Service's. What it leaves to the slow path, it leaves unchanged.

use weir_abi::{
    Flow, Forwarding, NextHop, Presence, Reason, Rewrite, digest, family, reach, side,
    tunnel::{self, EntryNode},
};

use super::step::Step;
use crate::{
    clock,
    conntrack::{foreign, null_binding, presence, socket, state, table},
    context::{Bypass, Skb},
    forward::{
        limits, link,
        offload::{self, Way},
    },
    maps::{self, CONFIG, Only, RUNTIME},
    nat,
    packet::{self, Packet, frame::Context},
    parse, report, sys,
};

#[inline(always)]
pub fn run(skb: Skb, side: u8, network: usize) -> Step {
    let at_ingress = side == side::INGRESS;
    let translated = if at_ingress { skb.take_ingress_bypass() } else { skb.bypasses_egress() };
    // A tagged frame meets the hook of its VLAN's own device.
    if translated || skb.is_tagged() || at_ingress && skb.is_multicast() {
        return Step::Pass;
    }
    if !at_ingress && skb.is_probe() {
        return Step::Learn;
    }
    // A copy for each family, in which every offset is a constant.
    match packet::family_of(skb.ethertype()) {
        Some(family::IPV4) => finish(skb, side, network, family::IPV4),
        Some(_) => finish(skb, side, network, family::IPV6),
        None => Some(Step::Pass),
    }
    .unwrap_or(Step::Parse)
}

#[inline(always)]
fn finish(skb: Skb, side: u8, network: usize, family: u8) -> Option<Step> {
    let mut packet = Packet::default();
    parse::plain(skb.bounds(), network, family, side, &mut packet)?;
    let digest = packet.key.digest();
    let presence = presence::of(digest);
    if packet.end > skb.length() || presence.is_possible() && packet.segment.opens_or_closes() {
        return None;
    }
    let at_ingress = side == side::INGRESS;
    let (flow, digest, is_reply_on_its_way) = match table::lookup(&packet.key, presence) {
        Some(flow) => (flow, digest, false),
        None => match (at_ingress && network != 0)
            .then(|| reply_to_offload(&mut packet, digest))
            .flatten()
        {
            Some(flow) => (flow, digest::of_other_side(digest), true),
            None => {
                return is_plainly_foreign(skb, &packet, side, digest, presence).then(|| {
                    foreign::note(digest);
                    Step::Pass
                });
            }
        },
    };

    let is_settled = state::is_steady(flow, &packet)
        && state::is_fresh(flow, RUNTIME.only().generation, clock::now())
        && !report::is_tracing()
        && !(at_ingress && skb.is_for_another_device());
    if !is_settled {
        let is_due = flow.next_hop.is_worth_a_probe();
        return is_reply_on_its_way.then_some(if is_due { Step::Probe } else { Step::Pass });
    }
    let (step, hops, outcome) = match flow.forwarding() {
        Forwarding::Direct => {
            let has_a_way = at_ingress
                && network != 0
                && matches!(flow.next_hop.reach, reach::TC | reach::XDP)
                && limits::wire_length(skb, &packet, network) <= flow.next_hop.mtu
                && limits::has_hops_left(skb.bounds(), network, family);
            has_a_way.then_some((Step::Redirect, 1, Reason::Redirected))?
        }
        Forwarding::Stack if at_ingress && network != 0 => {
            match offload::way(skb, &packet, network, family, flow) {
                Way::Offload => (Step::Redirect, flow.next_hop.hops(), Reason::Offloaded),
                // It is translated at egress.
                Way::Stack if is_reply_on_its_way => return Some(Step::Pass),
                Way::Probe if is_reply_on_its_way => return Some(Step::Probe),
                Way::Stack => (Step::Pass, 0, Reason::Stack),
                Way::Probe => (Step::Probe, 0, Reason::Stack),
            }
        }
        Forwarding::Stack => {
            let uplink = flow.next_hop.request_uplink();
            (at_ingress || uplink == 0 || uplink == skb.ifindex()).then_some((
                Step::Pass,
                0,
                Reason::Stack,
            ))?
        }
        Forwarding::FromTunnel => {
            let leaves_here = !at_ingress && EntryNode::from(flow.next_hop).returns == 0;
            leaves_here.then_some((Step::Pass, 0, Reason::Stack))?
        }
        Forwarding::Hairpin | Forwarding::RedirectToIngress | Forwarding::IntoTunnel => {
            return None;
        }
    };

    let redirects = step == Step::Redirect;
    let hop = redirects.then_some(&flow.next_hop);
    let written = write(skb, network, family, &packet, &flow.to, hop, hops);
    let (ifindex, traffic_slot) = (flow.next_hop.ifindex, flow.traffic_slot);
    let needs_egress = outcome == Reason::Offloaded && !flow.is_translated_once();
    // If the flow has just been removed, the packet may have been given another's addresses.
    if written.is_none() || !table::was_not_reused(flow, digest) {
        report::count(Reason::RewriteFailed);
        return Some(Step::Drop);
    }
    state::track(flow, &packet);
    report::count_packet(traffic_slot, packet.end - network as u32);
    report::count(outcome);
    if redirects && !needs_egress || !at_ingress {
        skb.set_bypass(Bypass::Egress);
    }
    if redirects {
        sys::redirect(ifindex, 0);
    }
    Some(step)
}

/// A reply through the stack has its entry at egress, which must be found from ingress to skip it.
#[inline(always)]
fn reply_to_offload<'run>(packet: &mut Packet, digest: u64) -> Option<&'run mut Flow> {
    let presence = presence::of(digest::of_other_side(digest));
    if !presence.is_possible() || packet.segment.opens_or_closes() || !CONFIG.only().offloads() {
        return None;
    }
    packet.cross_to_other_side();
    let found = table::lookup(&packet.key, presence);
    packet.cross_to_other_side();
    found.filter(|flow| flow.reply != 0 && flow.is_translated_once())
}

/// The early exit for a packet of no flow. Most traffic that is no Service's takes it, having cost
/// no hash lookup.
#[inline(always)]
fn is_plainly_foreign(
    skb: Skb,
    packet: &Packet,
    side: u8,
    digest: u64,
    presence: Presence,
) -> bool {
    let (key, at_egress) = (&packet.key, side == side::EGRESS);
    if !packet.opens() {
        return if at_egress {
            !maps::may_be_frontend(&key.destination, key.destination_port)
                || foreign::is_noted(digest)
        } else {
            !maps::may_be_tunnelled(key)
        };
    }
    let needs_a_look = maps::may_be_served(&key.destination, key.destination_port)
        || CONFIG.only().guard_service_ranges != 0
        || !at_egress && key.destination_port == tunnel::PORT
        || presence::of(digest::of_reply(digest)).is_possible()
        || at_egress
            && (presence.is_possible()
                || null_binding::leaves_from_shared_port(key)
                || socket::awaits_check(skb, key));
    !needs_a_look
}

/// A packet that is sent straight on is given its `hop`.
#[inline(always)]
fn write(
    skb: Skb,
    network: usize,
    family: u8,
    packet: &Packet,
    to: &Rewrite,
    hop: Option<&NextHop>,
    hops: u8,
) -> Option<()> {
    let start = network + packet::ip_header_length(family);
    let owed = nat::skb::checksum(skb, || skb.bounds(), packet, start, to)?;
    let bytes = skb.bounds();
    nat::headers::ports(bytes, start, to)?;
    if let Some(hop) = hop {
        link::write_addresses(bytes, hop)?;
    }
    nat::skb::addresses(skb, bytes, network, family, to, hops, owed)
}
