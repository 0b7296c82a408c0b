//! weir beside real network software. With `WEIR_LAB_PROXY`, kube-proxy passes the same tests.

mod bandwidth;
mod guests;
mod nfs;
mod plugins;
mod routing;

use weir_tests::Lab;

/// Each kind of client reaches each kind of backend, and a backend reaches itself.
fn assert_everything_is_served(lab: &Lab) {
    lab.assert_serves(&[&lab.a1, &lab.b1, &lab.n1]);
    let service = lab.deploy(lab.service().backends(&[&lab.a1, &lab.b1]).with_node_ports());
    lab.probes(&[&lab.a1, &lab.n1], service.internal()).reach(&["a1", "b1"]);
    lab.probes(&[&lab.client, &lab.c2], service.on(&lab.n1)).reach(&["a1", "b1"]);
    let local = lab.service().backends(&[&lab.a1, &lab.b1]).balancer(lab.n1.vip()).local();
    let probes = lab.probes(&[&lab.client], lab.deploy(local).external());
    probes.reach(&["a1"]);
    probes.are_seen_as(lab.client.addresses);
}
