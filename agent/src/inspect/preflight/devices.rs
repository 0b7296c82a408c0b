//! What weir would make of the node's devices, and who else is on their hooks.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use wildmatch::WildMatch;

use crate::config::{Settings, SocketMode};
use crate::dataplane::Survey;
use crate::host::{DevicePolicy, Link, Role, Snapshot, XdpFeatures, XdpProbe, classify};
use crate::inspect::{Finding, Level};
use crate::units::{list, plural};

const MOST_NAMED: usize = 5;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    pub index: u32,
    /// As `ip link` names it; `None` for hardware.
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub role: &'static str,
    pub reason: &'static str,
    /// Whether its driver can redirect from XDP; `None` if the kernel does not tell.
    pub native_xdp: Option<bool>,
    /// Whether `--xdp` selects it.
    pub xdp_selected: bool,
}

impl Device {
    pub fn is_uplink(&self) -> bool {
        self.role == Role::Uplink.name()
    }

    pub fn is_pod_link(&self) -> bool {
        self.role == Role::PodLink.name()
    }
}

pub(super) fn read(host: &Snapshot, settings: &Settings) -> Vec<Device> {
    let given = settings.devices.clone();
    let policy = DevicePolicy {
        xdp: given.xdp,
        exclude: given.exclude,
        uplinks: given.uplinks,
        pod_links: given.pod_links,
        ..DevicePolicy::default()
    };
    let (classes, mut xdp) = (classify(host, &policy), XdpProbe::open());
    let device = |link: &Link| Device {
        name: link.name.clone(),
        index: link.index,
        kind: Some(link.kind.clone()).filter(|kind| !kind.is_empty()),
        role: classes[&link.index].role.name(),
        reason: classes[&link.index].reason,
        native_xdp: xdp.features(link.index).map(XdpFeatures::redirects),
        xdp_selected: classes[&link.index].xdp,
    };
    host.links().map(device).collect()
}

/// The names of some devices, or `None` if there are none.
fn named<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Option<String> {
    let mut names = devices.into_iter().map(|device| &device.name).peekable();
    names.peek().is_some().then(|| list(names, MOST_NAMED))
}

pub(super) fn links(host: &Snapshot, devices: &[Device], settings: &Settings) -> [Finding; 2] {
    let uplinks = match named(devices.iter().filter(|device| device.is_uplink())) {
        Some(names) => Level::Ok.of("uplinks", format!("Other machines are reached over {names}.")),
        None => Level::Warning
            .of("uplinks", "No device seems to lead to other machines.")
            .remedy("Name one with --uplinks; `-o wide` gives the reason for each device's role."),
    };
    let mut kinds = BTreeMap::<_, usize>::new();
    for link in devices.iter().filter(|it| it.is_pod_link()).filter_map(|it| host.link(it.index)) {
        *kinds.entry((&link.kind, host.master_of(link).map(|it| &it.name))).or_default() += 1;
    }
    let describe = |((kind, bridge), count): ((&String, Option<&String>), usize)| match bridge {
        Some(bridge) => {
            format!("{} on the bridge {bridge}", plural(count, &format!("{kind} link")))
        }
        None => plural(count, &format!("routed {kind} link")),
    };
    let pod_links = if !kinds.is_empty() {
        let kinds: Vec<_> = kinds.into_iter().map(describe).collect();
        Level::Ok.of("pod_links", format!("Pods are on {}.", kinds.join(" and ")))
    } else if settings.socket_mode() == SocketMode::All {
        Level::Ok.of("pod_links", "There is no pod link, and pods are served in their sockets.")
    } else {
        Level::Note.of("pod_links", "There is no pod link yet.").remedy(
            "If the CNI makes none on the node (ipvlan, macvlan, SR-IOV), give --socket-lb=all.",
        )
    };
    [uplinks, pod_links]
}

