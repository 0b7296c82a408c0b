//! The kernel's connection tracking, which holds the flows that kube-proxy's rules translated.

use std::net::IpAddr;
use std::{fs, io};

use netlink_bindings::conntrack::{
    IterableConntrackAttrs, IterableTupleAttrs, NfCtTcpFlagsMask, Nfgenmsg, PushConntrackAttrs,
    Request,
};
use weir_abi::{FlowKey, family, protocol, state};

use crate::netlink::netfilter::{self, Family};
use crate::netlink::{Raw, Socket};

// From <linux/netfilter/nfnetlink_conntrack.h>.
const SUBSYSTEM: u8 = 1;
const UPDATE: u8 = 0;
const DELETE: u8 = 2;
const GET_STATISTICS: u8 = 5;
const TUPLE: u16 = 1;
const PROTOCOL_INFO: u16 = 4;
/// An entry's original tuple, ID and zone.
const IDENTITY: [u16; 3] = [TUPLE, 12, 18];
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

/// Asking over netlink would load conntrack's modules on a node that does without them.
pub(super) fn is_in_use() -> bool {
    let count = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_count");
    count.is_ok_and(|count| count.trim() != "0")
}

/// Has conntrack accept this connection's segments outside the window that it knows, and an RST
/// whatever acknowledgement it saw last. An entry that it makes later, in mid-stream, is so already.
pub(super) fn be_liberal(socket: &mut Socket, tuple: &FlowKey) -> io::Result<()> {
    // From <linux/netfilter/nf_conntrack_tcp.h>.
    const BE_LIBERAL: u8 = 0x08;
    const MAXACK_SET: u8 = 0x20;
    let flags = || NfCtTcpFlagsMask { flags: BE_LIBERAL, mask: BE_LIBERAL | MAXACK_SET };
    let ends = [tuple.source, tuple.destination].map(|address| address.to_ip(tuple.family));
    let mut attributes = Vec::new();
    let ip = PushConntrackAttrs::new(&mut attributes).nested_tuple_orig().nested_tuple_ip();
    let ip = match ends {
        [IpAddr::V4(from), IpAddr::V4(to)] => ip.push_ip_v4_src(from).push_ip_v4_dst(to),
        [IpAddr::V6(from), IpAddr::V6(to)] => ip.push_ip_v6_src(from).push_ip_v6_dst(to),
        _ => return Err(io::ErrorKind::InvalidInput.into()),
    };
    (ip.end_nested().nested_tuple_proto().push_proto_num(tuple.protocol))
        .push_proto_src_port(tuple.source_port)
        .push_proto_dst_port(tuple.destination_port);
    (PushConntrackAttrs::new(&mut attributes).nested_protoinfo().nested_protoinfo_tcp())
        .push_tcp_flags_original(flags())
        .push_tcp_flags_reply(flags());
    let request = netfilter::request(SUBSYSTEM, UPDATE, Family::of(ends[0]));
    match socket.execute(&request.copy(&attributes, &[TUPLE, PROTOCOL_INFO])) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Shows `visit` the flows of one protocol, or of all three.
pub fn each_flow(protocol: Option<u8>, mut visit: impl FnMut(&Tracked)) -> io::Result<()> {
    if !is_in_use() {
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
