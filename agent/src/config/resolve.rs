//! Merges flags, file and defaults as kube-proxy does, and checks the result.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use ipnet::IpNet;
use serde_json::json;

use super::ipvs::Ipvs;
use super::options::{Effect, Options, Spec};
use super::{
    Additions, ApiSettings, Conntrack, DetectLocal, DeviceSettings, Flags, HttpSettings, Limits,
    LogSettings, Mode, NodePortAddresses, Settings, file,
};

const HEALTHZ_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;
const NODE_HINTS_GATE: &str = "PreferSameTrafficDistribution";
const LOCALHOST_GATE: &str = "KubeProxyNFTablesLocalhostNodePorts";

#[derive(Debug)]
pub struct Loaded {
    pub settings: Settings,
    /// The flags and fields that were given and mean nothing to the agent.
    pub ignored: Vec<String>,
    pub warnings: Vec<String>,
    pub(crate) additions: Additions,
    options: Options,
}

impl Loaded {
    /// kube-proxy's part of the settings, as a configuration file.
    pub fn to_yaml(&self) -> Result<String> {
        Ok(serde_saphyr::to_string(&file::document(&self.options))?)
    }
}

#[derive(Default)]
struct Merged {
    options: Options,
    ignored: Vec<String>,
    warnings: Vec<String>,
}

impl Flags {
    /// Reads the file, if there is one, and makes the settings.
    pub fn load(&self) -> Result<Loaded> {
        let mut merged = Merged::default();
        match self.config_file() {
            Some(path) => merged.take_file(path, self).context(path.display().to_string())?,
            None => merged.take_flags(self)?,
        }
        let Merged { options, mut ignored, mut warnings } = merged;
        let gates = options.feature_gates.keys();
        let other_gates = gates.filter(|gate| *gate != NODE_HINTS_GATE && *gate != LOCALHOST_GATE);
        ignored.extend(other_gates.map(|gate| format!("the feature gate {gate}")));
        let settings = self.settings(&options);
        let settings = match self.config_file() {
            Some(path) => settings.context(path.display().to_string())?,
            None => settings?,
        };
        let mut additions = self.own.additions.clone();
        if settings.mode == Mode::Ipvs {
            additions.ipvs = Ipvs::of(&options, &mut warnings);
        }
        Ok(Loaded { settings, ignored, warnings, additions, options })
    }

    pub fn config_file(&self) -> Option<&Path> {
        self.config.as_deref().filter(|path| !path.is_empty()).map(Path::new)
    }

    fn settings(&self, options: &Options) -> Result<Settings> {
        let own = &self.own;
        let mode = mode(options)?;
        let node_address: IpAddr = options.bind_address.parse().map_err(|_| {
            anyhow!("--bind-address (bindAddress) {:?} is not an IP address", options.bind_address)
        })?;
        ensure!(
            (-1000..=1000).contains(&options.oom_score_adj),
            "--oom-score-adj (oomScoreAdj) must be from -1000 to 1000"
        );
        let node_port_addresses = node_port_addresses(options, mode)?;
        let gate = |name| options.feature_gates.get(name).copied();
        let (socket_lb, cgroup_root) = own.socket_lb.settings(own.cgroup_root.clone());
        Ok(Settings {
            node_name: node_name(options)?,
            node_address: Some(node_address).filter(|address| !address.is_unspecified()),
            manifests: own.manifests.clone(),
            api: ApiSettings {
                kubeconfig: non_empty(&options.kubeconfig).map(Into::into),
                master: self.master.as_deref().and_then(non_empty).map(Into::into),
                qps: options.qps,
                burst: options.burst,
                protobuf: options.content_type.contains("protobuf"),
            },
            mode,
            detect_local: detect_local(options)?,
            masquerade_all: match mode {
                Mode::Nftables => options.nftables_masquerade_all,
                Mode::Iptables | Mode::Ipvs => options.masquerade_all,
            },
            localhost_node_ports: match mode {
                Mode::Iptables => options.localhost_node_ports,
                Mode::Ipvs => false,
                Mode::Nftables => {
                    gate(LOCALHOST_GATE) == Some(true)
                        && node_port_addresses.networks.iter().any(|net| net.addr().is_loopback())
                }
            },
            node_port_addresses,
            node_hints: gate(NODE_HINTS_GATE).unwrap_or(true),
            sync_period: sync_period(options, mode)?,
            conntrack: conntrack(options),
            pin_dir: own.pins.pin_dir.clone(),
            cgroup_root,
            devices: DeviceSettings {
                xdp: globs(&own.xdp),
                exclude: globs(&own.exclude_devices),
                uplinks: globs(&own.uplinks),
                pod_links: globs(&own.pod_links),
            },
            forward: own.forward,
            socket_lb,
            snat_ports: own.snat_ports.clone(),
            limits: Limits {
                flows: own.max_flows,
                pending_flows: own.max_pending_flows,
                frontends: own.max_frontends,
                backends: own.max_backends,
                affinity: own.max_affinity,
            },
            service_metrics: own.service_metrics,
            http: self.http(options)?,
            log: log(options)?,
            oom_score_adj: options.oom_score_adj,
        })
    }

