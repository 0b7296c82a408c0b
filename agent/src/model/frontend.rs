use std::fmt;
use std::net::SocketAddr;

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

/// As `10.96.0.1:443/TCP`. A NodePort has its family's unspecified address.
pub fn describe_frontend(key: &FrontendKey) -> String {
    let address = key.address.to_ip(key.family);
    match Protocol::from_number(key.protocol) {
        Some(protocol) => format!("{}/{protocol}", SocketAddr::new(address, key.port)),
        None => address.to_string(),
    }
}
