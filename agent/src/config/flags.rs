//! The flags that configure the agent.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::options::{Effect, Options, SPECS, Spec};
use super::value::Kind;
use super::{Additions, Forward, ProbeAddress, Settings, SocketMode};

const OWN: &str = "weir's own options";
const SHARED: &str = "kube-proxy's options";

#[derive(Clone, Debug, clap::Args)]
pub struct PinFlags {
    /// The directory on a BPF file system that holds weir's maps and programs
    #[arg(long, value_name = "DIR", env = "WEIR_PIN_DIR", default_value = "/sys/fs/bpf/weir")]
    pub pin_dir: PathBuf,
}

/// Where a command finds weir's state and kube-proxy on a node.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct NodeFlags {
    #[command(flatten)]
    pub pins: PinFlags,
    /// kube-proxy's configuration file, which says where metrics are served
    #[arg(long, value_name = "FILE", env = "WEIR_CONFIG")]
    pub config: Option<String>,
    /// Where the node's proxy serves metrics [default: as in --config, else 127.0.0.1:10249]
    #[arg(long, value_name = "ADDRESS")]
    metrics_bind_address: Option<String>,
}

impl NodeFlags {
    pub fn metrics_address(&self) -> anyhow::Result<Option<SocketAddr>> {
        let flag = match &self.metrics_bind_address {
            Some(address) => ["--config=", "--metrics-bind-address", address],
            None => ["--config=", "--config", self.config.as_deref().unwrap_or("")],
        };
        Ok(Settings::from_flags(flag)?.http.metrics)
    }
}

/// Everything that configures the agent; [`Flags::load`] turns it into settings.
#[derive(Clone, Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct Flags {
    #[command(flatten, next_help_heading = OWN)]
    pub(super) own: OwnFlags,

    /// A `KubeProxyConfiguration` file, which replaces the flags that have a field in it
    #[arg(long, value_name = "FILE", env = "WEIR_CONFIG", help_heading = SHARED)]
    pub config: Option<String>,
    /// The API server's URL, in place of the kubeconfig's
    #[arg(long, value_name = "URL", help_heading = SHARED)]
    pub(super) master: Option<String>,
    /// The port for a --healthz-bind-address without one; 0 turns the server off
    #[arg(long, value_name = "PORT", help_heading = SHARED, hide = true)]
    pub(super) healthz_port: Option<u16>,
    /// The port for a --metrics-bind-address without one; 0 turns the server off
    #[arg(long, value_name = "PORT", help_heading = SHARED, hide = true)]
    pub(super) metrics_port: Option<u16>,
    #[command(flatten)]
    pub(super) options: OptionFlags,
}

#[derive(Clone, Debug, clap::Args)]
pub(super) struct OwnFlags {
    /// Serve the Services and EndpointSlices in this file or folder, without an API server
    #[arg(long, value_name = "PATH")]
    pub manifests: Option<PathBuf>,
    #[command(flatten)]
    pub pins: PinFlags,
    /// The cgroup whose sockets weir serves; by default the node's cgroup v2 root
    #[arg(long, value_name = "DIR", env = "WEIR_CGROUP_ROOT")]
    pub cgroup_root: Option<PathBuf>,
    /// Devices that get native XDP. Attaching it resets some NICs
    #[arg(long, value_name = "GLOB,...", value_delimiter = ',')]
    pub xdp: Vec<String>,
    /// Devices that get no hooks
    #[arg(long, value_name = "GLOB,...", value_delimiter = ',')]
    pub exclude_devices: Vec<String>,
    /// Devices to treat as ways to other machines, whatever they look like
    #[arg(long, value_name = "GLOB,...", value_delimiter = ',')]
    pub uplinks: Vec<String>,
    /// Devices to treat as links to pods, whatever they look like
    #[arg(long, value_name = "GLOB,...", value_delimiter = ',')]
    pub pod_links: Vec<String>,
    /// How outside traffic reaches a backend on another node
    #[arg(long, value_name = "HOW", value_enum, default_value_t)]
    pub forward: Forward,
    #[command(flatten)]
    pub additions: Additions,
    /// Whose connections are translated in the socket rather than per packet
    #[arg(long, value_name = "WHOSE", value_enum, default_value_t)]
    pub socket_lb: SocketMode,
    /// Source ports for masquerading; by default the widest range clear of ephemeral ports and
    /// NodePorts, and any other free port when those run short
    #[arg(long, value_name = "FIRST-LAST", value_parser = port_range)]
    pub snat_ports: Option<RangeInclusive<u16>>,
    /// Room for flows; by default derived from the memory available, as are the next four
    #[arg(long, value_name = "N", value_parser = map_size())]
    pub max_flows: Option<u32>,
    /// More room for flows, and how many new ones are candidates for eviction from a full table
    #[arg(long, value_name = "N", value_parser = map_size())]
    pub max_pending_flows: Option<u32>,
    /// Room for frontends: each address, port and protocol of a Service is one
    #[arg(long, value_name = "N", value_parser = map_size())]
    pub max_frontends: Option<u32>,
    /// Room for backends, over all backend sets
    #[arg(long, value_name = "N", value_parser = map_size())]
    pub max_backends: Option<u32>,
    /// Room for the clients that session affinity remembers
    #[arg(long, value_name = "N", value_parser = map_size())]
    pub max_affinity: Option<u32>,
    /// How many Services get packet, byte and flow metrics of their own; 0 for none
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub service_metrics: u16,
    /// Where this process answers /readyz and /livez for itself: IP:PORT or unix:PATH
    #[arg(long, value_name = "ADDRESS")]
    pub readiness_bind_address: Option<ProbeAddress>,
}

