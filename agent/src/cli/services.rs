//! `weir services`: what is programmed?

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::output::{
    Cell, ListFlags, OutputFlags, Render, Screen, TextTable, Tone, WatchFlags, age, bytes, list,
    plural,
};
use super::target::{self, NamespaceFlags};
use crate::config::PinFlags;
use crate::dataplane::{Access, Maps};
use crate::inspect::Names;
use crate::inspect::services::{self, Item, Policy};
use crate::model::describe_ports;

#[derive(clap::Args)]
#[command(after_help = "\
The counters are the whole Service's, on each of its rows. This reads the maps alone. For a
Service that is missing or looks wrong, ask `weir explain`.

Examples:
  weir services
  weir services -n shop -o wide
  weir services shop/web")]
pub struct Args {
    /// One Service, to be shown with all of its backends
    #[arg(value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    #[command(flatten)]
    namespace: NamespaceFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    watch: WatchFlags,
    #[command(flatten)]
    lists: ListFlags,
    #[command(flatten)]
    pins: PinFlags,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let selector = args.namespace.selector(args.service.as_deref())?;
    args.lists.apply();
    let mut is_first = true;
    args.watch.print(args.output, || {
        // Opened each time, since a new agent may have replaced them.
        let maps = Maps::open(&args.pins.pin_dir, Access::ReadOnly)?;
        let seeds = Maps::open_other(&args.pins.pin_dir, weir_abi::names::SEEDS)?;
        let items = services::items(&maps, Some(&seeds), &selector)?;
        if std::mem::take(&mut is_first) && items.is_empty() {
            target::remark_on_empty_namespace(&selector, &Names::read(&maps)?);
        }
        Ok(Listing { items, in_detail: selector.name.is_some() })
    })?;
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
pub(super) struct Listing {
    pub items: Vec<Item>,
    #[serde(skip)]
    pub in_detail: bool,
}

impl Render for Listing {
    const KIND: &'static str = "ServiceList";

