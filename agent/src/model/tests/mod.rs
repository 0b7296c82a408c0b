//! Objects are written as YAML, so these tests cover their reading too.

mod annotations;
mod claims;
mod frontends;
mod history;
mod ranges;
mod selection;
mod weights;

use super::*;

pub const NODE: &str = "here";

pub fn key(name: &str) -> ServiceKey {
    ObjectName::new("default", name)
}

pub fn event(yaml: &str) -> Event {
    let mut events =
        crate::k8s::parse_manifest(yaml).unwrap_or_else(|error| panic!("{error}\n{yaml}"));
    assert_eq!(events.len(), 1, "{yaml}");
    events.remove(0)
}

/// Gives the model an object with all that it says, and returns whether that changed the model.
fn update(model: &mut Model, yaml: &str) -> bool {
    model.update(crate::k8s::parse_updates(yaml).unwrap().remove(0))
}

/// `meta` and `spec` are the insides of flow mappings, and `ingress` that of a sequence.
pub fn full_service(name: &str, meta: &str, spec: &str, ingress: &str) -> Event {
    event(&format!(
        "kind: Service\nmetadata: {{name: {name}, {meta}}}\nspec: {{{spec}}}\n\
         status: {{loadBalancer: {{ingress: [{ingress}]}}}}"
    ))
}

pub fn service(name: &str, spec: &str) -> Event {
    full_service(name, "", spec, "")
}

pub fn slice(name: &str, service: &str, ports: &str, endpoints: &str) -> Event {
    let family = if endpoints.contains("::") { "IPv6" } else { "IPv4" };
    event(&format!(
        "kind: EndpointSlice\naddressType: {family}\nports: [{ports}]\nendpoints: [{endpoints}]\n\
         metadata: {{name: {name}, labels: {{kubernetes.io/service-name: {service}}}}}"
    ))
}

/// Endpoints from words such as `1:here:draining`: the address's last number, then its traits.
pub fn endpoints(words: &str) -> String {
    let endpoint = |word: &str| {
        let mut parts = word.split(':');
        let mut fields = vec![format!("addresses: [10.0.0.{}]", parts.next().unwrap())];
        let mut hints = Vec::new();
        for part in parts {
            let conditions = |ready, serving, terminating| {
                format!(
                    "conditions: {{ready: {ready}, serving: {serving}, terminating: {terminating}}}"
                )
            };
            match (part, part.split_once('=')) {
                (_, Some(("zone", zone))) => hints.push(format!("forZones: [{{name: {zone}}}]")),
                (_, Some(("node", node))) => hints.push(format!("forNodes: [{{name: {node}}}]")),
                ("unready", _) => fields.push(conditions(false, false, false)),
                ("serving", _) => fields.push(conditions(false, true, false)),
                ("draining", _) => fields.push(conditions(false, true, true)),
                ("stopped", _) => fields.push(conditions(false, false, true)),
                ("published", _) => fields.push(conditions(true, false, true)),
                (node, _) => fields.push(format!("nodeName: {node}")),
            }
        }
        fields.extend((!hints.is_empty()).then(|| format!("hints: {{{}}}", hints.join(", "))));
        format!("{{{}}}", fields.join(", "))
    };
    words.split_whitespace().map(endpoint).collect::<Vec<_>>().join(", ")
}

pub fn node(zone: &str, address: &str) -> Event {
    event(&format!(
        "kind: Node\nmetadata: {{name: {NODE}, labels: {{topology.kubernetes.io/zone: {zone}}}}}\n\
         status: {{addresses: [{{type: InternalIP, address: '{address}'}}]}}"
    ))
}

pub fn policy(mode: Mode) -> Policy {
    Policy { mode, ..Policy::new(NODE) }
}

/// A model on a node in zone `a` with the address 192.168.0.1.
pub fn model(policy: Policy, events: impl IntoIterator<Item = Event>) -> Model {
    let mut model = Model::new(policy);
    for event in [node("a", "192.168.0.1")].into_iter().chain(events) {
        model.apply(event);
    }
    model
}

fn frontends(model: &Model, name: &str) -> Vec<String> {
    let ports = model.wanted(&key(name)).into_iter().flat_map(|wanted| wanted.ports);
    let mut all: Vec<_> = ports
        .flat_map(|port| port.frontends)
        .map(|one| {
            let policy = if one.local_policy { " Local" } else { "" };
            format!("{} {}{policy}", one.kind, describe_frontend(&one.key))
        })
        .collect();
    all.sort();
    all
}

fn problems(model: &Model, name: &str) -> Vec<String> {
    model.service(&key(name)).unwrap().problems().iter().map(ToString::to_string).collect()
}
