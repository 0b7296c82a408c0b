//! Keeps a [`Snapshot`] up to date from the kernel's notifications.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use netlink_bindings::tc::Tcmsg;
use netlink_bindings::traits::NetlinkRequest;

use super::snapshot::{PolicyRule, Snapshot};
use super::wire::{self, NeighbourKey};
use crate::netlink::{Message, Socket, errno, flag};

const RTM_NEWNEXTHOP: u16 = 104;
const RTM_DELNEXTHOP: u16 = 105;
const RTNLGRP_NEXTHOP: u32 = 32;
const GROUPS: [u32; 10] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_NEIGH,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV6_RULE,
    RTNLGRP_NEXTHOP,
];
/// Costs memory only while notifications wait in it.
const QUEUE: usize = 2 << 20;
/// How many datagrams are read before their changes are acted on.
const BATCH: usize = 4096;
/// How often a dump is tried while changes keep disturbing it.
const DUMP_ATTEMPTS: usize = 20;

/// What a batch of notifications calls for.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Changes {
    /// The snapshot is different.
    pub snapshot: bool,
    /// A next hop that a flow remembers may be wrong now.
    pub paths: bool,
    /// A tc filter or qdisc was removed, perhaps weir's.
    pub filters: bool,
}

impl Changes {
    const ALL: Self = Self { snapshot: true, paths: true, filters: true };

    fn note(&mut self, changed: bool) {
        self.snapshot |= changed;
        self.paths |= changed;
    }
}

#[derive(Default)]
struct State {
    snapshot: Snapshot,
    neighbours: HashMap<NeighbourKey, [u8; 6]>,
    /// The devices in routes of several next hops, which die and revive without a word.
    multipath: HashSet<u32>,
    /// The kernel may have dropped routes without a word.
    routes_in_doubt: bool,
    /// The devices whose qdiscs or filters have changed.
    tc_changes: BTreeSet<u32>,
    /// Routing rules may be alike in all that is kept of them, so a change has them read again.
    rules_changed: bool,
}

impl State {
    fn apply(&mut self, message: Message<'_>, changes: &mut Changes) -> Option<()> {
        let snapshot = &mut self.snapshot;
        match message.kind {
            libc::RTM_NEWLINK => {
                let link = wire::link(message)?;
                let toggled = snapshot.link(link.index).is_some_and(|known| known.up != link.up);
                self.routes_in_doubt |= toggled && self.multipath.contains(&link.index);
                changes.note(snapshot.set_link(link));
            }
            libc::RTM_DELLINK => {
                let index = wire::link(message)?.index;
                snapshot.remove_link(index);
                self.routes_in_doubt |= self.multipath.remove(&index);
                self.neighbours.retain(|(device, _), _| *device != index);
                changes.note(true);
            }
            libc::RTM_NEWADDR => {
                let (index, address) = wire::address(message)?;
                let is_new = snapshot.set_address(index, address);
                self.routes_in_doubt |= is_new && self.multipath.contains(&index);
                changes.note(is_new);
            }
            libc::RTM_DELADDR => {
                let (index, address) = wire::address(message)?;
                snapshot.remove_address(index, address.network);
                // IPv4 routes go with their source address, and with their device's last one.
                self.routes_in_doubt |=
                    address.ip().is_ipv4() && snapshot.link(index).is_some_and(|link| link.up);
                changes.note(true);
            }
            libc::RTM_NEWROUTE => {
                let (route, hops) = wire::route(message)?;
                if message.flags & flag::REPLACE != 0 {
                    snapshot.displace_route(&route);
                }
                if hops.len() > 1 {
                    self.multipath.extend(hops.iter().map(|hop| hop.index));
                }
                for hop in hops.iter().filter(|hop| !hop.dead) {
                    if hop.index != 0 {
                        snapshot.add_route(route, hop.index, hop.gateway);
                    }
                    if hop.opaque {
                        snapshot.add_opaque_route(route, hop.index);
                    }
                }
                changes.note(true);
            }
            libc::RTM_DELROUTE => {
                let (route, hops) = wire::route(message)?;
                for hop in hops {
                    snapshot.remove_route(&route, hop.index);
                    if hop.opaque {
                        snapshot.remove_opaque_route(&route, hop.index);
                    }
                    // The device may have a second default route, through another gateway.
                    self.routes_in_doubt |= hop.gateway && route.prefix_length == 0;
                }
                changes.note(true);
            }
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                let (key, address) = wire::neighbour(message)?;
                let address = address.filter(|_| message.kind == libc::RTM_NEWNEIGH);
                let before = match address {
                    Some(address) => self.neighbours.insert(key, address),
                    None => self.neighbours.remove(&key),
                };
                changes.paths |= before.is_some() && before != address;
            }
            libc::RTM_NEWRULE | libc::RTM_DELRULE => {
                (self.rules_changed, changes.paths) = (true, true);
            }
            RTM_NEWNEXTHOP => changes.paths = true,
            RTM_DELNEXTHOP => (self.routes_in_doubt, changes.paths) = (true, true),
            libc::RTM_NEWQDISC
            | libc::RTM_NEWTFILTER
            | libc::RTM_DELQDISC
            | libc::RTM_DELTFILTER => {
                changes.filters |=
                    matches!(message.kind, libc::RTM_DELQDISC | libc::RTM_DELTFILTER);
                let header = Tcmsg::new_from_slice(message.payload.get(..Tcmsg::len())?)?;
                self.tc_changes.insert(header.ifindex.cast_unsigned());
            }
            _ => {}
        }
        Some(())
    }

    /// Returns whether the dump was undisturbed.
    fn dump(&mut self, socket: &mut Socket, request: &impl NetlinkRequest) -> io::Result<bool> {
        socket.exchange(request, |message| {
            self.apply(message, &mut Changes::default());
        })
    }

    /// Returns whether the snapshot has changed.
    fn read_rules(&mut self, socket: &mut Socket) -> io::Result<bool> {
        let mut rules = Vec::<PolicyRule>::new();
        let dumped = socket.exchange(&wire::dump_rules(), |message| {
            let kind = |rule: &PolicyRule| (rule.family, rule.selector);
            let is_new = |new: &PolicyRule| rules.iter().all(|known| kind(known) != kind(new));
            let rule = wire::policy_rule(message).filter(is_new);
            rules.extend(rule);
        });
        match dumped {
            // A kernel may be built without routing rules.
            Err(error) if errno(&error) != Some(libc::EOPNOTSUPP) => return Err(error),
            _ => self.rules_changed = false,
        }
        Ok(self.snapshot.set_policy_rules(rules))
    }

    fn read(socket: &mut Socket) -> io::Result<(Self, bool)> {
        let (mut state, mut whole) = (Self::default(), false);
        for _ in 0..DUMP_ATTEMPTS {
            state = Self::default();
            whole = state.dump(socket, &wire::dump_links())?
                && state.dump(socket, &wire::dump_addresses())?;
            if whole {
                break;
            }
        }
        // Routes and neighbours never stand still on a busy node; their notifications catch up.
        state.dump(socket, &wire::dump_routes())?;
        state.dump(socket, &wire::dump_neighbours())?;
        state.read_rules(socket)?;
        Ok((state, whole))
    }
}

