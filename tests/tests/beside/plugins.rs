//! The CNI plugins `ptp`, `bridge` and `portmap`.

use weir_tests::Part;
use weir_tests::matrix::on_each_cni;
use weir_tests::parts::plugins::host_port;

use crate::assert_everything_is_served;

#[test]
fn pods_of_ptp_and_bridge_are_served_whenever_they_come() {
    on_each_cni(|builder| {
        let lab = builder.beside(&[Part::Plugins]).start();
        assert_everything_is_served(&lab);
        let late = lab.add_pod(&lab.n1, "late");
        let service = lab.deploy(lab.service().backends(&[&late, &lab.b1]));
        lab.probes(&[&late, &lab.c1], service.internal()).reach(&["late", "b1"]);
    });
}

#[test]
fn host_ports_and_services_work_side_by_side() {
    on_each_cni(|builder| {
        let lab = builder.beside(&[Part::Portmap]).start();
        assert_everything_is_served(&lab);
        let target = lab.n1.addresses.port(host_port(&lab.a1));
        lab.probes(&[&lab.client, &lab.c1, &lab.a1, &lab.n1, &lab.c2], target).get_through("a1");
        lab.probes(&[&lab.client], target).are_seen_as(lab.client.addresses);
    });
}

#[test]
fn a_host_port_may_be_a_services_endpoint() {
    on_each_cni(|builder| {
        let lab = builder.beside(&[Part::Portmap]).start();
        // Only the other node's: after kube-proxy's DNAT, this node's `portmap` rules do not run.
        let mut service = lab.service().backends(&[&lab.n2]).balancer(lab.n1.vip());
        service.slices[0].port = host_port(&lab.b1);
        let service = lab.deploy(service);
        lab.probes(&lab.clients(), service.external()).get_through("b1");
    });
}
