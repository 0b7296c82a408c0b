//! Nodes as people set them up. `WEIR_LAB_PROXY=iptables` checks these expectations against
//! kube-proxy.

mod addresses;
mod policy_routing;
mod routes;
mod sockets;

use weir_tests::{Lab, Probes, Service};

/// Each kind of client of `n1`, to a balancer address, and those inside to the ClusterIP too.
fn everyone(lab: &Lab, service: &Service) -> Probes {
    let mut probes = lab.probes(&lab.clients(), service.external());
    probes.0.extend(lab.probes(&[&lab.c1, &lab.n1], service.internal()));
    probes
}
