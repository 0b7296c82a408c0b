//! Keeps the hooks and the health ports in step with the Node and the host.
//!
//! kube-proxy exits when its Node's addresses or pod networks change. weir follows them.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use tokio::sync::watch;
use tracing::{info, warn};

use super::remembered::Remembered;
use crate::config::{Additions, DetectLocal, Settings};
use crate::dataplane::Dataplane;
use crate::http::Servers;
use crate::model::{Model, Resource};
use crate::node::{ReconcilerThread, Status};
use crate::node_config::NodeFacts;

struct Hooked {
    reconciler: ReconcilerThread,
    status: watch::Receiver<Status>,
}

pub(super) struct Node {
    settings: Settings,
    additions: Additions,
    dataplane: Arc<Dataplane>,
    http: Servers,
    facts: NodeFacts,
    eligible: bool,
    /// Whether programs serve on this node, be they an earlier agent's.
    serving: bool,
    /// `None` until the maps are worth serving from.
    hooked: Option<Hooked>,
    /// The host's addresses on which NodePorts answer, and whether the model has yet to hear.
    addresses: Vec<IpAddr>,
    addresses_changed: bool,
    /// Whether the Node was there at the last look.
    present: Option<bool>,
}

impl Node {
    /// Over maps that were once in sync, it serves at once with what the last agent knew.
    pub fn adopt(
        settings: Settings,
        additions: Additions,
        dataplane: Arc<Dataplane>,
        remembered: Option<&Remembered>,
        http: Servers,
    ) -> anyhow::Result<Self> {
        let mut node = Self {
            settings,
            additions,
            dataplane,
            http,
            facts: remembered.map(|it| it.facts.clone()).unwrap_or_default(),
            eligible: remembered.is_some_and(|it| it.eligible),
            serving: remembered.is_some(),
            hooked: None,
            addresses: remembered.map(|it| it.addresses.clone()).unwrap_or_default(),
            addresses_changed: true,
            present: None,
        };
        if node.dataplane.runtime().synced().load(Relaxed) != 0 {
            info!("serving from the pinned state until the cluster is listed");
            node.hook()?;
        }
        node.publish();
        Ok(node)
    }

    /// Starts serving from maps that match the cluster.
    pub fn serve(&mut self) -> anyhow::Result<()> {
        self.hook()?.reconciler.synced()?;
        self.publish();
        Ok(())
    }

    pub fn follow(&mut self, model: &Model) -> anyhow::Result<()> {
        if !model.is_listed(Resource::Node) {
            return Ok(());
        }
        let (node, from_files) = (model.node(), self.settings.manifests.is_some());
        let newly = self.present.replace(node.is_some()) != Some(node.is_some());
        if newly && node.is_none() && !from_files {
            warn!(node = ?self.settings.node_name, "there is no such Node, so /healthz fails; check --hostname-override");
        }
        self.eligible = node.map_or(from_files, |node| !node.leaving);
        self.dataplane.runtime().node_ineligible().store((!self.eligible).into(), Relaxed);

        let facts = NodeFacts::of(model);
        if newly
            && self.settings.detect_local == DetectLocal::NodeCidr
            && facts.pod_networks.is_empty()
        {
            warn!("the Node has no podCIDR yet; until it does, no client counts as a pod");
        }
        // The pods of a deleted Node run on for a while, with the addresses that it had.
        let keep = node.is_none() && !from_files && self.facts != NodeFacts::default();
        if !keep && facts != self.facts {
            info!(addresses = ?facts.addresses, pod_networks = ?facts.pod_networks, "following the Node");
            self.facts = facts;
            if let Some(hooked) = &self.hooked {
                hooked
                    .reconciler
                    .update(self.facts.host_settings(&self.settings).with(&self.additions))?;
            }
        }
        self.publish();
        Ok(())
    }

    /// Waits for news of the host's devices and addresses. Safe to cancel.
    pub async fn follow_host(&mut self) -> anyhow::Result<()> {
        let Some(hooked) = &mut self.hooked else { return std::future::pending().await };
        hooked.status.changed().await.context("the host's devices are no longer followed")?;
        self.publish();
        Ok(())
    }

    pub fn status(&self) -> Option<watch::Ref<'_, Status>> {
        self.hooked.as_ref().map(|hooked| hooked.status.borrow())
    }

    pub fn take_node_port_addresses(&mut self) -> Option<Vec<IpAddr>> {
        std::mem::take(&mut self.addresses_changed).then(|| self.addresses.clone())
    }

    fn hook(&mut self) -> anyhow::Result<&Hooked> {
        let hooked = if let Some(hooked) = self.hooked.take() {
            hooked
        } else {
            let settings = self.facts.host_settings(&self.settings).with(&self.additions);
            let reconciler = ReconcilerThread::start(self.dataplane.clone(), settings)?;
            Hooked { status: reconciler.watch(), reconciler }
        };
        self.serving = true;
        Ok(self.hooked.insert(hooked))
    }

    fn publish(&mut self) {
        let addresses = self.status().map(|status| status.node_port_addresses.clone());
        if let Some(addresses) = addresses.filter(|it| *it != self.addresses) {
            (self.addresses, self.addresses_changed) = (addresses, true);
        }
        let listening = self.facts.check_addresses(&self.settings, &self.addresses);
        self.http.set_check_addresses(listening);
        // A balancer must send nothing to a node that does not serve yet.
        self.http.set_node_eligible(self.eligible && self.serving);
    }
}
