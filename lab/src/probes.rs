//! The same request from several clients, in both families and every protocol.

use std::time::Duration;

use anyhow::{anyhow, ensure};

use crate::matrix::in_parallel;
use crate::{
    Addresses, Failure, Family, Flow, Host, Lab, Load, Probe, Protocol, Target, eventually, scaled,
};

#[derive(Clone)]
pub struct Probes(pub Vec<Probe>);

impl Lab {
    pub fn probes(&self, clients: &[&Host], target: Target) -> Probes {
        let mut probes = Vec::new();
        for client in clients {
            for &protocol in &self.protocols {
                probes.extend(Family::ALL.map(|family| client.probe(protocol, target.at(family))));
            }
        }
        Probes(probes)
    }

    /// Checks each kind of client against each of these backends, with small and large messages.
    pub fn assert_serves(&self, backends: &[&Host]) {
        for backend in backends {
            let service = self.deploy(self.service().backends(&[backend]).balancer(self.n1.vip()));
            let mut probes = self.probes(&self.clients(), service.external());
            probes.0.extend(self.probes(&[&self.c1], service.internal()));
            probes.get_through(&backend.name);
            probes
                .clone()
                .only(Protocol::Tcp)
                .sizes(200_000, 200_000)
                .are_answered_by(&backend.name);
            probes.only(Protocol::Udp).sizes(4000, 4000).get_through(&backend.name);
        }
    }

    /// The three kinds of client that reach `n1`: from outside, a pod, and the node itself.
    pub fn clients(&self) -> [&Host; 3] {
        [&self.client, &self.c1, &self.n1]
    }
}

impl IntoIterator for Probes {
    type Item = Probe;
    type IntoIter = std::vec::IntoIter<Probe>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl Probes {
    pub fn only(mut self, protocol: Protocol) -> Self {
        self.0.retain(|probe| probe.protocol == protocol);
        self
    }

    pub fn family(mut self, family: Family) -> Self {
        self.0.retain(|probe| probe.family() == family);
        self
    }

    pub fn map(self, change: impl FnMut(Probe) -> Probe) -> Self {
        Self(self.into_iter().map(change).collect())
    }

    pub fn source(self, addresses: Addresses) -> Self {
        self.map(|probe| probe.clone().source(addresses.ip(probe.family())))
    }

    /// Sends from this port of each client's own address.
    pub fn source_port(self, port: u16) -> Self {
        self.map(|probe| probe.clone().bound(probe.host.at(probe.family(), port)))
    }

    pub fn sizes(self, request: usize, answer: usize) -> Self {
        self.map(|probe| probe.sizes(request, answer))
    }

    /// See [`Probe::reaches`].
    #[track_caller]
    pub fn reach(&self, names: &[&str]) {
        for probe in self.all() {
            probe.reaches(names);
        }
    }

    /// See [`Probe::gets_through`].
    #[track_caller]
    pub fn get_through(&self, name: &str) {
        for probe in self.all() {
            probe.gets_through(name);
        }
    }

    /// Makes each request once, and expects the server `name` to answer it.
    #[track_caller]
    pub fn are_answered_by(&self, name: &str) {
        for probe in self.all() {
            assert_eq!(probe.answer().by, name, "{probe}");
        }
    }

    #[track_caller]
    pub fn are_seen_as(&self, source: Addresses) {
        for probe in self.all() {
            probe.is_seen_as(source.ip(probe.family()));
        }
    }

    /// See [`Probe::fails`].
    pub fn fail(&self, expected: Failure) {
        in_parallel(self.all(), |probe| probe.fails(expected));
    }

    pub fn are_unserved(&self) {
        in_parallel(self.all(), Probe::is_unserved);
    }

    #[track_caller]
    pub fn hold(&self) -> Flows {
        let mut flows = Vec::new();
        for probe in self.all() {
            let (flow, answer) = probe.hold();
            flows.push((probe.to_string(), flow, answer.by));
        }
        let flows = Flows(flows);
        // With a second exchange, a UDP flow counts as established and may idle for longer.
        flows.are_intact();
        flows
    }

    pub fn loads(&self) -> Vec<Load> {
        self.all().iter().cloned().map(Probe::load).collect()
    }

    fn all(&self) -> &[Probe] {
        assert!(!self.0.is_empty(), "no probe is left to check anything");
        &self.0
    }
}

/// Open flows, each with its description and the server that first answered it.
pub struct Flows(Vec<(String, Flow, String)>);

impl Flows {
    pub fn and(mut self, others: Self) -> Self {
        self.0.extend(others.0);
        self
    }

    /// Asks once on each flow, and expects its first server to answer.
    #[track_caller]
    pub fn are_intact(&self) {
        for (name, flow, server) in &self.0 {
            assert_eq!(flow.ask().map(|answer| answer.by).as_ref(), Ok(server), "held {name}");
        }
    }

    /// Waits until `server` answers each flow. Datagrams may be lost until then.
    #[track_caller]
    pub fn end_up_at(&self, server: &str) {
        for (name, flow, _) in &self.0 {
            let usual = flow.socket.read_timeout().expect("the socket is open");
            if flow.protocol == Protocol::Udp {
                let brief = Some(scaled(Duration::from_millis(250)));
                flow.socket.set_read_timeout(brief).expect("the socket is open");
            }
            eventually(|| {
                let by = flow.ask().map_err(|how| anyhow!("held {name}: {how}"))?.by;
                ensure!(by == server, "held {name}: {by} answered, not {server}");
                Ok(())
            });
            flow.socket.set_read_timeout(usual).expect("the socket is open");
        }
    }
}
