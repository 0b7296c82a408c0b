//! The flow table, one flow at a time.

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, SocketAddr};

use serde::Serialize;
use weir_abi::tunnel::EntryNode;
use weir_abi::{self as abi, FlowKey, Forwarding, flow_kind, side, state, tick};

use super::names::protocol_name;
use super::{Names, Place, Tuple};
use crate::dataplane::{Maps, now};
use crate::model::Protocol;

type Entry = (FlowKey, abi::Flow);

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    /// `None` if the Service is gone, or the flow is foreign.
    pub service: Option<String>,
    pub protocol: &'static str,
    pub client: SocketAddr,
    pub frontend: SocketAddr,
    /// The client as the backend sees it.
    pub source: SocketAddr,
    pub backend: SocketAddr,
    pub state: State,
    /// How it was planned; a flow through the stack may be offloaded since.
    pub path: &'static str,
    /// For a flow that has come out of the tunnel: the node that its latest request reached.
    pub entry_node: Option<IpAddr>,
    /// Whether it has got past its handshake. No flood can evict an open flow that has.
    pub confirmed: bool,
    /// Whether it is another owner's, which weir only keeps apart from its own.
    pub foreign: bool,
    pub age_seconds: u64,
    pub idle_seconds: u64,
    #[serde(skip)]
    pub(crate) entry: Entry,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum State {
    /// No reply yet
    Opening,
    /// The backend has answered, and the client has not gone on
    Replied,
    Established,
    /// One side has finished
    HalfClosed,
    Closed,
    Reset,
}

impl State {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Opening => "opening",
            Self::Replied => "replied",
            Self::Established => "established",
            Self::HalfClosed => "half_closed",
            Self::Closed => "closed",
            Self::Reset => "reset",
        }
    }

    const fn of(number: u8) -> Option<Self> {
        Some(match number {
            state::OPENING => Self::Opening,
            state::REPLIED => Self::Replied,
            state::ESTABLISHED => Self::Established,
            state::HALF_CLOSED => Self::HalfClosed,
            state::CLOSED => Self::Closed,
            state::RESET => Self::Reset,
            _ => return None,
        })
    }
}

/// Whatever is set must match.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub services: Option<HashSet<u64>>,
    /// Any of a flow's four ends.
    pub address: Option<Place>,
    pub client: Option<Place>,
    pub backend: Option<Place>,
    pub protocol: Option<Protocol>,
    pub state: Option<State>,
    pub with_foreign: bool,
    /// The first tick of opening, and the first that is too late.
    pub opened_from: Option<u32>,
    pub opened_before: Option<u32>,
}

impl Filter {
    /// Whether it narrows the flows down at all.
    pub fn is_selection(&self) -> bool {
        self.services.is_some()
            || self.address.or(self.client).or(self.backend).is_some()
            || self.protocol.is_some()
            || self.state.is_some()
    }

    /// What can be told from the request's entry, without another lookup.
    fn admits(&self, (key, flow): &Entry) -> bool {
        let is_before = |tick| tick::since(flow.created, tick) > 0;
        let is_listed =
            flow.kind == flow_kind::SERVICE || flow.kind == flow_kind::FOREIGN && self.with_foreign;
        let (original, translated) = (Tuple::from(key), Tuple::from(&flow.to.applied_to(key)));
        is_listed
            && flow.reply == 0
            && self.services.as_ref().is_none_or(|ids| ids.contains(&flow.service))
            && self.client.is_none_or(|place| place.holds(original.source))
            && self.backend.is_none_or(|place| place.holds(translated.destination))
            && self.protocol.is_none_or(|protocol| protocol.number() == key.protocol)
            && self.state.is_none_or(|state| Some(state) == State::of(flow.state))
            && !self.opened_from.is_some_and(is_before)
            && self.opened_before.is_none_or(is_before)
    }
}

pub struct Flows<'a> {
    pub maps: &'a Maps,
    pub names: &'a Names,
}

