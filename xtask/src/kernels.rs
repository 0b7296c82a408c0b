//! `cargo xtask kernels`: the root tests on other kernels, in QEMU.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use crate::{
    cargo::{self, Built, Executable},
    dist::Architecture,
    paths,
    process::{self, Run, announce},
    setup::{self, Need},
    suites::{self, ROOT_NEEDS, SMOKE},
    vm::{Kernel, Vm},
};

#[derive(Args)]
pub struct Options {
    /// The kernels to boot, one after the other [default: all]
    kernels: Vec<Kernel>,
}

/// Which tests run. Each text is a part of a `suite::test` name.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    Named(&'a [&'a str]),
    /// The ignored tests, which need what a host's kernel may lack, and [`KERNEL_DEPENDENT`].
    Usual,
}

/// What is most likely to differ between kernels.
const KERNEL_DEPENDENT: [&str; 8] = [
    SMOKE,
    "beside::bandwidth::",
    "programs::",
    "packets::fragments::fragmented_datagrams",
    "packets::socket_lb::pods_are_served",
    "state::privileges::three_capabilities",
    "state::repair::",
    "state::restarts::a_new_agent",
];

/// These suites run programs that a guest of another architecture does not have.
const NATIVE_ONLY: [&str; 3] = ["beside::", "plugin::", "switching::"];

pub fn run(options: &Options) -> Result<()> {
    let chosen = &options.kernels;
    let kernels = if chosen.is_empty() { Kernel::value_variants() } else { chosen };
    run_each(kernels, Selection::Usual)
}

pub fn needs(kernels: &[Kernel]) -> Vec<Need> {
    let guests = kernels.iter().flat_map(|&it| [Need::Vm(it), Need::Target(it.architecture)]);
    ROOT_NEEDS.into_iter().chain(guests).collect()
}

/// Goes on after a failure, so that one run shows all that is wrong.
pub fn run_each(kernels: &[Kernel], selection: Selection) -> Result<()> {
    setup::ensure(&needs(kernels))?;
    let built = suites::build()?;
    let mut failed = Vec::new();
    for &kernel in kernels {
        if let Err(error) = run_on(kernel, &built, selection) {
            eprintln!("{error:#}");
            failed.push(kernel.to_string());
        }
    }
    ensure!(failed.is_empty(), "tests failed on Linux {}", failed.join(", "));
    Ok(())
}

pub fn run_on(kernel: Kernel, native: &Built, selection: Selection) -> Result<()> {
    let mut selected = Vec::new();
    for suite in suites::root(native) {
        let tests = select(suite, kernel, selection)?;
        if !tests.is_empty() {
            selected.push((&suite.name, tests));
        }
    }
    ensure!(!selected.is_empty(), "no root test for Linux {kernel} has such a name");

    let foreign = (kernel.architecture != Architecture::HOST)
        .then(|| cross_build(kernel.architecture, selected.iter().map(|(name, _)| *name)))
        .transpose()?;
    let built = foreign.as_ref().unwrap_or(native);
    let mut vm = Vm::new(kernel);
    vm.env("WEIR_BIN", built.binary("weir")?);
    vm.env("INSTA_WORKSPACE_ROOT", paths::workspace());
    for suite in suites::root(built) {
        for (_, tests) in selected.iter().filter(|(name, _)| **name == suite.name) {
            let path = suite.path.to_string_lossy();
            let options = [&path, "--include-ignored", "--exact"].map(str::to_owned);
            vm.command(&suite.package, &[&options[..], tests].concat());
        }
    }
    vm.run()
}

fn select(suite: &Executable, kernel: Kernel, selection: Selection) -> Result<Vec<String>> {
    let ignored = list(suite, "--ignored")?;
    let mut tests = list(suite, "--include-ignored")?;
    tests.retain(|test| {
        let name = format!("{}::{test}", suite.name);
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let is_wanted = match selection {
            Selection::Named(parts) => has(parts),
            Selection::Usual => ignored.contains(test) || has(&KERNEL_DEPENDENT),
        };
        let is_foreign = kernel.architecture != Architecture::HOST;
        let cannot_run = has(kernel.lacks) || is_foreign && has(&NATIVE_ONLY);
        if is_wanted && cannot_run {
            eprintln!("not for Linux {kernel}: {name}");
        }
        is_wanted && !cannot_run
    });
    Ok(tests)
}

fn list(suite: &Executable, selection: &str) -> Result<Vec<String>> {
    let listing = process::command(&suite.path).args(["--list", selection]).read()?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(str::to_owned).collect())
}

fn cross_build<'a>(
    architecture: Architecture,
    suites: impl Iterator<Item = &'a String>,
) -> Result<Built> {
    announce(&format!("building the tests for {}", architecture.name()));
    let mut cargo = architecture.cargo_build();
    cargo::collect(cargo.arg("--bin=weir").args(suites.map(|name| format!("--test={name}"))))
}
