use anyhow::ensure;
use weir::dataplane::{Dataplane, FlowTable, Map, Options, Sizes, SweepStats, sweep_once};
use weir_abi::{Config, Flow, FlowKey, Timeouts, family, protocol, side, state};
use weir_tests::{Family, eventually};

use crate::support::{maps, serving};

const TIMEOUTS: Timeouts = Timeouts {
    opening: 100,
    established: 1000,
    half_closed: 500,
    closed: 200,
    reset: 10,
    udp: 30,
    udp_stream: 120,
};
/// Close to where the clock wraps.
const NOW: u32 = 50;

fn table(dataplane: &Dataplane, table: FlowTable) -> &Map<FlowKey, Flow> {
    match table {
        FlowTable::Confirmed => &dataplane.maps().flows,
        FlowTable::Pending => &dataplane.maps().pending,
    }
}

/// Adds a flow whose two directions have been idle for so long, and returns their keys.
fn add(
    dataplane: &Dataplane,
    which: FlowTable,
    (port, protocol, state): (u16, u8, u8),
    idle: [u32; 2],
) -> [FlowKey; 2] {
    let request = FlowKey {
        source_port: port,
        destination_port: 80,
        protocol,
        family: family::IPV4,
        ..FlowKey::default()
    };
    let translated = FlowKey { destination_port: 8080, ..request };
    let reply = translated.reversed(side::EGRESS);
    let directions = [(request, translated), (reply, request.reversed(side::EGRESS))];
    for ((key, to), idle) in directions.into_iter().zip(idle) {
        let seen = NOW.wrapping_sub(idle);
        let mut flow = Flow { seen, state, ..Flow::default() };
        flow.set_nat(&key, &to);
        dataplane.hints().stamp(dataplane.runtime(), which, &key, &flow);
        table(dataplane, which).put(&key, &flow).unwrap();
    }
    [request, reply]
}

#[test]
fn a_flow_goes_whole_and_only_when_both_directions_are_idle() {
    let dataplane = Dataplane::unpinned(&Options { sizes: Sizes::SMALL, ..Options::default() });
    let dataplane = dataplane.unwrap();
    dataplane.maps().config.put(&0, &Config { timeouts: TIMEOUTS, ..Config::default() }).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let flows: Vec<_> = (0..1200)
        .map(|port| {
            let which = if port % 3 == 0 { FlowTable::Pending } else { FlowTable::Confirmed };
            let protocol = if random.bool() { protocol::TCP } else { protocol::UDP };
            let state = random.u8(state::OPENING..=state::MOVED);
            let timeout = TIMEOUTS.of(protocol, state);
            let idle = [(); 2].map(|()| random.u32(0..=timeout * 3));
            let lives = state != state::MOVED && idle.iter().any(|idle| *idle <= timeout);
            (which, add(&dataplane, which, (port, protocol, state), idle), lives)
        })
        .collect();

    // The epoch wraps on the way, and the presence filter forgets a flow in two passes.
    dataplane.runtime().epoch().store(254, std::sync::atomic::Ordering::SeqCst);
    let mut stats = SweepStats::default();
    for _ in 0..4 {
        sweep_once(&dataplane, || NOW, &mut stats).unwrap();
    }
    let mut false_positives = 0;
    for (which, keys, lives) in &flows {
        for key in keys {
            assert_eq!(table(&dataplane, *which).get(key).unwrap().is_some(), *lives, "{key:?}");
            let present = dataplane.hints().is_set(*which, key);
            assert!(present || !lives, "{key:?} left the presence filter");
            false_positives += u32::from(present && !lives);
        }
    }
    // Only a live flow that shares its slot may keep a dead one in the filter.
    assert!(false_positives < 10, "{false_positives}");
    let living = flows.iter().filter(|(.., lives)| *lives).count();
    assert_eq!(stats.flows + stats.pending, 2 * living as u64);
}

#[test]
fn the_agent_expires_idle_flows_and_keeps_the_others() {
    let (lab, service) =
        serving(&["--conntrack-udp-timeout=1s", "--conntrack-udp-timeout-stream=1s"]);
    let maps = maps(&lab.n1);
    let has = |port| {
        let mut entries = maps.flows.entries().chain(maps.pending.entries()).map(Result::unwrap);
        entries.any(|(key, _)| key.source_port == port && key.protocol == protocol::UDP)
    };
    let (quiet, _) = lab.c1.tcp(service.cluster_ip(Family::V4)).hold();
    let (idle, _) = lab.client.udp(service.vip(Family::V4)).hold();

    eventually(|| {
        ensure!(!has(idle.local().port()), "the idle flow is still there");
        let expired = lab.n1.metrics().sum("weir_expired_flow_entries_total", &[]);
        ensure!(expired >= 2.0, "{expired} entries are counted");
        Ok(())
    });
    quiet.ask().unwrap();
    idle.ask().unwrap();
}
