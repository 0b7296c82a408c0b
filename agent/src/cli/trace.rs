//! `weir trace`: the programs' decisions, live.

use std::process::{self, ExitCode};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use ipnet::IpNet;
use nix::sys::signal::{SigSet, Signal};
use weir_abi::Reason;

use super::output::{OutputFlags, Screen, TextTable, Tone, plural, remark};
use super::target::{self, NamespaceFlags};
use crate::config::{PinFlags, duration};
use crate::inspect::Place;
use crate::inspect::trace::{Decision, Event, Filter, Record, Switch, Tracer};
use crate::model::Protocol;

#[derive(clap::Args)]
#[command(after_help = "\
Shows new flows and drops until it is interrupted. The filters run in the kernel, and one trace can
run on a node at a time. With -o json each event is one line.

Examples:
  weir trace shop/web
  weir trace --drops --duration 30s
  weir trace --address 10.244.1.7:8080 --packets
  weir trace --address 198.51.100.0/24 --packets --count 20 -o wide")]
pub struct Args {
    /// Only this Service
    #[arg(value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    #[command(flatten)]
    namespace: NamespaceFlags,
    /// Only packets from or to this IP, IP:PORT or CIDR, before or after translation
    #[arg(long, value_name = "PLACE", value_parser = specific_place)]
    address: Option<Place>,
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

/// The kernel's filter takes an address of zeroes, and the port zero, for none.
fn specific_place(text: &str) -> Result<Place, &'static str> {
    let place: Place = text.parse()?;
    let is_nobody =
        |it: IpNet| it.addr().is_unspecified() && it.prefix_len() == it.max_prefix_len();
    if place.network.is_some_and(is_nobody) || place.port == Some(0) {
        return Err("no packet has that address or port");
    }
    Ok(place)
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let has_port = args.address.is_some_and(|place| place.port.is_some());
    ensure!(!has_port || args.port.is_none(), "the port is given twice; leave out --port");
    let filter = Filter {
        service: args.namespace.selector(args.service.as_deref())?,
        address: None,
        port: args.port,
        protocol: args.protocol,
        drops_only: args.drops,
        every_packet: args.packets,
    };
    let mut tracer = Tracer::start_at(&args.pins.pin_dir, &filter, args.address)?;
    stop_on_signal(tracer.switch())?;
    remark(if args.duration.is_some() { "Tracing." } else { "Tracing; press Ctrl-C to stop." });

    let mut screen = args.output.screen();
    let mut printer = Printer::new(&mut screen);
    let (started, mut left) = (Instant::now(), args.count.unwrap_or(u64::MAX));
    let in_time = || args.duration.is_none_or(|duration| started.elapsed() < duration);
    while left > 0 && in_time() && !printer.screen.is_closed() {
        for record in tracer.next_records()? {
            if matches!(record.event, Event::Packet(_)) {
                let Some(fewer) = left.checked_sub(1) else { continue };
                left = fewer;
            }
            printer.add(&record)?;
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
    table: TextTable<10>,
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
            "FLAGS",
            "OUTCOME",
            "REWRITE",
            "BYTES",
        ];
        Self {
            screen,
            table: TextTable::new(head)
                .wide_columns(1)
                .at_least([0, 16, 18, 0, 21, 21, 7, 18, 0, 0]),
        }
    }

    pub fn add(&mut self, record: &Record) -> Result<()> {
        let notice = match &record.event {
            _ if !self.screen.is_text() => return self.screen.record(record),
            Event::Packet(decision) => {
                let flags = record.details.as_ref().and_then(|it| it.tcp_flags.as_deref());
                self.add_decision(decision, flags);
                return Ok(());
            }
            Event::Lost { count } => format!("{} lost; narrow the filter", plural(count, "event")),
            Event::Gap => "events were missed while the output was not read".into(),
        };
        self.table.print(self.screen);
        self.screen.line(Tone::Warning.of(format!("... {notice}")));
        Ok(())
    }

    fn add_decision(&mut self, decision: &Decision, tcp_flags: Option<&str>) {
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
            tcp_flags.unwrap_or("-").into(),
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
