use weir_abi::BackendKey;

use super::*;
use crate::model::tests::{
    NODE, endpoints, event, full_service, key, model, policy, service, slice,
};
use crate::model::{Event, Policy, Resource};

/// The maps as an agent leaves them.
pub fn programmed(model: &Model) -> Contents {
    let mut maps = Contents::default();
    let views = model.keys().filter_map(|key| model.service(key)).filter(ServiceView::is_served);
    for target in views.map(|view| Target::of(&view)) {
        maps.services.extend(target.record.map(|record| (target.id, record)));
        maps.members.extend(target.members);
        maps.ranges.extend(target.lists.into_iter().map(|list| (list.id, list.keys)));
        for set in target.sets {
            let keys = (0..).map(|slot| BackendKey { set: set.id, slot, reserved: 0 });
            maps.backends.extend(keys.zip(set.backends));
        }
        for frontend in target.frontends {
            maps.frontends.insert(frontend.key, Frontend { traffic_slot: 1, ..frontend });
            maps.ports.entry(frontend.key.port.into()).or_default().add_port(&frontend);
        }
    }
    maps
}

fn dns(extra: &str) -> Event {
    let spec = format!("clusterIP: 10.96.0.1, ports: [{{port: 53, protocol: UDP}}], {extra}");
    full_service("dns", "", &spec, "{ip: 192.0.2.1}")
}

fn dns_slice(words: &str) -> Event {
    slice("dns-1", "dns", "{port: 53, protocol: UDP}", &endpoints(words))
}

fn lines(model: &Model, maps: &Contents) -> String {
    let line = |Difference { service, entry, state, detail }| {
        format!("{} | {entry} | {state} | {detail}", service.unwrap_or_default())
            .trim_end()
            .to_owned()
    };
    differences(model, maps).into_iter().map(line).collect::<Vec<_>>().join("\n")
}

#[test]
fn each_change_that_the_maps_missed_is_listed() {
    let before = || model(Policy::new(NODE), [dns(""), dns_slice("1:here 2")]);
    let maps = programmed(&before());
    assert_eq!(lines(&before(), &maps), "");

    let local = "type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: 32000";
    let older = "creationTimestamp: 2020-01-01T00:00:00Z";
    let rival = "clusterIP: 10.96.0.2, ports: [{port: 53, protocol: UDP}]";
    let changes = [
        dns_slice("1:here 3"),
        dns("sessionAffinity: ClientIP, loadBalancerSourceRanges: [10.0.0.0/8]"),
        dns(local),
        Event::Deleted(Resource::Services, key("dns")),
        service("dns", "clusterIP: None"),
        full_service("rival", older, rival, "{ip: 192.0.2.1}"),
    ];
    let found = changes.map(|change| {
        let mut model = before();
        model.apply(change);
        lines(&model, &maps)
    });
    insta::assert_snapshot!(found.join("\n\n"));
}

#[test]
fn each_edit_of_the_maps_is_listed() {
    type Edit = fn(&mut Contents);
    let model =
        model(Policy::new(NODE), [dns("loadBalancerSourceRanges: [10.0.0.0/8]"), dns_slice("1")]);
    let edits: [(Edit, &str); 5] = [
        (|maps| maps.backends.clear(), "backends: slot 0 of the set is empty"),
        (|maps| maps.ranges.clear(), "source ranges: missing 10.0.0.0/8"),
        (|maps| maps.ports.clear(), "weir_ports hides its port"),
        (|maps| maps.members.clear(), "member 10.0.0.1:53 | Missing"),
        (|maps| maps.frontends.values_mut().for_each(|it| it.service_port = 1), "its IDs differs"),
    ];
    for (edit, expected) in edits {
        let mut maps = programmed(&model);
        edit(&mut maps);
        assert!(lines(&model, &maps).contains(expected), "{}", lines(&model, &maps));
    }
}

#[test]
fn service_cidrs_count_in_nftables_mode_only() {
    let cidr = event("kind: ServiceCIDR\nmetadata: {name: main}\nspec: {cidrs: [10.96.0.0/16]}");
    let found = |mode| lines(&model(policy(mode), [cidr.clone()]), &Contents::default());
    assert_eq!(found(Mode::Iptables), "");
    assert_eq!(found(Mode::Nftables), " | ServiceCIDRs | Different | ranges: missing 10.96.0.0/16");
}
