//! Asks the kernel's routing and neighbour tables where a packet goes next.

use aya_ebpf::{
    bindings::{BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, bpf_fib_lookup},
    helpers::generated as helpers,
};
use bytemuck::{Pod, Zeroable};
use weir_abi::{Address, Device, Flow, FlowKey, Forwarding, NextHop, family, reach, tunnel};

use crate::{
    context::Hook,
    maps::{DEVICES, Lookup},
    packet::{
        Packet,
        frame::{Context, Frame},
    },
    sys::{Gateway, LOOPBACK},
};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

/// `struct bpf_fib_lookup` without its unions.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct FibLookup {
    family: u8,
    protocol: u8,
    source_port: u16,
    destination_port: u16,
    /// In: the packet's length. Out: the route's MTU, if the neighbour is known.
    mtu: u16,
    /// In: where the packet came in. Out: where it leaves.
    ifindex: u32,
    type_of_service: u32,
    source: [u32; 4],
    /// In: the destination. Out: the next hop.
    destination: [u32; 4],
    vlan: u32,
    source_link_address: [u8; 6],
    destination_link_address: [u8; 6],
}

const _: () = assert!(size_of::<FibLookup>() == size_of::<bpf_fib_lookup>());

#[inline(always)]
fn route_form(address: &Address, family: u8) -> [u32; 4] {
    if family == family::IPV4 { [address.words()[3], 0, 0, 0] } else { address.words() }
}

/// The route lookup of the packet in hand, if it has had one.
#[repr(C)]
pub struct Route {
    lookup: FibLookup,
    found: bool,
}

impl Route {
    #[inline(always)]
    pub fn forget(&mut self) {
        self.found = false;
    }

    /// Renews the flow's next hop, if its way of forwarding has one.
    #[inline(always)]
    pub fn renew(&mut self, hook: &Hook, packet: &Packet, flow: &mut Flow) -> bool {
        match flow.forwarding() {
            Forwarding::Stack
            | Forwarding::Hairpin
            | Forwarding::IntoTunnel
            | Forwarding::FromTunnel => true,
            Forwarding::Direct => self.towards_destination(hook, packet, flow),
            Forwarding::RedirectToIngress => {
                self.look_up(hook, packet, flow, true) || keep_device(&mut flow.next_hop)
            }
        }
    }

    /// Whether the router that the packet is going to is also the way to its source, which has
    /// therefore just sent it here. `flow` changes nothing.
    #[inline(always)]
    pub fn leads_back(&mut self, hook: &Hook, packet: &Packet, flow: &mut Flow) -> bool {
        let here = hook.skb.ifindex();
        self.look_up(hook, packet, flow, true);
        if !self.is_by(here) {
            return false;
        }
        let to_source: Address = bytemuck::must_cast(self.lookup.destination);
        self.look_up(hook, packet, flow, false);
        self.is_by(here) && to_source == bytemuck::must_cast(self.lookup.destination)
    }

    /// Sets the flow's next hop to that of the translated packet.
    #[inline(always)]
    pub(super) fn towards_destination(
        &mut self,
        hook: &Hook,
        packet: &Packet,
        flow: &mut Flow,
    ) -> bool {
        self.look_up(hook, packet, flow, false)
    }

    /// The address of the flow's next hop, if that is on the device `ifindex`.
    #[inline(always)]
    pub(super) fn neighbour_towards(
        &mut self,
        hook: &Hook,
        packet: &Packet,
        flow: &mut Flow,
        ifindex: u32,
    ) -> Option<Address> {
        if !self.found {
            // The flow goes on through the stack, and has no next hop of its own.
            self.towards_destination(hook, packet, flow);
            flow.next_hop = NextHop::zeroed();
        }
        self.is_by(ifindex).then_some(())?;
        let [family, words @ ..] = self.gateway();
        Some(if family == AF_INET.into() {
            Address::from_ipv4_word(words[0])
        } else {
            bytemuck::must_cast(words)
        })
    }

    /// Whether the lookup found a neighbour on the device `ifindex`.
    #[inline(always)]
    pub(super) fn is_by(&self, ifindex: u32) -> bool {
        self.found && self.lookup.ifindex == ifindex
    }

    #[inline(always)]
    pub(super) fn gateway(&self) -> Gateway {
        let [a, b, c, d] = self.lookup.destination;
        [self.lookup.family.into(), a, b, c, d]
    }

