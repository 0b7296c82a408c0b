//! The settings that came after [`Settings`](super::Settings), which is released as an exhaustive
//! type.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use weir_abi::balancing::{Algorithm, Balancing, Choice, ExternalTraffic};

use super::ipvs::Ipvs;
use super::value::parse_bool;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
pub(crate) struct Additions {
    /// Whether established flows skip the kernel's stack
    #[arg(long, value_name = "WHEN", value_enum, default_value_t)]
    pub offload: Offload,
    /// Which backend a new flow gets, unless its Service has the annotation weir/algorithm
    /// [default: random, or in ipvs mode what ipvs.scheduler means]
    #[arg(long, value_name = "NAME", value_parser = one_of::<Algorithm>())]
    pub algorithm: Option<Algorithm>,
    /// Whether flows avoid a backend that fails, unless their Service has the annotation
    /// weir/failover [default: true]
    #[arg(long, value_name = "BOOL", num_args = 0..=1)]
    #[arg(default_missing_value = "true", value_parser = parse_bool)]
    pub failover: Option<bool>,
    /// How outside clients reach a backend, unless its Service has the annotation
    /// weir/external-traffic
    #[arg(long, value_name = "MODE", value_parser = one_of::<ExternalTraffic>(), default_value = "snat")]
    pub external_traffic: ExternalTraffic,
    /// The tunnel's keys, one or two lines that all nodes share; without it, all is masqueraded
    #[arg(long, value_name = "FILE", env = "WEIR_TUNNEL_KEY_FILE")]
    pub tunnel_key_file: Option<PathBuf>,
    /// A second place for /metrics, which is never left to kube-proxy: for a node that runs both
    #[arg(long, value_name = "IP:PORT")]
    pub extra_metrics_bind_address: Option<SocketAddr>,
    #[arg(skip)]
    pub ipvs: Ipvs,
    /// As given, for the commands that go by the agent's flags.
    #[arg(skip)]
    pub command_line: Vec<OsString>,
}

impl Additions {
    pub fn balancing(&self) -> Balancing {
        Balancing {
            algorithm: self.algorithm.unwrap_or(self.ipvs.algorithm),
            external_traffic: self.external_traffic,
            failover: self.failover.unwrap_or(true),
        }
    }
}

fn one_of<T: Choice + Send + Sync>() -> impl TypedValueParser<Value = T> {
    let values =
        T::ALL.iter().map(|choice| PossibleValue::new(choice.name()).help(choice.meaning()));
    PossibleValuesParser::new(values).map(|name| T::named(&name).unwrap_or_default())
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, ValueEnum)]
pub(crate) enum Offload {
    /// Unless a firewall rule judges each packet, or --forward=stack is set
    #[default]
    Auto,
    /// Even then
    On,
    /// Never
    Off,
}
