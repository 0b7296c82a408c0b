use std::net::{IpAddr, Ipv4Addr};

use anyhow::ensure;
use weir::dataplane::{self, Access, Maps};
use weir_abi::{Flow, FlowKey, family, protocol, state};
use weir_tests::{Node, eventually};

pub const MIB: u64 = 1 << 20;

pub fn maps(node: &Node) -> Maps {
    Maps::open(&node.pins(), Access::ReadWrite).unwrap()
}

/// Makes up to `most` established connections, and returns how many the table has room for.
pub fn fill(node: &Node, most: u32) -> u32 {
    let maps = maps(node);
    let address = |first: [u8; 4], number: u32| {
        IpAddr::from(Ipv4Addr::from_bits(u32::from_be_bytes(first) + number)).into()
    };
    let idle = Flow { seen: dataplane::now(), state: state::ESTABLISHED, ..Flow::default() };
    let add = |number| {
        let request = FlowKey {
            source: address([100, 64, 0, 0], number),
            destination: address([203, 0, 113, 1], 0),
            source_port: 40_000,
            destination_port: 80,
            protocol: protocol::TCP,
            family: family::IPV4,
            ..FlowKey::default()
        };
        let (mut forward, mut back) = (idle, Flow { reply: 1, ..idle });
        forward.set_nat(&request, &FlowKey { destination: address([10, 128, 0, 1], 0), ..request });
        let reply = forward.peer_key(&request);
        back.set_nat(&reply, &request.reversed(reply.side));
        maps.flows.put_all(&[request, reply], &[forward, back])
    };
    (0..most).find(|number| add(*number).is_err()).unwrap_or(most)
}

/// Waits until the running agent's garbage collector has passed over so many flows.
pub fn wait_for_gc(node: &Node, flows: u32) {
    eventually(|| {
        let metrics = node.metrics();
        ensure!(metrics.sum("weir_sweep_duration_seconds_count", &[]) > 0.0, "no pass yet");
        let entries = metrics.sum("weir_map_entries", &[("map", "weir_flows")]);
        ensure!(entries >= f64::from(2 * flows), "it found {entries} entries");
        Ok(())
    });
}
