//! The kernel's connection tracking, which holds the flows that kube-proxy's rules translated.

use std::{fs, io};

use weir_abi::{FlowKey, family, protocol, state};

use crate::netlink::netfilter::{self, Family};
use crate::netlink::{Attributes, Request, flag};

// From <linux/netfilter/nfnetlink_conntrack.h>.
const SUBSYSTEM: u8 = 1;
const GET: u8 = 1;
const DELETE: u8 = 2;
const GET_STATISTICS: u8 = 5;
const TUPLE_ORIGINAL: u16 = 1;
const TUPLE_REPLY: u16 = 2;
const STATUS: u16 = 3;
const TCP_INFO: &[u16] = &[4, 1];
const SCTP_INFO: &[u16] = &[4, 3];
const STATE: u16 = 1;
const ID: u16 = 12;
const ZONE: u16 = 18;
const FILTER: u16 = 25;
const FILTER_ORIGINAL: u16 = 1;
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
const IP: u16 = 1;
const TRANSPORT: u16 = 2;
const PROTOCOL: u16 = 1;
const SOURCE_PORT: u16 = 2;
const DESTINATION_PORT: u16 = 3;
const SEEN_REPLY: u32 = 1 << 1;
const ASSURED: u32 = 1 << 2;

/// A flow of TCP, UDP or SCTP.
pub struct Tracked<'a> {
    /// A request as its client sends it. Neither key has a side.
    pub original: FlowKey,
    /// The same request after netfilter's translations.
    pub translated: FlowKey,
    /// The nearest of [`weir_abi::state`].
    pub state: u8,
    family: Family,
    message: Attributes<'a>,
}

impl<'a> Tracked<'a> {
    fn parse(family: Family, message: Attributes<'a>) -> Option<Self> {
        let original = tuple(family, message.nested(TUPLE_ORIGINAL)?)?;
        let status = u32::from_be_bytes(message.get(STATUS)?);
        let phase = |path| message.within(path)?.get::<u8>(STATE);
        let state = match original.protocol {
            protocol::TCP => match phase(TCP_INFO)? {
                3 => state::ESTABLISHED,
                4..=6 => state::HALF_CLOSED,
                7 | 8 => state::CLOSED,
                _ => state::OPENING,
            },
            protocol::SCTP => match phase(SCTP_INFO)? {
                1 => state::CLOSED,
                2 | 3 => state::OPENING,
                5..=7 => state::HALF_CLOSED,
                _ => state::ESTABLISHED,
            },
            protocol::UDP if status & ASSURED != 0 => state::ESTABLISHED,
            protocol::UDP if status & SEEN_REPLY != 0 => state::REPLIED,
            protocol::UDP => state::OPENING,
            _ => return None,
        };
        let translated = tuple(family, message.nested(TUPLE_REPLY)?)?.reversed(0);
        Some(Self { original, translated, state, family, message })
    }

    /// Told by the tuples, since IPVS sets no status bit.
    pub fn has_new_destination(&self) -> bool {
        let destination = |key: &FlowKey| (key.destination, key.destination_port);
        destination(&self.original) != destination(&self.translated)
    }

    /// Prepares to delete this very entry, and not a later one with its tuple.
    pub fn deletion(&self) -> Deletion {
        let request = netfilter::request(SUBSYSTEM, DELETE, 0, self.family as u8);
        Deletion(request.copy(self.message, &[TUPLE_ORIGINAL, ID, ZONE]))
    }
}

pub struct Deletion(Request);

impl Deletion {
    pub fn execute(self) -> io::Result<()> {
        match netfilter::open()?.execute(self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}

fn tuple(family: Family, tuple: Attributes) -> Option<FlowKey> {
    let (addresses, transport) = (tuple.nested(IP)?, tuple.nested(TRANSPORT)?);
    let (source, destination) = match family {
        Family::V4 => (addresses.address(1)?, addresses.address(2)?),
        Family::V6 => (addresses.address(3)?, addresses.address(4)?),
    };
    Some(FlowKey {
        source: source.into(),
        destination: destination.into(),
        source_port: u16::from_be_bytes(transport.get(SOURCE_PORT)?),
        destination_port: u16::from_be_bytes(transport.get(DESTINATION_PORT)?),
        protocol: transport.get(PROTOCOL)?,
        family: family::of(source),
        ..FlowKey::default()
    })
}

/// Has the kernel load conntrack's modules, by asking it something.
pub fn load() -> io::Result<()> {
    netfilter::open()?.execute(netfilter::request(SUBSYSTEM, GET_STATISTICS, 0, Family::V4 as u8))
}

/// Shows `visit` the flows of one protocol, or of all three.
pub fn each_flow(protocol: Option<u8>, mut visit: impl FnMut(&Tracked)) -> io::Result<()> {
    // Asking would load conntrack's modules on a node that does without them.
    let count = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count");
    if !count.is_ok_and(|count| count.trim() != "0") {
        return Ok(());
    }
    for family in Family::ALL {
        let mut dump = netfilter::request(SUBSYSTEM, GET, flag::DUMP, family as u8);
        if let Some(protocol) = protocol {
            dump = dump
                .nested(TUPLE_ORIGINAL, |it| {
                    it.nested(TRANSPORT, |it| it.value(PROTOCOL, &protocol))
                })
                .nested(FILTER, |it| it.value(FILTER_ORIGINAL, &FILTER_BY_PROTOCOL));
        }
        netfilter::open()?.exchange(dump, |message| {
            if let Some(flow) = Tracked::parse(family, netfilter::attributes(message)) {
                visit(&flow);
            }
        })?;
    }
    Ok(())
}
