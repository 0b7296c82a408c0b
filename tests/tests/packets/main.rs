//! Packets that are hard to translate, and the neighbours with whom weir shares a node.

mod changes;
mod collisions;
mod devices;
mod firewall;
mod floods;
mod fragments;
mod headers;
mod icmp;
mod neighbours;
mod other_programs;
mod shared_hooks;
mod socket_lb;
mod split_buffers;
mod sys;

use weir_tests::{Host, Lab, Probes, craft};

/// Runs `test` on each path through `n1`: every kind of client, to a backend on the same node, on
/// the other, and in each node's own network; and an outsider whose address is kept.
fn on_every_path(lab: &Lab, test: impl Fn(Probes, &Host)) {
    for backend in [&lab.a1, &lab.b1, &lab.n1, &lab.n2] {
        let service = lab.deploy(lab.service().backends(&[backend]).balancer(lab.n1.vip()));
        test(lab.probes(&lab.clients(), service.external()), backend);
        test(lab.probes(&[&lab.c1, &lab.n1], service.internal()), backend);
    }
    let service = lab.deploy(lab.service().backends(&[&lab.a1]).with_node_ports().local());
    test(lab.probes(&[&lab.client, &lab.a1], service.on(&lab.n1)), &lab.a1);
}
