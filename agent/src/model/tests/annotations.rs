use weir_abi::balancing::{Algorithm, Balancing, ExternalTraffic};

use super::*;

const EXPOSED: &str = "type: NodePort, clusterIP: 10.96.0.1, ports: [{port: 80, nodePort: 30000}]";

/// Gives the model a Service `web`, and returns whether that changed it.
fn annotate(model: &mut Model, annotations: &str, spec: &str) -> bool {
    let yaml = format!(
        "kind: Service\nmetadata: {{name: web, annotations: {{{annotations}}}}}\nspec: {{{spec}}}"
    );
    update(model, &yaml)
}

fn balancing(model: &Model) -> (Algorithm, ExternalTraffic) {
    let balancing = model.service(&key("web")).unwrap().balancing();
    (balancing.algorithm, balancing.external_traffic)
}

#[test]
fn an_annotation_overrides_the_default_and_a_bad_one_counts_as_absent() {
    let mut model = model(Policy::new(NODE), []);
    let (algorithm, external_traffic) = (Algorithm::Maglev, ExternalTraffic::Tunnel);
    model.set_defaults(Balancing { algorithm, external_traffic, failover: true });
    for (annotations, expected, faults) in [
        ("", (algorithm, external_traffic), &[][..]),
        ("weir/algorithm: ' Source-Hash '", (Algorithm::SourceHash, external_traffic), &[]),
        ("weir/external-traffic: SNAT, other/key: x", (algorithm, ExternalTraffic::Snat), &[]),
        (
            "weir/algorithm: maglve, weir/external-traffic: dsr",
            (algorithm, ExternalTraffic::Dsr),
            &[
                "weir/algorithm \"maglve\" is ignored: it is not one of random, maglev, source-hash, round-robin, least-connections; \
               did you mean maglev?",
            ],
        ),
        (
            "weir/failover: flase, weir/weights: 'web-*=120', weir/port-ranges: 'UPD/1-9'",
            (algorithm, external_traffic),
            &[
                "weir/failover \"flase\" is ignored: it is not one of true, false; did you mean false?",
                "weir/weights \"web-*=120\" is ignored: it has a share that is not a whole number from 0 to 100",
                "weir/port-ranges \"UPD/1-9\" is ignored: it has an unknown protocol; did you mean UDP?",
            ],
        ),
        (
            "weir/external-trafic: dsr, weir/algorithm: ''",
            (algorithm, external_traffic),
            &[
                "metadata.annotations \"weir/external-trafic\" is ignored: it is not one of \
                 weir/algorithm, weir/external-traffic, weir/failover, weir/weights, weir/port-ranges; did you mean weir/external-traffic?",
                "weir/algorithm \"\" is ignored: it is not one of random, maglev, source-hash, round-robin, least-connections",
            ],
        ),
    ] {
        assert!(annotate(&mut model, annotations, EXPOSED), "{annotations}");
        assert_eq!(balancing(&model), expected, "{annotations}");
        assert_eq!(problems(&model, "web"), faults);
        assert!(!annotate(&mut model, annotations, EXPOSED), "{annotations}");
    }
}

#[test]
fn only_a_service_with_outside_traffic_and_the_policy_cluster_tunnels() {
    let inside = "clusterIP: 10.96.0.1, ports: [{port: 80}]";
    for (spec, tunnels) in [
        (EXPOSED.to_owned(), true),
        (format!("{EXPOSED}, externalTrafficPolicy: Local"), false),
        (inside.to_owned(), false),
        (format!("{inside}, externalIPs: [192.0.2.9]"), true),
    ] {
        let mut model =
            model(Policy::new(NODE), [slice("web-1", "web", "{port: 80}", &endpoints("1:there"))]);
        annotate(&mut model, "weir/external-traffic: dsr", &spec);
        assert_eq!(
            model.service(&key("web")).unwrap().remote_nodes().len(),
            usize::from(tunnels),
            "{spec}"
        );
    }
}

#[test]
fn a_service_that_tunnels_names_its_backends_nodes_and_keeps_those_that_may_hold_flows() {
    let all = "1:here 2:there:stopped 3:there 4:here:draining 5:here:unready 6 7:unready";
    let mut model =
        model(Policy::new(NODE), [slice("web-1", "web", "{port: 80}", &endpoints(all))]);
    annotate(&mut model, "weir/external-traffic: tunnel", EXPOSED);
    let view = model.service(&key("web")).unwrap();
    let port = view.port(0).unwrap();
    let brief = |set: &[weir_abi::Backend]| {
        set.iter().map(|it| (it.address.octets[15], it.node())).collect::<Vec<_>>()
    };
    let [here, there] = [NODE, "there"].map(node_id);
    assert_eq!(brief(&port.cluster), [(1, here), (3, there), (6, 0)]);
    assert_eq!(brief(&view.spare_backends(&port)), [(2, there), (4, here), (5, here)]);
    assert!(port.members.iter().map(|(key, _)| key.address.octets[15]).eq([1, 4]));
    assert_eq!(
        view.remote_nodes(),
        [RemoteNode { name: "there".into(), endpoint: [10, 0, 0, 3].into() }]
    );
    // Nodes of different releases must agree on it.
    assert_eq!(there, 0xa50b_c56c);
}

#[test]
fn the_manual_has_a_sound_example_of_each() {
    let page = include_str!("../../../../docs/annotations.md");
    let examples = page.split("```yaml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let updates: Vec<_> =
        examples.flat_map(|yaml| crate::k8s::parse_updates(yaml).unwrap()).collect();
    assert_eq!(updates.len(), page.matches("\n## weir/").count());
    for Update { event, annotations, details } in updates {
        assert!(annotations != Annotations::default() || details.weight.is_some(), "{event:?}");
    }
}