    fn render(&self, screen: &mut Screen) {
        if self.items.is_empty() {
            screen.line("No Services are programmed.");
        } else if self.in_detail {
            for (index, service) in self.items.iter().enumerate() {
                if index > 0 {
                    screen.blank();
                }
                describe(service, screen);
            }
        } else {
            overview(&self.items, screen);
        }
    }
}

fn overview(items: &[Item], screen: &mut Screen) {
    let mut table = TextTable::new([
        "SERVICE",
        "TYPE",
        "FRONTEND",
        "POLICY",
        "BACKENDS",
        "FLOWS",
        "PACKETS",
        "BYTES",
        "AFFINITY",
        "SOURCES",
        "ENDPOINTS",
    ])
    .wide_columns(3);
    for item in items {
        let service = &item.service;
        let name = format!("{}/{}", service.namespace, service.name);
        let traffic = || {
            service.traffic.as_ref().map_or(["-"; 3].map(Cell::from), |traffic| {
                [traffic.flows.into(), traffic.packets.into(), bytes(traffic.bytes).into()]
            })
        };
        if service.frontends.is_empty() {
            let mut row = std::array::from_fn(|_| Cell::from("-"));
            (row[0], row[2]) = ((&name).into(), Tone::Bad.of("<none>"));
            table.row(row);
        }
        for (index, frontend) in service.frontends.iter().enumerate() {
            let [flows, packets, bytes] = traffic();
            let [kind, address, policy, backends, affinity, sources] = cells(item, index);
            let endpoints = list(frontend.in_force().iter().map(|it| label(it.at())), 3).into();
            let name = (&name).into();
            table.row([
                name, kind, address, policy, backends, flows, packets, bytes, affinity, sources,
                endpoints,
            ]);
        }
    }
    table.print(screen);
    let is_uncounted =
        |it: &&Item| it.service.traffic.is_none() && !it.service.frontends.is_empty();
    if let count @ 1.. = items.iter().filter(is_uncounted).count() {
        let services = plural(count, "Service");
        screen.line(Tone::Faint.of(format!("Raise --service-metrics to count {services} more.")));
    }
}

fn describe(item: &Item, screen: &mut Screen) {
    let service = &item.service;
    let name = format!("{}/{}", service.namespace, service.name);
    screen.spans(["Service:       ".into(), Tone::Strong.of(&name)]);
    screen.line(match &service.traffic {
        Some(it) => {
            let (flows, packets, bytes) = (it.flows, it.packets, bytes(it.bytes));
            format!("Traffic:       flows {flows}, packets {packets}, bytes {bytes}")
        }
        None => "Traffic:       not counted; see --service-metrics".into(),
    });
    for (label, setting) in [
        ("Algorithm:", &item.algorithm),
        ("From outside:", &item.external_traffic),
        ("Failover:", &item.failover),
    ] {
        let origin =
            if setting.from == "flag" { "the agent's default" } else { "by its annotation" };
        screen.line(format!("{label:15}{} ({origin})", setting.value));
    }
    if let Some(check) = &service.health_check {
        let (port, ipv4, ipv6) =
            (check.port, check.local_endpoints.ipv4, check.local_endpoints.ipv6);
        screen
            .line(format!("Health check:  port {port}; endpoints here: {ipv4} IPv4, {ipv6} IPv6"));
    }
    screen.blank();
    let mut frontends =
        TextTable::new(["TYPE", "FRONTEND", "POLICY", "BACKENDS", "AFFINITY", "SOURCES"]);
    (0..service.frontends.len()).for_each(|index| frontends.row(cells(item, index)));
    frontends.print(screen);

    let mut backends = std::collections::BTreeMap::<_, Vec<_>>::new();
    for (index, frontend) in service.frontends.iter().enumerate() {
        let local = frontend.local_backends.iter().flat_map(|set| set.iter());
        for backend in frontend.backends.iter().chain(local) {
            let ports = backends.entry((backend.at(), backend.local)).or_default();
            let port = format!("{}/{}", describe_ports(&item.ports(index)), frontend.protocol);
            if !ports.contains(&port) {
                ports.push(port);
            }
        }
    }
    let mut table = TextTable::new(["BACKEND", "NODE", "SHARE", "BEHIND PORTS"]);
    for ((backend, local), ports) in &backends {
        let shares = item.shares.iter().filter(|share| share.backend == *backend);
        let shares: Vec<_> = shares
            .map(|it| {
                format!("{}%{}", it.percent, if it.policy == Policy::Local { " here" } else { "" })
            })
            .collect();
        table.row([
            label(*backend).into(),
            if *local { "this" } else { "other" }.into(),
            if shares.is_empty() { "equal".into() } else { list(shares, 2).into() },
            list(ports, 8).into(),
        ]);
    }
    if !service.frontends.is_empty() {
        screen.blank();
    }
    table.print(screen);
    if backends.is_empty() {
        screen.line(format!("Nothing is served; `weir explain {name}` says why."));
    }
}

/// A range's backends have no port of their own.
fn label(backend: SocketAddr) -> String {
    if backend.port() == 0 { backend.ip().to_string() } else { backend.to_string() }
}

fn cells(item: &Item, index: usize) -> [Cell; 6] {
    let (frontend, ports) = (&item.service.frontends[index], item.ports(index));
    let last_port = if ports.len() > 1 { format!("-{}", ports.end()) } else { String::new() };
    let mut policy = vec![format!("{:?}", frontend.traffic_policy)];
    let outside = (frontend.kind != "ClusterIP").then_some(&item.external_traffic);
    let additions = outside.into_iter().chain([&item.algorithm]).filter(|it| !it.is_usual);
    policy.extend(additions.map(|setting| setting.value.to_owned()));
    let (count, everywhere) = (frontend.in_force().len(), frontend.backends.len());
    let backends = match count {
        _ if frontend.missing_backends > 0 => {
            Tone::Bad.of(format!("{count} ({} missing)", frontend.missing_backends))
        }
        0 if frontend.has_endpoints => Tone::Warning.of("0 here (drops)"),
        0 => Tone::Bad.of("0 (refuses)"),
        _ if count < everywhere => format!("{count} of {everywhere}").into(),
        _ => count.into(),
    };
    [
        frontend.kind.into(),
        format!(
            "{}{last_port}/{}",
            SocketAddr::new(frontend.address, frontend.port),
            frontend.protocol
        )
        .into(),
        policy.join(",").into(),
        backends,
        frontend.affinity_seconds.map_or("<none>".into(), |seconds| age(seconds).into()),
        frontend.source_ranges.as_ref().map_or("<any>".into(), |ranges| list(ranges, 4).into()),
    ]
}
