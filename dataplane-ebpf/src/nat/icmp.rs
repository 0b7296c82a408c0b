//! Translates an ICMP error: the packet that it quotes, backwards, and its own addresses.

use weir_abi::{Rewrite, checksum, family, protocol};

use super::headers;
use crate::{
    context::Skb,
    packet::{self, Layers, Packet, TCP_LENGTH, UDP_LENGTH, frame::Frame},
};

const CHECKSUM_OFFSET: u32 = 2;

/// Rewrites all but the outer IP header, and leaves in `to` what that is to become.
#[inline(never)]
pub fn rewrite_error(skb: Skb, packet: &Packet, layers: &Layers, to: &mut Rewrite) -> bool {
    let Some(quote_delta) = rewrite_quote(skb, layers, to) else { return false };
    let outer = &layers.outer.key;
    // A router keeps its address, unless the flow hides what lies behind it.
    if to.source == packet.key.source {
        to.source = outer.source;
    }
    let old = checksum::sum(outer.source) + checksum::sum(outer.destination);
    to.address_delta =
        checksum::delta(old, checksum::sum(to.source) + checksum::sum(to.destination));
    let field = layers.outer.transport + CHECKSUM_OFFSET;
    skb.add_to_transport(field, quote_delta, false).is_some()
        && (outer.family == family::IPV4
            || skb.add_to_pseudo_header(field, to.address_delta, false).is_some())
}

/// Returns what the quote's sum has grown by.
#[inline(always)]
fn rewrite_quote(skb: Skb, layers: &Layers, to: &Rewrite) -> Option<u16> {
    let quoted = &layers.quoted;
    let backwards = Rewrite {
        source: to.destination,
        destination: to.source,
        source_port: to.destination_port,
        destination_port: to.source_port,
        ..*to
    };
    skb.pull(layers.outer.end.min(quoted.transport + TCP_LENGTH as u32))?;
    let (network, transport) =
        (layers.outer.transport as usize + UDP_LENGTH, quoted.transport as usize);
    headers::addresses(skb, network, quoted.key.family, &backwards, 0)?;
    headers::ports(skb, transport, &backwards)?;
    let mut delta = u64::from(to.port_delta);
    // In IPv4 the quoted header's own checksum makes up for its addresses.
    if quoted.key.family == family::IPV6 {
        delta += u64::from(to.address_delta);
    }

    let field = transport + packet::checksum_offset(quoted.key.protocol);
    if quoted.key.protocol != protocol::SCTP && field + 2 <= layers.outer.end as usize {
        let old = skb.header::<2>(field)?.get::<u16, 0>();
        headers::full_checksum(skb, field, quoted.key.protocol == protocol::UDP, to.delta())?;
        let new = skb.header::<2>(field)?.get::<u16, 0>();
        delta += u64::from(checksum::delta(old.into(), new.into()));
    }
    Some(checksum::fold(delta))
}
