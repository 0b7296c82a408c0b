//! The programs' decisions, as they make them.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use aya::maps::{Map, MapData, RingBuf};
use jiff::Timestamp;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::time::{ClockId, clock_gettime};
use serde::Serialize;
use weir_abi::tcp::flags::{ACK, FIN, RST, SYN};
use weir_abi::{Address, LAYOUT_VERSION, Reason, TraceEvent, TraceFilter, hook, protocol, tick};

use super::names::protocol_name;
use super::{Names, Place, Selector, Tuple};
use crate::dataplane::{Access, Maps, RuntimeWords, layout_path, now};
use crate::model::Protocol;

/// How long tracing outlives a reader that was killed.
const LEASE: u32 = 3 * tick::SECOND;
const LONGEST_WAIT: Duration = Duration::from_millis(250);
const BATCH: usize = 1024;

/// Whatever is set must match.
#[derive(Clone, Debug)]
pub struct Filter {
    pub service: Selector,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    pub protocol: Option<Protocol>,
    pub drops_only: bool,
    pub every_packet: bool,
}

#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Event {
    Packet(Box<Decision>),
    /// The programs found the buffer full.
    Lost {
        count: u32,
    },
    /// Tracing lapsed while this process was stopped, or its output was not read.
    Gap,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Decision {
    pub time: Timestamp,
    pub hook: &'static str,
    /// `None` in a socket.
    pub device: Option<String>,
    pub service: Option<String>,
    pub protocol: &'static str,
    pub packet: Tuple,
    /// `None` if it was dropped.
    pub translated: Option<Tuple>,
    /// How it was sent on, or why it was not.
    pub outcome: &'static str,
    pub dropped: bool,
    pub new_flow: bool,
    pub reply: bool,
    /// Of the IP packet; zero in a socket.
    pub length: u32,
}

/// What `weir trace` prints. [`Decision`] is public, so it cannot gain a field.
#[derive(Debug, Serialize)]
pub(crate) struct Record {
    #[serde(flatten)]
    pub event: Event,
    /// Only for a packet.
    #[serde(flatten)]
    pub details: Option<Details>,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Details {
    /// As `SYN,ACK`.
    pub tcp_flags: Option<String>,
}

impl Record {
    pub fn new(event: Event, tcp_flags: Option<String>) -> Self {
        let details = matches!(event, Event::Packet(_)).then_some(Details { tcp_flags });
        Self { event, details }
    }
}

/// Turns tracing off, from any thread.
#[derive(Clone)]
pub struct Switch(RuntimeWords);

impl Switch {
    pub fn off(&self) {
        self.0.trace_until().store(0, SeqCst);
    }
}

/// Tracing is on while [`Tracer::next_batch`] is being called.
pub struct Tracer {
    maps: Maps,
    runtime: RuntimeWords,
    ring: RingBuf<MapData>,
    names: Names,
    devices: HashMap<u32, String>,
    /// On the programs' clock. Earlier events are a killed reader's.
    started: Duration,
    lost: u32,
    _lock: File,
}

impl Tracer {
    pub fn start(pin_dir: &Path, filter: &Filter) -> Result<Self> {
        Self::start_at(pin_dir, filter, None)
    }

    /// What `place` names takes the place of the filter's address and port.
    pub(crate) fn start_at(pin_dir: &Path, filter: &Filter, place: Option<Place>) -> Result<Self> {
        let maps = Maps::open(pin_dir, Access::ReadWrite)?;
        let names = Names::read(&maps)?;
        let mut filter = kernel_filter(filter, &names)?;
        place.inspect(|place| narrow(&mut filter, place));
        let lock = lock(pin_dir)?;
        let ring = MapData::from_fd(maps.trace.as_fd().try_clone_to_owned()?)
            .and_then(|ring| RingBuf::try_from(Map::RingBuf(ring)))
            .context("cannot map weir_trace")?;
        let runtime = RuntimeWords::map(&maps).context("cannot map weir_runtime")?;
        maps.trace_filter.put(&0, &filter).context("cannot write weir_filter")?;
        let (started, lost) = (monotonic()?, runtime.trace_lost().load(SeqCst));
        let devices = HashMap::new();
        let tracer = Self { maps, runtime, ring, names, devices, started, lost, _lock: lock };
        tracer.renew();
        Ok(tracer)
    }

    pub fn switch(&self) -> Switch {
        Switch(self.runtime.clone())
    }

    /// Waits briefly, and returns the events that have come: perhaps none.
    pub fn next_batch(&mut self) -> Result<Vec<Event>> {
        Ok(self.next_records()?.into_iter().map(|record| record.event).collect())
    }

