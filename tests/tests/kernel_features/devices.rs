//! Stacked uplinks, and pod links that are not veths.

use weir_tests::addresses::pod_network;
use weir_tests::{Addresses, Lab, eventually};

#[test]
#[ignore = "needs a kernel with VLANs"]
fn a_vlan_is_translated_once() {
    let lab = Lab::builder().xdp().start_n1();
    for node in lab.nodes() {
        // Keeps the tags in the frames, where XDP and the parent's hooks meet them.
        node.sh("ethtool -K eth0 txvlan off rxvlan off");
        node.ip("link add eth0.7 link eth0 type vlan id 7");
    }
    let network = lab.route_pods_through("eth0.7");
    lab.assert_serves(&[&lab.a1, &lab.b1]);
    let service = lab.deploy(lab.service().backends(&[&lab.a1]).with_node_ports());
    lab.probes(&[&lab.n2], network.plus(1).port(service.ports[0].node_port)).reach(&["a1"]);
}

#[test]
#[ignore = "needs a kernel with bonding"]
fn a_bond_is_translated_once() {
    let lab = Lab::builder().start_n1();
    lab.n1.ip("link add bond0 type bond mode active-backup\nlink set eth0 down\nlink set eth0 master bond0");
    lab.move_uplink("bond0");
    lab.assert_serves(&[&lab.a1, &lab.b1]);
}

#[test]
#[ignore = "needs a kernel with netkit"]
fn a_pod_link_may_be_a_netkit() {
    let lab = Lab::builder().xdp().start_n1();
    lab.n1.ip("link add pod0 type netkit");
    let pod = lab.n1.bare_pod("netkit");
    let (Addresses { v4, v6 }, gateway) = (pod.addresses, pod_network(1).plus(1));
    lab.n1.ip(&format!(
        "link set nk0 netns {}
         link set pod0 up
         addr add {}/32 dev pod0
         addr add {}/128 dev pod0 nodad
         route add {v4} dev pod0
         route add {v6} dev pod0",
        pod.netns().display(),
        gateway.v4,
        gateway.v6,
    ));
    pod.ip(&format!(
        "link set lo up
         link set nk0 up
         addr add {v4}/32 dev nk0
         addr add {v6}/128 dev nk0 nodad
         route add 0.0.0.0/0 dev nk0
         route add ::/0 dev nk0"
    ));
    lab.serve(&pod, "netkit", pod.addresses, 8080);
    lab.assert_serves(&[&pod]);
    let service = lab.deploy(lab.service().backends(&[&pod, &lab.a1, &lab.b1]).with_node_ports());
    let is_served = || {
        for target in [service.internal(), service.on(&lab.n1)] {
            lab.probes(&[&pod], target).reach(&["netkit", "a1", "b1"]);
        }
    };
    is_served();

    // Another owner's filter moves weir's egress program to a qdisc.
    lab.n1.sh("tc qdisc add dev pod0 clsact
               tc filter add dev pod0 egress protocol all u32 match u32 0 0 classid 1:1");
    eventually(|| {
        let filters = lab.n1.sh("tc filter show dev pod0");
        anyhow::ensure!(filters.contains("weir_deferred"), filters);
        Ok(())
    });
    is_served();
}
