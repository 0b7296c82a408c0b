//! The fourth stage, NAT: writes a flow's tuple into a packet, and keeps its checksums true.

mod fragment;
pub mod headers;
mod icmp;
pub mod mss;
mod sctp;
pub mod skb;

use weir_abi::{Reason, Rewrite, protocol};

use crate::{
    context::Hook,
    packet::{Layers, Packet, shape},
};

/// Rewrites a packet of any shape whose headers have been pulled, and takes `hops` (0 or 1) off its
/// hop limit. For an ICMP error, `to` is left as what the outer header became.
#[inline(always)]
pub fn translate(
    hook: &Hook,
    packet: &Packet,
    layers: &Layers,
    to: &mut Rewrite,
    hops: u8,
) -> Result<(), Reason> {
    let (buffer, mut owed) = (hook.skb, 0);
    if matches!(packet.shape, shape::FIRST_FRAGMENT | shape::LATER_FRAGMENT) {
        fragment::rewrite_id(buffer, &layers.outer, to).then_some(()).ok_or(FAILED)?;
    }
    match packet.shape {
        shape::ICMP_ERROR => {
            icmp::rewrite_error(buffer, packet, layers, to).then_some(()).ok_or(FAILED)?;
        }
        shape::LATER_FRAGMENT => {}
        _ if packet.key.protocol == protocol::SCTP => sctp::rewrite_ports(buffer, packet, to)?,
        _ => {
            let start = packet.transport.into();
            owed = skb::checksum(buffer, || buffer, packet, start, to).ok_or(FAILED)?;
            headers::ports(buffer, start, to).ok_or(FAILED)?;
        }
    }
    skb::addresses(buffer, buffer, hook.network, packet.key.family, to, hops, owed).ok_or(FAILED)
}

const FAILED: Reason = Reason::RewriteFailed;
