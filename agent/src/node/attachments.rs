//! Which hooks each device should have, and has.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use tracing::{debug, info, warn};
use weir_abi::names;

use super::grace::{self, Grace};
use super::status::DeviceStatus;
use crate::dataplane::{Attacher, Hook, Placement, Site, Target};
use crate::host::{Class, Link, Role, Snapshot, XdpProbe};

/// What was last done for a device.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
struct Hooked {
    wanted: Vec<Hook>,
    site: Site,
    attached: Vec<Hook>,
    waiting: bool,
    problems: Vec<String>,
    outer_programs: Vec<u32>,
    caveat: Option<String>,
    xdp_target: bool,
    shares_ingress: bool,
}

pub struct Attachments<'a> {
    attacher: Attacher<'a>,
    xdp: XdpProbe,
    /// `None` if no socket is to be hooked.
    cgroup: Option<PathBuf>,
    sockets_attached: bool,
    devices: BTreeMap<u32, Hooked>,
    /// The pod links whose CNI may still be at work.
    new_links: BTreeMap<u32, Grace>,
    /// The devices whose qdiscs or filters have changed since they were last hooked.
    tc_changes: BTreeSet<u32>,
    /// Whether each bridge or switch of a pod link does more with a frame than to pass it on.
    busy_masters: BTreeMap<u32, bool>,
    repairs: u64,
}

/// In the order of attaching: nothing is translated before its replies can be.
fn wanted_hooks(link: &Link, class: &Class) -> Vec<Hook> {
    if class.is_hooked_loopback() {
        return vec![Hook::Egress { ethernet: true }];
    }
    if class.role == Role::Unhooked {
        return Vec::new();
    }
    let ethernet = link.is_ethernet();
    let tc = [Hook::Egress { ethernet }, Hook::Ingress { ethernet }];
    tc.into_iter().chain(class.xdp.then_some(Hook::Xdp)).collect()
}

impl<'a> Attachments<'a> {
    pub fn new(attacher: Attacher<'a>, cgroup: Option<PathBuf>) -> Self {
        Self {
            attacher,
            xdp: XdpProbe::open(),
            cgroup,
            sockets_attached: false,
            devices: BTreeMap::new(),
            new_links: BTreeMap::new(),
            tc_changes: BTreeSet::new(),
            busy_masters: BTreeMap::new(),
            repairs: 0,
        }
    }

    pub fn note_tc_changes(&mut self, devices: BTreeSet<u32>) {
        let matters = |index: &u32| {
            self.devices.get(index).is_some_and(|it| !it.wanted.is_empty())
                || self.busy_masters.contains_key(index)
        };
        self.tc_changes.extend(devices.into_iter().filter(matters));
    }

    /// Whether [`Self::hook_devices`] has work even if no device has changed.
    pub fn is_due(&self) -> bool {
        let now = Instant::now();
        !self.tc_changes.is_empty() || self.new_links.values().any(|grace| grace.is_over(now))
    }

    /// The last heartbeat from before the oldest pod link that is still without hooks.
    pub fn waiting_since(&self) -> Option<u32> {
        let waits = |index| self.devices.get(index).is_some_and(|hooked| hooked.waiting);
        let waiting = self.new_links.iter().filter(|(index, _)| waits(*index));
        waiting.map(|(_, grace)| grace.heartbeat.max(1)).min()
    }

    /// How many hooks were found detached, and put back.
    pub fn repairs(&self) -> u64 {
        self.repairs
    }

    pub fn uses_filters(&self) -> bool {
        self.attacher.uses_filters()
    }

    /// `None` for a device that has not been looked at.
    pub fn is_xdp_target(&self, index: u32) -> Option<bool> {
        self.devices.get(&index).map(|hooked| hooked.xdp_target)
    }

    /// `None` for a device that has not been looked at.
    pub fn shares_ingress(&self, index: u32) -> Option<bool> {
        self.devices.get(&index).map(|hooked| hooked.shares_ingress)
    }

    /// `None` for a device that has not been looked at as a pod link's master.
    pub fn is_busy(&self, index: u32) -> Option<bool> {
        self.busy_masters.get(&index).copied()
    }

