//! Nodes on which one route lookup does not tell where a packet goes, or in what form.

use std::time::Duration;

use anyhow::ensure;
use etherparse::{NetSlice, SlicedPacket};
use weir_abi::Reason;
use weir_tests::addresses::{ECHO_PORT, pod_network};
use weir_tests::matrix::{in_parallel, with_and_without_xdp};
use weir_tests::raw::Capture;
use weir_tests::{Addresses, Lab, Protocol, eventually, join};

use crate::everyone;

/// Sends what `n1` has for `b1` through a tunnel, by a firewall mark.
fn choose_a_tunnel_by_mark(lab: &Lab) {
    let inside = Addresses::new([10, 250, 0, 0], [0xfd00, 0x250, 0, 0, 0, 0, 0, 0]);
    for (node, other) in [(&lab.n1, &lab.n2), (&lab.n2, &lab.n1)] {
        node.sysctls(&[("ipv4/conf/all/rp_filter", "2")]);
        node.ip(&format!(
            "link add span type vxlan id 9 dstport 4790 local {} remote {}\n{}",
            node.addresses.v4,
            other.addresses.v4,
            join("span", inside.plus(node.number.into())),
        ));
    }
    for (flag, gateway) in ["-4", "-6"].into_iter().zip(inside.plus(2).both()) {
        lab.n1.sh(&format!(
            "ip {flag} route add default via {gateway} table 180
             ip {flag} rule add fwmark 0x40 table 180"
        ));
    }
    let Addresses { v4, v6 } = lab.b1.addresses;
    let mark = format!("ip daddr {v4} meta mark set 0x40; ip6 daddr {v6} meta mark set 0x40");
    lab.n1.nft(&format!(
        "table inet span {{
            chain routed {{ type filter hook prerouting priority mangle; {mark}; }}
            chain own {{ type route hook output priority mangle; {mark}; }}
            chain outer {{ type filter hook postrouting priority 200; oifname span meta mark set 0; }}
        }}"
    ));
}

fn admit_only_the_tunnel(lab: &Lab) {
    lab.n2.nft(&format!(
        "table inet guard {{ chain clear_text {{
            type filter hook prerouting priority raw
            iifname eth0 th dport {ECHO_PORT} drop
        }}; }}"
    ));
}

#[test]
fn a_tunnel_that_a_mark_chooses_carries_new_flows_and_open_ones() {
    with_and_without_xdp(|builder| {
        let lab = builder.start_n1();
        let service = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
        let held = everyone(&lab, &service).hold();
        choose_a_tunnel_by_mark(&lab);
        admit_only_the_tunnel(&lab);
        everyone(&lab, &service).reach(&["b1"]);
        held.end_up_at("b1");
    });
}

/// With no key, the kernel drops what a policy covers. So any packet on the wire is in clear text.
#[test]
fn nothing_that_an_ipsec_policy_covers_leaves_in_clear_text() {
    in_parallel([false, true], |only_from_the_node| {
        let lab = Lab::builder().xdp().start_n1();
        let service = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
        let outsider = lab.probes(&[&lab.client], service.external());
        let open: Vec<_> =
            outsider.clone().only(Protocol::Udp).into_iter().map(|it| it.hold().0).collect();
        let ends = lab.n1.addresses.both().into_iter().zip(lab.n2.addresses.both());
        for ((near, far), pods) in ends.zip(pod_network(2).both()) {
            let (any, length) = if near.is_ipv4() { ("0.0.0.0/0", 24) } else { ("::/0", 64) };
            let source = if only_from_the_node { near.to_string() } else { any.to_owned() };
            lab.n1.ip(&format!(
                "xfrm policy add src {source} dst {pods}/{length} dir out \
                 tmpl src {near} dst {far} proto esp mode tunnel"
            ));
        }
        outsider.are_unserved();

        let capture = Capture::new(&lab.switch, "n1");
        for flow in &open {
            flow.socket.send(&weir_tests::request(0, 0)).unwrap();
        }
        lab.probes(&lab.clients(), service.external()).are_unserved();
        let in_clear = capture.find(Duration::ZERO, |packet| {
            let destination: std::net::IpAddr = match SlicedPacket::from_ip(packet).ok()?.net? {
                NetSlice::Ipv4(ip) => ip.header().destination_addr().into(),
                NetSlice::Ipv6(ip) => ip.header().destination_addr().into(),
                NetSlice::Arp(_) => return None,
            };
            lab.b1.addresses.both().contains(&destination).then(|| packet.to_vec())
        });
        assert_eq!(in_clear, None);
        if only_from_the_node {
            eventually(|| {
                ensure!(lab.n1.total(Reason::Unencrypted) > 0, "nothing was counted");
                Ok(())
            });
        }
    });
}
