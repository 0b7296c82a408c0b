//! Installs what a command lacks, after saying what that is.

mod apt;
mod download;
mod foreign;
mod released;
mod rust;
mod tools;

use std::{
    fs::{self, File},
    io::{self, IsTerminal},
    path::Path,
};

use anyhow::{Context, Result, ensure};

pub use self::tools::{KERNEL_ADVICE, KUBERNETES_VERSION, can_obtain};
use crate::{dist::Architecture, paths, process::announce, vm::Kernel};

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// Whatever builds weir and its eBPF programs.
    Compiler,
    /// The C compiler and library for an architecture.
    Target(Architecture),
    Linters,
    Helm,
    /// The network tools that the lab drives.
    Lab,
    /// etcd, the control plane, kubectl and kube-proxy.
    Kubernetes,
    OldestApiServer,
    /// Prometheus and promtool.
    Monitoring,
    /// The real programs that the tests run beside weir.
    Neighbours,
    /// The last release's binary.
    Released,
    Vm(Kernel),
    /// containerd and the rest of what a kubelet runs pods with.
    Runtime,
}

struct Step {
    description: String,
    install: Box<dyn FnOnce() -> Result<()>>,
}

/// What is missing. Making a plan changes nothing.
#[derive(Default)]
struct Plan {
    /// System packages, installed first and with one command.
    packages: Vec<String>,
    steps: Vec<Step>,
}

impl Plan {
    /// Takes pairs of a program and the Debian package that has it.
    fn programs(&mut self, wanted: &[(&str, &str)]) {
        for (program, package) in wanted {
            if paths::find_program(program).is_none() {
                self.package(package);
            }
        }
    }

    fn package(&mut self, package: &str) {
        if !self.packages.iter().any(|planned| planned == package) {
            self.packages.push(package.to_owned());
        }
    }

    fn step(&mut self, description: String, install: impl FnOnce() -> Result<()> + 'static) {
        if !self.steps.iter().any(|planned| planned.description == description) {
            self.steps.push(Step { description, install: Box::new(install) });
        }
    }

    fn add(&mut self, need: Need) -> Result<()> {
        match need {
            Need::Compiler => rust::compiler(self)?,
            Need::Target(Architecture::HOST) => {}
            Need::Target(other) => {
                if paths::find_program(&other.compiler()).is_none() {
                    self.package(&format!("gcc-{}-linux-gnu", other.processor().replace('_', "-")));
                    self.package(&format!("libc6-dev-{}-cross", other.name()));
                }
            }
            Need::Linters => {
                rust::linters(self);
                self.programs(&[("shellcheck", "shellcheck")]);
                tools::ACTIONLINT.plan(self);
                tools::CARGO_DENY.plan(self);
            }
            Need::Helm => tools::HELM.plan(self),
            Need::Lab => self.programs(&[
                ("ip", "iproute2"),
                ("bpftool", apt::bpftool_package()),
                ("conntrack", "conntrack"),
                ("curl", "curl"),
                ("ethtool", "ethtool"),
                ("iptables", "iptables"),
                ("nft", "nftables"),
                ("nsenter", "util-linux"),
                ("openssl", "openssl"),
                ("ping", "iputils-ping"),
                ("sysctl", "procps"),
            ]),
            Need::Kubernetes => {
                tools::ETCD.plan(self);
                tools::KUBERNETES.plan(self);
            }
            Need::OldestApiServer => tools::OLDEST_API_SERVER.plan(self),
            Need::Monitoring => tools::prometheus(self),
            Need::Neighbours => tools::neighbours(self),
            Need::Released => released::plan(self),
            Need::Runtime => tools::runtime(self),
            Need::Vm(kernel) => tools::vm(self, kernel),
        }
        Ok(())
    }
}

pub fn ensure(needs: &[Need]) -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "weir builds and runs on Linux only");
    let cache = paths::cache();
    fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
    // Two checkouts may be set up at once.
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;

    let mut plan = Plan::default();
    for need in needs {
        plan.add(*need)?;
    }
    if plan.packages.is_empty() && plan.steps.is_empty() {
        return Ok(());
    }
    eprintln!("This will install:");
    if !plan.packages.is_empty() {
        eprintln!("  - system packages, as root: {}", plan.packages.join(" "));
    }
    for step in &plan.steps {
        eprintln!("  - {}", step.description);
    }
    eprintln!("Downloads are kept in {}.", cache.display());
    confirm()?;

    apt::install(&plan.packages)?;
    for Step { description, install } in plan.steps {
        announce(&format!("installing {description}"));
        install().with_context(|| format!("cannot install {description}"))?;
    }
    Ok(())
}

fn confirm() -> Result<()> {
    if !io::stdin().is_terminal() {
        return Ok(());
    }
    eprint!("Go on? [Y/n] ");
    let mut answer = String::new();
    let answered = io::stdin().read_line(&mut answer)? > 0;
    let agreed = matches!(answer.trim().to_lowercase().as_str(), "" | "y" | "yes");
    ensure!(answered && agreed, "nothing was installed");
    Ok(())
}

/// Marks a folder as complete, so that an interrupted download is made again.
const COMPLETE: &str = ".complete";

fn is_complete(folder: &Path) -> bool {
    folder.join(COMPLETE).exists()
}

fn fill(folder: &Path, with: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    paths::fresh_directory(folder)?;
    with(folder)?;
    Ok(fs::write(folder.join(COMPLETE), "")?)
}
