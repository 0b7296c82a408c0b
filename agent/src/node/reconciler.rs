//! Brings the hooks and the node's maps in line with the node.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tracing::{info, warn};
use weir_abi::StackUse;

use super::attachments::Attachments;
use super::facts::Facts;
use super::maps::NodeMaps;
use super::prefixes;
use super::status::Status;
use crate::config::SocketMode;
use crate::dataplane::{Dataplane, find_cgroup_root, now};
use crate::host::plain::RuleWatch;
use crate::host::{Follower, classify};
use crate::node_config::{NodeSettings, socket_lb_of};

/// In [`Runtime::draining`](weir_abi::Runtime::draining), while a node gets its first hooks. As in
/// a drain, the programs open no flow: its other direction may cross a hook that is not there yet.
const STARTING: u32 = 3;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Depth {
    /// Acts on what netlink has announced.
    Changes,
    /// Works out everything again, and trusts what was done before.
    Everything,
    /// Also checks each hook and each entry in the kernel.
    Audit,
}

pub struct Reconciler<'a> {
    dataplane: &'a Dataplane,
    follower: Follower,
    rules: RuleWatch,
    /// The grades that were last logged.
    grades: [StackUse; 2],
    settings: NodeSettings,
    maps: NodeMaps,
    attachments: Attachments<'a>,
    status: watch::Sender<Status>,
    /// Pins and entries of maps that something else had changed.
    edits: u64,
    /// How deep the next reconcile must go at least.
    owed: Depth,
}

impl<'a> Reconciler<'a> {
    pub fn start(
        dataplane: &'a Dataplane,
        settings: NodeSettings,
        status: watch::Sender<Status>,
    ) -> Result<Self> {
        let cgroup = || settings.cgroup_root.clone().map_or_else(find_cgroup_root, Ok);
        let cgroup =
            (socket_lb_of(&settings.config) != SocketMode::Off).then(cgroup).transpose()?;
        let attacher = dataplane.attacher()?;
        if attacher.targets()?.is_empty() {
            // A drain that is under way stays so.
            let _ = dataplane.runtime().draining().compare_exchange(0, STARTING, SeqCst, SeqCst);
        }
        let mut reconciler = Self {
            dataplane,
            follower: Follower::open().context("cannot listen to netlink")?,
            rules: RuleWatch::open(),
            grades: Default::default(),
            settings,
            maps: NodeMaps::open(dataplane).context("cannot read the node's maps")?,
            attachments: Attachments::new(attacher, cgroup),
            status,
            edits: 0,
            owed: Depth::Everything,
        };
        reconciler.reconcile(Depth::Audit)?;
        reconciler.finish_start()?;
        let policy = &reconciler.settings.devices;
        let classes = classify(reconciler.follower.snapshot(), policy);
        if !policy.xdp.is_empty() && classes.values().all(|class| !class.xdp) {
            warn!("--xdp names no Ethernet uplink; for a bond, name the bond and not its ports");
        }
        Ok(reconciler)
    }

