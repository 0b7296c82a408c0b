//! Outside clients keep their address on any node, and their connections when an address moves.

mod changes;
mod clients;
mod guard;
mod hashing;
mod moves;
mod operator;
mod sizes;

use weir_tests::{Flows, Host, Lab, Load, Probes, Service, tunnel};

const MODES: [&str; 2] = ["tunnel", "dsr"];

/// At a balancer address that the router sends to `n1`. It is not applied yet.
fn service(lab: &Lab, mode: &str, backends: &[&Host]) -> Service {
    lab.service().backends(backends).balancer(lab.n1.vip()).annotated("external-traffic", mode)
}

/// For a Service with an endpoint on `n2`. On a busy machine, a first hello may be answered late.
fn deploy(lab: &Lab, service: Service) -> Service {
    let service = lab.deploy(service);
    tunnel::wait_for_peer(&lab.n1, true);
    service
}

fn from_outside(lab: &Lab, service: &Service) -> Probes {
    lab.probes(&[&lab.client], service.external())
}

/// So many flows of each family and protocol.
fn hold_many(probes: &Probes, count: usize) -> Flows {
    Probes((0..count).flat_map(|_| probes.clone()).collect()).hold()
}

/// Makes each request once.
#[track_caller]
fn assert_client_is_seen(probes: &Probes, backend: &str) {
    for probe in &probes.0 {
        let answer = probe.answer();
        let client = probe.host.address(probe.family());
        assert_eq!((&*answer.by, answer.peer.ip()), (backend, client), "{probe}");
    }
}

fn advance(loads: &[Load]) {
    for load in loads {
        load.advance(20);
    }
}

/// Returns how many servers answered each.
fn finish(loads: Vec<Load>) -> Vec<usize> {
    loads.into_iter().map(|load| load.finish().servers().len()).collect()
}
