//! Safe forms of the socket buffer's fields and helpers.

use core::{
    ffi::c_void,
    mem::offset_of,
    ptr::{self, read_volatile, write_volatile},
};

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6,
        BPF_F_ADJ_ROOM_ENCAP_L4_UDP, BPF_F_ADJ_ROOM_FIXED_GSO, BPF_F_INGRESS, BPF_F_MARK_MANGLED_0,
        BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM,
        bpf_adj_room_mode::{BPF_ADJ_ROOM_MAC, BPF_ADJ_ROOM_NET},
    },
    helpers::generated as helpers,
    programs::TcContext,
};
use bytemuck::Pod;
use weir_abi::{Device, FlowKey, device_role, family, protocol};

use super::socket::FullSocket;
use crate::{
    maps::{DEVICES, Lookup},
    packet::frame::{Context, Frame},
    sys,
};

const PACKET_BROADCAST: u32 = 1;
const PACKET_MULTICAST: u32 = 2;
const PACKET_OTHERHOST: u32 = 3;
const VLAN_ID: u32 = 0xfff;
const TCP_LISTEN: u32 = 10;
/// Where an Ethernet header has its addresses.
const DESTINATION: usize = 0;
const SOURCE: usize = 6;

/// Tells the next of weir's hooks that a packet is already translated. It rides in `tc_index`: the
/// firewall mark belongs to the CNI, and a bridge clears the control buffer.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Bypass {
    Egress = 0x5e00,
    Ingress = 0x5f00,
}

/// In the same place: the packet is to show what the stack does with its flow.
const PROBE: u32 = 0x5d00;

#[derive(Clone, Copy)]
pub struct Skb<'a>(&'a core::cell::UnsafeCell<__sk_buff>);

impl Context for Skb<'_> {
    const DATA: usize = offset_of!(__sk_buff, data);
    const DATA_END: usize = offset_of!(__sk_buff, data_end);

    #[inline(always)]
    fn context(self) -> *mut c_void {
        self.raw().cast()
    }
}

/// Reads a field whole: the verifier rewrites each access, and knows no merged form.
macro_rules! field {
    ($skb:expr, $($field:tt)+) => {
        // SAFETY: the context is valid while the program runs.
        unsafe { read_volatile(&raw const (*$skb.raw()).$($field)+) }
    };
}

/// Calls a helper whose only pointer is the socket buffer; `Some` if it succeeded.
macro_rules! call {
    ($helper:ident($skb:expr $(, $argument:expr)*)) => {
        // SAFETY: the context is valid, and the kernel checks the numbers.
        (unsafe { helpers::$helper($skb.raw() $(, $argument)*) } == 0).then_some(())
    };
}

impl<'a> Skb<'a> {
    /// For [`Self::has_receiver`]: the device's own.
    pub const THIS_NETNS: i32 = -1;

    #[inline(always)]
    pub fn new(context: &'a TcContext) -> Self {
        // SAFETY: a `TcContext` holds the running program's context.
        unsafe { Self::from_raw(context.skb.skb) }
    }

    /// # Safety
    /// `skb` is the running program's context.
    #[inline(always)]
    pub unsafe fn from_raw(skb: *mut __sk_buff) -> Self {
        // SAFETY: the context is valid while the program runs.
        Self(unsafe { &*skb.cast() })
    }

    #[inline(always)]
    pub fn raw(self) -> *mut __sk_buff {
        self.0.get()
    }

    #[inline(always)]
    pub fn length(self) -> u32 {
        field!(self, len)
    }

    #[inline(always)]
    pub fn ifindex(self) -> u32 {
        field!(self, ifindex)
    }

    /// In network order.
    #[inline(always)]
    pub fn ethertype(self) -> u16 {
        field!(self, protocol) as u16
    }

    /// The payload of each segment, or zero if the packet is not to be segmented.
    #[inline(always)]
    pub fn segment_size(self) -> u32 {
        field!(self, gso_size)
    }

    #[inline(always)]
    pub fn is_tagged(self) -> bool {
        field!(self, vlan_present) != 0 && field!(self, vlan_tci) & VLAN_ID != 0
    }

    #[inline(always)]
    pub fn is_multicast(self) -> bool {
        matches!(field!(self, pkt_type), PACKET_BROADCAST | PACKET_MULTICAST)
    }

    /// An uplink also receives frames for the macvlan devices on top of it, and for the other hosts
    /// on its bridge.
    #[inline(always)]
    pub fn is_for_another_device(self) -> bool {
        field!(self, pkt_type) == PACKET_OTHERHOST && !self.is_for_this_port()
    }

    /// To the kernel, all that a bridge's port receives is for another host.
    #[inline(never)]
    fn is_for_this_port(self) -> bool {
        DEVICES.find(&self.ifindex()).is_some_and(|device| {
            device.role == device_role::POD_LINK || self.names_device(DESTINATION, device)
        })
    }

    /// Whether a pod bridge only passes this frame on, to another host on it.
    #[inline(never)]
    pub(super) fn is_bridged_past(self) -> bool {
        field!(self, pkt_type) == PACKET_OTHERHOST
            && DEVICES
                .find(&self.ifindex())
                .is_some_and(|device| !self.names_device(DESTINATION, device))
    }

