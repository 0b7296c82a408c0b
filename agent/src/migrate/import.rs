//! Lets the flows that were open before weir finish where they are.
//!
//! conntrack goes on translating them. Each gets a pair of entries that change nothing, wherever the
//! programs would otherwise take its packets for a new flow, or give its ports to one.

use std::io;

use weir_abi::{Flow, FlowKey, Forwarding, flow_kind, protocol, side, state};

use super::frontends::Frontends;
use crate::conntrack::kernel::{self as conntrack, Tracked};
use crate::dataplane::{self, Dataplane};

/// Returns how many flows it added. The frontends must be in their map.
pub fn import_flows(dataplane: &Dataplane) -> io::Result<u64> {
    import(dataplane, |_| true)
}

/// The same for what a frontend that has begun to tunnel would take from the stack.
pub(crate) fn import_connections(dataplane: &Dataplane) -> io::Result<u64> {
    import(dataplane, |request| request.side == side::INGRESS && request.protocol != protocol::UDP)
}

fn import(dataplane: &Dataplane, is_wanted: fn(&FlowKey) -> bool) -> io::Result<u64> {
    let frontends = Frontends::new(dataplane.maps())?;
    let (mut imported, mut outcome) = (0, Ok(()));
    conntrack::each_flow(None, |flow| {
        let mut added = false;
        for request in requests_to_pass(flow, &frontends).filter(is_wanted) {
            match let_pass(dataplane, &request, flow.state) {
                Ok(new) => added |= new,
                Err(error) => outcome = Err(error),
            }
        }
        imported += u64::from(added);
    })?;
    outcome.map(|()| imported)
}

/// The keys under which the flow's requests need an entry.
fn requests_to_pass(flow: &Tracked, frontends: &Frontends) -> impl Iterator<Item = FlowKey> {
    let Tracked { original, translated, .. } = flow;
    let udp = original.protocol == protocol::UDP;
    let open = udp || matches!(flow.state, state::ESTABLISHED | state::HALF_CLOSED);
    let served = open && flow.has_new_destination() && frontends.of(original).is_some();
    let masqueraded = translated.source != original.source;
    let mistaken_on_its_way = if udp {
        // Its replies come to a NodePort's number.
        frontends.of(&translated.reversed(0)).is_some()
            && frontends.local.contains(&translated.source.into())
    } else {
        // A segment that leaves for a frontend is answered with an RST.
        open && frontends.of(translated).is_some()
            && !frontends.local.contains(&translated.destination.into())
    };
    // The programs leave a segment of no known flow to the stack, unless they seek its flow in the
    // tunnel. Any datagram opens one.
    let tunnels = || frontends.of(original).is_some_and(|it| it.balancing().tunnels());
    let is_taken = if udp { served } else { open && tunnels() };
    let arriving = is_taken && !frontends.local.contains(&original.source.into());
    let leaving = served && masqueraded || mistaken_on_its_way;
    let arriving = arriving.then_some(FlowKey { side: side::INGRESS, ..*original });
    arriving.into_iter().chain(leaving.then_some(FlowKey { side: side::EGRESS, ..*translated }))
}

/// Returns false if either direction has an entry already.
fn let_pass(dataplane: &Dataplane, request: &FlowKey, state: u8) -> io::Result<bool> {
    let (maps, now) = (dataplane.maps(), dataplane::now());
    let reply = request.reversed(Forwarding::Stack.peer_side(request.side));
    for key in [request, &reply] {
        if maps.flows.get(key)?.is_some() || maps.pending.get(key)?.is_some() {
            return Ok(false);
        }
    }
    for (key, reply) in [(&reply, 1), (request, 0)] {
        let (kind, path) = (flow_kind::FOREIGN, Forwarding::Stack as u8);
        let mut flow =
            Flow { kind, path, state, reply, seen: now, created: now, ..Flow::default() };
        flow.set_nat(key, key);
        dataplane.presence_filter().stamp_anywhere(dataplane.runtime(), key, &flow);
        maps.flows.put_new(key, &flow)?;
    }
    Ok(true)
}

/// Whether this entry lets a flow of conntrack's reach its frontend. The programs make a foreign
/// entry at ingress only to change its port.
pub(super) fn passes_datagrams(key: &FlowKey, flow: &Flow) -> bool {
    (key.protocol, key.side) == (protocol::UDP, side::INGRESS)
        && (flow.kind, flow.reply) == (flow_kind::FOREIGN, 0)
        && flow.to.applied_to(key) == *key
}
