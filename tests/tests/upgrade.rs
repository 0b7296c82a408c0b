//! From the last release to this weir, and back.

use std::path::Path;

use weir_tests::matrix::on_each_cni;
use weir_tests::{Flows, Lab, Load, Probe, Probes, Signal, tools};

const BACKENDS: [&str; 3] = ["a1", "b1", "n1"];

/// Replaces the agents one node after the other, as a rollout does.
fn roll_out(lab: &Lab, binary: &Path) {
    for node in lab.nodes() {
        if node.pid().is_some() {
            assert!(node.stop(Signal::SIGTERM).success());
        }
        node.start_release(binary);
    }
    lab.settle();
}

fn hold_several(probes: &Probes) -> Flows {
    (0..3).fold(probes.hold(), |flows, _| flows.and(probes.hold()))
}

fn answers(probes: &Probes) -> Vec<String> {
    probes.0.iter().map(|probe| probe.answer().by).collect()
}

#[test]
fn neither_an_upgrade_nor_its_rollback_loses_a_flow() {
    on_each_cni(|builder| {
        let lab = builder.build();
        let backends = [&lab.a1, &lab.b1, &lab.n1];
        roll_out(&lab, &tools::released());
        let service = lab.deploy(lab.service().backends(&backends).balancer(lab.n1.vip()));
        let local = lab.deploy(lab.service().backends(&backends).balancer(lab.n1.vip()).local());
        let sticky = lab.deploy(lab.service().backends(&backends).affinity(3600));

        let mut probes = lab.probes(&lab.clients(), service.external());
        probes.0.extend(lab.probes(&[&lab.c1, &lab.a1, &lab.n1], service.internal()));
        probes.0.extend(lab.probes(&[&lab.client], service.on(&lab.n2)));
        probes.reach(&BACKENDS);
        let mut all = probes.clone();
        all.0.extend(lab.probes(&[&lab.client], local.external()));
        let sticky = lab.probes(&[&lab.c1, &lab.c2, &lab.n1], sticky.internal());
        let (idle, chosen) = (hold_several(&all), answers(&sticky));
        let busy = lab.probes(&lab.clients(), service.external());
        let mut loads: Vec<Load> = busy.0.iter().map(|probe| probe.hold().0.load()).collect();
        loads.extend(busy.into_iter().map(Probe::load));

        roll_out(&lab, &tools::weir());
        for load in loads {
            load.finish();
        }
        idle.are_intact();
        assert_eq!(answers(&sticky), chosen);
        probes.reach(&BACKENDS);

        let open = hold_several(&all);
        roll_out(&lab, &tools::released());
        open.are_intact();
        idle.are_intact();
        probes.reach(&BACKENDS);
        lab.deploy(service.backends(&[&lab.a2]));
        probes.reach(&["a2"]);
    });
}
