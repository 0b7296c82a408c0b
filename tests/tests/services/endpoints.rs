//! Which endpoints get new flows.

use weir_tests::addresses::OTHER_ECHO_PORT;
use weir_tests::matrix::everywhere;
use weir_tests::{Family, Lab, Protocol, Slice};

#[test]
fn only_ready_endpoints_get_new_flows() {
    everywhere(|lab| {
        let endpoints =
            [lab.a1.endpoint(), lab.a2.endpoint().unready(), lab.b1.endpoint().terminating()];
        let service = lab.deploy(lab.service().endpoints(endpoints).balancer(lab.n1.vip()));
        let probes = lab.probes(&lab.clients(), service.external());
        probes.reach(&["a1"]);
        lab.apply(&service.endpoints([
            lab.a1.endpoint().unready(),
            lab.a2.endpoint(),
            lab.b1.endpoint(),
        ]));
        probes.reach(&["a2", "b1"]);
    });
}

#[test]
fn each_set_falls_back_to_terminating_endpoints_on_its_own() {
    everywhere(|lab| {
        let leaving = lab.a1.endpoint().terminating();
        let service = lab.service().endpoints([leaving.clone(), lab.b1.endpoint()]);
        let service = lab.deploy(service.balancer(lab.n1.vip()).local());
        let insiders = lab.probes(&[&lab.c1, &lab.n1], service.internal());
        lab.probes(&[&lab.client], service.external()).reach(&["a1"]);
        insiders.reach(&["b1"]);
        lab.apply(&service.endpoints([leaving, lab.b1.endpoint().unready()]));
        insiders.reach(&["a1"]);
    });
}

#[test]
fn slices_merge_and_carry_their_own_ports() {
    everywhere(|lab| {
        let mut service = lab.service().backends(&[&lab.a1]);
        service.slices.extend([
            Slice::of(&[&lab.a1, &lab.a2]),
            Slice::of(&[&lab.b1]).on_port(OTHER_ECHO_PORT),
        ]);
        let probes = lab.probes(&[&lab.c1, &lab.n1], lab.deploy(service.clone()).internal());
        probes.reach(&["a1", "a2", "b1:9090"]);
        service.slices.truncate(1);
        lab.apply(&service);
        probes.reach(&["a1"]);
    });
}

#[test]
fn hints_narrow_the_choice_only_when_every_endpoint_has_them() {
    everywhere(|lab| {
        let [a1, a2, b1] = [(&lab.a1, "zone-1"), (&lab.a2, "zone-1"), (&lab.b1, "zone-2")]
            .map(|(pod, zone)| pod.endpoint().for_zone(zone));
        let service = lab.deploy(lab.service().endpoints([a1.clone(), a2.clone(), b1.clone()]));
        let [first, second] = [&lab.c1, &lab.c2].map(|pod| lab.probes(&[pod], service.internal()));
        first.reach(&["a1", "a2"]);
        second.reach(&["b1"]);

        lab.apply(&service.clone().endpoints([
            a1.clone().for_node("n1"),
            a2.for_node("n3"),
            b1.for_node("n3"),
        ]));
        first.reach(&["a1"]);
        second.reach(&["b1"]);

        lab.apply(&service.endpoints([a1, lab.b1.endpoint()]));
        first.reach(&["a1", "b1"]);
    });
}

#[test]
fn flows_spread_evenly() {
    let lab = Lab::builder().shared();
    let service = lab.service().backends(&[&lab.a1, &lab.a2, &lab.b1]).balancer(lab.n1.vip());
    let probes = lab.probes(&lab.clients(), lab.deploy(service).external());
    for probe in probes.family(Family::V4).only(Protocol::Tcp) {
        let answers: Vec<_> = (0..600).map(|_| probe.answer().by).collect();
        for server in ["a1", "a2", "b1"] {
            // Seven standard deviations either side of 200.
            let share = answers.iter().filter(|by| *by == server).count();
            assert!((120..=280).contains(&share), "{probe}: {server} got {share} of 600");
        }
    }
}
