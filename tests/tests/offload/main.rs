//! Established flows skip the stack, and all that the stack would do to them still holds.

mod conntrack;
mod paths;
mod rules;

use anyhow::ensure;
use serde_json::Value;
use weir_abi::Reason;
use weir_tests::{Flow, Lab, Probe, Probes, eventually, stdout_of};

/// Requests in one look at a flow, which are twice as many packets.
const BURST: u64 = 100;

/// How many of a burst's packets skipped `n1`'s stack.
fn offloaded(lab: &Lab, flow: &Flow) -> u64 {
    let before = lab.n1.total(Reason::Offloaded);
    for _ in 0..BURST {
        flow.ask().unwrap();
    }
    lab.n1.total(Reason::Offloaded) - before
}

/// Waits until both directions skip the stack.
#[track_caller]
fn becomes_offloaded(lab: &Lab, flow: &Flow) {
    eventually(|| {
        let count = offloaded(lab, flow);
        ensure!(count > BURST * 3 / 2, "{count} packets to {} were offloaded", flow.peer());
        Ok(())
    });
}

#[track_caller]
fn takes_the_stack(lab: &Lab, flow: &Flow) {
    eventually(|| {
        // The second burst comes when a new flow would have been offloaded.
        let count = offloaded(lab, flow) + offloaded(lab, flow);
        ensure!(count == 0, "{count} packets to {} were offloaded", flow.peer());
        Ok(())
    });
}

#[track_caller]
fn hold_offloaded(lab: &Lab, probe: &Probe) -> Flow {
    let (flow, _) = probe.hold();
    becomes_offloaded(lab, &flow);
    flow
}

/// To a pod on the node: from a pod, and from outside both as it is and masqueraded.
fn to_local_pod(lab: &Lab) -> Probes {
    let service = lab.deploy(lab.service().backends(&[&lab.a1]).balancer(lab.n1.vip()).local());
    let mut probes = lab.probes(&[&lab.c1], service.internal());
    probes.0.extend(lab.probes(&[&lab.client], service.external()));
    let masqueraded = lab.deploy(lab.service().backends(&[&lab.a1]).with_node_ports());
    probes.0.extend(lab.probes(&[&lab.client], masqueraded.on(&lab.n1)));
    probes
}

fn status(lab: &Lab) -> Value {
    let words = ["status", "--sample=0", "-o", "json"];
    serde_json::from_str::<Value>(&stdout_of(&mut lab.n1.weir(&words))).unwrap()["offload"].take()
}
