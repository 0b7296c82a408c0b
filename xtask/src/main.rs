//! weir's chores. Each command installs what it lacks, so it works on a fresh machine.

mod cargo;
mod chart;
mod dist;
mod e2e;
mod kernels;
mod lint;
mod paths;
mod process;
mod setup;
mod suites;
mod test;
mod vm;

use std::{ffi::OsString, os::unix::process::CommandExt, process::ExitCode};

use anyhow::{Context, Result};
use clap::{Args, Parser};

use crate::{
    cargo::Profile,
    setup::Need,
    vm::{Kernel, Vm},
};

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask", about)]
enum Task {
    /// Install what building, the demo and the tests need
    Setup {
        /// Install only what building needs
        #[arg(long)]
        build_only: bool,
        /// Install only what it takes to test on these kernels
        #[arg(long, value_name = "KERNEL", value_delimiter = ',', conflicts_with = "build_only")]
        vm: Vec<Kernel>,
    },
    /// Build the eBPF programs and target/release/weir
    Build,
    /// Run the linters
    Lint,
    /// Run the linters and every test
    Test(test::Options),
    /// Run the tests that depend on the kernel in QEMU: old and new, hardened, and arm64
    Kernels(kernels::Options),
    /// Show weir at work on two nodes made of network namespaces
    Demo(LabArguments),
    /// Compare weir's behaviour with kube-proxy's on generated Services
    Compare(LabArguments),
    /// Measure weir beside kube-proxy
    Bench(LabArguments),
    /// Inject faults under load
    Soak(LabArguments),
    /// Drive the programs with damaged packets
    Fuzz(LabArguments),
    /// Generate the plain manifests in deploy/ from the Helm chart
    Manifests,
    /// Build the static binaries, the image and the chart into dist/
    Dist(dist::Options),
    /// Build the kubectl plugin for this system, Linux or macOS, into dist/plugin/
    Plugin(dist::plugin::BuildOptions),
    /// Write the krew manifest for both systems' archives in dist/plugin/
    Krew(dist::plugin::ManifestOptions),
    /// Switch a real kubelet's node to weir and back, in QEMU
    E2e(e2e::Options),
    #[command(hide = true, subcommand)]
    Traffic(e2e::traffic::Role),
    /// Run one command as root on another kernel, in QEMU
    Vm {
        kernel: Kernel,
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
}

#[derive(Args)]
#[command(disable_help_flag = true)]
struct LabArguments {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    const WITH_CLUSTER: &[Need] = &[Need::Compiler, Need::Lab, Need::Kubernetes];
    match task {
        Task::Setup { build_only: true, .. } => setup::ensure(&[Need::Compiler]),
        Task::Setup { vm, .. } if !vm.is_empty() => setup::ensure(&kernels::needs(&vm)),
        Task::Setup { .. } => setup::ensure(&test::needs()),
        Task::Build => {
            setup::ensure(&[Need::Compiler])?;
            let built = cargo::build(Profile::Release, &["--package=weir"])?;
            println!("{}", built.binary("weir")?.display());
            Ok(())
        }
        Task::Lint => {
            setup::ensure(&[Need::Compiler, Need::Linters, Need::Helm, Need::Monitoring])?;
            lint::run()
        }
        Task::Test(options) => test::run(&options),
        Task::Kernels(options) => kernels::run(&options),
        Task::Demo(rest) => lab("demo", Profile::Debug, &[Need::Compiler, Need::Lab], &rest),
        Task::Compare(rest) => {
            lab("compare", Profile::Debug, &[WITH_CLUSTER, &[Need::Neighbours]].concat(), &rest)
        }
        Task::Bench(rest) => lab("bench", Profile::Release, WITH_CLUSTER, &rest),
        Task::Soak(rest) => lab("soak", Profile::Debug, WITH_CLUSTER, &rest),
        Task::Fuzz(rest) => lab("fuzz", Profile::Debug, &[Need::Compiler, Need::Lab], &rest),
        Task::Manifests => {
            setup::ensure(&[Need::Helm])?;
            chart::write_manifests()
        }
        Task::Dist(options) => dist::run(&options),
        Task::Plugin(options) => dist::plugin::build(&options),
        Task::Krew(options) => dist::plugin::write_manifest(&options),
        Task::E2e(options) => e2e::run(&options),
        Task::Traffic(role) => e2e::traffic::run(role),
        Task::Vm { kernel, command } => {
            setup::ensure(&[Need::Lab, Need::Vm(kernel)])?;
            let mut vm = Vm::new(kernel);
            vm.env("WEIR_BIN", &paths::target().join("debug/weir"));
            vm.command(&std::env::current_dir()?, &command);
            vm.run()
        }
    }
}

/// Becomes `weir-lab`, so that Ctrl-C reaches it alone and the shell waits for its clean-up.
fn lab(command: &str, profile: Profile, needs: &[Need], rest: &LabArguments) -> Result<()> {
    setup::ensure(needs)?;
    let built = cargo::build(profile, &[])?;
    let mut lab = process::command(built.binary("weir-lab")?);
    lab.arg(command).args(&rest.arguments).env("WEIR_BIN", built.binary("weir")?);
    Err(process::as_root(lab)?.exec()).context("cannot start weir-lab")
}
