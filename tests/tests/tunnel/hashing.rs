//! The consistent hashes, in the programs.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, ensure};
use aya::maps::{HashMap, Map, MapData};
use weir::dataplane::{Access, Maps};
use weir_abi::rendezvous::{Contest, Field, RUN, Seeds, hash_of_tuple};
use weir_abi::{BackendKey, FrontendKey, family, names, protocol};
use weir_tests::addresses::{CLIENT, OTHER_CLIENT};
use weir_tests::raw::Sender;
use weir_tests::{Endpoint, Family, Protocol, Signal, Slice, craft, eventually};

use super::*;

type Table = HashMap<MapData, [u8; size_of::<BackendKey>()], [u8; size_of::<Seeds>()]>;

fn seeds_of(lab: &Lab) -> Table {
    Table::try_from(Map::HashMap(MapData::from_pin(lab.n1.map_pin(names::SEEDS)).unwrap())).unwrap()
}

/// Pods that do not exist.
fn idle(lab: &Lab, numbers: Range<usize>) -> Vec<Endpoint> {
    let address = |number| lab.b1.addresses.plus(100 + u32::try_from(number).unwrap());
    numbers.map(|number| Endpoint { addresses: address(number), ..lab.b1.endpoint() }).collect()
}

/// Which backend each of 120 fixed tuples gets, as new flows.
fn choices(lab: &Lab, service: &Service) -> Vec<String> {
    let probes = from_outside(lab, service).only(Protocol::Udp);
    let all = (0..60).flat_map(|number| probes.clone().source_port(22_000 + number));
    let choices = all.map(|probe| probe.answer().by).collect();
    for node in lab.nodes() {
        weir_tests::stdout_of(&mut node.weir(&["flows", &service.name, "--delete"]));
    }
    choices
}

#[test]
fn nodes_choose_alike_and_a_backend_that_leaves_moves_only_its_flows() {
    let lab = Lab::builder().flags(&["--algorithm=maglev"]).start();
    let pods = [&lab.a1, &lab.a2, &lab.b1, &lab.b2];
    let service = lab.deploy(lab.service().backends(&pods).balancer(lab.n1.vip()));
    let before = choices(&lab, &service);
    assert_eq!(BTreeSet::from_iter(&before).len(), 4);
    lab.probes(&[&lab.c1, &lab.n1], service.internal()).reach(&["a1", "a2", "b1", "b2"]);

    let service = lab.deploy(service.backends(&[&lab.b2, &lab.a1, &lab.b1, &lab.a2]));
    lab.route(service.external().addresses, &lab.n2);
    assert_eq!(choices(&lab, &service), before);
    let service = lab.deploy(service.backends(&pods[..3]));
    let after = choices(&lab, &service);
    assert!(before.iter().zip(&after).all(|(old, new)| (old == new) == (old != "b2")), "{after:?}");
}

#[test]
fn a_hash_of_the_source_gives_a_client_one_backend_on_every_node() {
    let lab = Lab::builder().shared();
    let plain =
        || lab.service().backends(&[&lab.a1, &lab.a2, &lab.b1, &lab.b2]).balancer(lab.n1.vip());
    for service in [
        plain().annotated("algorithm", "source-hash"),
        plain().annotated("algorithm", "maglev").affinity(60),
    ] {
        let service = lab.deploy(service);
        for (client, family) in
            [CLIENT, OTHER_CLIENT].into_iter().flat_map(|it| Family::ALL.map(|family| (it, family)))
        {
            let at = |target| lab.probes(&[&lab.client], target).source(client).family(family);
            let backend = at(service.external()).0[0].answer().by;
            for target in [service.external(), service.on(&lab.n1), service.on(&lab.n2)] {
                at(target).reach(&[&backend]);
            }
        }
        for probe in lab.probes(&[&lab.c1, &lab.n1], service.internal()) {
            probe.reaches(&[&probe.answer().by]);
        }
    }
}

