//! `weir trace`: the programs' decisions, live.

use std::net::IpAddr;
use std::process::{self, ExitCode};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::value_parser;
use nix::sys::signal::{SigSet, Signal};
use weir_abi::Reason;

use super::output::{OutputFlags, Screen, TextTable, Tone, plural, remark};
use super::target::{self, NamespaceFlags};
use crate::config::{PinFlags, duration};
use crate::inspect::trace::{Decision, Event, Filter, Switch, Tracer};
use crate::model::Protocol;

#[derive(clap::Args)]
#[command(after_help = "\
Shows new flows and drops until it is interrupted. The filters run in the kernel, and one trace can
run on a node at a time. With -o json each event is one line.

Examples:
  weir trace shop/web
  weir trace --drops --duration 30s
  weir trace --address 198.51.100.10 --packets --count 20 -o wide")]
pub struct Args {
    /// Only this Service
    #[arg(value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    #[command(flatten)]
    namespace: NamespaceFlags,
    /// Only packets from or to this address, before or after translation
    #[arg(long, value_name = "IP", value_parser = specific_address)]
    address: Option<IpAddr>,
    /// Only packets from or to this port, before or after translation
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// Only tcp, udp or sctp
    #[arg(long, value_parser = target::protocol)]
    protocol: Option<Protocol>,
    /// Only what is dropped or refused
    #[arg(long)]
    drops: bool,
    /// Every packet of a flow, in both directions
    #[arg(long, conflicts_with = "drops")]
    packets: bool,
    /// Stop after this many packets
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    duration: Option<Duration>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    pins: PinFlags,
}

/// The kernel's filter takes an address of zeroes for none.
fn specific_address(text: &str) -> Result<IpAddr, &'static str> {
    let address = text.parse().ok().filter(|address: &IpAddr| !address.is_unspecified());
    address.ok_or("expected one host's IP address; a port goes in --port")
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let filter = Filter {
        service: args.namespace.selector(args.service.as_deref())?,
        address: args.address,
        port: args.port,
        protocol: args.protocol,
        drops_only: args.drops,
        every_packet: args.packets,
    };
    let mut tracer = Tracer::start(&args.pins.pin_dir, &filter)?;
    stop_on_signal(tracer.switch())?;
    remark(if args.duration.is_some() { "Tracing." } else { "Tracing; press Ctrl-C to stop." });

    let mut screen = args.output.screen();
    let mut printer = Printer::new(&mut screen);
    let (started, mut left) = (Instant::now(), args.count.unwrap_or(u64::MAX));
    let in_time = || args.duration.is_none_or(|duration| started.elapsed() < duration);
    while left > 0 && in_time() && !printer.screen.is_closed() {
        for event in tracer.next_batch()? {
            if matches!(event, Event::Packet(_)) {
                let Some(fewer) = left.checked_sub(1) else { continue };
                left = fewer;
            }
            printer.add(&event)?;
        }
        printer.flush()?;
    }
    Ok(ExitCode::SUCCESS)
}

/// On a thread of its own, since the main one may be stuck writing to a pager.
fn stop_on_signal(switch: Switch) -> Result<()> {
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let wait = move || {
        if signals.wait().is_ok() {
            switch.off();
            process::exit(0);
        }
    };
    thread::Builder::new().name("signals".into()).spawn(wait).context("cannot start a thread")?;
    Ok(())
}

pub(super) struct Printer<'a> {
    screen: &'a mut Screen,
    table: TextTable<9>,
}

impl<'a> Printer<'a> {
    pub fn new(screen: &'a mut Screen) -> Self {
        let head = [
            "TIME",
            "HOOK",
            "SERVICE",
            "PROTO",
            "SOURCE",
            "DESTINATION",
            "OUTCOME",
            "REWRITE",
            "BYTES",
        ];
        Self {
            screen,
            table: TextTable::new(head).wide_columns(1).at_least([0, 16, 18, 0, 21, 21, 18, 0, 0]),
        }
    }

    pub fn add(&mut self, event: &Event) -> Result<()> {
        let notice = match event {
            _ if !self.screen.is_text() => return self.screen.record(event),
            Event::Packet(decision) => {
                self.add_decision(decision);
                return Ok(());
            }
            Event::Lost { count } => format!("{} lost; narrow the filter", plural(count, "event")),
            Event::Gap => "events were missed while the output was not read".into(),
        };
        self.table.print(self.screen);
        self.screen.line(Tone::Warning.of(format!("... {notice}")));
        Ok(())
    }

    fn add_decision(&mut self, decision: &Decision) {
        let Decision { hook, packet, outcome, .. } = decision;
        let mut changes = Vec::new();
        if let Some(new) = decision.translated {
            if *outcome == Reason::Encapsulated.name() && !decision.reply {
                changes.push(format!("tunnel to {}", new.destination));
            } else {
                changes.extend(
                    (new.destination != packet.destination)
                        .then(|| format!("to {}", new.destination)),
                );
                changes
                    .extend((new.source != packet.source).then(|| format!("from {}", new.source)));
            }
        }
        self.table.row([
            decision.time.strftime("%H:%M:%S%.3f").into(),
            decision
                .device
                .as_ref()
                .map_or(hook.into(), |device| format!("{device}/{hook}").into()),
            decision.service.as_deref().unwrap_or("<none>").into(),
            decision.protocol.into(),
            packet.source.into(),
            packet.destination.into(),
            match decision {
                Decision { dropped: true, .. } => Tone::Bad.of(format!("drop: {outcome}")),
                Decision { new_flow: true, .. } => Tone::Good.of(format!("new: {outcome}")),
                Decision { reply: true, .. } => format!("reply: {outcome}").into(),
                _ => outcome.into(),
            },
            if changes.is_empty() { "-".into() } else { changes.join(" ").into() },
            decision.length.into(),
        ]);
    }

    pub fn flush(&mut self) -> Result<()> {
        self.table.print(self.screen);
        self.screen.flush()
    }
}
