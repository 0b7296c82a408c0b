//! Puts a packet into its envelope, and takes it out.

use aya_ebpf::programs::XdpContext;
use bytemuck::must_cast_ref;
use weir_abi::{
    checksum, family, protocol,
    tunnel::{Envelope, Header, Inner, PORT, kind, overhead},
};

use super::settings;
use crate::{
    context::{Hook, XdpFrame},
    packet::{self, ETHERNET_LENGTH, Layers, Packet, frame::Frame, shape},
};

const HEADER_LENGTH: u32 = size_of::<Header>() as u32;

/// Whether the packet, or the one that it quotes, is addressed as the tunnel's are.
#[inline(always)]
pub fn may_be_one(packet: &Packet) -> bool {
    let key = &packet.key;
    let port =
        if packet.shape == shape::ICMP_ERROR { key.source_port } else { key.destination_port };
    port == PORT && key.protocol == protocol::UDP && settings().is_on()
}

#[inline(always)]
fn quoted_length(length: u32) -> usize {
    (length as usize).min(size_of::<Inner>())
}

/// False for another kind of datagram.
#[inline(always)]
pub fn read(hook: &Hook, packet: &Packet, envelope: &mut Envelope) -> bool {
    let (start, key) = (u32::from(packet.transport), &packet.key);
    let is_plain = start as usize == hook.network + packet::ip_header_length(key.family);
    let inner = start + HEADER_LENGTH;
    if packet.shape != shape::WHOLE
        || !is_plain
        || inner > packet.end
        || hook.skb.load(start, &mut envelope.header).is_none()
    {
        return false;
    }
    (envelope.source, envelope.destination, envelope.inner) =
        (key.source, key.destination, [0; 11]);
    // A greeting has nothing inside.
    let _ = hook.skb.load_part(inner, &mut envelope.inner, quoted_length(packet.end - inner));
    envelope.header.is_marked()
}

#[inline(always)]
pub fn unwrap(hook: &Hook, family: u8) -> Option<()> {
    hook.skb.insert_before_network_header(-overhead(family).cast_signed())
}

/// The envelope has its addresses and its option. `digest` is the flow's.
#[inline(never)]
pub fn wrap(hook: &Hook, packet: &Packet, digest: u64, envelope: &mut Envelope) -> Option<()> {
    let (skb, network, family) = (hook.skb, hook.network as u32, packet.key.family);
    let (length, room) = (hook.ip_length(packet), overhead(family).cast_signed());
    if skb.length() > packet.end {
        skb.resize(packet.end)?;
    }
    envelope.inner = [0; 11];
    skb.load_part(network, &mut envelope.inner, quoted_length(length))?;
    envelope.seal(settings().sending_key(), family, length, (digest >> 32) as u16);
    // A packet that has been wrapped before on this machine has the marks that it needs.
    let may_need_offloads = packet.shape == shape::WHOLE
        && matches!(envelope.header.kind, kind::REQUEST | kind::RETURN);
    if !may_need_offloads || skb.insert_tunnel_headers(room, family).is_none() {
        skb.insert_before_network_header(room)?;
    }
    let outer = packet::ip_header_length(family);
    skb.store_part(network, &envelope.ip, outer)?;
    skb.store(network + outer as u32, &envelope.header)
}

/// What became of a frame that XDP was to wrap.
#[derive(Clone, Copy, PartialEq)]
pub enum Wrapped {
    Yes,
    Untouched,
    Spoilt,
}

/// The same for XDP. The link addresses are left to the caller.
#[inline(always)]
pub fn wrap_frame(
    frame: &XdpContext,
    packet: &Packet,
    digest: u64,
    envelope: &mut Envelope,
) -> Wrapped {
    let (network, family) = (ETHERNET_LENGTH as u32, packet.key.family);
    let (length, outer) = (packet.end - network, packet::ip_header_length(family));
    envelope.inner = [0; 11];
    if frame.load_part(network, &mut envelope.inner, quoted_length(length)).is_none()
        || frame.prepend(overhead(family)).is_none()
    {
        return Wrapped::Untouched;
    }
    envelope.seal(settings().sending_key(), family, length, (digest >> 32) as u16);
    let write = || {
        frame.header::<ETHERNET_LENGTH>(0)?.set::<u16, 12>(envelope.header.ethertype);
        frame.store_part(network, &envelope.ip, outer)?;
        frame.store_part(network + outer as u32, &envelope.header, size_of::<Header>())
    };
    write().map_or(Wrapped::Spoilt, |()| Wrapped::Yes)
}

/// Turns a hello into its answer, but for the link addresses.
#[inline(always)]
pub fn welcome(hook: &Hook, packet: &Packet, envelope: &mut Envelope) -> Option<()> {
    let (skb, start) = (hook.skb, u32::from(packet.transport));
    let before = sum(&envelope.header);
    envelope.turn_back(kind::WELCOME);
    envelope.header.udp.swap(0, 1);
    envelope.header.tag = envelope.tag(settings().sending_key());
    if packet.key.family == family::IPV4 {
        let addresses = [envelope.source.words()[3], envelope.destination.words()[3]];
        skb.store(start - 8, &addresses)?;
    } else {
        skb.store(start - 32, must_cast_ref::<_, [u64; 2]>(&envelope.source))?;
        skb.store(start - 16, must_cast_ref::<_, [u64; 2]>(&envelope.destination))?;
    }
    skb.store(start, &envelope.header)?;
    let field = start + packet::checksum_offset(protocol::UDP) as u32;
    skb.add_to_transport(field, checksum::delta(before, sum(&envelope.header)), true)
}

#[inline(always)]
fn sum(header: &Header) -> u64 {
    must_cast_ref::<_, [u32; 10]>(header).iter().map(|word| u64::from(*word)).sum()
}

/// Has an error about one of the tunnel's packets reach the agent's socket. The kernel learns a
/// path's MTU only for a socket, and the route lookups then report it.
#[inline(always)]
pub fn readdress_error(hook: &Hook, layers: &Layers, envelope: &mut Envelope) -> Option<()> {
    let (skb, quoted) = (hook.skb, layers.quoted.transport);
    skb.load(quoted, &mut envelope.header)?;
    envelope.header.is_marked().then_some(())?;
    let (old, new) = (envelope.header.udp[0], PORT.to_be());
    skb.pull(quoted + 2)?;
    skb.header::<2>(quoted as usize)?.set::<u16, 0>(new);
    skb.add_to_transport(layers.outer.transport + 2, checksum::delta(old.into(), new.into()), false)
}
