//! The consistent hashes, in the programs.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use aya::maps::{HashMap, Map, MapData};
use weir_abi::rendezvous::Seeds;
use weir_abi::{BackendKey, names};
use weir_tests::addresses::{CLIENT, OTHER_CLIENT};
use weir_tests::{Endpoint, Family, Protocol, Signal, eventually};

use super::*;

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

#[test]
fn seeds_are_kept_only_for_sets_that_hash_and_are_repaired_and_freed() {
    type Table = HashMap<MapData, [u8; size_of::<BackendKey>()], [u8; size_of::<Seeds>()]>;
    let lab = Lab::builder().flags(&["--iptables-sync-period=1s"]).start_n1();
    let mut table =
        Table::try_from(Map::HashMap(MapData::from_pin(lab.n1.map_pin(names::SEEDS)).unwrap()))
            .unwrap();
    let wait_for = |table: &Table, runs| {
        eventually(|| {
            let entries: BTreeSet<_> = table.iter().flatten().collect();
            ensure!(entries.len() == runs, "there are {} runs", entries.len());
            Ok(entries)
        })
    };
    let idle = (0..99).map(|number| Endpoint {
        addresses: lab.b1.addresses.plus(100 + number),
        ..lab.b1.endpoint()
    });
    let service = lab.deploy(lab.service().endpoints(idle));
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
