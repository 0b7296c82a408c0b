//! The maps that user space reads and writes, by name and type.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use bytemuck::Pod;
use weir_abi::{
    Address, Affinity, AffinityKey, Backend, BackendKey, Config, Counter, Device, Flow, FlowKey,
    Frontend, FrontendKey, LAYOUT_VERSION, LocalAddress, Member, MemberKey, PortUse, RangeKey,
    Reason, Runtime, Service, SocketKey, SocketPeer, TraceFilter, Traffic, names,
};

use super::map::{Map, PerCpuArray, RawMap};
use super::segments::Segments;
use super::{pins, sys};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

/// [`weir_abi::names`] says what each one holds.
#[derive(Clone, Debug)]
pub struct Maps {
    pub frontends: Map<FrontendKey, Frontend>,
    pub backends: Map<BackendKey, Backend>,
    pub members: Map<MemberKey, Member>,
    pub ranges: Map<RangeKey, u32>,
    pub services: Map<u64, Service>,
    pub ports: Map<u32, PortUse>,
    pub config: Map<u32, Config>,
    /// For reading; [`RuntimeWords`](super::RuntimeWords) writes.
    pub runtime: Map<u32, Runtime>,
    pub devices: Map<u32, Device>,
    pub addresses: Map<Address, LocalAddress>,
    pub flows: Map<FlowKey, Flow>,
    pub pending: Map<FlowKey, Flow>,
    pub hints: RawMap,
    pub affinity: Map<AffinityKey, Affinity>,
    pub sockets: Map<SocketKey, SocketPeer>,
    pub counters: PerCpuArray<u64>,
    pub traffic: PerCpuArray<Traffic>,
    pub trace_filter: Map<u32, TraceFilter>,
    pub trace: RawMap,
}

impl Maps {
    /// Opens the pinned maps without the lock, so an agent may be running or not.
    pub fn open(pin_dir: &Path, access: Access) -> Result<Self> {
        Self::from_source(|name| open(pin_dir, name, access))
    }

    /// Opens one that has no field here, for reading.
    pub(crate) fn open_other<K: Pod, V: Pod>(pin_dir: &Path, name: &str) -> Result<Map<K, V>> {
        Map::of(open(pin_dir, name, Access::ReadOnly)?)
            .with_context(|| format!("{name} is not the map that weir makes"))
    }

    pub(super) fn from_source(source: impl Fn(&str) -> Result<Segments>) -> Result<Self> {
        macro_rules! typed {
            ($handle:ident, $name:ident) => {
                $handle::of(source(names::$name)?)
                    .with_context(|| format!("{} is not the map that weir makes", names::$name))?
            };
        }
        Ok(Self {
            frontends: typed!(Map, FRONTENDS),
            backends: typed!(Map, BACKENDS),
            members: typed!(Map, MEMBERS),
            ranges: typed!(Map, RANGES),
            services: typed!(Map, SERVICES),
            ports: typed!(Map, PORTS),
            config: typed!(Map, CONFIG),
            runtime: typed!(Map, RUNTIME),
            devices: typed!(Map, DEVICES),
            addresses: typed!(Map, ADDRESSES),
            flows: typed!(Map, FLOWS),
            pending: typed!(Map, PENDING),
            hints: source(names::HINTS)?.first,
            affinity: typed!(Map, AFFINITY),
            sockets: typed!(Map, SOCKETS),
            counters: typed!(PerCpuArray, COUNTERS),
            traffic: typed!(PerCpuArray, TRAFFIC),
            trace_filter: typed!(Map, TRACE_FILTER),
            trace: source(names::TRACE)?.first,
        })
    }

    /// The sum over all CPUs.
    pub fn total(&self, reason: Reason) -> io::Result<u64> {
        Ok(self.counters.get(reason as u32)?.into_iter().fold(0, u64::wrapping_add))
    }

    /// The same for a reason of layout 1.
    pub fn counter(&self, counter: Counter) -> io::Result<u64> {
        self.total(counter.into())
    }

    pub fn reasons(&self) -> io::Result<Vec<(Reason, u64)>> {
        Reason::ALL.iter().map(|&reason| Ok((reason, self.total(reason)?))).collect()
    }

    /// The same for the reasons of layout 1.
    pub fn counters(&self) -> io::Result<Vec<(Counter, u64)>> {
        Counter::ALL.iter().map(|&counter| Ok((counter, self.counter(counter)?))).collect()
    }

    /// The sum over all CPUs.
    pub fn traffic_of(&self, slot: u16) -> io::Result<Traffic> {
        Ok(self.traffic.get(slot.into())?.iter().fold(Traffic::default(), |sum, cpu| Traffic {
            packets: sum.packets.wrapping_add(cpu.packets),
            bytes: sum.bytes.wrapping_add(cpu.bytes),
            flows: sum.flows.wrapping_add(cpu.flows),
        }))
    }
}

fn open(pin_dir: &Path, name: &str, access: Access) -> Result<Segments> {
    let path = pins::layout_path(pin_dir, LAYOUT_VERSION).join(name);
    let read_only = access == Access::ReadOnly;
    sys::open_pin(&path, read_only)
        .and_then(RawMap::from_fd)
        .map(|first| Segments::open(first, &path, read_only))
        .map_err(|error| explain(pin_dir, &path, &error))
}

fn explain(pin_dir: &Path, path: &Path, error: &io::Error) -> anyhow::Error {
    let (root, file) = (pin_dir.display(), path.display());
    if error.kind() == io::ErrorKind::PermissionDenied {
        return anyhow!("may not open {file}: run as root, or with CAP_BPF");
    }
    if error.kind() != io::ErrorKind::NotFound {
        return anyhow!("cannot open {file}: {error}");
    }
    let layouts = pins::map_directories(pin_dir).unwrap_or_default();
    if layouts.iter().any(|found| found.version == LAYOUT_VERSION) {
        anyhow!("{file} is missing: restart the agent, which makes it anew")
    } else if let Some(found) = layouts.last() {
        anyhow!(
            "the maps in {root} have layout {}, and this weir reads layout {LAYOUT_VERSION}: use \
             the agent's own binary",
            found.version
        )
    } else {
        anyhow!(
            "weir has pinned nothing in {root}: start `weir run`, or give its --pin-dir; if the node \
             has been drained, kube-proxy serves it"
        )
    }
}
