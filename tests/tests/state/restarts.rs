//! A new agent over the pins of the last.

use std::sync::{Arc, Mutex};

use weir::dataplane::{Map, now};
use weir_abi::{Flow, FlowKey, protocol, state};
use weir_tests::{Family, Load, Process, Proxy, Signal, eventually};

use crate::support::{Traffic, hooks, maps, pin_names, serving};

#[test]
fn a_new_agent_replaces_every_program_in_place() {
    let (lab, service) = serving(&["--xdp=eth0"]);
    let (before, flows) = (hooks(&lab.n1), maps(&lab.n1).flows.raw().id());
    assert!(before.iter().any(|hook| hook.program == "weir_xdp"), "{before:?}");

    let traffic = Traffic::held_and_new(&lab, &service);
    lab.n1.stop(Signal::SIGKILL);
    lab.n1.start(&["--xdp=eth0"]);
    lab.settle();
    traffic.finish();

    let after = hooks(&lab.n1);
    assert_eq!(before.len(), after.len());
    for (old, new) in before.iter().zip(&after) {
        assert_eq!((old.target, &old.program), (new.target, &new.program));
        assert!(new.attached && new.program_id != old.program_id, "{old:?} became {new:?}");
    }
    assert_eq!(maps(&lab.n1).flows.raw().id(), flows);
}

/// Entries that make the copy last long enough for connections to open meanwhile.
fn ballast(count: u16) -> (Vec<FlowKey>, Vec<Flow>) {
    let key = |source_port| FlowKey { source_port, protocol: protocol::TCP, ..FlowKey::default() };
    let flow = Flow { seen: now(), state: state::ESTABLISHED, ..Flow::default() };
    ((0..count).map(key).collect(), vec![flow; count.into()])
}

#[test]
fn resizing_keeps_the_flows_and_those_that_open_meanwhile() {
    let (lab, service) = serving(&["--max-flows=90000"]);
    let (keys, values) = ballast(30_000);
    maps(&lab.n1).flows.put_all(&keys, &values).unwrap();
    let traffic = Traffic::held_and_new(&lab, &service);
    let opened = Arc::new(Mutex::new(Vec::new()));
    let client = Load::start({
        let (probe, opened) = (lab.client.tcp(service.vip(Family::V4)), Arc::clone(&opened));
        move || {
            let flow = probe.connect()?;
            let answer = flow.ask();
            let mut opened = opened.lock().unwrap();
            opened.push(flow);
            // Thin out, so that a slow start does not use up the descriptors.
            if opened.len() > 100 {
                opened.swap_remove(fastrand::usize(..100));
            }
            answer
        }
    });

    lab.n1.stop(Signal::SIGTERM);
    let flows = ["--max-flows=50000", "--max-pending-flows=1000"];
    lab.n1.start(&[&flows[..], &["--max-frontends=500", "--max-backends=700"]].concat());
    client.finish();
    lab.settle();
    traffic.finish();

    for flow in opened.lock().unwrap().iter() {
        flow.ask().unwrap();
    }
    let maps = maps(&lab.n1);
    assert_eq!(
        (maps.flows.capacity(), maps.frontends.capacity(), maps.backends.capacity()),
        (102_000, 500, 700)
    );
    assert!(keys.iter().all(|key| maps.flows.get(key).unwrap().is_some()));
    assert_eq!((maps.runtime.only().unwrap().holding, maps.pending.count().unwrap()), (0, 0));
    assert_eq!(pin_names(&lab.n1), ["hooks", "maps-v2"]);
}

#[test]
fn no_map_shrinks_below_its_use() {
    let (lab, service) = serving(&["--max-frontends=64"]);
    let traffic = Traffic::held(&lab, &service);
    lab.n1.stop(Signal::SIGKILL);
    lab.n1.start(&["--max-flows=5000", "--max-pending-flows=3000", "--max-frontends=4"]);
    lab.settle();
    traffic.finish();

    let maps = maps(&lab.n1);
    assert_eq!((maps.flows.capacity(), maps.frontends.capacity()), (16_000, 64));
    assert!(lab.n1.wait_for_log("not shrinking").contains("--max-frontends"));
}

#[test]
fn the_flow_table_grows_under_traffic_and_a_new_agent_finds_all_of_it() {
    let flags = ["--max-flows=1000000"];
    let (lab, service) = serving(&flags);
    let (first, capacity) = (maps(&lab.n1).flows.room(), maps(&lab.n1).flows.capacity());
    assert!(first < capacity / 4, "{first} of {capacity}");
    let traffic = Traffic::held_and_new(&lab, &service);
    let fill = |ports: std::ops::Range<u16>, flows: &Map<FlowKey, Flow>| {
        let (keys, values) = ballast(u16::MAX);
        ports.into_iter().try_for_each(|destination_port| {
            let keys: Vec<_> =
                keys.iter().map(|key| FlowKey { destination_port, ..*key }).collect();
            flows.put_all(&keys, &values)
        })
    };
    let first_segment = Map::new(maps(&lab.n1).flows.raw().clone()).unwrap();
    fill(0..3, &first_segment).unwrap();
    // Its next pass may be a minute away, and a new agent's comes at once.
    lab.n1.stop(Signal::SIGKILL);
    lab.n1.start(&flags);
    lab.n1.wait_for_log("the flow table has grown");
    fill(3..5, &first_segment).unwrap_err();

    let in_later_segment = Traffic::held(&lab, &service);
    lab.n1.stop(Signal::SIGKILL);
    lab.n1.start(&flags);
    lab.settle();
    in_later_segment.finish();
    traffic.finish();
    let flows = maps(&lab.n1).flows;
    assert!(flows.count().unwrap() > first as usize && flows.room() > first);
    assert_eq!(flows.capacity(), capacity);
}

#[test]
fn a_second_agent_waits_for_the_lock() {
    let (lab, service) = serving(&[]);
    let before = hooks(&lab.n1);
    let traffic = Traffic::held_and_new(&lab, &service);
    let second = Process::start(lab.n1.proxy_command(Proxy::Weir), &lab.folder().join("second"));
    eventually(|| {
        anyhow::ensure!(second.log().contains("waiting for"), "{}", second.log());
        Ok(())
    });
    lab.settle();
    assert_eq!(hooks(&lab.n1), before);

    lab.n1.stop(Signal::SIGTERM);
    let later = lab.service().backends(&[&lab.a2]);
    lab.apply(&later);
    lab.c1.tcp(later.cluster_ip(Family::V4)).reaches(&["a2"]);
    traffic.finish();
    assert_ne!(hooks(&lab.n1), before);
}
