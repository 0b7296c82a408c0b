//! Follows `weir_stalls`, and ends the connections whose backend has left.

use std::collections::HashMap;
use std::io;

use weir_abi::health::Stall;
use weir_abi::{Flow, FlowKey, Forwarding, state, tcp, tick};

use super::reset;
use crate::dataplane::{Map, now};
use crate::model::ServiceView;

/// How many connections are looked up in one turn, which holds up the Services' changes.
const MOST_CHECKED: usize = 1000;

pub(super) struct Stalls {
    map: Map<FlowKey, Stall>,
    flows: Map<FlowKey, Flow>,
}

impl Stalls {
    pub fn new(map: Map<FlowKey, Stall>, flows: Map<FlowKey, Flow>) -> Self {
        Self { map, flows }
    }

    /// Returns whether there are any.
    pub fn look<'a>(&self, service: &impl Fn(u64) -> Option<ServiceView<'a>>) -> io::Result<bool> {
        let (stalls, now) = (self.map.entries().collect::<io::Result<Vec<_>>>()?, now());
        let (mut have_left, mut due) = (HashMap::new(), Vec::new());
        for (key, stall) in
            stalls.iter().filter(|(_, it)| tick::since(it.since, now) >= Stall::PATIENCE)
        {
            let backend = stall.backend.host();
            let has_left = *have_left.entry(backend).or_insert_with(|| {
                service(backend.service).is_none_or(|view| {
                    view.balancing().failover && !view.has_serving(backend.address.into())
                })
            });
            due.push((has_left && stall.is_doomed == 0, fastrand::u32(..), key, stall));
        }
        // The others are only checked for whether they still stall, a few at a time.
        due.sort_unstable_by_key(|(is_urgent, chance, ..)| (!is_urgent, *chance));
        let urgent = due.iter().filter(|(is_urgent, ..)| *is_urgent).count();
        for (is_urgent, _, key, stall) in
            due.into_iter().take((urgent + MOST_CHECKED / 10).min(MOST_CHECKED))
        {
            self.check(key, stall, is_urgent, now)?;
        }
        Ok(!stalls.is_empty())
    }

    fn check(&self, key: &FlowKey, stall: &Stall, has_left: bool, now: u32) -> io::Result<()> {
        let Some(request) = self.flows.get(key)? else { return self.map.delete(key).map(drop) };
        let reply_key = request.peer_key(key);
        let reply = self.flows.get(&reply_key)?.filter(|reply| reply.peer_key(&reply_key) == *key);
        let is_tunnelled = request.forwarding() == Forwarding::IntoTunnel;
        let is_stuck = if is_tunnelled {
            // Only the client's next segment can show that it is, and a client tries every two minutes.
            request.last_sequence() == stall.sequence
                && tick::since(request.seen, now) < 120 * tick::SECOND
        } else {
            let is_reset = stall.is_doomed != 0 && request.state == state::RESET;
            is_reset
                || reply.is_some_and(|reply| {
                    tcp::is_stalled(&request, &reply, now)
                        && reply.handshake == stall.sequence
                        && tick::since(stall.since, reply.seen) == 0
                })
        };
        if !is_stuck {
            return self.map.delete(key).map(drop);
        }
        if !has_left {
            return Ok(());
        }
        self.map.put(key, &Stall { is_doomed: 1, ..*stall })?;
        // The client may not try again for minutes.
        let Some(reply) = reply.filter(|_| !is_tunnelled) else { return Ok(()) };
        if let Err(error) = reset::send(key, request.handshake) {
            tracing::debug!("cannot reset a connection whose backend has left: {error}");
            return Ok(());
        }
        self.flows.put(&reply_key, &Flow { state: state::RESET, ..reply })?;
        self.flows.put(key, &Flow { state: state::RESET, ..request })
    }
}