pub(super) fn xdp(devices: &[Device], settings: &Settings) -> Vec<Finding> {
    let uplinks = |wanted: fn(&Device) -> bool| {
        named(devices.iter().filter(|device| device.is_uplink() && wanted(device)))
    };
    let mut findings = vec![if let Some(names) = uplinks(|it| it.native_xdp == Some(true)) {
        Level::Ok.of("xdp", format!("Native XDP is possible on {names}; --xdp turns it on."))
    } else if uplinks(|it| it.native_xdp.is_none()).is_some() {
        Level::Unknown
            .of("xdp", "Before Linux 6.3 the kernel does not tell which drivers have XDP.")
    } else {
        Level::Ok.of("xdp", "No uplink has native XDP, and weir does not need it.")
    }];
    if let Some(names) = uplinks(|it| it.xdp_selected && it.native_xdp == Some(false)) {
        let message = format!("--xdp selects {names}, whose driver cannot redirect from XDP.");
        findings.push(Level::Warning.of("xdp", message).remedy("Leave it out; tc serves it."));
    }
    for pattern in &settings.devices.xdp {
        let glob = WildMatch::new(pattern);
        if !devices.iter().any(|device| device.xdp_selected && glob.matches(&device.name)) {
            let message = format!("--xdp={pattern} selects no Ethernet uplink.");
            findings.push(Level::Warning.of("xdp", message).remedy("Check the device's name."));
        }
    }
    findings
}

pub(super) fn other_programs(
    host: &Snapshot,
    devices: &[Device],
    cgroup: Option<&Path>,
    settings: &Settings,
) -> Vec<Finding> {
    match survey(host, devices, cgroup, settings) {
        Ok(findings) if findings.is_empty() => {
            vec![Level::Ok.of("hooks", "No other program is on weir's hooks.")]
        }
        Ok(findings) => findings,
        Err(error) => {
            vec![Level::Unknown.of("hooks", format!("Cannot list other programs: {error:#}."))]
        }
    }
}

fn survey(
    host: &Snapshot,
    devices: &[Device],
    cgroup: Option<&Path>,
    settings: &Settings,
) -> Result<Vec<Finding>> {
    let mut survey = Survey::open(&settings.pin_dir)?;
    let hooked = || devices.iter().filter(|device| device.is_uplink() || device.is_pod_link());
    let mut findings = Vec::new();

    let blocked = survey.blocked_devices()?;
    // A pod link's egress can be served on its root qdisc.
    if let Some(names) =
        named(hooked().filter(|device| device.is_uplink() && blocked.contains(&device.index)))
    {
        let message = format!("An `ingress` qdisc on {names} leaves no room for weir's hooks.");
        let remedy = "Have its owner use clsact, or run Linux 6.6 or later.";
        findings.push(Level::Error.of("hooks", message).remedy(remedy));
    }
    let mut shared = Vec::new();
    for device in hooked() {
        shared.extend((survey.at_tc(device.index)? > 0).then_some(device));
    }
    if let Some(names) = named(shared) {
        let message = format!(
            "Other tc programs are on {names}. weir runs before them on ingress and after them on \
             a pod link's egress, but they miss what it forwards directly."
        );
        findings.push(Level::Note.of("hooks", message));
    }
    let has_other_xdp = |device: &&Device| {
        host.link(device.index)
            .and_then(|link| link.xdp_program)
            .is_some_and(|id| !survey.is_own(id))
    };
    let (selected, rest): (Vec<_>, Vec<_>) =
        hooked().filter(has_other_xdp).partition(|device| device.xdp_selected);
    if let Some(names) = named(selected) {
        let message = format!("Another XDP program is on {names}, and weir never replaces one.");
        findings.push(Level::Warning.of("hooks", message).remedy("Leave it out of --xdp."));
    }
    if let Some(names) = named(rest) {
        let message = format!("Another XDP program on {names} sees packets before weir does.");
        findings.push(Level::Note.of("hooks", message));
    }
    if cgroup.map_or(Ok(0), |cgroup| survey.at_connect(cgroup))? > 0 {
        let message = "Other programs run when the node's sockets connect.";
        let remedy =
            "If they translate Services, as a CNI's kube-proxy replacement does, turn that off.";
        findings.push(Level::Warning.of("hooks", message).remedy(remedy));
    }
    Ok(findings)
}