/// A verifier rewrites what it loads, and nodes with different kernels must choose alike.
#[test]
fn smoke_the_programs_choose_as_the_pinned_hash_does() {
    const FLOWS: u16 = 200;
    let lab = Lab::builder().flags(&["--algorithm=maglev", "--failover=false"]).start_n1();
    let maps = Maps::open(&lab.n1.pins(), Access::ReadOnly).unwrap();
    let slice = |numbers| Slice { endpoints: idle(&lab, numbers), ..Slice::of(&[]) };
    for [light, middle, heavy] in [[100, 100, 100], [1, 7, 90]] {
        let slices = [
            slice(0..2).weighing(heavy),
            slice(2..32).weighing(middle),
            slice(32..RUN + 60).weighing(light),
        ];
        let to = lab.deploy(lab.service().slices(slices)).cluster_ip(Family::V6);
        let sender = Sender::new(&lab.c1, to.ip());
        let flows = eventually(|| {
            for port in 22_000..22_000 + FLOWS {
                sender.send(&craft::udp(lab.c1.at(Family::V6, port), to, b"?"));
            }
            let all = maps.flows.entries().flatten();
            let flows: Vec<_> = all.filter(|(key, _)| key.destination == to.ip().into()).collect();
            ensure!(flows.len() == usize::from(FLOWS), "there are {} flows", flows.len());
            Ok(flows)
        });

        let frontend = FrontendKey::new(to.ip().into(), to.port(), protocol::UDP, family::IPV6);
        let set = maps.frontends.get(&frontend).unwrap().unwrap().cluster_set;
        let (seeds, at) = (seeds_of(&lab), |slot| BackendKey { set, slot, reserved: 0 });
        let runs = (0..).map_while(|slot| seeds.get(&bytemuck::cast(at(slot)), 0).ok());
        let runs: Vec<Seeds> = runs.map(bytemuck::cast).collect();
        for (key, flow) in flows {
            let mut contest = Contest::new(hash_of_tuple(&key), Field::Weighted, 0, 0);
            for run in &runs {
                contest.enter(run);
            }
            let winner = maps.backends.get(&at(contest.best.slot())).unwrap().unwrap();
            assert_eq!(flow.to.destination, winner.address, "{key:?}");
        }
    }
}

#[test]
fn seeds_are_kept_only_for_sets_that_hash_and_are_repaired_and_freed() {
    let lab = Lab::builder().flags(&["--iptables-sync-period=1s"]).start_n1();
    let mut table = seeds_of(&lab);
    let wait_for = |table: &Table, runs| {
        eventually(|| {
            let entries: BTreeSet<_> = table.iter().flatten().collect();
            ensure!(entries.len() == runs, "there are {} runs", entries.len());
            Ok(entries)
        })
    };
    let service = lab.deploy(lab.service().endpoints(idle(&lab, 0..2 * RUN + 1)));
    wait_for(&table, 0);
    let service = lab.deploy(service.annotated("algorithm", "maglev"));
    let written = wait_for(&table, 6);
    lab.n1.restart(Signal::SIGKILL);
    assert_eq!(wait_for(&table, 6), written);

    table.remove(&written.first().unwrap().0).unwrap();
    assert_eq!(wait_for(&table, 6), written);
    lab.delete(&service);
    wait_for(&table, 0);
}

#[test]
fn a_bad_annotation_is_told_as_an_event_and_the_service_is_served() {
    let lab = Lab::builder().api_server().start_n1();
    let service = lab.deploy(service(&lab, "tunel", &[&lab.a1, &lab.b1]));
    from_outside(&lab, &service).reach(&["a1", "b1"]);
    let message = eventually(|| {
        let events = lab.cluster.api().get("/api/v1/events?fieldSelector=reason=InvalidEntry")?;
        events["items"][0]["message"].as_str().map(str::to_owned).context("there is no Event")
    });
    assert!(
        message.contains("\"tunel\"") && message.ends_with("did you mean tunnel?"),
        "{message}"
    );
}