impl Flows<'_> {
    /// Streams in flat memory. A flow that the agent moves meanwhile may come twice, but not never.
    pub fn matching(&self, filter: &Filter) -> impl Iterator<Item = io::Result<Flow>> {
        let entries = self.maps.pending.entries().chain(self.maps.flows.entries());
        entries.filter_map(move |entry| {
            entry.and_then(|entry| self.describe(entry, filter)).transpose()
        })
    }

    /// Removes every entry of a flow. Its request goes last, so that its next packet finds the way
    /// clear for a new flow.
    pub fn delete(&self, flow: &Flow) -> io::Result<()> {
        let masquerade = self.masquerade(&flow.entry)?;
        for entry in masquerade.iter().chain([&flow.entry]) {
            let peer = self.peer(entry)?;
            for (key, _) in peer.iter().chain([entry]) {
                self.maps.flows.delete(key)?;
                self.maps.pending.delete(key)?;
            }
        }
        Ok(())
    }

    fn describe(&self, entry: Entry, filter: &Filter) -> io::Result<Option<Flow>> {
        let (key, flow) = &entry;
        let Some(state) = State::of(flow.state).filter(|_| filter.admits(&entry)) else {
            return Ok(None);
        };
        let (last_key, last) = self.masquerade(&entry)?.unwrap_or(entry);
        let Tuple { source: client, destination: frontend } = key.into();
        let Tuple { source, destination: backend } = (&last.to.applied_to(&last_key)).into();
        let source = if flow.forwarding() == Forwarding::IntoTunnel { client } else { source };
        let ends = [client, frontend, source, backend];
        if filter.address.is_some_and(|place| !ends.into_iter().any(|end| place.holds(end))) {
            return Ok(None);
        }
        let reply = self.peer(&entry)?.map(|(_, reply)| reply);
        let replied = reply.map_or(flow.seen, |reply| reply.seen);
        let entry_node = reply.filter(|reply| reply.forwarding() == Forwarding::FromTunnel);
        let entry_node = entry_node.map(|reply| EntryNode::from(reply.next_hop));
        let now = now();
        let seconds_since = |then| tick::to_duration(tick::since(then, now)).as_secs();
        Ok(Some(Flow {
            service: self.names.get(flow.service).map(Into::into),
            protocol: protocol_name(key.protocol),
            client,
            frontend,
            source,
            backend,
            state,
            path: match flow.forwarding() {
                Forwarding::Stack => "stack",
                Forwarding::Hairpin => "hairpin",
                Forwarding::Direct | Forwarding::RedirectToIngress => "direct",
                Forwarding::IntoTunnel if flow.replies_return() => "to-tunnel",
                Forwarding::IntoTunnel => "to-dsr",
                Forwarding::FromTunnel if entry_node.is_some_and(|it| it.returns == 0) => {
                    "from-dsr"
                }
                Forwarding::FromTunnel => "from-tunnel",
            },
            entry_node: entry_node.map(|node| node.address.into()),
            confirmed: flow.is_confirmed(),
            foreign: flow.kind == flow_kind::FOREIGN,
            age_seconds: seconds_since(flow.created),
            idle_seconds: seconds_since(flow.seen).min(seconds_since(replied)),
            entry,
        }))
    }

    fn find(&self, key: FlowKey) -> io::Result<Option<Entry>> {
        let found = self.maps.flows.get(&key)?;
        let found = if found.is_some() { found } else { self.maps.pending.get(&key)? };
        Ok(found.filter(|flow| flow.state != state::MOVED).map(|flow| (key, flow)))
    }

    /// The other direction, unless its key has passed to another flow.
    fn peer(&self, (key, flow): &Entry) -> io::Result<Option<Entry>> {
        let found = self.find(flow.peer_key(key))?;
        Ok(found.filter(|(peer_key, peer)| peer.peer_key(peer_key) == *key))
    }

    /// The entry that gives a flow its source after it has gone through the stack.
    fn masquerade(&self, (key, flow): &Entry) -> io::Result<Option<Entry>> {
        if flow.masquerade == 0 {
            return Ok(None);
        }
        let found = self.find(FlowKey { side: side::EGRESS, ..flow.to.applied_to(key) })?;
        Ok(found.filter(|(_, it)| it.kind == flow_kind::MASQUERADE && it.reply == 0))
    }
}
