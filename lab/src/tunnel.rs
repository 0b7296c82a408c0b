//! The tunnel, as a test that plays one of its ends sees it.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::sync::mpsc;
use std::thread;

use anyhow::ensure;
use aya::maps::{Array, Map, MapData};
use weir_abi::tunnel::{Envelope, Header, Key, PORT, Settings, kind};
use weir_abi::{family, names};

use crate::{Host, Node, eventually};

/// What each node's key file holds at first.
pub const KEY: &str = "the-key-of-the-lab-which-is-no-secret";

pub fn settings(node: &Node) -> Settings {
    let map = Map::Array(MapData::from_pin(node.map_pin(names::TUNNEL)).expect("it is pinned"));
    let map = Array::<_, [u8; size_of::<Settings>()]>::try_from(map).expect("it is weir's");
    bytemuck::pod_read_unaligned(&map.get(&0, 0).expect("it has an element"))
}

/// The whole packet that carries `inner` between these addresses.
pub fn wrap(key: &Key, [from, to]: [IpAddr; 2], header: Header, inner: &[u8]) -> Vec<u8> {
    let mut envelope = Envelope::default();
    (envelope.source, envelope.destination, envelope.header) = (from.into(), to.into(), header);
    let start = bytemuck::bytes_of_mut(&mut envelope.inner);
    start.iter_mut().zip(inner).for_each(|(to, from)| *to = *from);
    envelope.seal(key, family::of(to), inner.len().try_into().expect("it is a packet"), 0);
    let ip = &bytemuck::bytes_of(&envelope.ip)[..if to.is_ipv4() { 20 } else { 40 }];
    [ip, bytemuck::bytes_of(&envelope.header), inner].concat()
}

/// Has `host` answer `node`'s IPv4 hellos from now on, as if it ran weir, and waits for the first.
/// Returns the number by which `node` knows it.
pub fn answer_hellos(host: &Host, node: &Node) -> u32 {
    let key = *settings(node).sending_key();
    let socket = host.enter(|| UdpSocket::bind((Ipv4Addr::UNSPECIFIED, PORT)));
    let socket = socket.expect("the port is free");
    let (greeted, numbers) = mpsc::sync_channel(1);
    thread::spawn(move || {
        let mut envelope = Envelope::default();
        while let Ok((_, sender)) = socket.recv_from(envelope.header.payload()) {
            let _ = greeted.try_send(u32::from_be(envelope.header.node));
            envelope.turn_back(kind::WELCOME);
            envelope.header.tag = envelope.tag(&key);
            let _ = socket.send_to(envelope.header.payload(), sender);
        }
    });
    wait_for_count(node, "answering", 1.0);
    numbers.recv().expect("a hello has come")
}

/// Waits until `node`'s agent has heard the other node, in both families, or has given up on it.
#[track_caller]
pub fn wait_for_peer(node: &Node, answers: bool) {
    wait_for_count(node, if answers { "answering" } else { "silent" }, 2.0);
}

#[track_caller]
fn wait_for_count(node: &Node, state: &str, least: f64) {
    eventually(|| {
        let count = node.metrics().sum("weir_tunnel_nodes", &[("state", state)]);
        ensure!(count >= least, "{} counts {count} nodes as {state}", node.name);
        Ok(())
    });
}
