//! `weir status`: is this node well?

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use weir_abi::Reason;

use super::output::{
    ListFlags, OutputFlags, Render, Screen, TextTable, Tone, WatchFlags, age, exit_code, list,
    plural, print_findings, remark,
};
use crate::config::{NodeFlags, duration};
use crate::inspect::status::{self, Device, Hooks, Report, ServiceDrops, Status};

#[derive(clap::Args)]
#[command(after_help = "\
The exit code is 1 if there is an error, and 0 if there are at most warnings.

Examples:
  weir status
  weir status -o wide
  weir status --sample 10s -o json")]
pub struct Args {
    /// How long to watch the counters, to tell present drops from past ones
    #[arg(long, value_name = "DURATION", default_value = "500ms", value_parser = duration::parse)]
    sample: Duration,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    watch: WatchFlags,
    #[command(flatten)]
    lists: ListFlags,
    #[command(flatten)]
    node: NodeFlags,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    args.lists.apply();
    // A broken configuration file may be the very reason for asking.
    let metrics = args.node.metrics_address().inspect_err(|error| remark(&format!("{error:#}")));
    let metrics = metrics.ok().flatten();
    let look = || status::report(&args.node.pins.pin_dir, metrics, args.sample);
    Ok(exit_code(args.watch.print(args.output, look)?.status.healthy))
}

impl Render for Report {
    const KIND: &'static str = "Status";

    fn render(&self, screen: &mut Screen) {
        let Self { node, status, stack, offload, drops, .. } = self;
        summary(node.as_deref(), status, screen);
        let forced = if status.settings.forward == "stack" {
            "; --forward=stack takes it in any case"
        } else {
            ""
        };
        screen.line(format!("Stack:      {}{forced}", stack.summary()));
        let state = if offload.active { "on" } else { "off" };
        screen.line(format!("Offload:    {state} (--offload={})", offload.mode));
        if let Some(hooks) = &status.hooks {
            screen.blank();
            devices(hooks, screen);
        }
        screen.blank();
        maps(status, screen);
        counters(status, screen);
        if screen.is_wide() && !drops.is_empty() {
            screen.blank();
            drops_by_service(drops, screen);
        }
        screen.blank();
        if status.findings.is_empty() {
            screen.line(Tone::Good.of("No problems found."));
        }
        print_findings(screen, &status.findings);
    }
}

fn summary(node: Option<&str>, status: &Status, screen: &mut Screen) {
    let verdict = if status.healthy { Tone::Good.of("healthy") } else { Tone::Bad.of("unhealthy") };
    screen.spans([
        "Node:       ".into(),
        verdict,
        node.map(|it| format!(" ({it})")).unwrap_or_default().into(),
    ]);
    let agent = match status.agent.heartbeat_age_seconds {
        _ if status.agent.running => Tone::Plain.of("running"),
        Some(seconds) => Tone::Bad.of(format!("down for {}", age(seconds))),
        None => Tone::Bad.of("has not served yet"),
    };
    screen.spans(["Agent:      ".into(), agent]);
    let synced = status.sync_age_seconds.map_or("never".into(), |it| format!("{} ago", age(it)));
    screen.line(format!("In sync:    {synced}"));

    let settings = &status.settings;
    let [first, last] = settings.snat_ports;
    screen.line(format!(
        "Settings:   --forward={} --socket-lb={} --snat-ports={first}-{last}{}",
        settings.forward,
        settings.socket_lb,
        if settings.masquerade_all { " --masquerade-all" } else { "" }
    ));
    let paths: Vec<_> =
        status.forwarded.iter().map(|it| format!("{} {}", it.total, it.name)).collect();
    screen.line(format!("Forwarded:  {}", paths.join(", ")));
    if status.tracing {
        screen.line("Tracing:    on");
    }
}

/// A node has hundreds of pod links, so the sound ones share a row.
fn devices(hooks: &Hooks, screen: &mut Screen) {
    let mut table =
        TextTable::new(["DEVICE", "ROLE", "HOOKS", "MISSING", "ATTACHMENT"]).wide_columns(1);
    let is_shown = |device: &&Device| {
        screen.is_wide()
            || !device.missing.is_empty()
            || !(device.is_pod_link() || device.is_unhooked())
    };
    let (shown, rest): (Vec<_>, Vec<_>) = hooks.devices.iter().partition(is_shown);
    let mut row = |name: &str, device: &Device| {
        let tone = if device.missing.is_empty() { Tone::Plain } else { Tone::Bad };
        table.row([
            name.into(),
            device.role.into(),
            list(&device.attached, 3).into(),
            tone.of(list(&device.missing, 3)),
            device.attachment.unwrap_or("<none>").into(),
        ]);
    };
    for device in shown {
        row(&device.name, device);
    }
    let pod_links: Vec<_> = rest.into_iter().filter(|device| device.is_pod_link()).collect();
    if let Some(first) = pod_links.first() {
        row(&format!("({})", plural(pod_links.len(), "link")), first);
    }
    let missing = match hooks.sockets.expected.saturating_sub(hooks.sockets.attached) {
        0 => Tone::Plain.of("<none>"),
        count => Tone::Bad.of(count),
    };
    let attached = plural(hooks.sockets.attached, "program");
    table.row(["(sockets)".into(), "node".into(), attached.into(), missing, "cgroup".into()]);
    table.print(screen);
}

fn maps(status: &Status, screen: &mut Screen) {
    let mut table = TextTable::new(["MAP", "ENTRIES", "CAPACITY", "USE", "FLAG"]);
    for map in &status.maps {
        table.row([
            map.name.into(),
            map.entries.into(),
            map.capacity.into(),
            format!("{}%", map.percent()).into(),
            map.flag.unwrap_or("<none>").into(),
        ]);
    }
    table.print(screen);
}

fn counters(status: &Status, screen: &mut Screen) {
    let events = if screen.is_wide() { &status.flow_events[..] } else { &[] };
    for (title, counts) in [("DROPPED", &status.dropped[..]), ("FLOW EVENT", events)] {
        let mut table = TextTable::new([title, "TOTAL", "RECENT", "MEANING"]);
        for count in counts.iter().filter(|count| count.total > 0) {
            let reason = Reason::ALL.iter().find(|reason| reason.name() == count.name);
            let meaning = reason.map_or("", |reason| reason.meaning());
            table.row([count.name.into(), count.total.into(), count.recent.into(), meaning.into()]);
        }
        if counts.iter().any(|count| count.total > 0) {
            screen.blank();
        }
        table.print(screen);
    }
}

fn drops_by_service(drops: &[ServiceDrops], screen: &mut Screen) {
    let mut table = TextTable::new(["SERVICE", "DROPPED", "TOTAL", "LAST", "FROM", "TO"]);
    for it in drops {
        table.row([
            (&it.service).into(),
            it.reason.name().into(),
            it.total.into(),
            format!("{} ago", age(it.age_seconds)).into(),
            it.packet.source.into(),
            it.packet.destination.into(),
        ]);
    }
    table.print(screen);
}
