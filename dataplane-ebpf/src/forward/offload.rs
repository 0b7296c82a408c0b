//! Lets an established flow skip the stack, by repeating what the stack last did with it.
//!
//! A *probe* is a packet that is noted on its way into the stack, and looked at again at the egress
//! of whichever device it leaves by. The stack runs to that point on the same CPU. So does a
//! redirect, which keeps a flow's packets in order whichever way each takes.

use aya_ebpf::{
    btf_maps::{LruHashMap, PerCpuArray, RingBuf},
    macros::btf_map,
};
use bytemuck::must_cast_mut;
use weir_abi::{Flow, FlowKey, offload::Permit, protocol, reach};

use super::limits;
use crate::{
    context::{Hook, Skb},
    maps::{CONFIG, DEVICES, Lookup, Only, RUNTIME},
    packet::{
        ETHERNET_LENGTH, Packet,
        frame::{Context, Frame},
        tcp_flags,
    },
    sys,
};

#[btf_map(name = "offload_probe")]
static PROBE: PerCpuArray<Probe, 1> = PerCpuArray::new();
#[btf_map(name = "offload_asks")]
static REQUESTS: RingBuf<Permit, { 1 << 16 }> = RingBuf::new();
#[btf_map(name = "offload_permits")]
static PERMITS: LruHashMap<Permit, u32, 4096> = LruHashMap::new();

/// The last probe that went into the stack on this CPU.
#[repr(C)]
struct Probe {
    digest: u64,
    /// The IP header's first word, which has the traffic class.
    first_word: u32,
    generation: u32,
    arrival: u16,
    hop_limit: u8,
    has_come_out: bool,
}

/// How a steady packet of a flow through the stack goes on from ingress.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Stack,
    Probe,
    Offload,
}

/// For an entry that is fresh.
#[inline(always)]
pub fn way(skb: Skb, packet: &Packet, network: usize, family: u8, flow: &mut Flow) -> Way {
    if !flow.next_hop.is_learned() {
        let is_due =
            CONFIG.only().offloads() && flow.may_be_offloaded() && flow.next_hop.count_packet();
        return if is_due { Way::Probe } else { Way::Stack };
    }
    let hop = &flow.next_hop;
    // A rule or the reverse path filter may judge the same tuple otherwise on another device.
    if hop.arrival_suffix() != skb.ifindex() as u16
        || packet.key.protocol == protocol::TCP && packet.segment.flags != tcp_flags::ACK
        || !limits::has_hops_left(skb.bounds(), network, family)
    {
        Way::Stack
    } else if limits::wire_length(skb, packet, network) > hop.mtu || flow.has_lapped() {
        Way::Probe
    } else {
        Way::Offload
    }
}

/// Makes a probe of a packet that is about to enter the stack, unless an offload from this device
/// would skip another owner's work. `digest` is that of its key at egress.
#[inline(always)]
pub fn send_probe(hook: &Hook, family: u8, digest: u64) -> Option<()> {
    let (skb, probe) = (hook.skb, PROBE.find(&0)?);
    let device = DEVICES.find(&skb.ifindex())?;
    (CONFIG.only().offloads() && !device.shares_ingress() && !device.has_busy_master())
        .then_some(())?;
    *probe = Probe {
        digest,
        first_word: skb.header::<4>(hook.network)?.get::<u32, 0>(),
        generation: RUNTIME.only().generation,
        arrival: skb.ifindex() as u16,
        hop_limit: limits::hop_limit(skb, hook.network, family)?,
        has_come_out: false,
    };
    skb.set_probe(true);
    Some(())
}

/// Learns from a probe at egress, if it has come out as it went in. `request` is the flow's tuple
/// in the stack. Returns the generation in which the probe went in.
#[inline(always)]
pub fn learn(
    hook: &Hook,
    packet: &Packet,
    digest: u64,
    request: &FlowKey,
    entry: &mut Flow,
) -> Option<u32> {
    let (skb, here) = (hook.skb, hook.skb.ifindex());
    let probe = PROBE.find(&0).filter(|probe| probe.digest == digest)?;
    let hops =
        probe.hop_limit.wrapping_sub(limits::hop_limit(skb, hook.network, packet.key.family)?);
    let uplink = entry.next_hop.request_uplink();
    // It comes out twice where a bridge floods it.
    let is_plain = !core::mem::replace(&mut probe.has_come_out, true)
        && hook.network != 0
        && !hook.is_loopback()
        && hops <= 1
        && skb.mark() | skb.priority() == 0
        && skb.header::<4>(hook.network)?.get::<u32, 0>() == probe.first_word
        && (uplink == 0 || uplink == here)
        && DEVICES.find(&here).is_some_and(|device| !device.has_busy_master());
    entry.next_hop.unlearn();
    let has_lapped = entry.has_lapped();
    entry.start_lap();
    let may_miss_segments =
        is_plain && (request.protocol != protocol::TCP || is_permitted(request, entry, has_lapped));
    may_miss_segments.then_some(())?;

    let (ethernet, hop) = (skb.header::<ETHERNET_LENGTH>(0)?, &mut entry.next_hop);
    let [_, first, second, third, _, _]: &mut [u32; 6] = must_cast_mut(hop);
    (*first, *second) = (ethernet.get::<u32, 0>(), ethernet.get::<u32, 4>());
    *third = ethernet.get::<u32, 8>();
    hop.learn(probe.arrival, here, hops != 0, limits::wire_length(skb, packet, hook.network));
    sys::barrier();
    hop.reach = reach::LEARNED;
    Some(probe.generation)
}

/// Asks the agent for the permit if there is none yet, or if it is to be renewed.
#[inline(never)]
fn is_permitted(request: &FlowKey, entry: &mut Flow, renew: bool) -> bool {
    let permit = Permit { tuple: *request, created: entry.created.into() };
    if !entry.next_hop.is_permitted() && PERMITS.find(&permit).is_some() {
        entry.next_hop.set_permitted();
    } else if renew || !entry.next_hop.is_permitted() {
        // If the ring is full, the next probe asks again.
        let _ = REQUESTS.output(permit, 0);
    }
    entry.next_hop.is_permitted()
}
