//! Keeps the datagrams of different address pairs apart, once they have been given the same pair.

use weir_abi::{Rewrite, checksum, family};

use crate::{context::Skb, packet::Layer};

/// The change depends on the addresses alone, so one sender's IDs stay distinct.
#[inline(never)]
pub fn rewrite_id(skb: Skb, layer: &Layer, to: &Rewrite) -> bool {
    // An IPv4 header's ID, and six bytes on its checksum.
    let mut words = [0_u16; 4];
    let at = layer.fragment_id_at;
    if to.address_delta == 0xffff || skb.load(at, &mut words).is_none() {
        return true;
    }
    let old = words[0];
    words[0] ^= to.address_delta.wrapping_mul(0x9e37);
    if layer.key.family == family::IPV4 {
        words[3] = checksum::adjust(words[3], u64::from(!old) + u64::from(words[0]));
    }
    skb.store(at, &words).is_some()
}
