//! `weir flows`: the live flows, and their removal.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::output::{OutputFlags, Screen, TextTable, WatchFlags, age, plural, remark};
use super::target::{self, NamespaceFlags};
use crate::config::PinFlags;
use crate::dataplane::{Access, Maps, now};
use crate::inspect::flows::{Filter, Flow, Flows, State};
use crate::inspect::{Names, Place, Selector};
use crate::model::Protocol;

/// How many rows are lined up before they are printed.
const PAGE: usize = 1024;

#[derive(clap::Args)]
#[command(after_help = "\
A PLACE is IP, IP:PORT, [IPv6]:PORT, CIDR or :PORT. With -o json each flow is one line; --watch adds
the flows that open.

Examples:
  weir flows shop/web
  weir flows --client 10.244.0.0/16 --state established -o wide
  weir flows --backend 10.244.1.7 --protocol udp --delete")]
pub struct Args {
    /// Only this Service's flows
    #[arg(value_name = "[NAMESPACE/]NAME")]
    service: Option<String>,
    #[command(flatten)]
    namespace: NamespaceFlags,
    /// Only flows with this client, frontend, source or backend
    #[arg(long, value_name = "PLACE")]
    address: Option<Place>,
    /// Only flows from this client
    #[arg(long, value_name = "PLACE")]
    client: Option<Place>,
    /// Only flows to this backend
    #[arg(long, value_name = "PLACE")]
    backend: Option<Place>,
    /// Only tcp, udp or sctp
    #[arg(long, value_parser = target::protocol)]
    protocol: Option<Protocol>,
    /// Only flows in this state
    #[arg(long, value_enum)]
    state: Option<State>,
    /// Also others' flows that weir keeps apart from its own, such as kube-proxy's
    #[arg(long)]
    foreign: bool,
    /// Remove the selected flows: TCP is reset, and UDP chooses a backend again
    #[arg(long, conflicts_with = "watch")]
    delete: bool,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    watch: WatchFlags,
    #[command(flatten)]
    pins: PinFlags,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let selector = args.namespace.selector(args.service.as_deref())?;
    let mut filter = Filter {
        address: args.address,
        client: args.client,
        backend: args.backend,
        protocol: args.protocol,
        state: args.state,
        with_foreign: args.foreign,
        ..Filter::default()
    };
    ensure!(
        !args.delete || filter.is_selection() || !selector.is_all(),
        "--delete needs a selection: a Service, -n, --address, --client, --backend, --protocol or \
         --state"
    );
    let mut screen = args.output.screen();
    let mut printer = Printer::new(&mut screen);
    loop {
        // The flows that open from here on are the next look's.
        filter.opened_from = filter.opened_before;
        filter.opened_before = args.watch.watch.then(now);
        look(args, &selector, &mut filter, &mut printer)?;
        if !args.watch.wait(printer.screen) {
            break;
        }
    }
    if args.delete {
        remark(&format!("Deleted {}.", plural(printer.count, "flow")));
    } else if printer.count == 0 && printer.screen.is_text() {
        remark("No flows found.");
    }
    Ok(ExitCode::SUCCESS)
}

fn look(
    args: &Args,
    selector: &Selector,
    filter: &mut Filter,
    printer: &mut Printer,
) -> Result<()> {
    let access = if args.delete { Access::ReadWrite } else { Access::ReadOnly };
    let maps = Maps::open(&args.pins.pin_dir, access)?;
    let names = Names::read(&maps)?;
    if !selector.is_all() {
        filter.services = Some(names.select(selector)?.into_iter().collect());
        if filter.opened_from.is_none() {
            target::remark_on_empty_namespace(selector, &names);
        }
    }
    let flows = Flows { maps: &maps, names: &names };
    for flow in flows.matching(filter) {
        let flow = flow.context("cannot read the flows")?;
        if args.delete {
            flows.delete(&flow).context("cannot delete a flow")?;
        }
        printer.add(&flow)?;
        if printer.count.is_multiple_of(PAGE) {
            printer.flush()?;
            // A deletion is finished whether or not anybody reads of it.
            if printer.screen.is_closed() && !args.delete {
                break;
            }
        }
    }
    printer.flush()
}

pub(super) struct Printer<'a> {
    screen: &'a mut Screen,
    table: TextTable<11>,
    count: usize,
}

impl<'a> Printer<'a> {
    pub fn new(screen: &'a mut Screen) -> Self {
        let head = [
            "SERVICE", "PROTO", "CLIENT", "FRONTEND", "BACKEND", "SNAT", "STATE", "AGE", "IDLE",
            "PATH", "TABLE",
        ];
        Self { screen, table: TextTable::new(head).wide_columns(3), count: 0 }
    }

    pub fn add(&mut self, flow: &Flow) -> Result<()> {
        self.count += 1;
        if !self.screen.is_text() {
            return self.screen.record(flow);
        }
        let nameless = if flow.foreign { "<foreign>" } else { "<deleted>" };
        self.table.row([
            flow.service.as_deref().unwrap_or(nameless).into(),
            flow.protocol.into(),
            flow.client.into(),
            flow.frontend.into(),
            flow.backend.into(),
            match (flow.entry_node, flow.path) {
                (Some(node), _) => format!("- (via {node})").into(),
                (None, path) if path.starts_with("to-") => format!("- ({path})").into(),
                _ if flow.source == flow.client => "-".into(),
                _ => flow.source.into(),
            },
            flow.state.name().into(),
            age(flow.age_seconds).into(),
            age(flow.idle_seconds).into(),
            flow.path.into(),
            if flow.confirmed { "confirmed" } else { "pending" }.into(),
        ]);
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        self.table.print(self.screen);
        self.screen.flush()
    }
}
