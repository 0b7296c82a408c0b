//! Keeps the datagrams of different address pairs apart, once they have been given the same pair.

use weir_abi::{Rewrite, checksum, family};

use crate::{context::Skb, packet::Layer};

/// The change depends on the addresses alone, so one sender's IDs stay distinct.
#[inline(never)]
pub fn rewrite_id(skb: Skb, layer: &Layer, to: &Rewrite) -> bool {
    // An IPv4 header's ID, and six bytes on its checksum. In IPv6 the packet may end before that.
    let (mut words, is_ipv4) = ([0_u16; 4], layer.key.family == family::IPV4);
    let (at, length) = (layer.fragment_id_at, if is_ipv4 { 8 } else { 2 });
    if to.address_delta == 0xffff {
        return true;
    }
    if skb.load_part(at, &mut words, length).is_none() {
        return false;
    }
    let old = words[0];
    words[0] ^= to.address_delta.wrapping_mul(0x9e37);
    words[3] = checksum::adjust(words[3], u64::from(!old) + u64::from(words[0]));
    skb.store_part(at, &words, length).is_some()
}
