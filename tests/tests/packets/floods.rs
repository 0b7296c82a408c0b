//! More flows than there is room for.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::ensure;
use aya::maps::{Array, Map, MapData};
use weir_abi::{Config, Counter, names};
use weir_tests::matrix::{in_parallel, on_each_cni};
use weir_tests::raw::Sender;
use weir_tests::{Addresses, Failure, Family, Lab, Protocol, Signal, eventually, request};

use crate::craft;

/// The lab's router drops whatever is sent back to these.
const NOBODY: Addresses = Addresses::new([10, 240, 0, 0], [0xfd00, 0x240, 0, 0, 0, 0, 0, 0]);

/// Sends the first packet of a flow from each of these made-up clients.
fn flood(lab: &Lab, protocol: Protocol, target: SocketAddr, clients: std::ops::Range<u32>) {
    let (sender, payload) = (Sender::new(&lab.client, target.ip()), request(0, 0));
    for client in clients {
        let source = NOBODY.plus(client).at(Family::of(target.ip()), 5000);
        sender.send(&match protocol {
            Protocol::Tcp => craft::syn(source, target, &[]),
            _ => craft::udp(source, target, &payload),
        });
    }
}

#[test]
fn a_flood_breaks_no_flow_and_leaves_room_for_new_ones() {
    const TABLE: u32 = 1024;
    on_each_cni(|builder| {
        let sizes = [format!("--max-flows={TABLE}"), format!("--max-pending-flows={TABLE}")];
        let lab = builder.flags(&[&sizes[0], &sizes[1]]).start_n1();
        let service =
            lab.deploy(lab.service().backends(&[&lab.a1, &lab.b1]).balancer(lab.n1.vip()));
        let probes = lab.probes(&lab.clients(), service.external());
        let held = probes.hold();
        let opened = lab.n1.counter(Counter::FlowOpened);
        for (protocol, family) in [(Protocol::Tcp, Family::V4), (Protocol::Udp, Family::V6)] {
            for start in (0..10).map(|round| round * TABLE) {
                flood(&lab, protocol, service.vip(family), start..start + TABLE);
                if protocol == Protocol::Tcp {
                    held.are_intact();
                }
            }
            // The echo servers' buffers may still be full of the flood.
            lab.probes(&[&lab.c2], lab.a1.addresses.port(8080)).reach(&["a1"]);
            lab.probes(&[&lab.c2], lab.b1.addresses.port(8080)).reach(&["b1"]);
            held.are_intact();
            for probe in probes.clone() {
                probe.answer();
            }
        }
        assert!(
            lab.n1.counter(Counter::FlowOpened) - opened > u64::from(TABLE) * 10,
            "the floods did not arrive"
        );
    });
}

#[test]
fn refusals_are_rate_limited() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(lab.service().balancer(lab.n1.vip()));
    // A limit that even an emulated machine can exceed. The agent would put its own back.
    lab.n1.stop(Signal::SIGKILL);
    let map = Map::Array(MapData::from_pin(lab.n1.map_pin(names::CONFIG)).unwrap());
    let mut map = Array::<_, [u8; size_of::<Config>()]>::try_from(map).unwrap();
    let mut config: Config = bytemuck::pod_read_unaligned(&map.get(&0, 0).unwrap());
    assert!((100..=10_000).contains(&config.answers_per_tick));
    config.answers_per_tick = 2;
    map.set(0, bytemuck::must_cast::<_, [u8; size_of::<Config>()]>(config), 0).unwrap();

    for protocol in Protocol::COMMON {
        let suppressed = lab.n1.counter(Counter::AnswerSuppressed);
        flood(&lab, protocol, service.vip(Family::V4), 0..500);
        eventually(|| {
            let count = lab.n1.counter(Counter::AnswerSuppressed) - suppressed;
            ensure!(count > 250, "only {count} of 500 {protocol:?} requests went unanswered");
            Ok(())
        });
        lab.client.probe(protocol, service.vip(Family::V4)).fails(Failure::Refused);
    }
}

#[test]
fn running_out_of_source_ports_hurts_one_backend_until_a_flow_ends() {
    in_parallel(["--forward=direct", "--forward=stack"], |forward| {
        let lab = Lab::builder().flags(&["--snat-ports=61000-61007", forward]).start_n1();
        let [busy, idle] = [&lab.b1, &lab.b2]
            .map(|pod| lab.deploy(lab.service().backends(&[pod]).balancer(lab.n1.vip())));
        for probe in lab.probes(&[&lab.client], busy.external()).only(Protocol::Tcp) {
            let exhausted = lab.n1.counter(Counter::PortsExhausted);
            let mut held: Vec<_> = (0..8).map(|_| probe.hold()).collect();
            held.sort_by_key(|(_, answer)| answer.peer.port());
            assert!(held.iter().map(|(_, answer)| answer.peer.port()).eq(61_000..=61_007));

            assert_eq!(
                probe.clone().timeout(Duration::from_millis(300)).ask(),
                Err(Failure::Dropped)
            );
            assert!(lab.n1.counter(Counter::PortsExhausted) > exhausted);
            assert_eq!(lab.client.tcp(idle.vip(probe.family())).answer().by, "b2");
            for (flow, answer) in &held {
                assert_eq!(flow.ask().as_ref(), Ok(answer));
            }

            held.pop();
            // Twice, since the port's next holder must give it up too.
            assert_eq!([(); 2].map(|()| probe.answer().peer.port()), [61_007; 2]);
        }
        lab.n1.wait_for_log("--snat-ports");
    });
}
