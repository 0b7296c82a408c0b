//! What the last agent knew. It answers health checks while the programs load and the API server
//! is away, so that a balancer does not take a restart for a dead node.

use std::net::IpAddr;
use std::path::Path;

use weir_abi::Service;

use crate::config::Settings;
use crate::dataplane::{Access, Maps};
use crate::http::Servers;
use crate::node_config::NodeFacts;

pub(super) struct Remembered {
    pub facts: NodeFacts,
    pub eligible: bool,
    /// The host's addresses on which NodePorts answer.
    pub addresses: Vec<IpAddr>,
    /// The Services that have a health-check port, by ID.
    pub checks: Vec<(u64, Service)>,
    ports_released: bool,
}

impl Remembered {
    /// `None` unless the pinned maps are readable and were once in sync.
    pub fn read(pin_dir: &Path) -> Option<Self> {
        let maps = Maps::open(pin_dir, Access::ReadOnly).ok()?;
        let runtime = maps.runtime.only().ok().filter(|runtime| runtime.synced != 0)?;
        let addresses = maps.addresses.entries().map_while(Result::ok);
        let services = maps.services.entries().map_while(Result::ok);
        Some(Self {
            facts: NodeFacts::remembered(&maps.config.only().ok()?),
            eligible: runtime.node_ineligible == 0,
            addresses: addresses
                .filter(|(_, it)| it.node_ports != 0)
                .map(|(ip, _)| ip.into())
                .collect(),
            checks: services.filter(|(_, it)| it.health_check_node_port != 0).collect(),
            ports_released: runtime.ports_released != 0,
        })
    }

    pub fn answer_health_checks(&self, settings: &Settings, http: &Servers) -> anyhow::Result<()> {
        self.checks.iter().for_each(|(id, record)| http.set_service(*id, record));
        http.set_check_addresses(self.facts.check_addresses(settings, &self.addresses));
        http.set_node_eligible(self.eligible);
        http.release_ports(self.ports_released);
        http.open_ports()
    }
}