    /// Whether the frame is a macvlan's or a bridged guest's, which only leaves by this device.
    #[inline(never)]
    pub(super) fn is_from_guest(self) -> bool {
        DEVICES.find(&self.ifindex()).is_some_and(|device| !self.names_device(SOURCE, device))
    }

    /// Whether the link address at `offset` is the one that the node has on `device`.
    #[inline(always)]
    fn names_device(self, offset: usize, device: &Device) -> bool {
        let [a, b, c, d, rest @ ..] = device.link_address;
        self.header::<6>(offset).is_some_and(|address| {
            address.get::<u32, 0>() == u32::from_ne_bytes([a, b, c, d])
                && address.get::<u16, 4>() == u16::from_ne_bytes(rest)
        })
    }

    /// The firewall mark.
    #[inline(always)]
    pub fn mark(self) -> u32 {
        field!(self, mark)
    }

    #[inline(always)]
    pub fn priority(self) -> u32 {
        field!(self, priority)
    }

    #[inline(always)]
    pub fn set_priority(self, priority: u32) {
        // SAFETY: the context is valid, and this field is writable.
        unsafe { write_volatile(&raw mut (*self.raw()).priority, priority) }
    }

    #[inline(always)]
    pub fn has_socket(self) -> bool {
        !field!(self, __bindgen_anon_2.sk).is_null()
    }

    #[inline(always)]
    pub fn bypasses_egress(self) -> bool {
        field!(self, tc_index) == Bypass::Egress as u32
    }

    /// Also clears the bypass of a packet that another node on this machine sent over a veth.
    #[inline(always)]
    pub fn take_ingress_bypass(self) -> bool {
        let index = field!(self, tc_index);
        let bypasses = index == Bypass::Ingress as u32;
        if bypasses || index == Bypass::Egress as u32 || index == PROBE {
            self.set_tc_index(0);
        }
        bypasses
    }

    #[inline(always)]
    pub fn set_bypass(self, bypass: Bypass) {
        self.set_tc_index(bypass as u32);
    }

    #[inline(always)]
    pub fn is_probe(self) -> bool {
        field!(self, tc_index) == PROBE
    }

    #[inline(always)]
    pub fn set_probe(self, is_probe: bool) {
        self.set_tc_index(if is_probe { PROBE } else { 0 });
    }

    #[inline(always)]
    fn set_tc_index(self, index: u32) {
        // SAFETY: the context is valid, and this field is writable.
        unsafe { write_volatile(&raw mut (*self.raw()).tc_index, index) }
    }

    /// Reads from anywhere in the packet, also from the part that cannot be reached directly.
    #[inline(always)]
    pub fn load<T: Pod>(self, offset: u32, into: &mut T) -> Option<()> {
        self.load_bytes(offset, into, size_of::<T>() as u32)
    }

    /// Fills the first `length` bytes of `into`.
    #[inline(always)]
    pub fn load_part<T: Pod>(self, offset: u32, into: &mut T, length: usize) -> Option<()> {
        self.load_bytes(offset, into, bounded::<T>(length)?)
    }

    #[inline(always)]
    fn load_bytes<T: Pod>(self, offset: u32, into: &mut T, length: u32) -> Option<()> {
        let into = ptr::from_mut(into).cast();
        // SAFETY: `into` has `length` bytes, and any bytes are a valid `T`.
        (unsafe { helpers::bpf_skb_load_bytes(self.context(), offset, into, length) } == 0)
            .then_some(())
    }

    /// Writes the first `length` bytes of `from`, and keeps the NIC's sum of the packet true.
    #[inline(always)]
    pub fn store_part<T: Pod>(self, offset: u32, from: &T, length: usize) -> Option<()> {
        let length = bounded::<T>(length)?;
        let (from, flags) = (ptr::from_ref(from).cast(), BPF_F_RECOMPUTE_CSUM.into());
        // SAFETY: `from` has `length` bytes.
        (unsafe { helpers::bpf_skb_store_bytes(self.raw(), offset, from, length, flags) } == 0)
            .then_some(())
    }

    #[inline(always)]
    pub fn store<T: Pod>(self, offset: u32, from: &T) -> Option<()> {
        self.store_part(offset, from, size_of::<T>())
    }

    /// Makes the first `length` bytes reachable and writable.
    #[inline(always)]
    pub fn pull(self, length: u32) -> Option<()> {
        call!(bpf_skb_pull_data(self, length))
    }

    #[inline(always)]
    pub fn resize(self, length: u32) -> Option<()> {
        call!(bpf_skb_change_tail(self, length, 0))
    }

    #[inline(always)]
    pub fn prepend(self, length: u32) -> Option<()> {
        call!(bpf_skb_change_head(self, length, 0))
    }

    /// A negative `length` removes bytes. Segments keep their size.
    #[inline(always)]
    pub fn insert_before_network_header(self, length: i32) -> Option<()> {
        call!(bpf_skb_adjust_room(self, length, BPF_ADJ_ROOM_MAC, BPF_F_ADJ_ROOM_FIXED_GSO.into()))
    }

