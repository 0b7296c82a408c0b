//! BIRD on the nodes and the router, in a full BGP mesh, as Calico runs it.

use std::fmt::Write;

use anyhow::ensure;

use super::write;
use crate::addresses::{balancer_network, pod_network};
use crate::{Addresses, Family, Host, Lab, Node, eventually, stdout_of, tools};

/// The start of a /24 and a /64 that both nodes announce, and the router spreads over them.
pub const ANYCAST: Addresses = Addresses::new([10, 210, 0, 0], [0x2001, 0xdb8, 0xa, 0, 0, 0, 0, 0]);

const SOCKET: &str = "/run/bird.ctl";

/// Replaces the lab's static routes with learnt ones.
pub(super) fn start(lab: &Lab) {
    let hosts = [&lab.router, &lab.n1, &lab.n2];
    let mut routes = Vec::new();
    for (node, other) in [(&lab.n1, &lab.n2), (&lab.n2, &lab.n1)] {
        routes.extend(prefixes(pod_network(node.number), 24).map(|it| (&**other, it)));
        routes.extend(prefixes(balancer_network(node.number), 16).map(|it| (&lab.router, it)));
    }
    for (host, prefix) in &routes {
        host.ip(&format!("route del {prefix}"));
    }
    lab.router.sysctls(&[
        ("ipv4/fib_multipath_hash_policy", "1"),
        ("ipv6/fib_multipath_hash_policy", "1"),
    ]);
    for (host, node) in hosts.into_iter().zip([None, Some(&lab.n1), Some(&lab.n2)]) {
        let mut config =
            format!("router id {};\nlog stderr all;\nprotocol device {{}}\n", host.addresses.v4);
        for family in Family::ALL {
            config += &protocols(host, node, &hosts, family);
        }
        write(host, "/run/bird.conf", &config);
        let mut bird = host.command(tools::installed("bird"));
        bird.args(["-f", "-c", "/run/bird.conf", "-s", SOCKET]);
        lab.run_daemon(&format!("bird-{}", host.name), bird);
    }
    for (host, prefix) in &routes {
        wait_for_next_hops(host, prefix, 1);
    }
    wait_for_anycast(lab, 2);
}

/// Makes a node stop announcing [`ANYCAST`], which the other must still do.
pub fn withdraw(lab: &Lab, node: &Node) {
    stdout_of(node.command(tools::installed("birdcl")).args([
        "-s",
        SOCKET,
        "disable \"anycast*\"",
    ]));
    wait_for_anycast(lab, 1);
}

fn prefixes(Addresses { v4, v6 }: Addresses, ipv4_length: u8) -> [String; 2] {
    [format!("{v4}/{ipv4_length}"), format!("{v6}/64")]
}

fn protocols(host: &Host, node: Option<&Node>, hosts: &[&Host], family: Family) -> String {
    let channel = family.pick("ipv4", "ipv6");
    let prefix = |network, length| prefixes(network, length)[family.pick(0, 1)].clone();
    // Only the pods' routes go into a node's kernel; among them is a blackhole for its own block.
    let pods = family.pick("10.244.0.0/16", "fd00:244::/32");
    let export = if node.is_some() { format!("where net ~ {pods}") } else { "all".into() };
    let mut text =
        format!("protocol kernel {{ merge paths; {channel} {{ export {export}; }}; }}\n");
    let announced = node.into_iter().flat_map(|node| {
        [
            ("pods", prefix(pod_network(node.number), 24)),
            ("balancers", prefix(balancer_network(node.number), 16)),
            ("anycast", prefix(ANYCAST, 24)),
        ]
    });
    for (name, prefix) in announced {
        _ = writeln!(
            text,
            "protocol static {name}_{channel} {{ {channel}; route {prefix} blackhole; }}"
        );
    }
    for peer in hosts.iter().filter(|peer| peer.name != host.name) {
        _ = writeln!(
            text,
            "protocol bgp {{
                local {} as 64512; neighbor {} as 64512; direct;
                connect delay time 1; connect retry time 1; error wait time 1, 2;
                {channel} {{ import all; export where source = RTS_STATIC; next hop self; }};
            }}",
            host.address(family),
            peer.address(family),
        );
    }
    text
}

fn wait_for_anycast(lab: &Lab, nodes: usize) {
    for prefix in prefixes(ANYCAST, 24) {
        wait_for_next_hops(&lab.router, &prefix, nodes);
    }
}

fn wait_for_next_hops(host: &Host, prefix: &str, count: usize) {
    let family = if prefix.contains(':') { "-6" } else { "-4" };
    eventually(|| {
        let route = host.sh(&format!("ip {family} route show {prefix} proto bird"));
        ensure!(
            route.matches("via").count() == count,
            "{}'s route to {prefix}: {route}",
            host.name
        );
        Ok(())
    });
}
