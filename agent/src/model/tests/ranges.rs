use std::collections::BTreeMap;

use super::*;

const SHARED: &str = "203.0.113.1";

/// Service `s{number}`, which is the older the lower its number.
fn claim(model: &mut Model, number: usize, external: &str, ranges: &str) {
    let meta = format!(
        "name: s{number}, creationTimestamp: '202{number}-01-01T00:00:00Z', annotations: {{weir/port-ranges: '{ranges}'}}"
    );
    let spec = format!("clusterIP: 10.96.0.{}, externalIPs: [{external}]", number + 1);
    update(model, &format!("{{kind: Service, metadata: {{{meta}}}, spec: {{{spec}}}}}"));
}

#[test]
fn after_any_history_each_port_is_the_oldest_claimants_and_whoever_is_affected_is_marked() {
    for seed in 0..100 {
        let (mut random, mut model) =
            (fastrand::Rng::with_seed(seed), model(Policy::new(NODE), []));
        let (mut asked, mut wanted) = (BTreeMap::new(), BTreeMap::new());
        let low = [1, 65_535 - 19][random.usize(..2)];
        for _ in 0..12 {
            let (number, [a, b]) = (random.usize(..4), [(); 2].map(|()| low + random.u16(..20)));
            if random.u8(..5) == 0 {
                model.apply(Event::Deleted(Resource::Services, key(&format!("s{number}"))));
                asked.remove(&number);
            } else {
                claim(&mut model, number, SHARED, &format!("UDP/{}-{}", a.min(b), a.max(b)));
                asked.insert(number, a.min(b)..=a.max(b));
            }
            for key in model.take_dirty() {
                wanted.insert(key.name().to_owned(), model.wanted(&key));
            }
            for port in low..=low + 19 {
                let holds = |it: &WantedFrontend| {
                    it.kind == FrontendKind::ExternalIp && ports_of(&it.key).contains(&port)
                };
                let holders = wanted.iter().flat_map(|(name, service)| {
                    let frontends =
                        service.iter().flat_map(|it| &it.ports).flat_map(|it| &it.frontends);
                    frontends.filter(|it| holds(it)).map(|_| name.clone()).collect::<Vec<_>>()
                });
                let oldest = asked.iter().find(|(_, ports)| ports.contains(&port));
                let expected = Vec::from_iter(oldest.map(|(number, _)| format!("s{number}")));
                assert_eq!(holders.collect::<Vec<_>>(), expected, "port {port}, seed {seed}");
            }
        }
    }
}

#[test]
fn a_range_takes_no_address_of_the_node_and_no_cluster_ip_and_what_it_loses_is_told() {
    let mut model = model(Policy::new(NODE), []);
    claim(&mut model, 0, SHARED, "TCP/20-29");
    claim(&mut model, 1, &format!("{SHARED}, 10.96.0.1, 192.168.0.1"), "TCP/10-30");
    assert_eq!(
        frontends(&model, "s1"),
        [
            "ClusterIP 10.96.0.2:10-30/TCP",
            "ExternalIP 203.0.113.1:10-19/TCP",
            "ExternalIP 203.0.113.1:30/TCP"
        ]
    );
    assert_eq!(
        problems(&model, "s1"),
        [
            "for weir/port-ranges, \"192.168.0.1\" is ignored: it is a node's own address, where no range applies",
            "ExternalIP 10.96.0.1:10-30/TCP is not served: the address is the ClusterIP of default/s0",
            "ExternalIP 203.0.113.1:20-29/TCP is not served: default/s0 claims it too and is older",
        ]
    );
    model.take_dirty();
    model.apply(node("a", SHARED));
    assert_eq!(model.take_dirty().len(), 2);
    assert_eq!(frontends(&model, "s0"), ["ClusterIP 10.96.0.1:20-29/TCP"]);
}
