//! Translation in `connect` and `sendmsg`: for the node, and for pods when they are asked for or nobody
//! is there to hook their links.

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::LruHashMap, macros::btf_map};
use bytemuck::must_cast;
use weir_abi::{
    Address, FlowKey, Reason, Rewrite, Runtime, family, frontend_kind, hook,
    policy::{Client, TrafficPolicy},
    protocol, tick,
};

use crate::{
    conntrack::socket::{self, Translation, flag},
    context::SocketCall,
    lb::{self, Selection},
    maps::{self, CONFIG, Lookup, Only, RUNTIME},
    packet,
    report::{self, Decision},
    sys,
};

const AGENT_ABSENT: u32 = 2 * tick::SECOND;

/// The tick at which each network namespace was first seen, by its cookie.
#[btf_map(name = "weir_netns")]
static NETNS: LruHashMap<u64, u32, 16384> = LruHashMap::new();

/// With a network namespace's cookie, the key that shows that it has asked for a ClusterIP.
const KNOWS_CLUSTER: u64 = 1 << 63;

/// Who makes a call to a frontend.
#[derive(Clone, Copy)]
struct Caller {
    client: Client,
    /// Of [`flag`].
    flags: u8,
    /// Whether its packets would reach a tc hook if they were left as they are.
    reaches_tc: bool,
}

/// What becomes of a call to a frontend.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    /// tc may serve it.
    Unchanged,
    /// It gets a peer that brings its packets to tc.
    StandIn,
    SameBackend,
    NewBackend,
    Refused(Reason),
}

/// Returns false to refuse the call, which is a `sendmsg` if `SENDS`, and otherwise a `connect`.
#[inline(always)]
pub fn translate<const FAMILY: u8, const SENDS: bool>(call: SocketCall<FAMILY>) -> bool {
    let protocol = call.protocol();
    // A connected IPv6 socket passes its IPv4 peer through the `sendmsg` hook each time.
    if protocol != protocol::TCP.into() && protocol != protocol::UDP.into()
        || SENDS && call.socket().is_connected() && is_sending_to_backend(call)
    {
        return true;
    }
    let mut tuple = FlowKey::default();
    (tuple.destination, tuple.destination_port) = call.peer();
    tuple.family = if tuple.destination.is_ipv4() { family::IPV4 } else { family::IPV6 };
    tuple.protocol = protocol as u8;
    let mut selection = Selection::default();

    let netns = call.netns();
    let caller = if netns == CONFIG.only().host_netns {
        find_for_node::<FAMILY, SENDS>(call, &mut tuple, &mut selection)
    } else {
        find_for_pod(netns, &mut tuple, &mut selection)
    };
    let choice =
        caller.map_or(Choice::Unchanged, |caller| choose(call, caller, &tuple, &mut selection));
    let flags = caller.map_or(0, |caller| caller.flags);
    match choice {
        Choice::Unchanged => {
            if let Some(last) = Translation::of(call.socket()) {
                socket::forget(last, call.cookie(), &tuple);
            }
            return true;
        }
        Choice::StandIn => {}
        Choice::SameBackend => count(&mut tuple, &selection, Reason::Socket, false, flags),
        Choice::NewBackend => count(&mut tuple, &selection, Reason::Socket, true, flags),
        Choice::Refused(reason) => {
            count(&mut tuple, &selection, reason, false, flags);
            report::count_drop(selection.frontend.service, reason, &tuple);
            return false;
        }
    }
    let Selection { frontend, backend } = &selection;
    socket::remember(call.socket(), &tuple, backend, flags);
    if tuple.protocol == protocol::UDP {
        socket::remember_datagrams(call.cookie(), &tuple, backend, frontend.service_port);
    }
    call.set_peer(backend.address, backend.port);
    true
}

#[inline(always)]
fn is_sending_to_backend<const FAMILY: u8>(call: SocketCall<FAMILY>) -> bool {
    Translation::of(call.socket()).is_some_and(|last| {
        let (address, port) = call.peer();
        last.leads_to(address, port)
    })
}

/// Fills in the backend.
#[inline(always)]
fn choose<const FAMILY: u8>(
    call: SocketCall<FAMILY>,
    caller: Caller,
    tuple: &FlowKey,
    selection: &mut Selection,
) -> Choice {
    let (udp, serving) = (tuple.protocol == protocol::UDP, RUNTIME.only().draining == 0);
    if caller.flags & flag::STAND_IN != 0 {
        // Only loopback can be reached from there. This address keeps frontends apart.
        let [_, b, c, d] = tuple.destination.words()[3].to_ne_bytes();
        selection.backend.address = Address::from_ipv4_word(u32::from_ne_bytes([127, b, c, d]));
        selection.backend.port = tuple.destination_port;
        return if serving { Choice::StandIn } else { Choice::Unchanged };
    }
    if udp && let Some(last) = socket::backend_of(call.cookie(), tuple) {
        if last.port == 0 {
            return Choice::Unchanged;
        }
        let Selection { frontend, backend } = selection;
        (backend.address, backend.port) = (last.address, last.port);
        if lb::still_serves(frontend, &backend.address, backend.port) {
            return Choice::SameBackend;
        }
    }
    if !serving {
        return Choice::Unchanged;
    }
    match lb::select(tuple, caller.client, selection) {
        // tc tells the two flows apart by their source ports.
        Ok(())
            if udp
                && caller.reaches_tc
                && socket::is_ambiguous(call.cookie(), tuple, &selection.backend) =>
        {
            socket::leave_to_tc(call.cookie(), tuple);
            Choice::Unchanged
        }
        Ok(()) => Choice::NewBackend,
        // A socket cannot be made to time out, but tc can drop its packets.
        Err(Reason::NoLocalEndpoints | Reason::SourceRange) if caller.reaches_tc => {
            Choice::Unchanged
        }
        // A datagram is refused by an ICMP error, and its socket must work once there is a backend.
        Err(Reason::NoEndpoints) if udp && caller.reaches_tc => Choice::Unchanged,
        Err(reason) => Choice::Refused(reason),
    }
}

