//! `round-robin` and `least-connections`.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::ensure;
use aya::maps::{HashMap, Map, MapData};
use weir_abi::{BackendId, Load, names};
use weir_tests::matrix::{everywhere, in_parallel};
use weir_tests::{Family, Flow, Protocol, Signal, Slice, eventually};

use super::*;

/// The open flows that `n1` counts, over all backends.
fn counted(lab: &Lab) -> u32 {
    type Table = HashMap<MapData, [u8; size_of::<BackendId>()], [u8; size_of::<Load>()]>;
    let table =
        Table::try_from(Map::HashMap(MapData::from_pin(lab.n1.map_pin(names::LOADS)).unwrap()));
    let read = |(key, load): ([u8; 32], [u8; 8])| {
        let (key, load): (BackendId, Load) = (bytemuck::cast(key), bytemuck::cast(load));
        if key.is_host() { 0 } else { load.open_flows() }
    };
    table.unwrap().iter().flatten().map(read).sum()
}

#[track_caller]
fn wait_for_count(lab: &Lab, expected: u32) {
    eventually(|| {
        ensure!(counted(lab) == expected, "{} flows are counted, not {expected}", counted(lab));
        Ok(())
    });
}

fn hold(probe: &Probe, count: usize) -> (Vec<Flow>, BTreeMap<String, usize>) {
    let (mut flows, mut tally) = (Vec::new(), BTreeMap::new());
    for (flow, answer) in (0..count).map(|_| probe.hold()) {
        flows.push(flow);
        *tally.entry(answer.by).or_default() += 1;
    }
    (flows, tally)
}

#[test]
fn round_robin_is_exact_for_every_client_and_mode() {
    everywhere(|lab| {
        for mode in MODES {
            let service =
                service(lab, &[&lab.a1, &lab.b1, &lab.b2]).annotated("algorithm", "round-robin");
            for probe in clients(lab, mode, &deploy_in(lab, mode, service)) {
                let (_open, tally) = hold(&probe, 12);
                assert_eq!(tally, counts([("a1", 4), ("b1", 4), ("b2", 4)]), "{mode}: {probe}");
            }
        }
    });
}

#[test]
fn round_robin_is_exact_with_clients_on_every_cpu() {
    let lab = Lab::builder().shared();
    let service = lab
        .deploy(service(&lab, &[&lab.a1, &lab.a2, &lab.b1]).annotated("algorithm", "round-robin"));
    let all = Mutex::new(BTreeMap::<_, usize>::new());
    // Each node has turns of its own, so each makes a whole number of rounds.
    in_parallel([&lab.c1, &lab.c2, &lab.n1, &lab.c1, &lab.c2, &lab.n1], |client| {
        for (name, count) in tally(&client.tcp(service.cluster_ip(Family::V4)), 201) {
            *all.lock().unwrap().entry(name).or_default() += count;
        }
    });
    assert_eq!(all.into_inner().unwrap(), counts([("a1", 402), ("a2", 402), ("b1", 402)]));
}

#[test]
fn least_connections_fills_a_new_backend_for_every_client_and_mode() {
    everywhere(|lab| {
        for mode in MODES {
            let service =
                service(lab, &[&lab.a1, &lab.b1]).annotated("algorithm", "least-connections");
            let (service, mut open) = (deploy_in(lab, mode, service), Vec::new());
            let mut expect = |service: &Service, expected: BTreeMap<_, _>| {
                for probe in clients(lab, mode, service) {
                    let (flows, tally) = hold(&probe, expected.values().sum());
                    assert_eq!(tally, expected, "{mode}: {probe}");
                    open.push(flows);
                }
            };
            expect(&service, counts([("a1", 5), ("b1", 5)]));
            expect(
                &lab.deploy(service.backends(&[&lab.a1, &lab.b1, &lab.b2])),
                counts([("b2", 5)]),
            );
        }
    });
}

#[test]
fn least_connections_finds_the_idle_one_of_a_large_set() {
    let lab = Lab::builder().start_n1();
    let slices: Vec<_> = (9000..9041).map(|port| Slice::of(&[&lab.b1]).on_port(port)).collect();
    for port in 9000..9041 {
        lab.serve(&lab.b1, &port.to_string(), lab.b1.addresses, port);
    }
    let service = service(&lab, &[]).annotated("algorithm", "least-connections");
    let service = lab.deploy(service.slices(&slices[..40]));
    let probe = lab.c1.udp(service.cluster_ip(Family::V4));
    let (_old, before) = hold(&probe, 800);
    assert!(before.values().all(|count| (18..=22).contains(count)), "{before:?}");
    lab.deploy(service.slices(slices));
    let (_new, after) = hold(&probe, 60);
    assert!(after["9040"] >= 18, "{after:?}");
}

#[test]
fn the_counts_follow_closes_resets_expiry_and_restarts() {
    let lab = Lab::builder().flags(&["--conntrack-udp-timeout=2s"]).start_n1();
    let service = lab.deploy(service(&lab, &[&lab.a1, &lab.b1]));
    let tcp = clients(&lab, "snat", &service).only(Protocol::Tcp);
    let open = || tcp.0.iter().map(|probe| probe.hold().0).collect::<Vec<_>>();
    let earlier = open();
    let service = lab.deploy(service.annotated("algorithm", "least-connections"));
    let (closed, reset) = (open(), open());
    wait_for_count(&lab, 18);

    // The programs alone see to these.
    lab.n1.stop(Signal::SIGKILL);
    drop(closed);
    for flow in reset {
        flow.socket.set_linger(Some(Duration::ZERO)).unwrap();
    }
    wait_for_count(&lab, 6);
    clients(&lab, "snat", &service)
        .only(Protocol::Udp)
        .0
        .iter()
        .for_each(|probe| drop(probe.answer()));
    assert_eq!(counted(&lab), 12);
    lab.n1.start(&[]);
    wait_for_count(&lab, 6);
    drop(earlier);
    wait_for_count(&lab, 0);
}

#[test]
fn in_ipvs_mode_the_scheduler_and_the_timeouts_hold() {
    let flags = ["--proxy-mode=ipvs", "--ipvs-scheduler=wrr", "--ipvs-udp-timeout=2s"];
    let lab = Lab::builder().flags(&flags).start_n1();
    let service = lab.deploy(service(&lab, &[&lab.a1, &lab.b1]));
    let probe = lab.c1.udp(service.cluster_ip(Family::V4));
    assert_eq!(hold(&probe, 20).1, counts([("a1", 10), ("b1", 10)]));
    let (flow, first) = probe.hold();
    assert_eq!(flow.ask().unwrap().by, first.by);
    std::thread::sleep(Duration::from_secs(4));
    assert_ne!(flow.ask().unwrap().by, first.by, "it has expired, and gets the next in turn");
}