impl Settings {
    /// The settings that a command line of flags makes, without the program's name.
    pub fn from_flags<'a>(flags: impl IntoIterator<Item = &'a str>) -> anyhow::Result<Self> {
        Ok(Flags::parse(flags)?.load()?.settings)
    }
}

impl Flags {
    pub(super) fn command() -> Command {
        <Self as clap::Args>::augment_args(Command::new("weir").no_binary_name(true))
    }

    pub(super) fn parse<'a>(flags: impl IntoIterator<Item = &'a str>) -> Result<Self, clap::Error> {
        clap::FromArgMatches::from_arg_matches(&Self::command().try_get_matches_from(flags)?)
    }
}

/// The kernel refuses a hash map of more than 2^27 entries, and a flow takes up to four.
fn map_size() -> clap::builder::RangedI64ValueParser<u32> {
    value_parser!(u32).range(1..=1 << 25)
}

fn port_range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    text.split_once('-')
        .and_then(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?))
        .filter(|range| *range.start() != 0 && !range.is_empty())
        .ok_or("expected two ports in rising order, such as 1024-29999")
}

/// The flags of [`SPECS`] that were given, each with its value.
#[derive(Clone, Debug)]
pub(super) struct OptionFlags(pub Vec<(&'static Spec, String)>);

fn specs_with_flags() -> impl Iterator<Item = &'static Spec> {
    SPECS.iter().filter(|spec| !spec.flag.is_empty())
}

impl Spec {
    fn arg(&'static self) -> Arg {
        let check =
            |text: &str| (self.set)(&mut Options::default(), text).map(|()| text.to_owned());
        let arg = Arg::new(self.flag)
            .long(self.flag)
            .short((self.flag == "v").then_some('v'))
            .value_name(self.kind.placeholder())
            .value_parser(check)
            .action(ArgAction::Append)
            .help_heading(SHARED);
        let arg = match self.kind {
            _ if self.flag == "hostname-override" => arg.env("WEIR_NODE_NAME"),
            Kind::Bool => arg.num_args(0..=1).require_equals(true).default_missing_value("true"),
            _ => arg.allow_negative_numbers(true),
        };
        let default = match self.default {
            "" | "false" => String::new(),
            default => format!(" [default: {default}]"),
        };
        match self.effect {
            Effect::Used(help) => arg.help(format!("{help}{default}")),
            Effect::Init(help) => arg.help(format!("For `weir init`: {help}{default}")),
            Effect::Ignored => arg.hide(true),
        }
    }
}

impl clap::Args for OptionFlags {
    fn augment_args(command: Command) -> Command {
        command.args(specs_with_flags().map(Spec::arg)).args_override_self(true)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for OptionFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = specs_with_flags().filter_map(|spec| {
            let mut values = matches.get_many::<String>(spec.flag)?.cloned();
            // As in Go, a repeated list grows, and any other flag keeps its last value.
            let value = match spec.kind {
                Kind::List | Kind::Map => values.collect::<Vec<_>>().join(","),
                _ => values.next_back()?,
            };
            Some((spec, value))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
