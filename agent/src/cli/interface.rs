//! Pins what the inspecting commands print. A change to a JSON snapshot may only add to it.

use std::sync::Arc;

use clap::{CommandFactory, Parser};
use serde_json::Value;
use weir_abi::StackUse;

use super::output::{Format, Render, Screen};
use super::services::Listing;
use super::{Cli, flows, trace};
use crate::host::plain::{Reason, Verdict};
use crate::inspect::flows::{Flow, State};
use crate::inspect::preflight::{Device, Preflight};
use crate::inspect::services::{
    Backend, ByFamily, Frontend, HealthCheck, Item, Policy, Service, Traffic,
};
use crate::inspect::stack::Stack;
use crate::inspect::trace::{Decision, Event, Record};
use crate::inspect::{Level, Tuple, status};
use crate::netlink::netfilter::Family;
use weir_abi::balancing::{Algorithm, Annotated, Balancing};

const MANUAL: &str = include_str!("../../../docs/commands.md");

/// Also checks that the manual names every field.
fn pin(name: &str, print: impl Fn(&mut Screen) -> anyhow::Result<()>) {
    let [text, wide, json] = [Format::Text, Format::Wide, Format::Json]
        .map(|format| Screen::capture(format, &print).unwrap());
    insta::assert_snapshot!(name, format!("{text}\n--- wide\n{wide}"));
    insta::assert_snapshot!(format!("{name}_json"), json);
    let documents = serde_json::Deserializer::from_str(&json).into_iter();
    let mut values: Vec<Value> = documents.map(Result::unwrap).collect();
    while let Some(value) = values.pop() {
        match value {
            Value::Array(elements) => values.extend(elements),
            Value::Object(fields) => values.extend(fields.into_iter().map(|(field, value)| {
                assert!(MANUAL.contains(&format!("`{field}`")), "docs/commands.md lacks {field}");
                value
            })),
            _ => {}
        }
    }
}

fn pin_document(name: &str, answer: &impl Render) {
    pin(name, |screen| screen.show(answer));
}

fn at<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

#[test]
fn status() {
    let status = status::tests::example(|status| status.dropped[0].recent = 2);
    let text = "ip mangle FORWARD (handle 2) sets a mark".into();
    let reason = Reason { needs: StackUse::Netfilter, family: Some(Family::V4), text };
    let verdict = Verdict { reasons: vec![reason], ..Verdict::default() };
    let stack = Stack::new([StackUse::Netfilter, StackUse::Optional], &verdict);
    let offload = status::Offload {
        mode: "auto".into(),
        active: true,
        held_back_by: Vec::new(),
        shared_devices: vec!["veth1".into()],
    };
    let drops = vec![status::ServiceDrops {
        service: "shop/web".into(),
        reason: weir_abi::Reason::NoEndpoints,
        total: 7,
        age_seconds: 95,
        packet: Tuple { source: at("10.244.1.3:40000"), destination: at("10.96.0.20:80") },
        has_ended: false,
    }];
    let (node, backends) = (Some("worker-1".into()), Vec::new());
    pin_document("status", &status::Report { node, status, stack, offload, backends, drops });
}

fn listing(in_detail: bool) -> Listing {
    let backend = |address, local| Backend { address: at(address), port: 8080, local };
    let (here, there) = (backend("10.244.1.7", true), backend("10.244.2.9", false));
    let frontend = |kind, address, backends: &[Backend]| Frontend {
        kind,
        address: at(address),
        port: 80,
        protocol: "TCP",
        traffic_policy: Policy::Cluster,
        affinity_seconds: None,
        source_ranges: None,
        backends: backends.into(),
        local_backends: None,
        has_endpoints: !backends.is_empty(),
        missing_backends: 0,
    };
    let balancer = Frontend {
        traffic_policy: Policy::Local,
        affinity_seconds: Some(10_800),
        source_ranges: Some(vec![at("198.51.100.0/24")]),
        local_backends: Some(Arc::new([here])),
        ..frontend("LoadBalancer", "192.0.2.10", &[here, there])
    };
    let service = |name: &str, frontends| Service {
        namespace: "shop".into(),
        name: name.into(),
        health_check: None,
        traffic: None,
        frontends,
    };
    let web = Service {
        health_check: Some(HealthCheck {
            port: 31000,
            local_endpoints: ByFamily { ipv4: 1, ipv6: 0 },
        }),
        traffic: Some(Traffic { flows: 12, packets: 340, bytes: 56_789 }),
        ..service("web", vec![frontend("ClusterIP", "10.96.0.20", &[here, there]), balancer])
    };
    let odd = service("odd\u{1b}[2J", vec![frontend("ClusterIP", "fd00:96::21", &[])]);
    let hashed = Balancing { algorithm: Algorithm::Maglev, ..Balancing::default() };
    let items = vec![
        Item::new(odd, Balancing::default(), Annotated::default()),
        Item::new(web, hashed, Annotated { algorithm: true, ..Annotated::default() }),
    ];
    Listing { items, in_detail }
}

