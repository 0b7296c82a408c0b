//! The checks that run no weir code.

use anyhow::Result;

use crate::{
    cargo, chart, paths,
    process::{Run, announce, command},
};

const SHELL_SCRIPTS: [&str; 3] = [".ci/run", "xtask/src/e2e/node.sh", "xtask/src/vm/init.sh"];

pub fn run() -> Result<()> {
    announce("rustfmt");
    cargo::command().args(["fmt", "--all", "--check"]).run()?;

    announce("shellcheck");
    command("shellcheck").args(SHELL_SCRIPTS).run()?;

    announce("actionlint");
    command("actionlint")
        .args(paths::list(&paths::workspace().join(".github/workflows"))?)
        .run()?;

    // Advisories need GitHub and change from day to day, so the CI workflow has a job for them.
    announce("cargo deny: licences, bans and sources, but not advisories");
    command("cargo-deny")
        .args(["--workspace", "--locked", "check", "licenses", "bans", "sources"])
        .run()?;

    announce("the chart and its manifests");
    chart::check()?;

    announce("the alert rules");
    command("promtool").args(["check", "rules", "deploy/monitoring/alerts.yaml"]).run()?;
    command("promtool").args(["test", "rules", "deploy/monitoring/alerts-test.yaml"]).run()?;

    announce("clippy");
    cargo::command().args(["clippy", "--locked", "--all-targets", "--", "-Dwarnings"]).run()?;

    announce("clippy, for the BPF target");
    cargo::command()
        .args(["clippy", "--package=weir-ebpf", "--profile=bpf", "-Zbuild-std=core"])
        .args(["--target=bpfel-unknown-none", "--target-dir"])
        .arg(paths::target().join("ebpf"))
        .args(["--", "-Dwarnings"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env_remove("RUSTFLAGS")
        .run()
}
