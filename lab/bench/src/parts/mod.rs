//! The benchmark's parts, each of which can run alone.

mod algorithms;
mod cluster;
mod connections;
mod growth;
mod hashing;
mod neighbours;
mod packets;
mod programs;

use serde::Serialize;
use weir_lab::{Builder, Lab, Relay};

use super::Run;
use super::contender::Contender;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The node's time for a packet
    Packets,
    /// Connections, round trips and bulk TCP
    Connections,
    /// The XDP program alone
    Programs,
    /// Start-up, changes, memory and API traffic, against a real API server
    Cluster,
    /// Up to 100,000 Services, from manifests
    Growth,
    /// A first packet under each algorithm, with 1,000 backends
    Algorithms,
    /// What a consistent hash costs the agent
    Hashing,
    /// A small change beside heavy work
    Neighbours,
}

impl Part {
    pub fn measure(self, run: &mut Run) {
        match self {
            Self::Packets => packets::measure(run),
            Self::Connections => connections::measure(run),
            Self::Programs => programs::measure(run),
            Self::Cluster => cluster::measure(run),
            Self::Growth => growth::measure(run),
            Self::Algorithms => algorithms::measure(run),
            Self::Hashing => hashing::measure(run),
            Self::Neighbours => neighbours::measure(run),
        }
    }
}

/// A lab that runs no proxy, and holds the API server.
fn control() -> Lab {
    Builder::default().api_server().build()
}

/// A contender's own lab, whose proxy is not started yet.
struct Entrant {
    contender: Contender,
    lab: Lab,
    relay: Relay,
}

impl Entrant {
    fn new(contender: Contender, control: &Lab) -> Self {
        let (lab, relay) = contender.builder().build_beside(control);
        Self { contender, lab, relay }
    }

    /// Starts the proxy, if there is one, and waits until it serves all that was written so far.
    fn start(&self, control: &Lab) {
        if self.contender.proxy().is_some() {
            self.lab.n1.start(&[]);
            let marker = super::fleet::plain(control.service()).backends(&[&control.a1]);
            control.apply(&marker);
            super::fleet::wait_for_backend(&self.lab, &marker, &self.lab.a1);
        }
    }
}
