use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use weir_abi::{FrontendKey, frontend_kind};

use super::Protocol;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
#[repr(u8)]
pub enum FrontendKind {
    ClusterIp = frontend_kind::CLUSTER_IP,
    NodePort = frontend_kind::NODE_PORT,
    LoadBalancer = frontend_kind::LOAD_BALANCER,
    ExternalIp = frontend_kind::EXTERNAL_IP,
}

impl FrontendKind {
    /// [`weir_abi::Frontend::kind`].
    pub const fn number(self) -> u8 {
        self as u8
    }

    /// The API server hands these out, so no two Services should have the same.
    pub const fn is_allocated(self) -> bool {
        matches!(self, Self::ClusterIp | Self::NodePort)
    }
}

impl fmt::Display for FrontendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ClusterIp => "ClusterIP",
            Self::NodePort => "NodePort",
            Self::LoadBalancer => "LoadBalancer",
            Self::ExternalIp => "ExternalIP",
        })
    }
}

/// In the model, a range's key has its first port, and its last in `reserved`. The maps key it otherwise.
pub(crate) fn key_of_range(key: FrontendKey, ports: &RangeInclusive<u16>) -> FrontendKey {
    FrontendKey { port: *ports.start(), reserved: (*ports.end()).into(), ..key }
}

pub(crate) fn ports_of(key: &FrontendKey) -> RangeInclusive<u16> {
    key.port..=u16::try_from(key.reserved).unwrap_or(0).max(key.port)
}

/// As `443` or `5000-5100`.
pub(crate) fn describe_ports(ports: &RangeInclusive<u16>) -> String {
    let (first, last) = (ports.start(), ports.end());
    if first == last { first.to_string() } else { format!("{first}-{last}") }
}

/// As `10.96.0.1:443/TCP`. A NodePort has its family's unspecified address.
pub fn describe_frontend(key: &FrontendKey) -> String {
    let (address, ports) = (key.address.to_ip(key.family), describe_ports(&ports_of(key)));
    match (Protocol::from_number(key.protocol), address) {
        (None, _) => address.to_string(),
        (Some(protocol), IpAddr::V4(_)) => format!("{address}:{ports}/{protocol}"),
        (Some(protocol), IpAddr::V6(_)) => format!("[{address}]:{ports}/{protocol}"),
    }
}