    /// The same for a UDP tunnel's headers, so that segmentation and checksum offloads reach past
    /// them. It fails if the buffer is marked so already.
    #[inline(always)]
    pub fn insert_tunnel_headers(self, length: i32, family: u8) -> Option<()> {
        let outer = if family == family::IPV4 {
            BPF_F_ADJ_ROOM_ENCAP_L3_IPV4
        } else {
            BPF_F_ADJ_ROOM_ENCAP_L3_IPV6
        };
        let flags = outer | BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_FIXED_GSO;
        call!(bpf_skb_adjust_room(self, length, BPF_ADJ_ROOM_MAC, flags.into()))
    }

    /// For a plain IP header. A negative `length` removes up to 4,095 bytes.
    #[inline(always)]
    pub fn insert_after_network_header(self, length: i32) -> Option<()> {
        call!(bpf_skb_adjust_room(self, length, BPF_ADJ_ROOM_NET, 0))
    }

    /// Queues a copy as if this device had just received it.
    #[inline(always)]
    pub fn receive_copy(self) -> Option<()> {
        let ifindex = self.ifindex();
        call!(bpf_clone_redirect(self, ifindex, BPF_F_INGRESS.into()))
    }

    /// Sends a copy out of this device. Its egress hook runs before this returns.
    #[inline(always)]
    pub fn send_copy(self) -> Option<()> {
        let ifindex = self.ifindex();
        call!(bpf_clone_redirect(self, ifindex, 0))
    }

    /// Updates the transport checksum at `offset` for a change to the pseudo-header, whether the
    /// checksum is full or `CHECKSUM_PARTIAL`.
    #[inline(always)]
    pub fn add_to_pseudo_header(self, offset: u32, delta: u16, udp: bool) -> Option<()> {
        let flags = BPF_F_PSEUDO_HDR | if udp { BPF_F_MARK_MANGLED_0 } else { 0 };
        call!(bpf_l4_csum_replace(self, offset, 0, delta.into(), flags.into()))
    }

    /// The same for a change to the bytes that the checksum covers.
    #[inline(always)]
    pub fn add_to_transport(self, offset: u32, delta: u16, udp: bool) -> Option<()> {
        let flags = if udp { BPF_F_MARK_MANGLED_0 } else { 0 };
        call!(bpf_l4_csum_replace(self, offset, 0, delta.into(), flags.into()))
    }

    /// Updates the NIC's sum of the whole packet (`CHECKSUM_COMPLETE`), if there is one.
    #[inline(always)]
    pub fn add_to_packet_sum(self, delta: u32) {
        // SAFETY: the context is valid.
        unsafe { helpers::bpf_csum_update(self.raw(), delta) };
    }

    /// The socket that sent this packet.
    #[inline(always)]
    pub fn socket(self) -> Option<FullSocket<'a>> {
        let socket = field!(self, __bindgen_anon_2.sk);
        if socket.is_null() {
            return None;
        }
        // SAFETY: the helper gives a full socket or null, which lives as long as the packet.
        unsafe { FullSocket::new(helpers::bpf_sk_fullsock(socket)) }
    }

    /// Whether the network namespace `netns` has a TCP connection or a UDP socket that would
    /// receive `key`.
    #[inline(always)]
    pub fn has_receiver(self, netns: i32, key: &FlowKey) -> bool {
        let (from, to) = (key.source.words(), key.destination.words());
        let ports = bytemuck::must_cast([key.source_port.to_be(), key.destination_port.to_be()]);
        let (context, netns) = (self.context(), i64::from(netns).cast_unsigned());
        let lookup = |tuple: *mut u32, size: u32| {
            // SAFETY: `tuple` has `size` bytes, laid out as a `bpf_sock_tuple`; the socket is
            // checked before use, and released.
            unsafe {
                if key.protocol == protocol::UDP {
                    let socket = helpers::bpf_sk_lookup_udp(context, tuple.cast(), size, netns, 0);
                    return !socket.is_null() && helpers::bpf_sk_release(socket.cast()) == 0;
                }
                let socket = helpers::bpf_skc_lookup_tcp(context, tuple.cast(), size, netns, 0);
                if socket.is_null() {
                    return false;
                }
                let state = read_volatile(&raw const (*socket).state);
                helpers::bpf_sk_release(socket.cast());
                state != TCP_LISTEN
            }
        };
        let mut tuple = [from[0], from[1], from[2], from[3], to[0], to[1], to[2], to[3], ports];
        if key.family == family::IPV4 {
            (tuple[0], tuple[1], tuple[2]) = (from[3], to[3], ports);
            lookup(tuple.as_mut_ptr(), 12)
        } else {
            lookup(tuple.as_mut_ptr(), 36)
        }
    }
}

/// `length`, if it is at least one byte and fits a `T`, in a form that the verifier can follow.
#[inline(always)]
pub(super) fn bounded<T>(length: usize) -> Option<u32> {
    let less_one = length.wrapping_sub(1);
    (less_one < size_of::<T>()).then(|| (sys::at_most(less_one, size_of::<T>() - 1) + 1) as u32)
}
