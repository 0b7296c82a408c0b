//! Translation in `connect` and `sendmsg`: the node's TCP, its UDP where no device would see it, and
//! pods when they are asked for or nobody is there to hook their links.

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::LruHashMap, macros::btf_map};
use bytemuck::must_cast;
use weir_abi::{Address, Counter, FlowKey, Rewrite, family, hook, policy::Client, protocol, tick};

use crate::{
    conntrack::socket::{self, Translation},
    context::SocketCall,
    lb::{self, Selection},
    maps::{ADDRESSES, CONFIG, Lookup, Only, RUNTIME},
    report::{self, Decision},
    sys,
};

const AGENT_ABSENT: u32 = 2 * tick::SECOND;

/// The tick at which each network namespace was first seen, by its cookie.
#[btf_map(name = "weir_netns")]
static NETNS: LruHashMap<u64, u32, 16384> = LruHashMap::new();

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Connect,
    Send,
}

/// Who makes a call to a frontend.
#[derive(Clone, Copy)]
struct Caller {
    client: Client,
    /// Whether its packets would leave through a device if they were left as they are.
    reaches_tc: bool,
}

/// Returns false to refuse the call.
#[inline(always)]
pub fn translate<const FAMILY: u8>(call: SocketCall<FAMILY>, kind: Kind) -> bool {
    let protocol = call.protocol();
    if protocol != protocol::TCP && protocol != protocol::UDP {
        return true;
    }
    let mut tuple = FlowKey::default();
    (tuple.destination, tuple.destination_port) = call.peer();
    tuple.family = if tuple.destination.is_ipv4() { family::IPV4 } else { family::IPV6 };
    tuple.protocol = protocol;
    let mut selection = Selection::default();

    let Some((outcome, new_flow)) = decide(call, &mut tuple, &mut selection) else {
        // A connected IPv6 socket passes its IPv4 peer through the `sendmsg` hook each time.
        if (kind == Kind::Connect || !call.socket().is_connected())
            && let Some(last) = Translation::of(call.socket())
        {
            socket::forget(last, call.cookie(), &tuple);
        }
        return true;
    };
    report::count(outcome);
    if new_flow {
        report::count_flow(selection.frontend.traffic_slot);
    }
    if report::is_tracing() {
        if call.netns() != CONFIG.only().host_netns {
            let ipv4 = tuple.family == family::IPV4;
            tuple.source = if ipv4 { Address::from_ipv4_word(0) } else { Address::ANY };
        }
        trace(&tuple, &selection, outcome, new_flow);
    }
    if outcome.is_failure() {
        return false;
    }
    let Selection { frontend, backend } = &selection;
    socket::remember(call.socket(), &tuple, backend);
    if protocol == protocol::UDP {
        socket::remember_datagrams(call.cookie(), &tuple, backend, frontend.service_port);
    }
    call.set_peer(backend.address, backend.port);
    true
}

/// The outcome, and whether a backend was chosen afresh. `None` leaves the call alone, for tc to
/// serve if it is a Service's.
#[inline(always)]
fn decide<const FAMILY: u8>(
    call: SocketCall<FAMILY>,
    tuple: &mut FlowKey,
    selection: &mut Selection,
) -> Option<(Counter, bool)> {
    let netns = call.netns();
    let Caller { client, reaches_tc } = if netns == CONFIG.only().host_netns {
        find_for_node(call, tuple, selection)?
    } else {
        find_for_pod(netns, tuple, selection)?
    };
    if tuple.protocol == protocol::UDP && resume(call.cookie(), tuple, selection) {
        return Some((Counter::Socket, false));
    }
    if RUNTIME.only().draining != 0 {
        return None;
    }
    match lb::select(tuple, client, selection) {
        Ok(()) => Some((Counter::Socket, true)),
        // A socket cannot be made to time out, but tc can drop its packets.
        Err(Counter::NoLocalEndpoints | Counter::SourceRange) if reaches_tc => None,
        Err(reason) => Some((reason, false)),
    }
}

/// Fills in the frontend and the tuple's source.
#[inline(always)]
fn find_for_node<const FAMILY: u8>(
    call: SocketCall<FAMILY>,
    tuple: &mut FlowKey,
    selection: &mut Selection,
) -> Option<Caller> {
    let settings = &CONFIG.only().families[family::index(tuple.family)];
    let loopback = is_loopback(tuple.destination, tuple.family);
    let found = if loopback {
        settings.loopback_node_ports != 0
            && lb::frontend::find_node_port(tuple, &mut selection.frontend)
    } else {
        lb::frontend::find(tuple, &mut selection.frontend)
    };
    if !found {
        return None;
    }
    let local = loopback || ADDRESSES.find(&tuple.destination).is_some();
    let reaches_tc = !local && settings.unrouted == 0;
    if reaches_tc && tuple.protocol == protocol::UDP {
        return None;
    }
    tuple.source = match call.socket().bound_address(tuple.family) {
        Some(bound) => bound,
        None if local => tuple.destination,
        None => settings.node_address,
    };
    Some(Caller { client: Client::Node, reaches_tc })
}

/// A pod's address is not known before it sends, so its network namespace stands in as the source,
/// and tc judges source ranges.
#[inline(always)]
fn find_for_pod(netns: u64, tuple: &mut FlowKey, selection: &mut Selection) -> Option<Caller> {
    let served = CONFIG.only().pod_sockets != 0 || is_unhooked(netns);
    if !served
        || !lb::frontend::find(tuple, &mut selection.frontend)
        || selection.frontend.source_ranges != 0
    {
        return None;
    }
    tuple.source = must_cast([0, netns]);
    Some(Caller { client: lb::client::of_pod_socket(tuple.family), reaches_tc: true })
}

/// Keeps a UDP socket with its backend, for as long as that serves.
#[inline(always)]
fn resume(cookie: u64, tuple: &FlowKey, selection: &mut Selection) -> bool {
    let Some(last) = socket::backend_of(cookie, tuple) else { return false };
    let Selection { frontend, backend } = selection;
    (backend.address, backend.port) = (last.address, last.port);
    lb::still_serves(frontend, &backend.address, backend.port)
}

#[inline(never)]
fn trace(tuple: &FlowKey, selection: &Selection, outcome: Counter, new_flow: bool) {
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
    };
    report::trace(tuple, &to, &decision);
}

#[inline(always)]
fn is_loopback(address: Address, family: u8) -> bool {
    if family == family::IPV4 {
        address.octets[12] == 127 || address.words()[3] == 0
    } else {
        address.halves()[0] == 0 && u64::from_be(address.halves()[1]) == 1
    }
}

/// Whether this pod appeared while the agent was away, so that nobody hooked its link.
#[inline(never)]
fn is_unhooked(netns: u64) -> bool {
    let (now, heartbeat) = (sys::now(), RUNTIME.only().heartbeat);
    let first_seen = NETNS.find(&netns).copied().unwrap_or_else(|| {
        let _ = NETNS.insert(netns, now, BPF_NOEXIST.into());
        now
    });
    tick::since(heartbeat, now) >= AGENT_ABSENT && tick::since(first_seen, heartbeat) == 0
}
