//! The lab's address plan: documentation and private ranges only.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// As Kubernetes spells it.
    pub fn name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }
}

/// One address of each family.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Addresses {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Addresses {
    pub const fn new(v4: [u8; 4], v6: [u16; 8]) -> Self {
        Self { v4: Ipv4Addr::from_octets(v4), v6: Ipv6Addr::from_segments(v6) }
    }

    pub fn ip(self, family: Family) -> IpAddr {
        family.pick(self.v4.into(), self.v6.into())
    }

    pub fn at(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip(family), port)
    }

    pub fn port(self, port: u16) -> Target {
        Target { addresses: self, port }
    }

    pub fn both(self) -> [IpAddr; 2] {
        Family::ALL.map(|family| self.ip(family))
    }

    /// The addresses that come `count` after these.
    pub fn plus(self, count: u32) -> Self {
        Self {
            v4: (self.v4.to_bits() + count).into(),
            v6: (self.v6.to_bits() + u128::from(count)).into(),
        }
    }
}

/// One port, on an address of each family.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Target {
    pub addresses: Addresses,
    pub port: u16,
}

impl Target {
    pub fn at(self, family: Family) -> SocketAddr {
        self.addresses.at(family, self.port)
    }
}

/// A port that no other caller gets, below those of NodePorts and of unbound sockets.
pub fn unique_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(20_000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The port of every pod's and node's echo server, which answers with the host's name.
pub const ECHO_PORT: u16 = 8080;
/// The port of each pod's second echo server, which answers as `NAME:9090`.
pub const OTHER_ECHO_PORT: u16 = 9090;

pub const POD_CIDRS: &str = "10.244.0.0/16,fd00:244::/32";
pub const SERVICE_CIDRS: &str = "10.96.0.0/14,fd00:96::/108";
pub const SERVICE_NETWORK: Addresses =
    Addresses::new([10, 96, 0, 0], [0xfd00, 0x96, 0, 0, 0, 0, 0, 0]);

/// Where the API server listens, on the nodes' network.
pub const SWITCH: Addresses = Addresses::new([192, 0, 2, 1], [0x2001, 0xdb8, 0, 0, 0, 0, 0, 1]);
pub const ROUTER: Addresses = Addresses::new([192, 0, 2, 2], [0x2001, 0xdb8, 0, 0, 0, 0, 0, 2]);
/// The router, on the client's network.
pub const GATEWAY: Addresses =
    Addresses::new([198, 51, 100, 1], [0x2001, 0xdb8, 0xc, 0, 0, 0, 0, 1]);
pub const CLIENT: Addresses =
    Addresses::new([198, 51, 100, 10], [0x2001, 0xdb8, 0xc, 0, 0, 0, 0, 0x10]);
/// The client's second addresses, used only when a probe asks for them.
pub const OTHER_CLIENT: Addresses =
    Addresses::new([198, 51, 100, 130], [0x2001, 0xdb8, 0xc, 0, 0, 0, 1, 0x10]);
/// Ranges that hold [`CLIENT`] but not [`OTHER_CLIENT`].
pub const CLIENT_RANGES: [&str; 2] = ["198.51.100.0/25", "2001:db8:c::/112"];
/// A balancer outside the cluster. The router holds it, and answers on port 80 as `balancer`.
pub const BALANCER: Addresses =
    Addresses::new([203, 0, 113, 200], [0x2001, 0xdb8, 0xba, 0, 0, 0, 0, 0x200]);

pub fn node(number: u8) -> Addresses {
    Addresses::new(
        [192, 0, 2, 10 + number],
        [0x2001, 0xdb8, 0, 0, 0, 0, 0, 0x10 + u16::from(number)],
    )
}

/// The start of a node's pod networks, a /24 and a /64. The pods' gateway comes next.
pub fn pod_network(node: u8) -> Addresses {
    Addresses::new([10, 244, node, 0], [0xfd00, 0x244, node.into(), 0, 0, 0, 0, 0])
}

/// The start of the /16 and the /64 that the router sends to a node, for balancer addresses.
pub fn balancer_network(node: u8) -> Addresses {
    Addresses::new([10, 200 + node, 0, 0], [0x2001, 0xdb8, 0x1b, node.into(), 0, 0, 0, 0])
}
