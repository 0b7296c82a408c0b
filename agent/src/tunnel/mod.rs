//! The agent's part in the tunnel: it gives the programs their keys, and finds out which nodes answer.

mod greeter;
mod keys;
mod peers;

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use tracing::{info, warn};
use weir_abi::names;
use weir_abi::tunnel::{PORT, Peer, Settings};

use self::greeter::Greeter;
use self::peers::{Change, Peers, Standing};
use crate::dataplane::{Dataplane, Map};
use crate::model::{Model, Policy, ServiceKey, family_name, node_id};

/// At once, so that the answers fit the socket's buffer.
const MOST_HELLOS: usize = 64;

pub struct Tunnel {
    key_file: Option<PathBuf>,
    /// Why the file could not be used when it was last read.
    key_fault: Option<String>,
    settings: Settings,
    settings_map: Map<u32, Settings>,
    nodes_map: Map<Peer, u32>,
    services: HashSet<ServiceKey>,
    peers: Peers,
    /// `None` while no Service tunnels.
    greeter: Option<std::io::Result<Greeter>>,
    has_ipv6: bool,
}

impl Tunnel {
    /// If the file cannot be used, the last agent's keys stay.
    pub fn adopt(
        dataplane: &Dataplane,
        key_file: Option<PathBuf>,
        policy: &Policy,
    ) -> Result<Self> {
        let (settings_map, nodes_map): (Map<_, Settings>, Map<Peer, _>) =
            (dataplane.lasting(names::TUNNEL)?, dataplane.lasting(names::NODES)?);
        let answering = nodes_map.entries().map(|entry| entry.map(|(peer, _)| peer));
        let answering = answering.collect::<Result<_, _>>().context("cannot read weir_nodes")?;
        let pinned = settings_map.only().context("cannot read weir_tunnel")?;
        let mut tunnel = Self {
            key_file,
            key_fault: None,
            settings: Settings { node: node_id(&policy.node_name), ..pinned },
            settings_map,
            nodes_map,
            services: HashSet::new(),
            peers: Peers::inherit(answering),
            greeter: None,
            has_ipv6: policy.families[1],
        };
        tunnel.refresh()?;
        Ok(tunnel)
    }

    /// Follows the key file, and tries again what has failed.
    pub fn refresh(&mut self) -> Result<()> {
        match self.key_file.as_deref().map_or(Ok(Vec::new()), keys::read) {
            Ok(keys) => {
                let placed = keys::place(&self.settings, &keys);
                if std::mem::replace(&mut self.settings, placed) != placed {
                    info!(keys = keys.len(), "the tunnel's keys have changed");
                }
                self.key_fault = None;
            }
            Err(error) => {
                let fault = format!("{error:#}");
                // The manifests name a file that is there only if the cluster has the Secret.
                let is_expected =
                    !self.settings.is_on() && self.key_file.as_ref().is_some_and(|it| !it.exists());
                if self.key_fault.replace(fault.clone()).as_ref() != Some(&fault) && !is_expected {
                    warn!("the tunnel's keys stay as they are: {fault}");
                }
            }
        }
        if self.settings_map.only().ok() != Some(self.settings) {
            self.settings_map.put(&0, &self.settings).context("cannot write weir_tunnel")?;
        }
        self.greeter.take_if(|greeter| greeter.is_err());
        self.bind();
        Ok(())
    }

    /// Notes that a Service has come, changed or gone. Returns whether it has begun to tunnel.
    pub fn follow(&mut self, model: &Model, key: &ServiceKey, now: Instant) -> bool {
        let view = model.service(key).filter(|view| view.is_served() && view.balancing().tunnels());
        if view.is_none() && !self.services.remove(key) {
            return false;
        }
        let has_begun = view.is_some() && self.services.insert(key.clone());
        self.peers.set(key, view.map(|view| view.remote_nodes()).unwrap_or_default(), now);
        self.bind();
        self.publish();
        has_begun
    }

    /// Says that every Service has been named to [`Self::follow`].
    pub fn prune(&mut self) {
        for peer in self.peers.take_unclaimed() {
            self.write(peer, false);
        }
    }

    /// Whether a Service's change should wait, so that its first flows find their nodes known.
    pub fn holds(&self, key: &ServiceKey) -> bool {
        self.settings.is_on() && self.peers.is_awaited(key)
    }

    /// Waits for an answer, or until hellos are due, and handles that. Safe to cancel.
    pub async fn advance(&mut self) {
        let Some(greeter) = &self.greeter else { return std::future::pending().await };
        let answer = async {
            let Ok(greeter) = greeter else { return std::future::pending().await };
            greeter.receive(&self.settings).await
        };
        let due = async {
            let Some(due) = self.peers.due() else { return std::future::pending().await };
            if due > Instant::now() {
                tokio::time::sleep_until(due.into()).await;
            }
        };
        let answer = tokio::select! {
            biased;
            answer = answer => answer,
            () = due => None,
        };
        let now = Instant::now();
        if let Some((peer, nonce)) = answer {
            self.peers.answered(peer, nonce, now);
        } else {
            for hello in std::iter::from_fn(|| self.peers.next_hello(now)).take(MOST_HELLOS) {
                if let Ok(greeter) = greeter {
                    greeter.send(hello, &self.settings);
                }
            }
        }
        self.publish();
    }

    /// Why the Services that ask for the tunnel are all masqueraded, if they are.
    pub fn obstacle(&self) -> Option<String> {
        let cause = match (&self.greeter, &self.key_fault) {
            (Some(Err(error)), _) => format!("weir cannot listen on UDP port {PORT}: {error}"),
            _ if self.services.is_empty() || self.settings.is_on() => return None,
            (_, Some(fault)) => format!("there is no key: {fault}"),
            (_, None) => "there is no key; give the agent --tunnel-key-file".into(),
        };
        Some(format!("Services that ask for the tunnel get snat, since {cause}"))
    }

    /// How many nodes answer and how many do not, each counted once for each family.
    pub fn node_counts(&self) -> [usize; 2] {
        [Standing::Answering, Standing::Silent].map(|standing| self.peers.count(standing))
    }

    fn bind(&mut self) {
        if self.services.is_empty() || !self.settings.is_on() {
            self.greeter = None;
        } else {
            self.greeter.get_or_insert_with(|| Greeter::bind(self.has_ipv6));
        }
    }

    fn publish(&mut self) {
        for Change { peer, name, standing } in self.peers.take_changes() {
            self.write(peer, standing == Standing::Answering);
            let (node, family) = (&*name, family_name(peer.family.to_le_bytes()[0]));
            match standing {
                Standing::Answering => info!(node, family, "a node answers in the tunnel"),
                Standing::Silent => warn!(
                    node,
                    family,
                    "a node does not answer in the tunnel, so its endpoints get snat; it needs weir, \
                     the same key, and UDP port {PORT} open"
                ),
                Standing::Unknown => {}
            }
        }
    }

    fn write(&self, peer: Peer, answers: bool) {
        let nodes = &self.nodes_map;
        if let Err(error) =
            if answers { nodes.put(&peer, &1) } else { nodes.delete(&peer).map(drop) }
        {
            warn!("cannot write weir_nodes: {error}");
        }
    }
}
