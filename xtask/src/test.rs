//! `cargo xtask test`.

use std::{env, path::Path, slice};

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::Value;

use crate::{
    cargo::{Built, Executable, Kind},
    dist::installs,
    kernels::{self, Selection},
    lint, paths,
    process::{self, Run, announce},
    setup::{self, Need},
    suites::{self, ROOT_NEEDS, SMOKE, build, needs_root},
    vm::Kernel,
};

#[derive(Args)]
pub struct Options {
    /// Run the dataplane tests on this kernel, in QEMU, and nothing else
    #[arg(long, value_name = "KERNEL")]
    vm: Option<Kernel>,
    /// Run the smoke tests on weir as installed from dist/ and by `cargo install --git`
    #[arg(long, conflicts_with_all = ["vm", "filter"])]
    installed: bool,
    /// Run only the tests whose names contain this, and no linter
    filter: Option<String>,
}

/// The suite that runs the last release, whose programs some newer kernels refuse.
const UPGRADE: &str = "upgrade";

fn native_needs() -> Vec<Need> {
    [&ROOT_NEEDS[..], &[Need::Linters, Need::Helm, Need::Monitoring]].concat()
}

/// What the whole suite needs, less a kernel that this distribution cannot supply.
pub fn needs() -> Vec<Need> {
    let mut needs = native_needs();
    if env::var_os("CI").is_some() || setup::can_obtain(Kernel::OLDEST) {
        needs.push(Need::Vm(Kernel::OLDEST));
    }
    needs
}

pub fn run(options: &Options) -> Result<()> {
    let filter = options.filter.as_deref();
    if let Some(kernel) = options.vm {
        let selection =
            filter.as_ref().map_or(Selection::Usual, |it| Selection::Named(slice::from_ref(it)));
        return kernels::run_each(&[kernel], selection);
    }
    if options.installed {
        setup::ensure(&[Need::Compiler, Need::Lab])?;
        let built = build()?;
        return installs::each(|weir| {
            suites::root(&built).try_for_each(|suite| run_suite(suite, weir, Some(SMOKE)))
        });
    }
    if filter.is_some() {
        setup::ensure(&native_needs())?;
        return run_natively(&build()?, filter, None);
    }

    let needs = needs();
    setup::ensure(&needs)?;
    lint::run()?;
    let built = build()?;
    let has_vm = needs.contains(&Need::Vm(Kernel::OLDEST));
    let moved = (has_vm && !release_loads()?).then_some(UPGRADE);
    run_natively(&built, None, moved)?;
    if has_vm {
        // `cargo xtask kernels` has the rest.
        let suite = moved.map(|suite| format!("{suite}::"));
        let names: Vec<_> = [SMOKE].into_iter().chain(suite.as_deref()).collect();
        kernels::run_on(Kernel::OLDEST, &built, Selection::Named(&names))
    } else {
        eprintln!("warning: NOT tested on Linux {}: {}", Kernel::OLDEST, setup::KERNEL_ADVICE);
        Ok(())
    }
}

fn release_loads() -> Result<bool> {
    let released = env::var_os("WEIR_RELEASED");
    let released = released.map_or_else(|| paths::tools_bin().join("weir-released"), Into::into);
    let mut preflight = process::command(released);
    preflight.args(["preflight", "--output=json"]);
    // Its other checks may fail here, so the exit status tells nothing.
    let report: Value = serde_json::from_slice(&process::as_root(preflight)?.output()?.stdout)?;
    let mut findings = report["findings"].as_array().into_iter().flatten();
    Ok(findings.any(|it| it["check"] == "programs" && it["level"] == "ok"))
}

/// Runs every test binary, also after a failure, so that one run shows all that is wrong.
fn run_natively(built: &Built, filter: Option<&str>, moved: Option<&str>) -> Result<()> {
    let weir = built.binary("weir")?;
    let mut suites: Vec<_> = built.0.iter().filter(|each| each.kind != Kind::Program).collect();
    suites.sort_by_key(|suite| needs_root(suite));
    let mut failed = Vec::new();
    for suite in suites {
        let name = suite.path.strip_prefix(paths::workspace()).unwrap_or(&suite.path).display();
        if moved == Some(&suite.name) {
            announce(&format!("{name} runs in the VM: this kernel refuses the last release"));
            continue;
        }
        announce(&format!("running {name}"));
        if let Err(error) = run_suite(suite, weir, filter) {
            eprintln!("{error:#}");
            failed.push(suite.name.as_str());
        }
    }
    ensure!(failed.is_empty(), "tests failed in: {}", failed.join(", "));
    Ok(())
}

fn run_suite(suite: &Executable, weir: &Path, filter: Option<&str>) -> Result<()> {
    let mut command = process::command(&suite.path);
    command
        .args(filter)
        .current_dir(&suite.package)
        .env("CARGO_MANIFEST_DIR", &suite.package)
        .env("INSTA_WORKSPACE_ROOT", paths::workspace())
        .env("WEIR_BIN", weir);
    if needs_root(suite) { process::as_root(command)?.run() } else { command.run() }
}
