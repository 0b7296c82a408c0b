//! Failover, algorithms, weights and port ranges.

mod algorithms;
mod ejection;
mod gone;
mod ranges;
mod retries;
mod weights;

use std::collections::BTreeMap;

use weir_tests::{Host, Lab, Probe, Probes, Service, stdout_of, tunnel};

const MODES: [&str; 3] = ["snat", "tunnel", "dsr"];

/// At a balancer address that the router sends to `n1`. It is not applied yet.
fn service(lab: &Lab, backends: &[&Host]) -> Service {
    lab.service().backends(backends).balancer(lab.n1.vip())
}

/// For a Service with an endpoint on `n2`.
fn deploy_in(lab: &Lab, mode: &str, service: Service) -> Service {
    let service = lab.deploy(service.annotated("external-traffic", mode));
    if mode != "snat" {
        tunnel::wait_for_peer(&lab.n1, true);
    }
    service
}

/// From outside; and under `snat`, from a pod and the node too, whom the mode does not concern.
fn clients(lab: &Lab, mode: &str, service: &Service) -> Probes {
    let mut probes = lab.probes(&[&lab.client], service.external());
    if mode == "snat" {
        probes.0.extend(lab.probes(&[&lab.c1, &lab.n1], service.internal()));
    }
    probes
}

/// Who answers `count` new flows, each of which must succeed.
#[track_caller]
fn tally(probe: &Probe, count: usize) -> BTreeMap<String, usize> {
    let mut tally = BTreeMap::new();
    for _ in 0..count {
        *tally.entry(probe.answer().by).or_default() += 1;
    }
    tally
}

fn counts<const N: usize>(counts: [(&str, usize); N]) -> BTreeMap<String, usize> {
    counts.into_iter().map(|(name, count)| (name.to_owned(), count)).collect()
}

/// A host's firewall rule, for as long as this lives.
struct Rule<'a>(&'a Host);

impl<'a> Rule<'a> {
    fn on(host: &'a Host, hook: &str, rule: &str) -> Self {
        host.nft(&format!(
            "table inet test {{ chain test {{ type filter hook {hook} priority 0; {rule}; }}; }}"
        ));
        Self(host)
    }

    fn silence(host: &'a Host) -> Self {
        Self::on(host, "input", "meta l4proto { tcp, udp } drop")
    }
}

impl Drop for Rule<'_> {
    fn drop(&mut self) {
        self.0.nft("delete table inet test");
    }
}

/// The output of one of weir's commands on `n1`, in one line.
fn say(lab: &Lab, arguments: &[&str]) -> String {
    stdout_of(&mut lab.n1.weir(arguments)).split_whitespace().collect::<Vec<_>>().join(" ")
}