    pub(crate) fn next_records(&mut self) -> Result<Vec<Record>> {
        let mut events = Vec::from_iter((!self.renew()).then(|| Record::new(Event::Gap, None)));
        let mut ring = [PollFd::new(self.maps.trace.as_fd(), PollFlags::POLLIN)];
        match poll(&mut ring, PollTimeout::try_from(LONGEST_WAIT)?) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error).context("cannot wait for events"),
        }
        let boot = Timestamp::now().checked_sub(monotonic()?)?;
        for _ in 0..BATCH {
            let read = |bytes: &[u8]| -> Option<TraceEvent> {
                bytes.get(..size_of::<TraceEvent>()).map(bytemuck::pod_read_unaligned)
            };
            let Some(event) = self.ring.next().map(|bytes| read(&bytes)) else {
                break;
            };
            if let Some(event) = event.filter(|it| Duration::from_nanos(it.time) >= self.started) {
                let packet = Event::Packet(Box::new(self.describe(&event, boot)?));
                events.push(Record::new(packet, tcp_flags(&event)));
            }
        }
        let lost = self.runtime.trace_lost().load(SeqCst);
        let count = lost.wrapping_sub(std::mem::replace(&mut self.lost, lost));
        events.extend((count != 0).then(|| Record::new(Event::Lost { count }, None)));
        Ok(events)
    }

    /// Says whether tracing was still on.
    fn renew(&self) -> bool {
        let now = now();
        let until = self.runtime.trace_until().swap(now.wrapping_add(LEASE).max(1), SeqCst);
        until != 0 && tick::since(until, now) == 0
    }

    fn describe(&mut self, event: &TraceEvent, boot: Timestamp) -> Result<Decision> {
        let outcome = Reason::from_index(event.outcome);
        let dropped = outcome.is_some_and(Reason::is_failure);
        let device = (event.ifindex != 0).then(|| {
            self.devices.entry(event.ifindex).or_insert_with(|| device_name(event.ifindex)).clone()
        });
        Ok(Decision {
            time: boot.checked_add(Duration::from_nanos(event.time))?,
            hook: match event.hook {
                hook::INGRESS => "ingress",
                hook::EGRESS => "egress",
                hook::XDP => "xdp",
                _ => "socket",
            },
            device,
            service: self.names.learn(&self.maps, event.service).map(Into::into),
            protocol: protocol_name(event.packet.protocol),
            packet: (&event.packet).into(),
            translated: (!dropped).then(|| (&event.to.applied_to(&event.packet)).into()),
            outcome: outcome.map_or("unknown", Reason::name),
            dropped,
            new_flow: event.new_flow != 0,
            reply: event.reply != 0,
            length: event.length,
        })
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.switch().off();
    }
}

fn kernel_filter(filter: &Filter, names: &Names) -> Result<TraceFilter> {
    let mut service = 0;
    if !filter.service.is_all() {
        let ids = names.select(&filter.service)?;
        filter.service.one(names.all())?;
        service = ids[0];
    }
    Ok(TraceFilter {
        service,
        address: filter.address.map_or(Address::ANY, Address::from),
        port: filter.port.unwrap_or(0),
        protocol: filter.protocol.map_or(0, Protocol::number),
        failures_only: filter.drops_only.into(),
        new_flows_only: (!filter.every_packet).into(),
        reserved: [0; 3],
    })
}

fn narrow(filter: &mut TraceFilter, place: &Place) {
    if let Some(network) = place.network {
        filter.address = network.network().into();
        filter.ignore_bits(network.max_prefix_len() - network.prefix_len());
    }
    if let Some(port) = place.port {
        filter.port = port;
        if place.network.is_some() {
            filter.join_address_and_port();
        }
    }
}

fn tcp_flags(event: &TraceEvent) -> Option<String> {
    let known = [(SYN, "SYN"), (FIN, "FIN"), (RST, "RST"), (ACK, "ACK")];
    let set = known.iter().filter(|(bit, _)| event.reserved & u32::from(*bit) != 0);
    let names: Vec<_> = set.map(|(_, name)| *name).collect();
    (event.packet.protocol == protocol::TCP && !names.is_empty()).then(|| names.join(","))
}

/// There is one filter and one buffer. The agent's lock is on the directory above this one.
fn lock(pin_dir: &Path) -> Result<File> {
    let path = layout_path(pin_dir, LAYOUT_VERSION);
    let context = || format!("cannot lock {}", path.display());
    let directory = File::open(&path).with_context(context)?;
    match directory.try_lock() {
        Ok(()) => Ok(directory),
        Err(TryLockError::WouldBlock) => {
            bail!("another `weir trace` runs on this node; stop it first")
        }
        Err(TryLockError::Error(error)) => Err(error).with_context(context),
    }
}

fn monotonic() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_MONOTONIC)?.into())
}

fn device_name(index: u32) -> String {
    let name = nix::net::if_::if_indextoname(index).ok().filter(|name| !name.is_empty());
    name.map_or_else(|| format!("if{index}"), |name| name.to_string_lossy().into_owned())
}
