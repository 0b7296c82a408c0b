//! The wires: the network around the nodes, and what a CNI would set up on them.

use crate::addresses::{self, BALANCER, CLIENT, GATEWAY, OTHER_CLIENT, ROUTER, SWITCH};
use crate::{Addresses, Host, Lab, Node};

#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub enum Cni {
    /// Like kindnet or Calico: a routed veth for each pod, strict `rp_filter`, and a firewall that
    /// drops what conntrack finds invalid.
    #[default]
    Routed,
    /// Like flannel: pods on the bridge `cni0`, and VXLAN (`vxlan0`) between the nodes.
    Overlay,
}

impl Cni {
    pub const ALL: [Self; 2] = [Self::Routed, Self::Overlay];
}

const FORWARDING: [(&str, &str); 2] = [("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")];

/// The `ip` lines that give `device` these addresses, on a /24 and a /64, and bring it up.
pub fn join(device: &str, Addresses { v4, v6 }: Addresses) -> String {
    format!(
        "addr add {v4}/24 dev {device}
         addr add {v6}/64 dev {device} nodad
         link set {device} up
         link set lo up\n"
    )
}

fn default_routes(Addresses { v4, v6 }: Addresses) -> String {
    format!(
        "route add default via {v4} dev eth0 onlink\nroute add default via {v6} dev eth0 onlink\n"
    )
}

/// The `ip` lines that route a node's pod networks: `via` two gateways, then `rest`.
fn pod_routes(node: u8, via: Addresses, rest: &str) -> String {
    let Addresses { v4, v6 } = addresses::pod_network(node);
    format!(
        "route replace {v4}/24 via {} {rest}\nroute replace {v6}/64 via {} {rest}\n",
        via.v4, via.v6
    )
}

impl Lab {
    /// Sends the traffic between the two nodes' pods through `device`, which must exist on both.
    /// It gets the addresses that this returns, plus the node's number.
    pub fn route_pods_through(&self, device: &str) -> Addresses {
        let network = Addresses::new([10, 250, 0, 0], [0xfd00, 0x250, 0, 0, 0, 0, 0, 0]);
        for node in self.nodes() {
            node.ip(&join(device, network.plus(node.number.into())));
        }
        for node in self.nodes() {
            let other = 3 - node.number;
            node.ip(&pod_routes(other, network.plus(other.into()), &format!("dev {device}")));
        }
        network
    }

    /// Routes each node's traffic for the other's pods to that node's own address.
    pub fn route_pods_by_uplink(&self) {
        for node in self.nodes() {
            let other = 3 - node.number;
            node.ip(&pod_routes(other, addresses::node(other), ""));
        }
    }

    /// Moves `n1`'s addresses and routes from `eth0` to `device`, in a routed lab.
    pub fn move_uplink(&self, device: &str) {
        let routes =
            default_routes(ROUTER).replace("eth0", device).replace("route add", "route replace");
        self.n1.ip("addr flush dev eth0\nroute flush dev eth0");
        self.n1.sh("ip -6 route flush dev eth0");
        self.n1.ip(&(join(device, self.n1.addresses) + &routes));
        self.route_pods_by_uplink();
        for neighbour in [&self.router, &self.n2] {
            neighbour.ip("neigh flush dev eth0");
        }
    }
}

/// Joins the router and the nodes by the switch, whose ports are named after them.
pub fn wire_switch(switch: &Host, hosts: &[&Host]) {
    let mut lines =
        vec!["link add br0 address 02:00:00:00:ff:01 type bridge mcast_snooping 0".to_owned()];
    let mut offloads = Vec::new();
    for (host, index) in hosts.iter().zip(100..) {
        let (name, netns) = (&host.name, host.netns());
        // The kernel announces carrier at once only on a veth whose index differs from its peer's.
        lines.push(format!(
            "link add {name} index {index} type veth peer name eth0 netns {}
             link set {name} master br0 up",
            netns.display()
        ));
        // As on a real wire, frames are segmented and checksummed. GRO lets a veth take XDP frames.
        offloads.push(format!("ethtool -K {name} tx off gro on"));
    }
    lines.push(join("br0", SWITCH));
    switch.ip(&lines.join("\n"));
    switch.sh(&offloads.join("\n"));
}

pub fn wire_outside(router: &Host, client: &Host) {
    router.sysctls(&FORWARDING);
    let balancer_routes = [1, 2].map(|node| {
        let (network, via) = (addresses::balancer_network(node), addresses::node(node));
        format!(
            "route add {}/16 via {}\nroute add {}/64 via {}\n",
            network.v4, via.v4, network.v6, via.v6
        )
    });
    router.ip(&format!(
        "link add lan index 100 type veth peer name eth0 netns {}
         {}{}{}
         addr add {}/32 dev lo
         addr add {}/128 dev lo
         route add 203.0.113.0/25 via {}
         route add blackhole 0.0.0.0/0
         route add blackhole ::/0",
        client.netns().display(),
        join("eth0", ROUTER),
        join("lan", GATEWAY),
        balancer_routes.concat(),
        BALANCER.v4,
        BALANCER.v6,
        addresses::node(1).v4,
    ));
    router.sh("ethtool -K lan tx off");
    client.ip(&format!(
        "{}{}
         addr add {}/24 dev eth0
         addr add {}/64 dev eth0 nodad preferred_lft 0",
        join("eth0", CLIENT),
        default_routes(GATEWAY),
        OTHER_CLIENT.v4,
        OTHER_CLIENT.v6,
    ));
}

