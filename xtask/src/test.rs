//! `cargo xtask test`.

use std::{env, path::Path};

use anyhow::{Result, ensure};
use clap::Args;

use crate::{
    cargo::{self, Built, Executable, Kind, Profile},
    dist::installs,
    lint, paths,
    process::{self, Run, announce},
    setup::{self, Need},
    vm::{Kernel, Vm},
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

/// Part of the names of a few root tests that load every program and pass traffic.
const SMOKE: &str = "smoke";

/// Parts of `suite::test` names: what is most likely to differ between kernels. The VM also runs
/// the ignored tests, which need what a host's kernel may lack.
const KERNEL_DEPENDENT: [&str; 7] = [
    SMOKE,
    "programs::",
    "packets::fragments::fragmented_datagrams",
    "packets::socket_lb::pods_are_served",
    "state::privileges::three_capabilities",
    "state::repair::",
    "state::restarts::a_new_agent",
];

/// What the root tests run, on any kernel.
const ROOT_NEEDS: [Need; 6] = [
    Need::Compiler,
    Need::Lab,
    Need::Kubernetes,
    Need::OldestApiServer,
    Need::Neighbours,
    Need::Released,
];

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
        setup::ensure(&[&ROOT_NEEDS[..], &[Need::Vm(kernel)]].concat())?;
        return run_in_vm(&build()?, kernel, filter);
    }
    if options.installed {
        setup::ensure(&[Need::Compiler, Need::Lab])?;
        let built = build()?;
        return installs::each(|weir| {
            root_suites(&built).try_for_each(|suite| run_suite(suite, weir, Some(SMOKE)))
        });
    }
    if filter.is_some() {
        setup::ensure(&native_needs())?;
        return run_natively(&build()?, filter);
    }

    let needs = needs();
    setup::ensure(&needs)?;
    lint::run()?;
    let built = build()?;
    run_natively(&built, None)?;
    if needs.contains(&Need::Vm(Kernel::OLDEST)) {
        run_in_vm(&built, Kernel::OLDEST, Some(SMOKE))
    } else {
        eprintln!("warning: NOT tested on Linux {}: {}", Kernel::OLDEST, setup::KERNEL_ADVICE);
        Ok(())
    }
}

fn build() -> Result<Built> {
    announce("building the tests");
    cargo::build(Profile::Debug, &["--all-targets"])
}

fn needs_root(tests: &Executable) -> bool {
    tests.kind == Kind::IntegrationTests && tests.package == paths::workspace().join("tests")
}

fn root_suites(built: &Built) -> impl Iterator<Item = &Executable> {
    built.0.iter().filter(|suite| needs_root(suite))
}

/// Runs every test binary, also after a failure, so that one run shows all that is wrong.
fn run_natively(built: &Built, filter: Option<&str>) -> Result<()> {
    let weir = built.binary("weir")?;
    let mut suites: Vec<_> = built.0.iter().filter(|each| each.kind != Kind::Program).collect();
    suites.sort_by_key(|suite| needs_root(suite));
    let mut failed = Vec::new();
    for suite in suites {
        let name = suite.path.strip_prefix(paths::workspace()).unwrap_or(&suite.path).display();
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

fn run_in_vm(built: &Built, kernel: Kernel, filter: Option<&str>) -> Result<()> {
    let mut vm = Vm::new(kernel);
    vm.env("WEIR_BIN", built.binary("weir")?);
    vm.env("INSTA_WORKSPACE_ROOT", paths::workspace());
    let mut selected = 0;
    for suite in root_suites(built) {
        let ignored = list(suite, "--ignored")?;
        let mut tests = list(suite, "--include-ignored")?;
        tests.retain(|test| {
            let name = format!("{}::{test}", suite.name);
            match filter {
                Some(filter) => name.contains(filter),
                None => {
                    ignored.contains(test)
                        || KERNEL_DEPENDENT.iter().any(|part| name.contains(part))
                }
            }
        });
        selected += tests.len();
        if !tests.is_empty() {
            let path = suite.path.to_string_lossy();
            let options = [&path, "--include-ignored", "--exact"].map(str::to_owned);
            vm.command(&suite.package, &[&options[..], &tests].concat());
        }
    }
    ensure!(selected > 0, "no root test has such a name");
    vm.run()
}

fn list(suite: &Executable, selection: &str) -> Result<Vec<String>> {
    let listing = process::command(&suite.path).args(["--list", selection]).read()?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(str::to_owned).collect())
}
