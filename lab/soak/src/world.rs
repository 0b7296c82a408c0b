//! The cluster that is soaked.

use fastrand::Rng;
use weir_lab::addresses::CLIENT_RANGES;
use weir_lab::{Builder, Cni, Endpoint, Host, Lab, Probe, Service};

/// The load keeps a table of this size over 1% full. An emptier one is collected less often.
const FLOWS: u32 = 8192;
pub const PENDING_FLOWS: u32 = 2048;

pub struct World {
    pub lab: Lab,
    /// The Services under load. Their endpoints keep changing, but never run out.
    cluster_policy: Service,
    local_policy: Service,
    /// Services without load, that come and go.
    passing: Vec<Service>,
    /// A detached hook or a deleted entry costs packets until it is repaired, so these faults hit
    /// a pod and a Service of their own on each node.
    pub victims: [Host; 2],
    pub victim_service: Service,
}

impl World {
    pub fn builder(cni: Cni) -> Builder {
        Builder::default().cni(cni).xdp().flags(&[
            &format!("--max-flows={FLOWS}"),
            &format!("--max-pending-flows={PENDING_FLOWS}"),
            // Short periods give many audits and expiries in one run.
            "--iptables-sync-period=2s",
            "--conntrack-udp-timeout=15s",
            "--conntrack-udp-timeout-stream=15s",
        ])
    }

    pub fn new(cni: Cni) -> Self {
        let lab = Self::builder(cni).api_server().build();
        let victims = lab.nodes().map(|node| lab.add_pod(node, &format!("v{}", node.number)));
        lab.start_proxies();
        let balancer = |backends: &[&Host]| lab.service().backends(backends).balancer(lab.n1.vip());
        Self {
            cluster_policy: lab.deploy(balancer(&[&lab.a1, &lab.b1])),
            local_policy: lab.deploy(balancer(&[&lab.a1, &lab.b1]).local().affinity(5)),
            victim_service: lab.deploy(balancer(&victims.each_ref())),
            passing: Vec::new(),
            victims,
            lab,
        }
    }

    pub fn probes(&self) -> Vec<Probe> {
        let (lab, service) = (&self.lab, &self.cluster_policy);
        let groups = [
            lab.probes(&[&lab.client], service.external()),
            lab.probes(&[&lab.client], service.on(&lab.n2)),
            lab.probes(&[&lab.client], self.local_policy.external()),
            lab.probes(&[&lab.c1, &lab.n1, &lab.c2], service.internal()),
        ];
        groups.into_iter().flatten().collect()
    }

    /// Changes the endpoints of the Services under load.
    pub fn roll(&mut self, rng: &mut Rng) {
        let lab = &self.lab;
        for service in [&mut self.cluster_policy, &mut self.local_policy] {
            let mut endpoints = [&lab.a1, &lab.a2, &lab.b1, &lab.b2].map(Host::endpoint).to_vec();
            // One that is ready stays on the first node, for the policy Local.
            let mut chosen = vec![endpoints.remove(rng.usize(..2))];
            chosen.extend(endpoints.into_iter().filter_map(|endpoint| any_state(rng, endpoint)));
            service.slices[0].endpoints = chosen;
            lab.apply(service);
        }
    }

    /// Makes a Service that uses every map, and deletes an old one.
    pub fn replace_a_service(&mut self, rng: &mut Rng) {
        let lab = &self.lab;
        let range = format!("198.18.{}.0/24", rng.u8(..));
        let mut service = lab
            .service()
            .endpoints(lab.pods().into_iter().filter_map(|pod| any_state(rng, pod.endpoint())))
            .balancer(lab.n2.vip())
            .local()
            .affinity(5)
            .with("loadBalancerSourceRanges", vec![CLIENT_RANGES[0], CLIENT_RANGES[1], &range]);
        // The lab's own numbers would come round to those of the lasting Services.
        service.ports.iter_mut().for_each(|port| port.node_port = 0);
        service = service.with("healthCheckNodePort", serde_json::Value::Null);
        lab.apply(&service);
        self.passing.push(service);
        if self.passing.len() > 8 {
            lab.delete(&self.passing.swap_remove(rng.usize(..8)));
        }
    }

    /// Leaves only the Services that were there at the start.
    pub fn calm(&mut self) {
        self.passing.drain(..).for_each(|service| self.lab.delete(&service));
        self.lab.settle();
    }
}

fn any_state(rng: &mut Rng, endpoint: Endpoint) -> Option<Endpoint> {
    match rng.u8(..5) {
        0 => None,
        1 => Some(endpoint.unready()),
        2 => Some(endpoint.terminating()),
        _ => Some(endpoint),
    }
}