pub fn wire_node(node: &Node, cni: Cni) {
    node.sysctls(&FORWARDING);
    let uplink = join("eth0", node.addresses) + &default_routes(ROUTER);
    match cni {
        Cni::Routed => wire_routed(node, &uplink),
        Cni::Overlay => wire_overlay(node, &uplink),
    }
    node.sh("ethtool -K eth0 gro on");
}

fn wire_routed(node: &Node, uplink: &str) {
    let other = 3 - node.number;
    let Addresses { v4, v6 } = addresses::pod_network(node.number);
    node.sysctls(&[("ipv4/conf/all/rp_filter", "1")]);
    node.ip(&format!("{uplink}{}", pod_routes(other, addresses::node(other), "")));
    node.nft(&format!(
        "table inet cni {{
            chain forward {{
                type filter hook forward priority filter
                ct state invalid counter drop
            }}
            chain leaving {{
                type nat hook postrouting priority srcnat + 10
                ip saddr {v4}/24 ip daddr != 10.244.0.0/16 masquerade
                ip6 saddr {v6}/64 ip6 daddr != fd00:244::/32 masquerade
            }}
        }}"
    ));
}

fn wire_overlay(node: &Node, uplink: &str) {
    let (own, other) = (node.number, 3 - node.number);
    let (near, far) = (addresses::pod_network(own), addresses::pod_network(other));
    node.ip(&format!(
        "{uplink}
         link add cni0 address 02:00:00:00:c0:0{own} mtu 1450 type bridge mcast_snooping 0
         {}
         link add vxlan0 address 02:00:00:00:e0:0{own} type vxlan id 1 dstport 4789 \
            local {} remote {} dev eth0 nolearning
         addr add {}/32 dev vxlan0
         addr add {}/128 dev vxlan0 nodad
         link set vxlan0 up
         neigh add {} lladdr 02:00:00:00:e0:0{other} dev vxlan0
         neigh add {} lladdr 02:00:00:00:e0:0{other} dev vxlan0
         {}",
        join("cni0", near.plus(1)),
        node.addresses.v4,
        addresses::node(other).v4,
        near.v4,
        near.v6,
        far.v4,
        far.v6,
        pod_routes(other, far, "dev vxlan0 onlink"),
    ));
    node.nft(&format!(
        "table inet cni {{
            chain leaving {{
                type nat hook postrouting priority srcnat + 10
                ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade fully-random
                ip saddr != 10.244.0.0/16 ip daddr {}/24 masquerade fully-random
                ip6 saddr fd00:244::/32 ip6 daddr != fd00:244::/32 masquerade fully-random
            }}
        }}",
        far.v4
    ));
}

/// The `ip` lines for the node that link a pod to it, through `veth-NAME`.
pub fn pod_link(node: &Node, pod: &Host, cni: Cni) -> String {
    let (link, netns) = (format!("veth-{}", pod.name), pod.netns());
    let (Addresses { v4, v6 }, gateway) =
        (pod.addresses, addresses::pod_network(node.number).plus(1));
    let mtu = if cni == Cni::Routed { 1500 } else { 1450 };
    let pair = format!(
        "link add {link} mtu {mtu} type veth peer name eth0 mtu {mtu} netns {}\nlink set {link} up",
        netns.display()
    );
    match cni {
        Cni::Routed => format!(
            "{pair}
             addr add {}/32 dev {link}
             addr add {}/128 dev {link} nodad
             route add {v4} dev {link}
             route add {v6} dev {link}\n",
            gateway.v4, gateway.v6
        ),
        Cni::Overlay => format!(
            "{pair}
             link set {link} master cni0
             link set {link} type bridge_slave hairpin on\n"
        ),
    }
}

/// Configures the pod's own end of its link.
pub fn wire_pod(node: &Node, pod: &Host, cni: Cni) {
    let Addresses { v4, v6 } = pod.addresses;
    let (v4_length, v6_length) = if cni == Cni::Routed { (32, 128) } else { (24, 64) };
    pod.ip(&format!(
        "addr add {v4}/{v4_length} dev eth0
         addr add {v6}/{v6_length} dev eth0 nodad
         link set lo up
         link set eth0 up
         {}",
        default_routes(addresses::pod_network(node.number).plus(1))
    ));
}