    fn http(&self, options: &Options) -> Result<HttpSettings> {
        Ok(HttpSettings {
            healthz: bind_address(&options.healthz_bind_address, HEALTHZ_PORT)
                .context("--healthz-bind-address (healthzBindAddress)")?,
            metrics: bind_address(&options.metrics_bind_address, METRICS_PORT)
                .context("--metrics-bind-address (metricsBindAddress)")?,
            readiness: self.own.readiness_bind_address.clone(),
            hard_fail: options.bind_address_hard_fail,
            configz: json!({"kubeproxy.config.k8s.io": file::document(options)}).to_string(),
        })
    }
}

impl Merged {
    fn set(&mut self, spec: &Spec, text: &str) -> Result<()> {
        (spec.set)(&mut self.options, text).map_err(|why| anyhow!("{}: {why}", spec.field))
    }

    fn set_flag(&mut self, spec: &Spec, text: &str) -> Result<()> {
        if !matches!(spec.effect, Effect::Used(_)) {
            self.ignored.push(format!("--{}", spec.flag));
        }
        self.set(spec, text)
    }

    fn take_flags(&mut self, flags: &Flags) -> Result<()> {
        for (spec, text) in &flags.options.0 {
            self.set_flag(spec, text)?;
        }
        let options = &mut self.options;
        options.nftables_masquerade_all = options.masquerade_all;
        options.nftables_sync_period = options.sync_period;
        options.nftables_min_sync_period = options.min_sync_period;
        for (address, port) in [
            (&mut options.healthz_bind_address, flags.healthz_port),
            (&mut options.metrics_bind_address, flags.metrics_port),
        ] {
            match (port, address.parse()) {
                (Some(0), _) => address.clear(),
                (Some(port), Ok(ip)) => *address = SocketAddr::new(ip, port).to_string(),
                _ => {}
            }
        }
        Ok(())
    }

    fn take_file(&mut self, path: &Path, flags: &Flags) -> Result<()> {
        let contents = file::read(path)?;
        let warnings = contents.warnings.iter();
        self.warnings.extend(warnings.map(|warning| format!("{}: {warning}", path.display())));

        let ipv6 = |text: &str| text.trim().parse::<Ipv6Addr>().is_ok();
        if contents.values.iter().any(|(spec, text)| spec.field == "bindAddress" && ipv6(text)) {
            self.options.healthz_bind_address = format!("[::]:{HEALTHZ_PORT}");
            self.options.metrics_bind_address = format!("[::1]:{METRICS_PORT}");
        }
        for (spec, text) in &contents.values {
            let before = (spec.get)(&self.options);
            self.set(spec, text)?;
            // kubeadm writes out every field, so only those that say something are mentioned.
            if !matches!(spec.effect, Effect::Used(_)) && (spec.get)(&self.options) != before {
                self.ignored.push(spec.field.to_owned());
            }
        }

        for (spec, text) in &flags.options.0 {
            if !spec.flag_beats_file() {
                let Spec { flag, field, .. } = spec;
                let warning = format!("--{flag} has no effect beside --config; set {field} there");
                self.warnings.push(warning);
            } else if !text.trim().is_empty() {
                self.set_flag(spec, text)?;
            }
        }
        self.ignored.extend(flags.healthz_port.map(|_| "--healthz-port".to_owned()));
        self.ignored.extend(flags.metrics_port.map(|_| "--metrics-port".to_owned()));
        Ok(())
    }
}

fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn globs(patterns: &[String]) -> Vec<String> {
    patterns.iter().filter_map(|pattern| non_empty(pattern.trim())).map(Into::into).collect()
}

/// Reads `IP:PORT` or a bare IP address; an empty text is no address.
fn bind_address(text: &str, default_port: u16) -> Result<Option<SocketAddr>> {
    let Some(text) = non_empty(text) else { return Ok(None) };
    let bare = text.parse().map(|ip| SocketAddr::new(ip, default_port));
    let address = bare.or_else(|_| text.parse());
    address.map(Some).map_err(|_| anyhow!("{text:?} is not IP, IP:PORT or [IPv6]:PORT"))
}

fn mode(options: &Options) -> Result<Mode> {
    let Some(name) = non_empty(&options.mode) else { return Ok(Mode::default()) };
    Mode::from_str(name, false)
        .map_err(|_| anyhow!("--proxy-mode (mode) {name:?} is not iptables, ipvs or nftables"))
}

