//! `weir preflight`: will weir work here?

use std::process::ExitCode;

use anyhow::Result;
use clap::Arg;

use super::output::{
    OutputFlags, Render, Screen, TextTable, Tone, exit_code, plural, print_findings,
};
use crate::config::Flags;
use crate::inspect::Level;
use crate::inspect::preflight::{self, Preflight};

/// Of the agent's flags, those that change a check.
const SHOWN: [&str; 11] = [
    "output",
    "config",
    "pin-dir",
    "cgroup-root",
    "xdp",
    "exclude-devices",
    "uplinks",
    "pod-links",
    "forward",
    "socket-lb",
    "snat-ports",
];

#[derive(clap::Args)]
#[command(mut_args = hide_unless_checked, after_help = "\
Takes every flag of `weir run`; given none, it goes by those of this node's agent. It changes
nothing. The exit code is 1 if there is an error.

Examples:
  weir preflight
  weir preflight --xdp='eth*' --forward=stack -o wide")]
pub struct Args {
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    flags: Flags,
}

fn hide_unless_checked(arg: Arg) -> Arg {
    let is_shown = arg.get_long().is_some_and(|name| SHOWN.contains(&name));
    arg.hide(!is_shown).help_heading(None)
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let preflight = preflight::check(&args.flags.load()?.settings)?;
    args.output.print(&preflight)?;
    Ok(exit_code(preflight.ready))
}

impl Render for Preflight {
    const KIND: &'static str = "Preflight";

    fn render(&self, screen: &mut Screen) {
        print_findings(screen, &self.findings);
        screen.blank();
        if screen.is_wide() {
            let mut table = TextTable::new(["DEVICE", "TYPE", "NATIVE XDP", "ROLE", "BECAUSE"]);
            for device in &self.devices {
                table.row([
                    (&device.name).into(),
                    device.kind.as_deref().unwrap_or("-").into(),
                    device
                        .native_xdp
                        .map_or("unknown", |can| if can { "yes" } else { "no" })
                        .into(),
                    device.role.into(),
                    device.reason.into(),
                ]);
            }
            table.print(screen);
            screen.blank();
        }
        let count = |level| self.findings.iter().filter(|finding| finding.level == level).count();
        let verdict = if self.ready {
            Tone::Good.of("weir can run here")
        } else {
            Tone::Bad.of("weir cannot run here yet")
        };
        let tally = format!(
            ": {}, {}, {} not made.",
            plural(count(Level::Error), "error"),
            plural(count(Level::Warning), "warning"),
            plural(count(Level::Unknown), "check")
        );
        screen.spans([verdict, tally.into()]);
    }
}
