//! The maps that describe the node.

use std::collections::BTreeMap;
use std::io;

use anyhow::{Context, Result};
use weir_abi::{Address, Config, Device, LocalAddress, Prefix, RangeKey, names};

use super::attachments::Attachments;
use super::facts::Facts;
use super::map_cache::MapCache;
use super::prefixes::{self, Prefixes};
use crate::dataplane::Dataplane;
use crate::host::plain::Verdict;
use crate::host::{Class, Role, Snapshot, default_snat_ports, ephemeral_ports, netns_cookie};
use crate::node_config::offload;

/// Each write returns whether it changed anything.
pub struct NodeMaps {
    config: MapCache<u32, Config>,
    devices: MapCache<u32, Device>,
    addresses: MapCache<Address, LocalAddress>,
    prefixes: MapCache<RangeKey, Prefix>,
    netns_cookie: u64,
    snat_ports: std::ops::RangeInclusive<u16>,
}

impl NodeMaps {
    pub fn open(dataplane: &Dataplane) -> Result<Self> {
        let maps = dataplane.maps();
        Ok(Self {
            config: MapCache::new(maps.config.clone())?,
            devices: MapCache::new(maps.devices.clone())?,
            addresses: MapCache::new(maps.addresses.clone())?,
            prefixes: MapCache::new(dataplane.lasting(names::PREFIXES)?)?,
            netns_cookie: netns_cookie()?,
            snat_ports: default_snat_ports(&ephemeral_ports()),
        })
    }

    pub fn audit(&mut self) -> io::Result<u64> {
        Ok(self.config.audit()?
            + self.devices.audit()?
            + self.addresses.audit()?
            + self.prefixes.audit()?)
    }

    pub fn write_config(
        &mut self,
        host: &Snapshot,
        facts: &Facts<'_>,
        verdict: &Verdict,
        given: &Config,
    ) -> Result<bool> {
        let mut config = Config { host_netns: self.netns_cookie, ..*given };
        let families = config.families.iter_mut().zip(facts.node_addresses()).zip([true, false]);
        for ((family, address), ipv4) in families {
            family.node_address = address;
            family.unrouted = host.default_device(ipv4).is_none().into();
            family.set_default_ifindex(host.default_device(ipv4).unwrap_or(0));
            family.set_has_local_prefixes(
                prefixes::local(host).any(|it| it.addr().is_ipv4() == ipv4),
            );
        }
        for (family, grade) in config.families.iter_mut().zip(verdict.grades()) {
            family.set_stack_use(grade);
        }
        config.set_offloads(offload::obstacles(&config, verdict).is_empty());
        if config.snat_port_count == 0 {
            config.snat_first_port = *self.snat_ports.start();
            config.snat_port_count = self.snat_ports.end() - self.snat_ports.start() + 1;
            config.set_snat_spills(true);
        }
        self.config.put(0, config).context("cannot write weir_config")
    }

    pub fn write_addresses(&mut self, local: &BTreeMap<Address, LocalAddress>) -> Result<bool> {
        let mut changed = self.addresses.retain(|address| local.contains_key(address))?;
        // IPVS may hold more addresses than fit, and those matter least.
        for owned in [1, 0] {
            for (address, entry) in local.iter().filter(|(_, entry)| entry.owned == owned) {
                match self.addresses.put(*address, *entry) {
                    Ok(different) => changed |= different,
                    Err(_) if owned == 0 => break,
                    Err(error) => return Err(error).context("cannot write weir_addresses"),
                }
            }
        }
        Ok(changed)
    }

    pub fn write_prefixes(&mut self, wanted: &Prefixes) -> Result<bool> {
        let mut write = || {
            let mut changed = false;
            for (key, prefix) in wanted {
                changed |= self.prefixes.put(*key, *prefix)?;
            }
            io::Result::Ok(self.prefixes.retain(|key| wanted.contains_key(key))? | changed)
        };
        write().context("cannot write weir_prefixes")
    }

    pub fn write_devices(
        &mut self,
        host: &Snapshot,
        facts: &Facts<'_>,
        classes: &BTreeMap<u32, Class>,
        attachments: &Attachments<'_>,
    ) -> Result<bool> {
        let mut changed = false;
        for link in host.links() {
            let class = &classes[&link.index];
            // Until this agent has looked at a device, the last one's finding stands.
            let inherited = self.devices.get(&link.index);
            let target = (attachments.is_xdp_target(link.index))
                .unwrap_or_else(|| inherited.is_some_and(|it| it.xdp_target != 0));
            let mut device = facts.device(link, class, class.xdp && target);
            let shares = attachments.shares_ingress(link.index);
            device
                .set_shares_ingress(shares.or(inherited.map(Device::shares_ingress)) == Some(true));
            let master = host.master_of(link).filter(|_| class.role == Role::PodLink);
            device.set_has_busy_master(master.is_some_and(|master| {
                let busy = attachments.is_busy(master.index);
                busy.or(inherited.map(Device::has_busy_master)) == Some(true)
            }));
            changed |= self.devices.put(link.index, device).context("cannot write weir_devices")?;
        }
        Ok(changed)
    }

    pub fn forget_devices_except(&mut self, classes: &BTreeMap<u32, Class>) -> Result<bool> {
        self.devices
            .retain(|index| classes.contains_key(index))
            .context("cannot write weir_devices")
    }
}
