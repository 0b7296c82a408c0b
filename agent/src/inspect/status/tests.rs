use super::*;
use crate::inspect::Level;

fn device(name: &str, role: &'static str, attached: &[&'static str]) -> Device {
    let attachment = (!attached.is_empty()).then_some("tcx");
    let (name, attached) = (name.into(), attached.into());
    Device { name, index: 2, role, known: true, attachment, attached, missing: Vec::new() }
}

fn count(counter: Counter, total: u64, recent: u64) -> Count {
    Count { counter, name: counter.name(), total, recent }
}

/// A healthy node after `change`.
pub(crate) fn example(change: impl FnOnce(&mut Status)) -> Status {
    let map = |name, entries, evicts| MapUse {
        name,
        entries,
        capacity: 1000,
        flag: flag_for(name),
        evicts,
    };
    let mut status = Status {
        healthy: true,
        findings: Vec::new(),
        agent: Agent {
            running: true,
            heartbeat_age_seconds: Some(0),
            reports: Some(Gauges::default()),
        },
        layout_version: 1,
        sync_age_seconds: Some(1),
        draining: false,
        node_eligible: true,
        tracing: false,
        settings: Settings::from(&Config {
            snat_first_port: 1024,
            snat_port_count: 1000,
            forward_direct: 1,
            ..Config::default()
        }),
        hooks: Some(Hooks {
            sockets: Sockets { attached: 8, expected: 8 },
            devices: vec![
                device("eth0", "uplink", &["ingress", "egress", "xdp"]),
                device("cni0", "unhooked", &[]),
                device("veth1", "pod-link", &["ingress", "egress"]),
            ],
        }),
        maps: vec![map(names::FLOWS, 120, false), map(names::PENDING, 1000, true)],
        forwarded: vec![count(Counter::Stack, 300, 3), count(Counter::Xdp, 900, 9)],
        dropped: vec![count(Counter::NoEndpoints, 7, 0), count(Counter::NoRoute, 0, 0)],
        flow_events: vec![count(Counter::FlowOpened, 60, 1)],
    };
    change(&mut status);
    status.judge(&Circumstances::default());
    status
}

#[track_caller]
fn finds(expected: &[(Level, &str)], change: impl FnOnce(&mut Status)) {
    let status = example(change);
    let found: Vec<_> = status.findings.iter().map(|it| (it.level, it.check)).collect();
    assert_eq!(found, expected);
    assert_eq!(status.healthy, expected.iter().all(|(level, _)| *level != Level::Error));
}

fn stop_agent(status: &mut Status) {
    status.agent = Agent { running: false, heartbeat_age_seconds: Some(90), reports: None };
    status.sync_age_seconds = Some(90);
}

#[test]
fn one_cause_is_one_finding() {
    finds(&[], |_| {});
    finds(&[(Level::Error, "agent")], stop_agent);
    finds(&[(Level::Error, "sync")], |it| it.sync_age_seconds = None);
    finds(&[(Level::Error, "sync")], |it| it.sync_age_seconds = Some(60));
    finds(&[(Level::Error, "source")], |it| {
        it.sync_age_seconds = Some(60);
        it.agent.reports = Some(Gauges { stale_seconds: 60, ..Gauges::default() });
    });
}

#[test]
fn what_cannot_be_checked_is_said() {
    finds(&[(Level::Unknown, "hooks")], |it| it.hooks = None);
}

#[test]
fn only_the_nodes_own_faults_fail_it() {
    finds(&[(Level::Warning, "drops")], |it| it.dropped[0].recent = 1);
    finds(&[(Level::Error, "drops")], |it| it.dropped[1].recent = 1);
    finds(&[], |it| it.dropped[1].total = 1);
    finds(&[(Level::Warning, "maps")], |it| it.maps[0].entries = 999);
    finds(&[(Level::Error, "maps")], |it| it.maps[0].entries = 1000);
}

#[test]
fn a_missing_hook_weighs_what_it_costs() {
    let lose = |status: &mut Status, index: usize, hook, known| {
        let device = &mut status.hooks.as_mut().unwrap().devices[index];
        (device.missing, device.known) = (vec![hook], known);
    };
    finds(&[(Level::Warning, "hooks")], |it| lose(it, 0, "xdp", true));
    finds(&[(Level::Error, "hooks")], |it| lose(it, 0, "egress", true));
    finds(&[(Level::Error, "hooks")], |it| lose(it, 2, "ingress", false));
    finds(&[(Level::Error, "agent"), (Level::Note, "hooks")], |it| {
        stop_agent(it);
        lose(it, 2, "ingress", false);
    });
}