fn node_name(options: &Options) -> Result<String> {
    let name = match non_empty(&options.hostname_override) {
        Some(name) => name.to_lowercase(),
        None => nix::unistd::gethostname()?.to_string_lossy().trim().to_lowercase(),
    };
    ensure!(!name.is_empty(), "the hostname is empty; name the Node with --hostname-override");
    ensure!(
        !name.starts_with("$("),
        "--hostname-override (hostnameOverride) is an unexpanded variable; define it in the pod"
    );
    Ok(name)
}

fn log(options: &Options) -> Result<LogSettings> {
    let json = match options.logging_format.as_str() {
        "json" => true,
        "text" | "" => false,
        other => bail!("--logging-format (logging.format) {other:?} is not text or json"),
    };
    Ok(LogSettings { json, verbosity: options.verbosity })
}

fn sync_period(options: &Options, mode: Mode) -> Result<Duration> {
    let (flag, period, least) = match mode {
        Mode::Iptables => ("iptables", options.sync_period, options.min_sync_period),
        Mode::Ipvs => ("ipvs", options.ipvs_sync_period, options.ipvs_min_sync_period),
        Mode::Nftables => {
            ("iptables", options.nftables_sync_period, options.nftables_min_sync_period)
        }
    };
    let name = format!("--{flag}-sync-period ({}.syncPeriod)", mode.name());
    ensure!(!period.is_zero(), "{name} must be more than 0");
    ensure!(least <= period, "{name} must not be less than --{flag}-min-sync-period, {least:?}");
    Ok(period)
}

fn conntrack(options: &Options) -> Conntrack {
    let timeout = |timeout: Duration| Some(timeout).filter(|timeout| !timeout.is_zero());
    Conntrack {
        max_per_core: options.conntrack_max_per_core,
        min: options.conntrack_min,
        tcp_be_liberal: options.tcp_be_liberal,
        tcp_established: timeout(options.tcp_established),
        tcp_close_wait: timeout(options.tcp_close_wait),
        udp: timeout(options.udp_timeout),
        udp_stream: timeout(options.udp_stream_timeout),
    }
}

fn network(text: &str) -> Result<IpNet> {
    let network = text.trim().parse::<IpNet>().map(|network| network.trunc());
    network.map_err(|_| anyhow!("{text:?} is not a network such as 10.244.0.0/16 or fd00::/48"))
}

fn cluster_networks(text: &str) -> Result<Vec<IpNet>> {
    let networks = non_empty(text).into_iter().flat_map(|text| text.split(','));
    let networks = networks.map(network).collect::<Result<Vec<_>>>()?;
    match networks[..] {
        [] | [_] => Ok(networks),
        [first, second] if first.addr().is_ipv4() != second.addr().is_ipv4() => Ok(networks),
        _ => bail!("{text:?} has more than one network of a family"),
    }
}

fn detect_local(options: &Options) -> Result<DetectLocal> {
    let networks =
        cluster_networks(&options.cluster_cidr).context("--cluster-cidr (clusterCIDR)")?;
    let mode = options.detect_local_mode.as_str();
    let required = |value: &str, name: &str| {
        non_empty(value).map(str::to_owned).with_context(|| format!("{mode} needs {name}"))
    };
    match mode {
        "ClusterCIDR" | "" => Ok(DetectLocal::ClusterCidr(networks)),
        "NodeCIDR" => Ok(DetectLocal::NodeCidr),
        "BridgeInterface" => {
            let name = "--pod-bridge-interface (detectLocal.bridgeInterface)";
            required(&options.bridge_interface, name).map(DetectLocal::BridgeInterface)
        }
        "InterfaceNamePrefix" => {
            let name = "--pod-interface-name-prefix (detectLocal.interfaceNamePrefix)";
            required(&options.interface_name_prefix, name).map(DetectLocal::InterfaceNamePrefix)
        }
        _ => Err(anyhow!(
            "{mode:?} is not ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix"
        )),
    }
    .context("--detect-local-mode (detectLocalMode)")
}

fn node_port_addresses(options: &Options, mode: Mode) -> Result<NodePortAddresses> {
    let entries = &options.node_port_addresses;
    let mut addresses = NodePortAddresses {
        primary: entries.is_empty() && mode == Mode::Nftables,
        networks: Vec::new(),
    };
    for entry in entries {
        addresses.primary |= entry == "primary";
        let networks: &[&str] = match entry.as_str() {
            "primary" => &[],
            "localhost" => &["127.0.0.0/8", "::1/128"],
            "all" => &["0.0.0.0/0", "::/0"],
            network => &[network],
        };
        for text in networks {
            let network = network(text).context("--nodeport-addresses (nodePortAddresses)")?;
            addresses.networks.push(network);
        }
    }
    Ok(addresses)
}
