//! The nodes at the other ends of a Service's tunnels.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use super::Slice;
use super::digest::digest;

/// How the tunnel's packets name a node. Never zero.
pub(crate) fn node_id(name: &str) -> u32 {
    u32::try_from(digest(&[name.as_bytes()]) >> 32).unwrap_or(0).max(1)
}

/// Another node that has endpoints of a Service, in one family.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct RemoteNode {
    pub name: Arc<str>,
    /// One of those endpoints; a ready one if there is any.
    pub endpoint: IpAddr,
}

pub(super) fn remote_nodes(slices: &[Slice], here: &str) -> Vec<RemoteNode> {
    let mut nodes = BTreeMap::new();
    for endpoint in slices.iter().flat_map(|slice| &slice.endpoints) {
        if let Some(name) = endpoint.node.as_ref().filter(|name| ***name != *here) {
            let best = nodes.entry((name, endpoint.address.is_ipv4())).or_insert(endpoint);
            if !best.conditions.ready {
                *best = endpoint;
            }
        }
    }
    let nodes = nodes.into_iter();
    nodes.map(|((name, _), it)| RemoteNode { name: name.clone(), endpoint: it.address }).collect()
}
