//! Decides what each device is to weir. A packet must cross exactly one hook on each side.

use std::collections::{BTreeMap, BTreeSet};

use weir_abi::device_role;
use wildmatch::WildMatch;

use super::snapshot::{Link, Snapshot};

const ARPHRD_RAWIP: u16 = 519;
const ARPHRD_IP6GRE: u16 = 823;
/// The hardware types whose packets start with the IP header.
const HEADERLESS: [u16; 8] = [
    libc::ARPHRD_NONE,
    libc::ARPHRD_PPP,
    libc::ARPHRD_TUNNEL,
    libc::ARPHRD_TUNNEL6,
    libc::ARPHRD_SIT,
    libc::ARPHRD_IPGRE,
    ARPHRD_IP6GRE,
    ARPHRD_RAWIP,
];

/// How kube-proxy's interface detectors tell a pod's traffic.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub enum PodTraffic {
    #[default]
    None,
    Bridge(String),
    NamePrefix(String),
}

/// The operator's say. Each list holds globs over device names.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct DevicePolicy {
    pub xdp: Vec<String>,
    pub exclude: Vec<String>,
    pub uplinks: Vec<String>,
    pub pod_links: Vec<String>,
    pub pod_traffic: PodTraffic,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Role {
    Uplink,
    PodLink,
    Unhooked,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Uplink => "uplink",
            Self::PodLink => "pod-link",
            Self::Unhooked => "unhooked",
        }
    }

    /// One of [`device_role`].
    pub fn number(self) -> u8 {
        match self {
            Self::Uplink => device_role::UPLINK,
            Self::PodLink => device_role::POD_LINK,
            Self::Unhooked => device_role::UNHOOKED,
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Class {
    pub role: Role,
    /// Why it has that role, to follow "because".
    pub reason: &'static str,
    /// Whether it is an uplink that `--xdp` names.
    pub xdp: bool,
    pub pod_traffic: bool,
}

const LOOPBACK: &str = "it is the loopback device";

impl Class {
    /// Loopback has no role, but the node's packets for its own addresses need a hook at its egress.
    pub(crate) fn is_hooked_loopback(&self) -> bool {
        self.reason == LOOPBACK
    }
}

type Verdict = (Role, &'static str);

struct Globs(Vec<WildMatch>);

impl Globs {
    fn new(patterns: &[String]) -> Self {
        Self(patterns.iter().map(|pattern| WildMatch::new(pattern)).collect())
    }

    fn name(&self, link: &Link) -> bool {
        self.0.iter().any(|glob| glob.matches(&link.name))
    }
}

struct Classifier<'a> {
    host: &'a Snapshot,
    exclude: Globs,
    uplinks: Globs,
    pod_links: Globs,
    /// The devices on which a VLAN, macvlan or the like is stacked.
    parents: BTreeSet<u32>,
}

/// The class of every device, by its index.
pub fn classify(host: &Snapshot, policy: &DevicePolicy) -> BTreeMap<u32, Class> {
    let stacked = host.links().filter(|link| link.peer_netns.is_none() && !is_virtual_cable(link));
    let classifier = Classifier {
        host,
        exclude: Globs::new(&policy.exclude),
        uplinks: Globs::new(&policy.uplinks),
        pod_links: Globs::new(&policy.pod_links),
        parents: stacked.filter_map(|link| link.parent).collect(),
    };
    let xdp = Globs::new(&policy.xdp);
    let class = |link: &Link| {
        let (role, reason) = classifier.verdict(link);
        // Netfilter sees a bridged packet come in on the bridge.
        let seen_on = host.master_of(link).filter(|master| is_bridge(master)).unwrap_or(link);
        let pod_traffic = match &policy.pod_traffic {
            PodTraffic::None => false,
            PodTraffic::Bridge(name) => seen_on.name == *name,
            PodTraffic::NamePrefix(prefix) => seen_on.name.starts_with(prefix),
        };
        let xdp = role == Role::Uplink && link.is_ethernet() && xdp.name(link);
        Class { role, reason, xdp, pod_traffic }
    };
    host.links().map(|link| (link.index, class(link))).collect()
}

fn is_bridge(link: &Link) -> bool {
    link.kind == "bridge"
}

/// Whether it is of a kind that can lead to a pod.
fn is_virtual_cable(link: &Link) -> bool {
    matches!(link.kind.as_str(), "veth" | "netkit" | "tun") && link.is_ethernet()
}

impl Classifier<'_> {
    fn verdict(&self, link: &Link) -> Verdict {
        if self.exclude.name(link) {
            return (Role::Unhooked, "--exclude-devices names it");
        }
        if link.hardware == libc::ARPHRD_LOOPBACK {
            return (Role::Unhooked, LOOPBACK);
        }
        if !link.is_ethernet() && !HEADERLESS.contains(&link.hardware) {
            return (Role::Unhooked, "its frames are neither Ethernet nor bare IP");
        }
        if self.uplinks.name(link) {
            return (Role::Uplink, "--uplinks names it");
        }
        if self.pod_links.name(link) {
            return (Role::PodLink, "--pod-links names it");
        }
        match self.host.master_of(link) {
            Some(bridge) if is_bridge(bridge) => self.bridge_port(link, bridge),
            Some(master) if master.kind != "vrf" => (Role::Unhooked, "it is another device's port"),
            _ => self.standalone(link),
        }
    }

    fn standalone(&self, link: &Link) -> Verdict {
        let stacked_here = link.parent.is_some() && link.peer_netns.is_none();
        match link.kind.as_str() {
            // With `br_netfilter`, conntrack has already seen a packet when it reaches the bridge.
            "bridge" => (Role::Unhooked, "its ports are hooked"),
            "ifb" | "vrf" => (Role::Unhooked, "its packets cross another device"),
            // A macvlan has its own link address, whose frames its parent's hook skips.
            "macvtap" | "ipvlan" | "ipvtap" if stacked_here => {
                (Role::Unhooked, "its packets cross its parent")
            }
            "dummy" if !self.leads_somewhere(link) => (Role::Unhooked, "no route uses it"),
            _ if is_virtual_cable(link) => self.cable(link),
            // Loading a tunnel module makes a device in every namespace.
            _ if !link.is_ethernet() && !link.up => (Role::Unhooked, "it is a tunnel that is down"),
            _ => (Role::Uplink, "it leads to other machines"),
        }
    }

    /// A new pod's link is hooked at once, before it has its route or its bridge.
    fn cable(&self, link: &Link) -> Verdict {
        let mut addresses = self.host.addresses(link.index).iter();
        if addresses.any(|address| address.global && !address.is_single())
            || self.host.routes(link.index).any(|(route, _)| !route.is_host())
        {
            (Role::Uplink, "it leads to a whole network")
        } else if self.parents.contains(&link.index) {
            (Role::Uplink, "another device is stacked on it")
        } else if link.peer_netns.is_some() || link.kind == "tun" {
            (Role::PodLink, "it carries only host routes")
        } else {
            (Role::Unhooked, "both of its ends are on the node")
        }
    }

    fn bridge_port(&self, link: &Link, bridge: &Link) -> Verdict {
        if self.uplinks.name(bridge) || self.pod_links.name(bridge) {
            (Role::Unhooked, "its bridge is hooked")
        } else if self.exclude.name(bridge) {
            (Role::Unhooked, "--exclude-devices names its bridge")
        } else if self.is_pod_port(link, bridge) {
            (Role::PodLink, "it is a port of a pod bridge")
        } else {
            (Role::Uplink, "it leads from a bridge to other machines")
        }
    }

    fn is_pod_port(&self, link: &Link, bridge: &Link) -> bool {
        if self.pod_links.name(link) || self.uplinks.name(link) {
            return !self.uplinks.name(link);
        }
        // Where the node is a container, its own uplink is a veth, and only the name tells.
        let is_default_way = || {
            let mut routes = self.host.routes(bridge.index);
            routes.next().is_some_and(|(route, _)| route.prefix_length == 0)
        };
        is_virtual_cable(link) && !(link.name.starts_with("eth") && is_default_way())
    }

    /// IPv6 gives each address a route to itself, which does not count.
    fn leads_somewhere(&self, link: &Link) -> bool {
        let own = self.host.addresses(link.index);
        self.host.routes(link.index).any(|(route, _)| {
            !route.is_host() || own.iter().all(|address| address.ip() != route.destination)
        })
    }
}

#[cfg(test)]
pub(crate) mod tests;
