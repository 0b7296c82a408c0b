//! Every option that kube-proxy has in its configuration file. The flags, the file's reader and
//! writer, and the reference in the manual are all made from this one table.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;

use super::value::{Kind, OptionValue};

/// What an option does in weir.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Effect {
    /// It is followed; the text says how.
    Used(&'static str),
    /// Only `weir init` applies it.
    Init(&'static str),
    Ignored,
}

#[derive(Debug)]
pub(super) struct Spec {
    /// Without the dashes; empty if there is only the field.
    pub flag: &'static str,
    /// The path in the file, with dots.
    pub field: &'static str,
    pub default: &'static str,
    pub effect: Effect,
    pub kind: Kind,
    pub set: fn(&mut Options, &str) -> Result<(), &'static str>,
    pub get: fn(&Options) -> Value,
}

impl Spec {
    /// Whether the flag still counts when there is a file.
    pub fn flag_beats_file(&self) -> bool {
        self.field == "hostnameOverride" || self.field.starts_with("logging.")
    }

    /// Whether a zero in the file, as kubeadm writes it, stands for the default.
    pub fn zero_is_default(&self) -> bool {
        ["yncPeriod", ".qps", ".burst", ".flushFrequency"].iter().any(|s| self.field.ends_with(s))
    }
}

macro_rules! options {
    ($($name:ident: $type:ty = $default:literal, $flag:literal, $field:literal, $effect:expr;)*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub(super) struct Options {
            $(pub $name: $type,)*
        }

        impl Default for Options {
            fn default() -> Self {
                Self { $($name: OptionValue::parse($default).expect("defaults are valid"),)* }
            }
        }

        pub(super) static SPECS: &[Spec] = &[$(Spec {
            flag: $flag,
            field: $field,
            default: $default,
            effect: $effect,
            kind: <$type>::KIND,
            set: |options, text| OptionValue::parse(text).map(|value| options.$name = value),
            get: |options| options.$name.to_json(),
        },)*];
    };
}

use Effect::{Ignored, Init, Used};

options! {
    kubeconfig: String = "", "kubeconfig", "clientConnection.kubeconfig",
        Used("The kubeconfig for the API server");
    qps: f64 = "5", "kube-api-qps", "clientConnection.qps",
        Used("Requests a second to the API server");
    burst: u32 = "10", "kube-api-burst", "clientConnection.burst",
        Used("Requests to the API server in a burst");
    content_type: String = "application/vnd.kubernetes.protobuf",
        "kube-api-content-type", "clientConnection.contentType",
        Used("The encoding to ask the API server for: this or application/json");
    hostname_override: String = "", "hostname-override", "hostnameOverride",
        Used("The name of this Node, if it is not the hostname");
    bind_address: String = "0.0.0.0", "bind-address", "bindAddress",
        Used("Replaces the Node's primary address, unless it is 0.0.0.0 or ::");
    healthz_bind_address: String = "0.0.0.0:10256", "healthz-bind-address", "healthzBindAddress",
        Used("Where /healthz and /livez are served; an empty flag turns them off");
    metrics_bind_address: String = "127.0.0.1:10249", "metrics-bind-address", "metricsBindAddress",
        Used("Where /metrics is served; an empty flag turns it off");
    bind_address_hard_fail: bool = "false", "bind-address-hard-fail", "bindAddressHardFail",
        Used("Exit if one of those two ports is taken, rather than wait for it");
    mode: String = "", "proxy-mode", "mode",
        Used("Whose behaviour to follow where kube-proxy's modes differ: iptables (if empty), ipvs or nftables");
    cluster_cidr: String = "", "cluster-cidr", "clusterCIDR",
        Used("The pods' network, or one of each family with a comma between");
    detect_local_mode: String = "ClusterCIDR", "detect-local-mode", "detectLocalMode",
        Used("How pods' traffic is recognised: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix");
    bridge_interface: String = "", "pod-bridge-interface", "detectLocal.bridgeInterface",
        Used("The bridge, for BridgeInterface");
    interface_name_prefix: String = "",
        "pod-interface-name-prefix", "detectLocal.interfaceNamePrefix",
        Used("The prefix, for InterfaceNamePrefix");
    node_port_addresses: Vec<String> = "", "nodeport-addresses", "nodePortAddresses",
        Used("Where NodePorts answer: CIDRs, primary, localhost or all. Empty is primary in nftables mode, else all");
    localhost_node_ports: bool = "true",
        "iptables-localhost-nodeports", "iptables.localhostNodePorts",
        Used("In iptables mode, let NodePorts answer on 127.0.0.0/8");
    masquerade_all: bool = "false", "masquerade-all", "iptables.masqueradeAll",
        Used("Translate the source of all traffic to ClusterIPs");
    nftables_masquerade_all: bool = "false", "", "nftables.masqueradeAll",
        Used("The same in nftables mode, where the flag sets this");
    sync_period: Duration = "30s", "iptables-sync-period", "iptables.syncPeriod",
        Used("A change that waits twice this long fails the health checks");
    nftables_sync_period: Duration = "30s", "", "nftables.syncPeriod",
        Used("The same in nftables mode, where the flag sets this");
    ipvs_sync_period: Duration = "30s", "ipvs-sync-period", "ipvs.syncPeriod",
        Used("The same in ipvs mode");
    tcp_established: Duration = "24h",
        "conntrack-tcp-timeout-established", "conntrack.tcpEstablishedTimeout",
        Used("How long an open TCP flow may be idle");
    tcp_close_wait: Duration = "1h",
        "conntrack-tcp-timeout-close-wait", "conntrack.tcpCloseWaitTimeout",
        Used("How long a half-closed TCP flow may be idle");
    udp_timeout: Duration = "0s", "conntrack-udp-timeout", "conntrack.udpTimeout",
        Used("How long a new UDP flow may be idle");
    udp_stream_timeout: Duration = "0s",
        "conntrack-udp-timeout-stream", "conntrack.udpStreamTimeout",
        Used("How long a UDP flow with traffic both ways may be idle");
    ipvs_scheduler: String = "", "ipvs-scheduler", "ipvs.scheduler",
        Used("In ipvs mode, the default of --algorithm");
    ipvs_tcp_timeout: Duration = "0s", "ipvs-tcp-timeout", "ipvs.tcpTimeout",
        Used("In ipvs mode, replaces conntrack.tcpEstablishedTimeout for weir's flows, unless it is 0");
    ipvs_tcp_fin_timeout: Duration = "0s", "ipvs-tcpfin-timeout", "ipvs.tcpFinTimeout",
        Used("The same for conntrack.tcpCloseWaitTimeout");
    ipvs_udp_timeout: Duration = "0s", "ipvs-udp-timeout", "ipvs.udpTimeout",
        Used("The same for both UDP timeouts");
    feature_gates: BTreeMap<String, bool> = "", "feature-gates", "featureGates",
        Used("PreferSameTrafficDistribution and KubeProxyNFTablesLocalhostNodePorts; other gates are ignored");
    oom_score_adj: i32 = "-999", "oom-score-adj", "oomScoreAdj",
        Used("The agent's oom_score_adj, where it is allowed to set it");
    verbosity: u32 = "0", "v", "logging.verbosity",
        Used("4 adds debug records, the eBPF programs' among them; 6 adds everything");
    logging_format: String = "text", "logging-format", "logging.format", Used("text or json");

    conntrack_max_per_core: u32 = "32768", "conntrack-max-per-core", "conntrack.maxPerCore",
        Init("nf_conntrack_max for each CPU; 0 leaves it alone");
    conntrack_min: u32 = "131072", "conntrack-min", "conntrack.min",
        Init("The least nf_conntrack_max");
    tcp_be_liberal: bool = "false", "conntrack-tcp-be-liberal", "conntrack.tcpBeLiberal",
        Init("Set nf_conntrack_tcp_be_liberal");

    accept_content_types: String = "", "", "clientConnection.acceptContentTypes", Ignored;
    config_sync_period: Duration = "15m", "config-sync-period", "configSyncPeriod", Ignored;
    min_sync_period: Duration = "1s", "iptables-min-sync-period", "iptables.minSyncPeriod", Ignored;
    nftables_min_sync_period: Duration = "1s", "", "nftables.minSyncPeriod", Ignored;
    ipvs_min_sync_period: Duration = "0s", "ipvs-min-sync-period", "ipvs.minSyncPeriod", Ignored;
    masquerade_bit: u32 = "14", "iptables-masquerade-bit", "iptables.masqueradeBit", Ignored;
    nftables_masquerade_bit: u32 = "14", "", "nftables.masqueradeBit", Ignored;
    ipvs_exclude_cidrs: Vec<String> = "", "ipvs-exclude-cidrs", "ipvs.excludeCIDRs", Ignored;
    ipvs_strict_arp: bool = "false", "ipvs-strict-arp", "ipvs.strictARP", Ignored;
    profiling: bool = "false", "profiling", "enableProfiling", Ignored;
    hidden_metrics: String = "",
        "show-hidden-metrics-for-version", "showHiddenMetricsForVersion", Ignored;
    port_range: String = "", "proxy-port-range", "portRange", Ignored;
    vmodule: Vec<String> = "", "vmodule", "logging.vmodule", Ignored;
    flush_frequency: Duration = "5s", "log-flush-frequency", "logging.flushFrequency", Ignored;
    text_split_stream: bool = "false",
        "log-text-split-stream", "logging.options.text.splitStream", Ignored;
    text_buffer_size: String = "0",
        "log-text-info-buffer-size", "logging.options.text.infoBufferSize", Ignored;
    json_split_stream: bool = "false",
        "log-json-split-stream", "logging.options.json.splitStream", Ignored;
    json_buffer_size: String = "0",
        "log-json-info-buffer-size", "logging.options.json.infoBufferSize", Ignored;
    windows_service: bool = "false", "windows-service", "windowsRunAsService", Ignored;
    source_vip: String = "", "source-vip", "winkernel.sourceVip", Ignored;
    network_name: String = "", "network-name", "winkernel.networkName", Ignored;
    enable_dsr: bool = "false", "enable-dsr", "winkernel.enableDSR", Ignored;
    root_hns_endpoint: String = "",
        "root-hnsendpoint-name", "winkernel.rootHnsEndpointName", Ignored;
    forward_health_check_vip: bool = "false",
        "forward-healthcheck-vip", "winkernel.forwardHealthCheckVip", Ignored;
}