    /// When one is readable, there is news of the node.
    pub fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rules.sockets().chain([self.follower.as_fd()])
    }

    pub fn update(&mut self, settings: NodeSettings) -> Result<()> {
        self.settings = settings;
        self.reconcile(Depth::Everything)
    }

    pub fn take_over(&mut self) -> Result<()> {
        self.beat(now());
        self.dataplane.take_over()?;
        self.reconcile(Depth::Audit)?;
        self.finish_start()
    }

    fn is_starting(&self) -> bool {
        self.dataplane.runtime().draining().load(SeqCst) == STARTING
    }

    /// Lets the programs open flows, also if the agent that began the start has died.
    fn finish_start(&mut self) -> Result<()> {
        if self.dataplane.is_in_charge() && self.is_starting() {
            // Attaching may have taken seconds. With a heartbeat from before it, the socket
            // programs would take the agent for gone, and each namespace for an unhooked pod.
            self.reconcile(Depth::Changes)?;
            let _ =
                self.dataplane.runtime().draining().compare_exchange(STARTING, 0, SeqCst, SeqCst);
        }
        Ok(())
    }

    pub fn reconcile(&mut self, depth: Depth) -> Result<()> {
        let depth = depth.max(self.owed);
        let result = self.try_reconcile(depth);
        self.owed = if result.is_ok() { Depth::Changes } else { depth.max(Depth::Everything) };
        let failure = result.as_ref().err().map(|error| format!("{error:#}"));
        self.status.send_if_modified(|status| {
            let changed = status.failure != failure;
            // Before the first success the caller reports the failure, and gives up.
            if let Some(failure) =
                failure.as_ref().filter(|_| changed && !status.devices.is_empty())
            {
                warn!("cannot follow the node: {failure}");
            }
            status.failure = failure;
            changed
        });
        result
    }

    fn try_reconcile(&mut self, mut depth: Depth) -> Result<()> {
        let regraded = self.rules.catch_up();
        let started = now();
        let changes = self.follower.catch_up().context("cannot read the node's devices")?;
        self.attachments.note_tc_changes(self.follower.take_tc_changes());
        if changes.paths {
            self.dataplane.runtime().bump_generation();
        }
        if changes.filters && self.attachments.uses_filters() {
            depth = Depth::Audit;
        }
        if depth == Depth::Audit {
            let edits = self.dataplane.restore_pins()?
                + self.maps.audit().context("cannot read the node's maps")?;
            if edits > 0 {
                warn!(edits, "something else edited or unpinned the node's maps; repairing");
                self.edits += edits;
            }
        }
        if changes.snapshot || regraded || self.attachments.is_due() || depth > Depth::Changes {
            self.apply(depth == Depth::Audit, started)?;
        }
        if self.dataplane.is_in_charge() {
            self.beat(started);
        }
        Ok(())
    }

    /// Tells the socket programs that every pod link that existed at `time` is hooked, or waits.
    fn beat(&self, time: u32) {
        self.dataplane.runtime().heartbeat().store(time, SeqCst);
    }

    fn apply(&mut self, audit: bool, started: u32) -> Result<()> {
        let host = self.follower.snapshot();
        let classes = classify(host, &self.settings.devices);
        let facts = Facts::new(host, &self.settings.node_ips);
        let local = facts.local_addresses(&self.settings.node_port_networks);

        let verdict = self.rules.verdict(host);
        let grades = verdict.grades();
        if std::mem::replace(&mut self.grades, grades) != grades {
            let reasons: Vec<_> = verdict.reasons.iter().map(|reason| &reason.text).collect();
            let [ipv4, ipv6] = grades;
            info!(?ipv4, ?ipv6, ?reasons, "the node's need for the kernel's stack has changed");
        }

        if audit {
            // Before the configuration, which attached socket programs would misread.
            self.attachments.unhook_unwanted_sockets()?;
        }
        // A program must find its device's entry, so the maps come before the hooks.
        let networks = &self.settings.node_port_networks;
        let mut changed = self.maps.write_prefixes(&prefixes::wanted(
            host,
            &facts,
            networks,
            &verdict.selectors,
        ))?;
        changed |= self.maps.write_config(host, &facts, &verdict, &self.settings.config)?;
        changed |= self.maps.write_addresses(&local)?;
        changed |= self.maps.write_devices(host, &facts, &classes, &self.attachments)?;
        if changed {
            self.dataplane.runtime().bump_generation();
        }
        if self.dataplane.is_in_charge() {
            if audit && self.is_starting() {
                // They go first, to learn which network namespaces are older than the heartbeat.
                self.attachments.hook_sockets()?;
            }
            let runtime = self.dataplane.runtime();
            self.attachments.hook_devices(
                host,
                &classes,
                audit,
                runtime.heartbeat().load(SeqCst),
            )?;
            runtime.waiting_since().store(self.attachments.waiting_since().unwrap_or(0), SeqCst);
            if audit {
                self.beat(started);
                self.attachments.hook_sockets()?;
            }
            if self.maps.write_devices(host, &facts, &classes, &self.attachments)? {
                self.dataplane.runtime().bump_generation();
            }
        }
        self.maps.forget_devices_except(&classes)?;

        let devices = host.links().map(|link| self.attachments.status(link, &classes[&link.index]));
        let answering = local.iter().filter(|(_, entry)| entry.node_ports != 0);
        let status = Status {
            devices: devices.collect(),
            repairs: self.attachments.repairs() + self.edits,
            node_port_addresses: answering.map(|(address, _)| IpAddr::from(*address)).collect(),
            failure: None,
        };
        self.status.send_if_modified(|known| std::mem::replace(known, status) != *known);
        Ok(())
    }
}
