//! The tunnel: its envelopes, and what an entry node remembers of flows that have no entry.
//! `weir_abi::tunnel` has the rules.

pub mod envelope;
pub mod notes;

use aya_ebpf::{
    btf_maps::{Array, HashMap},
    macros::btf_map,
};
use weir_abi::tunnel::{Peer, Settings};

use crate::maps::{Lookup, Only, Sparse};

#[btf_map(name = "weir_tunnel")]
static SETTINGS: Array<Settings, 1> = Array::new();
#[btf_map(name = "weir_nodes")]
static NODES: Sparse<Peer, u32, 16384> = HashMap::new();

#[inline(always)]
pub fn settings<'run>() -> &'run Settings {
    SETTINGS.only()
}

/// Whether the node with this ID answers in the tunnel.
#[inline(always)]
pub fn reaches(node: u32, family: u8) -> bool {
    settings().is_on() && NODES.find(&Peer { node, family: family.into() }).is_some()
}
