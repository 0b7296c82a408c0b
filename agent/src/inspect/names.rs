//! Turns the maps' numbers into what people call them.

use std::collections::HashMap;
use std::net::SocketAddr;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use weir_abi::{FlowKey, Service};

use super::Selector;
use crate::dataplane::Maps;
use crate::model::{Protocol, ServiceKey};

/// Each programmed Service's `namespace/name`, by its ID.
#[derive(Default)]
pub struct Names(HashMap<u64, String>);

impl Names {
    pub fn read(maps: &Maps) -> Result<Self> {
        let names = maps.services.entries().map(|entry| entry.map(|(id, it)| (id, full_name(&it))));
        names.collect::<Result<_, _>>().map(Self).context("cannot read weir_services")
    }

    pub fn get(&self, id: u64) -> Option<&str> {
        self.0.get(&id).map(String::as_str)
    }

    /// Also finds a Service that is newer than these names.
    pub fn learn(&mut self, maps: &Maps, id: u64) -> Option<&str> {
        if id != 0 && !self.0.contains_key(&id) {
            self.0.insert(id, full_name(&maps.services.get(&id).ok()??));
        }
        self.get(id)
    }

    pub fn all(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.values().map(String::as_str)
    }

    /// The IDs of the selected Services. A name that selects none is an error.
    pub fn select(&self, selector: &Selector) -> Result<Vec<u64>> {
        let selected = self.0.iter().filter(|(_, name)| selector.matches(name));
        let ids: Vec<_> = selected.map(|(id, _)| *id).collect();
        if ids.is_empty() && selector.name.is_some() {
            let missing = selector.not_found(self.all());
            bail!("{missing} (only programmed Services count here; `weir explain` knows the rest)");
        }
        Ok(ids)
    }
}

pub fn full_name(record: &Service) -> String {
    ServiceKey::of_record(record).as_str().into()
}

pub(super) fn protocol_name(number: u8) -> &'static str {
    match (Protocol::from_number(number), i32::from(number)) {
        (Some(protocol), _) => protocol.name(),
        (None, libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6) => "ICMP",
        (None, _) => "other",
    }
}

/// A packet's two ends.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
pub struct Tuple {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl From<&FlowKey> for Tuple {
    fn from(key: &FlowKey) -> Self {
        Self {
            source: SocketAddr::new(key.source.to_ip(key.family), key.source_port),
            destination: SocketAddr::new(key.destination.to_ip(key.family), key.destination_port),
        }
    }
}
