//! `cargo xtask e2e`: the way in and the way out, on a real kubelet and under traffic.

mod cluster;
mod control_plane;
mod node;
pub mod traffic;

use std::{
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;

use self::cluster::Cluster;
use crate::{
    chart::{IMAGE, VERSION},
    dist::{self, Architecture},
    paths,
    process::announce,
    setup::{self, Need},
    vm::Kernel,
};

const DEADLINE: Duration = Duration::from_mins(20);

const INSTALL: &str = "install weir deploy/chart";
const UPGRADE: &str = "upgrade weir deploy/chart --reuse-values";

#[derive(Args)]
pub struct Options {
    /// The node's kernel
    #[arg(long, value_name = "KERNEL", default_value = "6.12")]
    vm: Kernel,
    /// Put this weir in the image, and build none
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// After a failure, leave the cluster up until Ctrl-C
    #[arg(long)]
    keep: bool,
}

type Stage = fn(&mut Cluster) -> Result<()>;

const STAGES: [(&str, Stage); 8] = [
    ("kube-proxy serves", Cluster::start_traffic),
    ("weir starts beside kube-proxy", install),
    ("weir serves alone", migrate),
    ("a Deployment rolls", roll_deployment),
    ("weir is upgraded", upgrade),
    ("kube-proxy takes over again", switch_back),
    ("uninstalling cleans a node that weir serves", uninstall),
    ("a migrated node reboots", reboot),
];

pub fn run(options: &Options) -> Result<()> {
    ensure!(options.vm.foreign_root().is_none(), "the kubelet runs on this architecture only");
    let tools = [Need::Helm, Need::Lab, Need::Kubernetes, Need::Vm(options.vm), Need::Runtime];
    setup::ensure(&[&[Need::Compiler], &tools[..]].concat())?;
    let weir = match &options.binary {
        Some(binary) => std::path::absolute(binary)?,
        None => dist::build_static(Architecture::HOST)?,
    };
    let folder = paths::target().join("e2e");
    announce(&format!("starting a cluster; its logs are in {}", folder.display()));
    let mut cluster = Cluster::start(options.vm, &folder, &weir)?;
    for (name, stage) in STAGES {
        announce(name);
        if let Err(error) = stage(&mut cluster).and_then(|()| cluster.check_traffic()) {
            cluster.describe();
            if options.keep {
                eprintln!("{error:#}\nTo look: export KUBECONFIG={}/admin.conf", folder.display());
                loop {
                    thread::park();
                }
            }
            return Err(error).with_context(|| format!("in \"{name}\""));
        }
    }
    println!("{} passed, 0 failed", STAGES.len());
    Ok(())
}

fn install(cluster: &mut Cluster) -> Result<()> {
    cluster.api.helm(&format!("{INSTALL} --set=unlabelledNodes=kube-proxy"))?;
    cluster.label("both")?;
    cluster.await_rollout("daemonset/weir")?;
    let profiles = cluster.node.shell("cat /proc/$(pgrep -of 'weir run')/attr/current")?;
    ensure!(profiles.contains("(enforce)"), "AppArmor does not confine the agent: {profiles}");
    Ok(())
}

fn migrate(cluster: &mut Cluster) -> Result<()> {
    cluster.label("weir")?;
    cluster.await_no_pod("k8s-app=kube-proxy")?;
    let job = cluster.start_task("migrate")?;
    wait_until("kube-proxy's dispatch rules to go", || {
        cluster.is_complete(&job)?;
        Ok(!cluster.node.shell("iptables-save -t nat")?.contains("-A KUBE-SERVICES"))
    })?;
    // The connections that kube-proxy translated are open still, and hold the Job up until now.
    cluster.renew_long_connections()?;
    cluster.await_job(&job)?;
    let rules = cluster.node.shell("iptables-save")?;
    ensure!(!rules.contains("KUBE-SERVICES"), "kube-proxy's chains are left:\n{rules}");
    print!("{}", cluster.api.kubectl("exec daemonset/weir -- weir status")?);

    cluster.start_task("debug")?;
    cluster.api.kubectl("wait --for=condition=Ready --timeout=15m pod/weir-debug")?;
    cluster.api.kubectl("exec weir-debug -- weir status")?;
    cluster.api.kubectl("delete pod/weir-debug").map(drop)
}

fn roll_deployment(cluster: &mut Cluster) -> Result<()> {
    let old = cluster.api.kubectl("get pods --selector=app=rolling --output=name")?;
    cluster.api.kubectl("rollout restart deployment/rolling")?;
    cluster.await_rollout("deployment/rolling")?;
    cluster.api.kubectl(&format!("wait --for=delete --timeout=15m {old}")).map(drop)
}

fn upgrade(cluster: &mut Cluster) -> Result<()> {
    // An agent that reaches no API server must not pass for ready, though the old one answers on
    // the host's health port.
    let old =
        cluster.api.kubectl(&format!("get pods --selector={} --output=name", cluster::AGENT))?;
    cluster.api.kubectl("delete events --field-selector=reason=Unhealthy")?;
    cluster.api.helm(&format!("{UPGRADE} --set=extraArgs={{--master=https://127.0.0.1:1}}"))?;
    wait_until("the broken agent's readiness probe to fail", || {
        let events = cluster.api.kubectl("get events --field-selector=reason=Unhealthy")?;
        Ok(events.lines().any(|line| line.contains("pod/weir-") && !line.contains(old.trim())))
    })?;
    cluster.check_traffic()?;
    cluster.api.kubectl(&format!("wait --for=condition=Ready --timeout=0 {old}"))?;

    cluster.node.shell(&format!("ctr -n k8s.io images tag {IMAGE}:{VERSION} {IMAGE}:next"))?;
    cluster.api.helm(&format!("{UPGRADE} --set-json=extraArgs=[] --set=image.tag=next"))?;
    cluster.await_rollout("daemonset/weir")?;
    cluster.api.kubectl(&format!("wait --for=delete --timeout=15m {old}"))?;
    cluster.await_health()
}

fn switch_back(cluster: &mut Cluster) -> Result<()> {
    let job = cluster.start_task("drain")?;
    cluster.label("both")?;
    wait_until("new connections to go through kube-proxy", || {
        cluster.is_complete(&job)?;
        let flows = cluster.node.shell("conntrack -L --dst-nat --orig-dst 10.96.0.12")?;
        Ok(flows.contains("dst=10.96.0.12"))
    })?;
    cluster.renew_long_connections()?;
    cluster.await_job(&job)?;
    cluster.label("kube-proxy")?;
    cluster.await_no_pod(cluster::AGENT)?;
    cluster.check_clean()
}

fn uninstall(cluster: &mut Cluster) -> Result<()> {
    cluster.label("both")?;
    cluster.await_rollout("daemonset/weir")?;
    cluster.check_traffic()?;
    cluster.api.helm("uninstall weir --timeout=15m")?;
    cluster.check_clean()?;
    let kinds =
        "daemonsets,configmaps,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings";
    let left =
        cluster.api.kubectl(&format!("get {kinds} -l app.kubernetes.io/name=weir -o name"))?;
    ensure!(left.is_empty(), "objects are left:\n{left}");
    Ok(())
}

fn reboot(cluster: &mut Cluster) -> Result<()> {
    cluster.api.helm(INSTALL)?;
    cluster.await_rollout("daemonset/weir")?;
    cluster.label("weir")?;
    cluster.await_no_pod("k8s-app=kube-proxy")?;
    cluster.reboot()?;
    let rules = cluster.node.shell("iptables-save")?;
    ensure!(!rules.contains("KUBE-SERVICES"), "kube-proxy has run:\n{rules}");
    cluster.await_health()
}

fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !holds()? {
        ensure!(started.elapsed() < DEADLINE, "gave up waiting for {what}");
        thread::sleep(
            (started.elapsed() / 4).clamp(Duration::from_millis(500), Duration::from_secs(5)),
        );
    }
    Ok(())
}