    /// Sets the flow's next hop to the device that routes to its source.
    #[inline(always)]
    pub(super) fn towards_source(&mut self, hook: &Hook, packet: &Packet, flow: &mut Flow) -> bool {
        self.look_up(hook, packet, flow, true)
    }

    /// Looks up the way to a tunnel's other end, for `inner`, which came in on the device `arrival`.
    /// Returns the device that it leaves by.
    #[inline(always)]
    pub(super) fn towards_tunnel_end<'run>(
        &mut self,
        context: impl Context,
        arrival: u32,
        inner: &FlowKey,
        end: &Address,
        hop: &mut NextHop,
    ) -> Option<&'run Device> {
        self.prepare(inner, arrival, (&inner.source, inner.source_port), (end, tunnel::PORT));
        self.ask(context, hop, false)
    }

    /// Looks up the translated packet, or if `backwards`, the way to its source.
    #[inline(never)]
    fn look_up(&mut self, hook: &Hook, packet: &Packet, flow: &mut Flow, backwards: bool) -> bool {
        let forwards_from_device = hook.at_ingress() && !backwards;
        // Routing rules see the node's own packets as coming in on loopback.
        let arrival = if forwards_from_device { hook.skb.ifindex() } else { LOOPBACK };
        let (key, Flow { to, next_hop: hop, reply, .. }) = (&packet.key, flow);
        // As in the stack, a request is routed before it gets its source. That depends on the route,
        // and must not then change which of several equal paths the flow takes.
        let (source, source_port, destination) = match (backwards, *reply) {
            (true, _) => (&to.destination, to.destination_port, &to.source),
            (false, 0) => (&key.source, key.source_port, &to.destination),
            (false, _) => (&to.source, to.source_port, &to.destination),
        };
        self.prepare(key, arrival, (source, source_port), (destination, to.destination_port));
        let found = self.ask(hook.skb, hop, backwards).is_some();
        if found
            && forwards_from_device
            && let Some(frame) = hook.skb.header::<6>(0)
        {
            hop.set_arrival_suffix(frame.get::<u16, 4>());
        }
        found
    }

    #[inline(always)]
    fn prepare(&mut self, key: &FlowKey, arrival: u32, from: (&Address, u16), to: (&Address, u16)) {
        let lookup = &mut self.lookup;
        *lookup = FibLookup::zeroed();
        lookup.family = if key.family == family::IPV4 { AF_INET } else { AF_INET6 };
        lookup.protocol = key.protocol;
        (lookup.source_port, lookup.destination_port) = (from.1.to_be(), to.1.to_be());
        // Any length makes the kernel report the MTU.
        (lookup.mtu, lookup.ifindex) = (1, arrival);
        lookup.source = route_form(from.0, key.family);
        lookup.destination = route_form(to.0, key.family);
    }

    #[inline(always)]
    fn ask<'run>(
        &mut self,
        context: impl Context,
        hop: &mut NextHop,
        backwards: bool,
    ) -> Option<&'run Device> {
        let lookup = &mut self.lookup;
        let size = const { size_of::<FibLookup>().cast_signed() as i32 };
        // SAFETY: `lookup` has the layout and size of the helper's parameters.
        let result = unsafe {
            helpers::bpf_fib_lookup(context.context(), (&raw mut *lookup).cast(), size, 0)
        };

        self.found = false;
        let resolved = result == BPF_FIB_LKUP_RET_SUCCESS.into();
        if !resolved && result != BPF_FIB_LKUP_RET_NO_NEIGH.into() {
            return None;
        }
        let device = DEVICES.find(&lookup.ifindex)?;
        hop.ifindex = lookup.ifindex;
        hop.mtu = if lookup.mtu > 1 { lookup.mtu.into() } else { device.mtu };
        hop.source_link_address = lookup.source_link_address;
        hop.destination_link_address = lookup.destination_link_address;
        hop.reach = match (device.ethernet, resolved, device.xdp_target) {
            _ if backwards => {
                hop.destination_link_address = device.link_address;
                reach::TC
            }
            (0, ..) => reach::TUNNEL,
            (_, false, _) => reach::UNRESOLVED,
            (_, true, 0) => reach::TC,
            (_, true, _) => reach::XDP,
        };
        self.found = true;
        Some(device)
    }
}

/// With no route to go by, a reply enters by the device that its request was leaving by.
#[inline(never)]
fn keep_device(hop: &mut NextHop) -> bool {
    let Some(device) = DEVICES.find(&hop.ifindex) else { return false };
    (hop.destination_link_address, hop.reach) = (device.link_address, reach::TC);
    true
}
