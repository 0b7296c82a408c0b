//! Whether established flows skip the stack, and what holds that back.

use std::io;

use clap::ValueEnum;
use serde::Serialize;
use weir_abi::{Config, device_role};

use crate::dataplane::Maps;
use crate::host::Snapshot;
use crate::host::plain::Verdict;
use crate::inspect::finding::{Finding, Level};
use crate::node_config::offload::{mode, obstacles};
use crate::units::list;

const NAMED: usize = 5;

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Offload {
    /// `--offload`.
    pub mode: String,
    pub active: bool,
    pub held_back_by: Vec<String>,
    /// Those whose flows take the stack all the same.
    pub shared_devices: Vec<String>,
}

impl Offload {
    /// `host` is `None` outside the node's network namespace.
    pub(super) fn read(
        maps: &Maps,
        config: &Config,
        verdict: &Verdict,
        host: Option<&Snapshot>,
    ) -> io::Result<Self> {
        let mut shared_devices = Vec::new();
        for link in host.into_iter().flat_map(Snapshot::links) {
            let device = maps.devices.get(&link.index)?.unwrap_or_default();
            let is_shared = device.shares_ingress() || device.has_busy_master();
            if is_shared && device.role != device_role::UNHOOKED {
                shared_devices.push(link.name.clone());
            }
        }
        let mode = mode(config).to_possible_value().map(|mode| mode.get_name().to_owned());
        Ok(Self {
            mode: mode.unwrap_or_default(),
            active: config.offloads(),
            held_back_by: obstacles(config, verdict).into_iter().map(String::from).collect(),
            shared_devices,
        })
    }

    pub(super) fn finding(&self) -> Option<Finding> {
        let message = if !self.held_back_by.is_empty() {
            format!("Established flows take the stack: {}.", self.held_back_by.join("; "))
        } else if !self.shared_devices.is_empty() {
            format!(
                "Flows from {} take the stack, since another owner has a program, filter or qdisc \
                 there that the offload would skip.",
                list(&self.shared_devices, NAMED)
            )
        } else {
            return None;
        };
        Some(Level::Note.of("offload", message).remedy("This costs only speed."))
    }
}
