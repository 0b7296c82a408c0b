//! A node, and the Service proxy on it.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, io};

use anyhow::ensure;
use aya::maps::{Map, MapData, PerCpuArray};
use nix::mount::{MsFlags, mount};
use serde_json::{Value, json};
use weir_abi::{Counter, Reason, names};

use crate::addresses::{self, POD_CIDRS};
use crate::host::Machine;
use crate::namespace::{BPF_MOUNT, CGROUP_MOUNT};
use crate::process::{read_log, tail};
use crate::sandbox::Sandbox;
use crate::{Addresses, Host, Metrics, Process, Signal, eventually, eventually_within, tools};

#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub enum Proxy {
    #[default]
    Weir,
    /// The real kube-proxy, in its iptables mode.
    Iptables,
    /// The real kube-proxy, in its nftables mode.
    Nftables,
}

pub struct Node {
    host: Host,
    /// 1 or 2.
    pub number: u8,
    log: PathBuf,
    proxy: Proxy,
    /// `--kubeconfig` or `--manifests`.
    source_flag: String,
    pub(crate) flags: Vec<String>,
    running: Mutex<Option<Process>>,
    key_file: PathBuf,
    pods: AtomicU32,
    balancer_addresses: AtomicU32,
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Node {
    pub(crate) fn new(
        number: u8,
        sandbox: &Sandbox,
        proxy: Proxy,
        source_flag: &str,
        flags: &[String],
    ) -> Self {
        let name = format!("n{number}");
        let machine = Machine::new(Some(&name), sandbox.cgroup(&name));
        let key_file = sandbox.folder.join(format!("{name}.key"));
        fs::write(&key_file, crate::tunnel::KEY).expect("the lab's folder can be written");
        Self {
            key_file,
            host: Host::new(&name, addresses::node(number), &machine),
            number,
            log: sandbox.folder.join(format!("{name}.log")),
            proxy,
            source_flag: source_flag.to_owned(),
            flags: flags.to_vec(),
            running: Mutex::default(),
            pods: AtomicU32::new(10),
            balancer_addresses: AtomicU32::new(1),
        }
    }

    /// A namespace in the node's cgroup, with addresses from its pod networks, but no link yet.
    pub fn bare_pod(&self, name: &str) -> Host {
        let addresses =
            addresses::pod_network(self.number).plus(self.pods.fetch_add(1, Ordering::Relaxed));
        let pod = Host::new(name, addresses, &self.machine);
        // Where a container runtime would keep it.
        let (source, entry) = (pod.netns(), format!("/run/netns/{}", addresses.v4));
        self.enter(|| {
            fs::create_dir_all("/run/netns").and_then(|()| fs::write(&entry, ""))?;
            io::Result::Ok(mount(
                Some(&source),
                &*entry,
                None::<&str>,
                MsFlags::MS_BIND,
                None::<&str>,
            )?)
        })
        .expect("a namespace can be given a name");
        pod
    }

    /// New addresses that the router sends to this node, as a balancer would.
    pub fn vip(&self) -> Addresses {
        addresses::balancer_network(self.number)
            .plus(self.balancer_addresses.fetch_add(1, Ordering::Relaxed))
    }

    /// The Node object, in the zone `zone-NUMBER`.
    pub fn object(&self) -> Value {
        let Addresses { v4, v6 } = addresses::pod_network(self.number);
        let addresses =
            self.addresses.both().map(|ip| json!({"type": "InternalIP", "address": ip}));
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {
                "name": self.name,
                "labels": {"topology.kubernetes.io/zone": format!("zone-{}", self.number)},
            },
            "spec": {"podCIDR": format!("{v4}/24"), "podCIDRs": [format!("{v4}/24"), format!("{v6}/64")]},
            "status": {"addresses": addresses},
        })
    }

    /// weir's `--pin-dir`, as the node's processes see it.
    pub fn pin_dir(&self) -> PathBuf {
        Path::new(BPF_MOUNT).join("weir")
    }

    /// weir's `--cgroup-root`, as the node's processes see it.
    pub fn cgroup_root(&self) -> &'static Path {
        Path::new(CGROUP_MOUNT)
    }

    /// Replaces the tunnel's key file in one step, as a kubelet does.
    pub fn set_keys(&self, keys: &[&str]) {
        let draft = self.key_file.with_extension("draft");
        fs::write(&draft, keys.join("\n"))
            .and_then(|()| fs::rename(&draft, &self.key_file))
            .expect("the lab's folder can be written");
    }

    /// How this process reaches the pin directory.
    pub fn pins(&self) -> PathBuf {
        self.reach(self.pin_dir())
    }

    /// `weir ARGUMENTS` on this node, kept to the node's pin directory and cgroup.
    pub fn weir(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(tools::weir());
        command.args(arguments).arg("--pin-dir").arg(self.pin_dir());
        if matches!(arguments.first(), Some(&("run" | "preflight"))) {
            command.arg("--cgroup-root").arg(self.cgroup_root());
            command.env("WEIR_TUNNEL_KEY_FILE", &self.key_file);
        }
        command
    }

    /// The command that runs `proxy` on the lab's Services, without the lab's extra flags.
    pub fn proxy_command(&self, proxy: Proxy) -> Command {
        let kube_proxy = |mode| {
            let mut command = self.command(tools::installed("kube-proxy"));
            // The size of conntrack's table belongs to the whole machine.
            command.args([
                "--conntrack-max-per-core=0",
                "--iptables-min-sync-period=10ms",
                "--proxy-mode",
                mode,
            ]);
            command
        };
        let mut command = match proxy {
            Proxy::Weir => self.weir(&["run"]),
            Proxy::Iptables => kube_proxy("iptables"),
            Proxy::Nftables => kube_proxy("nftables"),
        };
        command.args([&self.source_flag, "--hostname-override", &self.name]);
        if !self.flags.iter().any(|flag| flag.starts_with("--cluster-cidr")) {
            command.args(["--cluster-cidr", POD_CIDRS]);
        }
        command
    }

    /// Starts the lab's proxy with the lab's flags and `flags`, and waits until it is healthy.
    #[track_caller]
    pub fn start(&self, flags: &[&str]) {
        self.launch(flags);
        self.wait_healthy();
    }

    /// Like [`Self::start`], with another build of weir.
    #[track_caller]
    pub fn start_release(&self, binary: &Path) {
        let mut command = self.command(binary);
        command.args(self.proxy_command(Proxy::Weir).get_args()).args(&self.flags);
        self.launch_command(command);
        self.wait_healthy();
    }

    /// Like [`Self::start`], without the wait.
    pub fn launch(&self, flags: &[&str]) {
        let mut command = self.proxy_command(self.proxy);
        command.args(&self.flags).args(flags);
        self.launch_command(command);
    }

    /// Runs any command as the node's proxy.
    pub fn launch_command(&self, command: Command) {
        let mut running = self.running();
        assert!(running.is_none(), "{} already runs a proxy", self.name);
        *running = Some(Process::start(command, &self.log));
    }

    #[track_caller]
    pub fn wait_healthy(&self) {
        eventually_within(Duration::from_mins(1), || {
            self.assert_running();
            let response = self.get(SocketAddr::from((Ipv4Addr::LOCALHOST, 10256)), "/healthz")?;
            ensure!(response.status == 200, "{} is not healthy: {}", self.name, response.body);
            Ok(())
        });
    }

    /// Panics if the proxy has ended without being stopped.
    #[track_caller]
    pub fn assert_running(&self) {
        let status = self.running().as_mut().and_then(Process::status);
        if let Some(status) = status {
            panic!("the proxy on {} ended with {status}:\n{}", self.name, tail(&self.log()));
        }
    }

    /// The proxy's process ID, if it has been started and not stopped.
    pub fn pid(&self) -> Option<u32> {
        self.running().as_ref().map(Process::id)
    }

    pub fn signal(&self, signal: Signal) {
        self.running().as_mut().expect("a proxy was started").signal(signal);
    }

    /// Waits for the proxy to end by itself.
    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        let mut process = self.running().take().expect("a proxy was started");
        process.wait()
    }

    #[track_caller]
    pub fn stop(&self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }

    #[track_caller]
    pub fn restart(&self, signal: Signal) {
        self.stop(signal);
        self.start(&[]);
    }

    /// What every proxy on this node has printed so far.
    pub fn log(&self) -> String {
        read_log(&self.log)
    }

    /// Waits for a line of the log that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        eventually(|| {
            let line = self.log().lines().find(|line| line.contains(text)).map(str::to_owned);
            line.ok_or_else(|| anyhow::anyhow!("{} has not logged {text:?}", self.name))
        })
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        let server = SocketAddr::from((Ipv4Addr::LOCALHOST, 10249));
        Metrics { text: eventually(|| Ok(self.get(server, "/metrics")?)).body }
    }

    /// How this process reaches the pin of one of weir's maps.
    pub fn map_pin(&self, name: &str) -> PathBuf {
        self.pins().join(format!("maps-v{}", weir_abi::LAYOUT_VERSION)).join(name)
    }

    /// Reads one of the programs' counters from its map, so the agent need not run.
    pub fn total(&self, reason: Reason) -> u64 {
        self.try_total(reason).expect("weir's counters are pinned")
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.total(counter.into())
    }

    fn try_total(&self, reason: Reason) -> Option<u64> {
        let map = Map::PerCpuArray(MapData::from_pin(self.map_pin(names::COUNTERS)).ok()?);
        let values = PerCpuArray::<_, u64>::try_from(map).ok()?.get(&(reason as u32), 0).ok()?;
        Some(values.iter().sum())
    }

    pub(crate) fn print_diagnosis(&self) {
        let counters: Vec<_> = Reason::ALL
            .iter()
            .filter_map(|&counter| {
                Some((counter.name(), self.try_total(counter).filter(|&n| n > 0)?))
            })
            .collect();
        eprintln!(
            "--- {}: counters {counters:?}, and the log's end:\n{}",
            self.name,
            tail(&self.log())
        );
    }

    fn running(&self) -> MutexGuard<'_, Option<Process>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