impl Snapshot {
    /// Reads the calling thread's network namespace.
    pub fn read() -> io::Result<Self> {
        Ok(State::read(&mut Socket::open(libc::NETLINK_ROUTE)?)?.0.snapshot)
    }
}

pub struct Follower {
    events: Socket,
    requests: Socket,
    state: State,
    /// Notifications were lost, so the snapshot must be read afresh.
    behind: bool,
}

impl AsFd for Follower {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl Follower {
    /// The first [`Self::catch_up`] fills the snapshot.
    pub fn open() -> io::Result<Self> {
        let events = Socket::open(libc::NETLINK_ROUTE)?;
        events.subscribe(&GROUPS, QUEUE)?;
        let requests = Socket::open(libc::NETLINK_ROUTE)?;
        Ok(Self { events, requests, state: State::default(), behind: true })
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.state.snapshot
    }

    /// The devices whose qdiscs or filters have changed since the last call.
    pub(crate) fn take_tc_changes(&mut self) -> BTreeSet<u32> {
        std::mem::take(&mut self.state.tc_changes)
    }

    /// Applies the notifications that are waiting, without blocking.
    pub fn catch_up(&mut self) -> io::Result<Changes> {
        let mut changes = Changes::default();
        // Once behind, the whole queue is older than the dump to come, and must go.
        let mut datagrams = 0;
        while self.behind || datagrams < BATCH {
            datagrams += 1;
            let read = self.events.notifications(|message| {
                if !self.behind {
                    self.state.apply(message, &mut changes);
                }
            });
            match read {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => self.behind = true,
                Err(error) => return Err(error),
            }
        }
        if self.behind {
            let (state, whole) = State::read(&mut self.requests)?;
            // A disturbed dump may lack a device, whose hooks would then be removed.
            if !whole {
                return Err(io::Error::other("the devices changed during every dump"));
            }
            (self.state, self.behind) = (state, false);
            return Ok(Changes::ALL);
        }
        if self.state.rules_changed {
            changes.note(self.state.read_rules(&mut self.requests)?);
        }
        if std::mem::take(&mut self.state.routes_in_doubt) {
            self.state.snapshot.clear_routes();
            self.state.multipath.clear();
            let dumped = self.state.dump(&mut self.requests, &wire::dump_routes());
            self.behind = dumped.is_err();
            dumped?;
            changes.note(true);
        }
        Ok(changes)
    }
}