#[test]
fn services() {
    pin_document("services", &listing(false));
    let detail = Screen::capture(Format::Text, |screen| screen.show(&listing(true))).unwrap();
    insta::assert_snapshot!("services_in_detail", detail);
}

#[test]
fn flows() {
    let flow = Flow {
        service: Some("shop/web".into()),
        protocol: "TCP",
        client: at("198.51.100.7:40000"),
        frontend: at("192.0.2.10:80"),
        source: at("192.0.2.1:1024"),
        backend: at("10.244.2.9:8080"),
        state: State::HalfClosed,
        path: "direct",
        entry_node: None,
        confirmed: true,
        foreign: false,
        age_seconds: 185,
        idle_seconds: 3,
        entry: Default::default(),
    };
    let orphan = Flow { service: None, source: flow.client, state: State::Reset, ..flow.clone() };
    pin("flows", |screen| {
        let mut printer = flows::Printer::new(screen);
        [&flow, &orphan].into_iter().try_for_each(|flow| printer.add(flow))?;
        printer.flush()
    });
}

#[test]
fn trace() {
    let tuple = |source, destination| Tuple { source: at(source), destination: at(destination) };
    let decision = |outcome, translated: Option<Tuple>| {
        Event::Packet(Box::new(Decision {
            time: at("2026-01-02T03:04:05.678901Z"),
            hook: "ingress",
            device: Some("eth0".into()),
            service: Some("shop/web".into()),
            protocol: "TCP",
            packet: tuple("198.51.100.7:40000", "192.0.2.10:80"),
            translated,
            outcome,
            dropped: translated.is_none(),
            new_flow: translated.is_some(),
            reply: false,
            length: 60,
        }))
    };
    let sent = decision("redirected", Some(tuple("192.0.2.1:1024", "10.244.2.9:8080")));
    let others = [Event::Lost { count: 3 }, Event::Gap, decision("source_range", None)];
    let mut events = vec![Record::new(sent, Some("SYN".into()))];
    events.extend(others.map(|event| Record::new(event, None)));
    pin("trace", |screen| {
        let mut printer = trace::Printer::new(screen);
        events.iter().try_for_each(|event| printer.add(event))?;
        printer.flush()
    });
}

#[test]
fn preflight() {
    let findings = vec![
        Level::Ok.of("kernel", "Linux 6.12."),
        Level::Error.of("forwarding", "It is off.").remedy("Turn it on."),
        Level::Unknown.of("firewall", "Cannot read it."),
    ];
    let devices = vec![Device {
        name: "eth0".into(),
        index: 2,
        kind: None,
        role: "uplink",
        reason: "it leads to other machines",
        native_xdp: Some(true),
        xdp_selected: false,
    }];
    pin_document("preflight", &Preflight { ready: false, findings, devices });
}

#[test]
fn every_command_is_in_the_manual_and_its_examples_parse() {
    for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
        let call = format!("weir {}", command.get_name());
        assert!(MANUAL.contains(&format!("`{call}")), "docs/commands.md lacks {call}");
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples = help.lines().filter(|line| line.starts_with("  "));
        let examples: Vec<_> = examples.filter_map(|line| line.get(line.find(&call)?..)).collect();
        let has_output = command.get_arguments().any(|arg| arg.get_id() == "output");
        assert!(!has_output || !examples.is_empty(), "{call} has no example");
        for example in examples {
            let words = example.split(['|', '>', ')', '#']).next().unwrap().replace('\'', "");
            if let Err(error) = Cli::try_parse_from(words.split_whitespace()) {
                panic!("{example}: {error}");
            }
        }
    }
}
