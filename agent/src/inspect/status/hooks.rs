//! Which programs are attached where, and which should be.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use weir_abi::device_role;
use weir_abi::names::program;

use crate::config::SocketMode;
use crate::dataplane::{Maps, Mechanism, PinnedHook, Target, pinned_hooks};
use crate::host::{DevicePolicy, Role, Snapshot, classify};
use crate::node_config::socket_lb_of;

#[derive(Debug, Serialize)]
pub struct Hooks {
    pub sockets: Sockets,
    pub devices: Vec<Device>,
}

#[derive(Debug, Serialize)]
pub struct Sockets {
    pub attached: usize,
    pub expected: usize,
}

#[derive(Debug, Serialize)]
pub struct Device {
    pub name: String,
    pub index: u32,
    pub role: &'static str,
    /// Whether an agent has seen it. If not, its role is a guess.
    pub known: bool,
    /// `tcx` or `clsact`; `None` without tc hooks.
    pub attachment: Option<&'static str>,
    pub attached: Vec<&'static str>,
    pub missing: Vec<&'static str>,
}

impl Device {
    pub fn is_pod_link(&self) -> bool {
        self.role == Role::PodLink.name()
    }

    pub fn is_unhooked(&self) -> bool {
        self.role == Role::Unhooked.name()
    }
}

impl Hooks {
    /// Covers the devices that were in `earlier` and still exist: the agent has had time for those.
    pub(super) fn read(pin_dir: &Path, maps: &Maps, earlier: &Snapshot) -> Result<Self> {
        let mut pinned = BTreeMap::<_, Vec<_>>::new();
        for hook in pinned_hooks(pin_dir)? {
            pinned.entry(hook.target).or_default().push(hook);
        }
        let on = |target| pinned.get(&target).map_or(&[][..], Vec::as_slice);
        let roles: BTreeMap<_, _> =
            maps.devices.entries().collect::<Result<_, _>>().context("cannot read weir_devices")?;
        let host = Snapshot::read().context("cannot read the node's devices")?;
        let guesses = classify(&host, &DevicePolicy::default());

        let devices = host.links().filter(|link| earlier.link(link.index).is_some()).map(|link| {
            let entry = roles.get(&link.index);
            let role = entry.map_or(guesses[&link.index].role, |entry| match entry.role {
                device_role::UPLINK => Role::Uplink,
                device_role::POD_LINK => Role::PodLink,
                _ => Role::Unhooked,
            });
            let hooks = on(Target::Device(link.index));
            // Where the egress hook defers its work, it takes two programs.
            let is_whole = |at: &&str| hooks.iter().all(|it| it.attached || place(it) != *at);
            let attached: Vec<_> = hooks.iter().map(place).filter(is_whole).collect();
            let tc = ["ingress", "egress"].into_iter().filter(|_| role != Role::Unhooked);
            let wanted = tc.chain(hooks.iter().map(place).filter(|place| *place == "xdp"));
            let (attached, missing) = wanted.partition(|place| attached.contains(place));
            let attachment = hooks.iter().rfind(|hook| place(hook) != "xdp");
            Device {
                name: link.name.clone(),
                index: link.index,
                role: role.name(),
                known: entry.is_some(),
                attachment: attachment
                    .map(|hook| if hook.mechanism == Mechanism::Link { "tcx" } else { "clsact" }),
                attached,
                missing,
            }
        });
        let attached = on(Target::Cgroup).iter().filter(|hook| hook.attached).count();
        let off = socket_lb_of(&maps.config.only()?) == SocketMode::Off;
        let sockets = Sockets { attached, expected: if off { 0 } else { program::SOCKET.len() } };
        Ok(Self { sockets, devices: devices.collect() })
    }
}

fn place(hook: &PinnedHook) -> &'static str {
    match hook.program.as_str() {
        program::INGRESS | program::INGRESS_L3 => "ingress",
        program::EGRESS | program::EGRESS_L3 | program::DEFERRED => "egress",
        program::XDP => "xdp",
        _ => "other",
    }
}