    fn look_at_masters<'l>(
        &mut self,
        masters: impl Iterator<Item = &'l Link>,
        may_have_changed: impl Fn(u32) -> bool,
    ) {
        let known = std::mem::take(&mut self.busy_masters);
        for Link { index, kind, .. } in masters {
            let known = known.get(index).copied().filter(|_| !may_have_changed(*index));
            let look = || kind != "bridge" || self.attacher.is_busy(*index).unwrap_or(true);
            self.busy_masters.entry(*index).or_insert_with(|| known.unwrap_or_else(look));
        }
    }

    pub fn hook_devices(
        &mut self,
        host: &Snapshot,
        classes: &BTreeMap<u32, Class>,
        audit: bool,
        heartbeat: u32,
    ) -> Result<()> {
        // Uplinks first, and what loses its hooks last, so that no packet crosses none.
        let mut links: Vec<_> = host.links().collect();
        links.sort_by_key(|link| classes[&link.index].role);
        let (is_first_look, now) = (self.devices.is_empty(), Instant::now());
        let announced = std::mem::take(&mut self.tc_changes);
        for link in links {
            let class = &classes[&link.index];
            let wanted = wanted_hooks(link, class);
            let tc_changed = announced.contains(&link.index);
            let was_hooked = self.devices.get(&link.index).is_some_and(|it| !it.wanted.is_empty());
            if !is_first_look && !was_hooked && class.role == Role::PodLink {
                let quiet =
                    if self.uses_filters() { grace::BEFORE_CLSACT } else { grace::BEFORE_QUEUE };
                self.new_links.insert(link.index, Grace::begin(quiet, now, heartbeat));
            }
            if let Some(grace) = self.new_links.get_mut(&link.index) {
                grace.watch(host, link, tc_changed, now);
                if grace.is_over(now) || class.role != Role::PodLink {
                    self.new_links.remove(&link.index);
                }
            }
            let site = match class.role {
                Role::PodLink if self.new_links.contains_key(&link.index) => Site::NewPodLink,
                Role::PodLink => Site::PodLink,
                _ => Site::Uplink,
            };
            let is_done = |done: &Hooked| done.wanted == wanted && done.site == site;
            if audit || tc_changed || !self.devices.get(&link.index).is_some_and(is_done) {
                self.hook_device(link, class, wanted, site)?;
            }
        }

        let pod_links = host.links().filter(|link| classes[&link.index].role == Role::PodLink);
        let masters = pod_links.filter_map(|link| host.master_of(link));
        self.look_at_masters(masters, |index| audit || announced.contains(&index));

        let mut known: Vec<_> = self.devices.keys().copied().map(Target::Device).collect();
        if audit {
            known = self.attacher.targets()?;
        }
        for target in known {
            if matches!(target, Target::Device(index) if !classes.contains_key(&index)) {
                self.attacher.retain(target, &[])?;
            }
        }
        self.devices.retain(|index, _| classes.contains_key(index));
        self.new_links.retain(|index, _| classes.contains_key(index));
        Ok(())
    }

    fn hook_device(
        &mut self,
        link: &Link,
        class: &Class,
        wanted: Vec<Hook>,
        site: Site,
    ) -> Result<()> {
        let device = link.name.as_str();
        let before = self.devices.get(&link.index).cloned();
        let is_new = before.as_ref().is_none_or(|before| before.wanted != wanted);
        let before = before.unwrap_or_default();
        let mut now = Hooked { wanted, site, ..Hooked::default() };
        for &hook in &now.wanted {
            match self.attacher.place(link.index, hook, site) {
                Ok(Placement::Waiting) => {
                    now.waiting = true;
                    break;
                }
                Ok(Placement::Attached { outcome, caveat }) => {
                    now.caveat = now.caveat.or(caveat);
                    if outcome.changed && before.attached.contains(&hook) {
                        warn!(device, program = hook.program(), "a hook was detached; repaired");
                        self.repairs += 1;
                    }
                    now.attached.push(hook);
                    now.outer_programs.extend(outcome.outer_programs);
                }
                // Its notification is on the way.
                Err(_) if nix::net::if_::if_nametoindex(device) != Ok(link.index) => break,
                Err(error) => {
                    now.problems.push(format!("{error:#}"));
                    now.attached.extend(before.attached.iter().filter(|was| **was == hook));
                    break;
                }
            }
        }
        let ingress = now.attached.iter().find(|hook| matches!(hook, Hook::Ingress { .. }));
        now.shares_ingress = ingress
            .is_some_and(|&it| self.attacher.is_ingress_shared(link.index, it).unwrap_or(true));
        now.xdp_target = now.problems.is_empty()
            && now.attached.contains(&Hook::Xdp)
            && self.xdp.is_target(link.index, device);

        if now.waiting != before.waiting || is_new {
            self.attacher.note_waiting(link.index, now.waiting)?;
        }
        if is_new {
            let programs: Vec<_> = now.wanted.iter().map(|hook| hook.program()).collect();
            self.attacher.retain(Target::Device(link.index), &programs)?;
            let (role, reason) = (class.role.name(), class.reason);
            if class.role == Role::Uplink {
                info!(device, role, xdp = now.attached.contains(&Hook::Xdp), "hooked a device");
            } else {
                debug!(device, role, reason, "classified a device");
            }
        }
        for problem in now.problems.iter().filter(|problem| !before.problems.contains(problem)) {
            warn!(device, "cannot hook a device: {problem}");
        }
        if let Some(caveat) = now.caveat.as_ref().filter(|_| now.caveat != before.caveat) {
            warn!(device, "cannot run after the other egress programs: {caveat}");
        }
        if !now.outer_programs.is_empty() && now.outer_programs != before.outer_programs {
            let programs = &now.outer_programs;
            info!(device, ?programs, "other programs run between weir's and the wire");
        }
        self.devices.insert(link.index, now);
        Ok(())
    }

    /// Detaches the socket programs of an earlier agent, if this one is to have none.
    pub fn unhook_unwanted_sockets(&mut self) -> Result<()> {
        if self.cgroup.is_none() { self.attacher.retain(Target::Cgroup, &[]) } else { Ok(()) }
    }

    pub fn hook_sockets(&mut self) -> Result<()> {
        let Some(cgroup) = &self.cgroup else { return Ok(()) };
        let changed = self.attacher.ensure_sockets(cgroup)?;
        if !std::mem::replace(&mut self.sockets_attached, true) {
            self.attacher.retain(Target::Cgroup, &names::program::SOCKET)?;
            info!(cgroup = %cgroup.display(), "hooked the node's sockets");
        } else if changed {
            warn!("a socket hook was detached; repaired");
            self.repairs += 1;
        }
        Ok(())
    }

    pub fn status(&self, link: &Link, class: &Class) -> DeviceStatus {
        let hooked = self.devices.get(&link.index);
        DeviceStatus {
            index: link.index,
            name: link.name.clone(),
            role: class.role,
            xdp: hooked.is_some_and(|hooked| hooked.attached.contains(&Hook::Xdp)),
            problems: hooked.map(|hooked| hooked.problems.clone()).unwrap_or_default(),
        }
    }
}
