//! The kernel's connection tracking, which holds the flows that kube-proxy's rules translated.

use std::net::IpAddr;
use std::{fs, io};

use netlink_bindings::conntrack::{IterableConntrackAttrs, IterableTupleAttrs, Nfgenmsg, Request};
use weir_abi::{FlowKey, family, protocol, state};

use crate::netlink::Raw;
use crate::netlink::netfilter::{self, Family};

// From <linux/netfilter/nfnetlink_conntrack.h>.
const SUBSYSTEM: u8 = 1;
const DELETE: u8 = 2;
const GET_STATISTICS: u8 = 5;
/// An entry's original tuple, ID and zone.
const IDENTITY: [u16; 3] = [1, 12, 18];
const FILTER_BY_PROTOCOL: u32 = 1 << 3;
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
    message: IterableConntrackAttrs<'a>,
}

impl<'a> Tracked<'a> {
    fn parse(family: Family, message: IterableConntrackAttrs<'a>) -> Option<Self> {
        let original = tuple(family, message.get_tuple_orig().ok()?)?;
        let status = message.get_status().ok()?;
        let info = message.get_protoinfo().unwrap_or_default();
        let state = match original.protocol {
            protocol::TCP => match info.get_protoinfo_tcp().ok()?.get_tcp_state().ok()? {
                3 => state::ESTABLISHED,
                4..=6 => state::HALF_CLOSED,
                7 | 8 => state::CLOSED,
                _ => state::OPENING,
            },
            protocol::SCTP => match info.get_protoinfo_sctp().ok()?.get_sctp_state().ok()? {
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
        let translated = tuple(family, message.get_tuple_reply().ok()?)?.reversed(0);
        Some(Self { original, translated, state, family, message })
    }

    /// Told by the tuples, since IPVS sets no status bit.
    pub fn has_new_destination(&self) -> bool {
        let destination = |key: &FlowKey| (key.destination, key.destination_port);
        destination(&self.original) != destination(&self.translated)
    }

    /// Prepares to delete this very entry, and not a later one with its tuple.
    pub fn deletion(&self) -> Deletion {
        let request = netfilter::request(SUBSYSTEM, DELETE, self.family);
        Deletion(request.copy(self.message.get_buf(), &IDENTITY))
    }
}

pub struct Deletion(Raw);

impl Deletion {
    pub fn execute(self) -> io::Result<()> {
        match netfilter::open()?.execute(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }
}

fn tuple(family: Family, tuple: IterableTupleAttrs<'_>) -> Option<FlowKey> {
    let (ip, transport) = (tuple.get_tuple_ip().ok()?, tuple.get_tuple_proto().ok()?);
    let [source, destination] = match family {
        Family::V4 => [ip.get_ip_v4_src().ok()?, ip.get_ip_v4_dst().ok()?].map(IpAddr::V4),
        Family::V6 => [ip.get_ip_v6_src().ok()?, ip.get_ip_v6_dst().ok()?].map(IpAddr::V6),
    };
    Some(FlowKey {
        source: source.into(),
        destination: destination.into(),
        source_port: transport.get_proto_src_port().ok()?,
        destination_port: transport.get_proto_dst_port().ok()?,
        protocol: transport.get_proto_num().ok()?,
        family: family::of(source),
        ..FlowKey::default()
    })
}

/// Has the kernel load conntrack's modules, by asking it something.
pub fn load() -> io::Result<()> {
    netfilter::open()?.execute(&netfilter::request(SUBSYSTEM, GET_STATISTICS, Family::V4))
}

/// Shows `visit` the flows of one protocol, or of all three.
pub fn each_flow(protocol: Option<u8>, mut visit: impl FnMut(&Tracked)) -> io::Result<()> {
    // Asking would load conntrack's modules on a node that does without them.
    let count = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count");
    if !count.is_ok_and(|count| count.trim() != "0") {
        return Ok(());
    }
    for family in Family::ALL {
        let header = Nfgenmsg { nfgen_family: family as u8, ..Nfgenmsg::new() };
        let mut dump = Request::new().op_get_dump(&header);
        if let Some(protocol) = protocol {
            dump.encode().nested_tuple_orig().nested_tuple_proto().push_proto_num(protocol);
            dump.encode().nested_filter().push_orig_flags(FILTER_BY_PROTOCOL);
        }
        netfilter::open()?.ask(&dump, |(_, entry)| {
            if let Some(flow) = Tracked::parse(family, entry) {
                visit(&flow);
            }
        })?;
    }
    Ok(())
}
