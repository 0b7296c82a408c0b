use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::process::CommandExt;

use anyhow::ensure;
use nix::sys::resource::{Resource, setrlimit};
use serde_json::{Value, json};
use weir::dataplane::{Access, Maps, now};
use weir_abi::{Flow, FlowKey, family, protocol, state};
use weir_tests::{Failure, Family, Lab, Node, Process, Signal, eventually};

use crate::support::{Ran, command, records, refusal, run, text};

fn flows(node: &Node, words: &str) -> Vec<Value> {
    records(&text(node, &format!("flows -o json {words}")))
}

#[test]
fn each_flow_is_listed_once_as_its_two_ends_see_it() {
    for forward in ["direct", "stack"] {
        let lab = Lab::builder().flags(&[&format!("--forward={forward}")]).start_n1();
        let node = &lab.n1;
        let far = lab.deploy(lab.service().named("far").backends(&[&lab.b1]).balancer(node.vip()));
        let near = lab.deploy(lab.service().named("near").backends(&[&lab.a1]));
        let mut expected = Vec::new();
        let mut held = Vec::new();
        for family in Family::ALL {
            let (far_end, near_end) = (far.vip(family), near.cluster_ip(family));
            for (probe, service, protocol, frontend, backend, path) in [
                (lab.client.tcp(far_end), "far", "TCP", far_end, &lab.b1, forward),
                (lab.c1.udp(near_end), "near", "UDP", near_end, &lab.a1, "stack"),
                (lab.a1.tcp(near_end), "near", "TCP", near_end, &lab.a1, "hairpin"),
            ] {
                let (flow, _) = probe.hold();
                let seen_as = flow.ask().unwrap().peer;
                expected.push(json!({
                    "service": format!("default/{service}"), "protocol": protocol,
                    "client": flow.local(), "frontend": frontend, "source": seen_as,
                    "backend": backend.at(family, 8080), "state": "established", "path": path,
                }));
                held.push(flow);
            }
        }
        node.stop(Signal::SIGKILL);
        // The lab has asked from the node whether its Services are in place.
        for address in lab.c1.addresses.both() {
            assert_eq!(run(node, &format!("flows --backend {address} --delete")).code, 0);
        }

        let listed = flows(node, "");
        assert_eq!(listed.len(), expected.len(), "{listed:#?}");
        for flow in &expected {
            let has = |it: &Value| flow.as_object().unwrap().iter().all(|(k, v)| it[k] == *v);
            assert!(listed.iter().any(has), "{flow:#} is not among {listed:#?}");
        }
        for (filter, count) in [
            ("near".into(), 4),
            ("-n default --protocol UDP".into(), 2),
            ("-n shop".into(), 0),
            ("--state closed".into(), 0),
            (format!("--backend {}", lab.b1.addresses.v6), 1),
            (format!("--client {}/24", lab.c1.addresses.v4), 2),
            (format!("--address {}", expected[0]["source"].as_str().unwrap()), 1),
            ("far --address :80".to_owned(), 2),
        ] {
            assert_eq!(flows(node, &filter).len(), count, "{filter}");
        }

        assert!(refusal(node, "flows --delete").contains("needs a selection"));
        assert!(refusal(node, "flows --delete --foreign").contains("needs a selection"));
        assert_eq!(run(node, "flows far --delete").stderr, "Deleted 2 flows.\n");
        let entries = Maps::open(&node.pins(), Access::ReadOnly).unwrap().flows;
        let is_near = |(key, _): &(FlowKey, Flow)| {
            [key.source, key.destination].map(IpAddr::from).iter().all(|ip| {
                ![lab.b1.addresses, lab.client.addresses].iter().any(|it| it.both().contains(ip))
            })
        };
        assert!(entries.entries().all(|entry| is_near(&entry.unwrap())), "an entry was left");
        assert_eq!(held[0].ask(), Err(Failure::Reset));
        assert_eq!(held[2].ask().unwrap().by, "a1");

        assert_eq!(run(node, "flows --protocol udp --delete").stderr, "Deleted 2 flows.\n");
        assert_eq!(held[1].ask().unwrap().by, "a1");
        assert_eq!(flows(node, "--protocol udp").len(), 1);
    }
}

#[test]
fn a_watch_adds_each_new_flow() {
    let lab = Lab::builder().shared();
    let service = lab.deploy(lab.service().backends(&[&lab.b1]));
    let words = format!("flows {} -o json --watch --interval 100ms", service.name);
    let probe = lab.c1.tcp(service.cluster_ip(Family::V4));
    let mut held = vec![probe.hold().0];
    let watch = Process::start(command(&lab.n1, &words), &lab.folder().join("flows-watch.log"));
    for _ in 0..3 {
        eventually(|| {
            let listed = records(&watch.log());
            let is_listed = |client: String| listed.iter().any(|it| it["client"] == client);
            ensure!(held.iter().all(|flow| is_listed(flow.local().to_string())), watch.log());
            Ok(())
        });
        held.push(probe.hold().0);
    }
    let first = held[0].local().to_string();
    assert_eq!(records(&watch.log()).iter().filter(|it| it["client"] == first).count(), 1);
}

#[test]
fn more_flows_than_would_fit_in_memory_are_streamed() {
    const FLOWS: u32 = 40_000;
    const MEMORY: u64 = 8 << 20;
    let lab = Lab::builder().start_n1();
    let node = &lab.n1;
    node.stop(Signal::SIGKILL);
    let key = |number| FlowKey {
        source: IpAddr::from(Ipv4Addr::from_bits(0x0a40_0000 + number)).into(),
        protocol: protocol::TCP,
        family: family::IPV4,
        ..FlowKey::default()
    };
    let keys: Vec<_> = (0..FLOWS).map(key).collect();
    let flow = Flow { state: state::ESTABLISHED, created: now(), seen: now(), ..Flow::default() };
    let table = Maps::open(&node.pins(), Access::ReadWrite).unwrap().flows;
    let others = table.count().unwrap();
    table.put_all(&keys, &vec![flow; keys.len()]).unwrap();

    let mut list = command(node, "flows --client 10.64.0.0/10");
    // SAFETY: the closure makes one system call.
    unsafe { list.pre_exec(|| Ok(setrlimit(Resource::RLIMIT_DATA, MEMORY, MEMORY)?)) };
    let ran = Ran::of(&mut list);
    assert_eq!((ran.code, ran.stdout.lines().count()), (0, 1 + keys.len()), "{}", ran.stderr);

    // A reader that leaves must not cut a deletion short.
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let ran = Ran::of(command(node, "flows --client 10.64.0.0/20 --delete").stdout(writer));
    assert_eq!((ran.code, ran.stderr.as_str()), (0, "Deleted 4096 flows.\n"));
    assert_eq!(table.count().unwrap(), others + keys.len() - 4096);
}