/// Fills in the frontend and the tuple's source.
#[inline(always)]
fn find_for_node<const FAMILY: u8, const SENDS: bool>(
    call: SocketCall<FAMILY>,
    tuple: &mut FlowKey,
    selection: &mut Selection,
) -> Option<Caller> {
    if !lb::frontend::find(tuple, &mut selection.frontend) {
        return None;
    }
    let (family, settings) = (tuple.family, maps::family_config(tuple.family));
    let local = lb::frontend::means_loopback(&tuple.destination, family)
        || maps::local_address(&tuple.destination, family).is_some();
    let chosen = if SENDS { call.message_source() } else { None };
    let mut flags = 0;
    if let Some(bound) = chosen.or_else(|| call.socket().bound_address(family)) {
        (tuple.source, flags) = (bound, flag::BOUND);
    } else {
        tuple.source = if local { tuple.destination } else { settings.node_address };
    }
    if flags != 0 && packet::is_loopback(&tuple.source, family) {
        // No route leads from there to a backend, so tc must take the packets off loopback.
        (!local && family == family::IPV4).then_some(())?;
        flags |= flag::STAND_IN;
    }
    if TrafficPolicy::of(&selection.frontend).masquerades(Client::Node, CONFIG.only(), family) {
        flags |= flag::MASQUERADE;
    }
    Some(Caller { client: Client::Node, flags, reaches_tc: local || settings.unrouted == 0 })
}

/// A pod's address is not known before it sends, so its network namespace stands in as the source,
/// and tc judges source ranges.
#[inline(always)]
fn find_for_pod(netns: u64, tuple: &mut FlowKey, selection: &mut Selection) -> Option<Caller> {
    let (on_request, frontend) = (CONFIG.only().pod_sockets != 0, &mut selection.frontend);
    let first_seen = if on_request { 0 } else { first_seen(netns) };
    let served = (on_request || may_be_unhooked(first_seen))
        && !lb::frontend::means_loopback(&tuple.destination, tuple.family)
        && lb::frontend::find(tuple, frontend)
        && frontend.source_ranges == 0
        && (on_request || knows_cluster(netns, frontend.kind) && is_unhooked(first_seen));
    if !served {
        return None;
    }
    tuple.source = must_cast([0, netns]);
    let client = lb::client::of_pod_socket(tuple.family);
    Some(Caller { client, flags: flag::POD, reaches_tc: true })
}

/// Not every new network namespace is a pod with a route to the backends. One that has asked for a
/// ClusterIP, as a pod's resolver does, is taken for one.
#[inline(never)]
fn knows_cluster(netns: u64, kind: u8) -> bool {
    let key = netns | KNOWS_CLUSTER;
    if kind == frontend_kind::CLUSTER_IP {
        let _ = NETNS.insert(key, 0, BPF_NOEXIST.into());
        return true;
    }
    NETNS.find(&key).is_some()
}

#[inline(always)]
fn count(tuple: &mut FlowKey, selection: &Selection, outcome: Reason, new_flow: bool, flags: u8) {
    report::count(outcome);
    if new_flow {
        report::count_flow(selection.frontend.traffic_slot);
    }
    if flags & flag::POD != 0 {
        // Its network namespace has stood in as the source until now.
        let ipv4 = tuple.family == family::IPV4;
        tuple.source = if ipv4 { Address::from_ipv4_word(0) } else { Address::ANY };
    }
    if report::is_tracing() {
        trace(tuple, selection, outcome, new_flow);
    }
}

#[inline(never)]
fn trace(tuple: &FlowKey, selection: &Selection, outcome: Reason, new_flow: bool) {
    let Selection { frontend, backend } = selection;
    let to = Rewrite {
        source: tuple.source,
        destination: backend.address,
        destination_port: backend.port,
        ..Rewrite::default()
    };
    let decision = Decision {
        service: frontend.service,
        ifindex: 0,
        length: 0,
        hook: hook::SOCKET,
        outcome,
        new_flow,
        reply: false,
        tcp_flags: 0,
    };
    report::trace(tuple, &to, &decision);
}

#[inline(never)]
fn first_seen(netns: u64) -> u32 {
    NETNS.find(&netns).copied().unwrap_or_else(|| {
        let now = sys::now();
        let _ = NETNS.insert(netns, now, BPF_NOEXIST.into());
        now
    })
}

/// Whether the agent has yet to say that this pod's link is hooked.
#[inline(always)]
fn may_be_unhooked(first_seen: u32) -> bool {
    tick::since(first_seen, RUNTIME.only().heartbeat) == 0 || waits(first_seen)
}

/// Whether this pod appeared while the agent was away, or so lately that its link still waits.
#[inline(always)]
fn is_unhooked(first_seen: u32) -> bool {
    tick::since(RUNTIME.only().heartbeat, sys::now()) >= AGENT_ABSENT || waits(first_seen)
}

#[inline(always)]
fn waits(first_seen: u32) -> bool {
    let since = RUNTIME.only().reserved[Runtime::WAITING_SINCE];
    since != 0 && tick::since(first_seen, since) == 0
}
