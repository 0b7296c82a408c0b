//! The two ends of a probe, from which the offload learns.

use weir_abi::{FlowKey, flow_kind, side};

use super::{scratch::Scratch, step::Step};
use crate::{
    clock,
    conntrack::{state, table},
    context::Hook,
    forward::offload,
    packet::{self, Packet},
    parse, sys,
};

/// With its key at egress, wherever it is now.
#[inline(always)]
fn read(hook: &Hook, packet: &mut Packet) -> Option<()> {
    let family = packet::family_of(hook.skb.ethertype())?;
    parse::plain(hook.skb, hook.network, family, side::EGRESS, packet)
}

#[inline(always)]
pub fn send(hook: &Hook, Scratch { packet, .. }: &mut Scratch) -> Step {
    if read(hook, packet).is_some() {
        offload::send_probe(hook, packet.key.family, packet.key.digest());
    }
    Step::Pass
}

#[inline(always)]
pub fn receive(hook: &Hook, Scratch { packet, stack_tuple, .. }: &mut Scratch) -> Step {
    hook.skb.set_probe(false);
    if read(hook, packet).is_some() {
        learn(hook, packet, stack_tuple);
    }
    Step::Parse
}

#[inline(always)]
fn learn(hook: &Hook, packet: &Packet, tuple: &mut FlowKey) -> Option<()> {
    *tuple = packet.key.reversed(side::EGRESS);
    let own = table::find(&packet.key).filter(|entry| entry.reply != 0);
    let is_reply = own.is_some();
    // The entry that the packet would meet first: that at ingress, if its direction has one.
    let only = own.filter(|entry| entry.is_translated_once());
    let was_checked = only.is_none();
    let entry = only.or_else(|| {
        table::find_peer(tuple, table::find(tuple)?)
            .filter(|entry| is_reply == (entry.kind == flow_kind::MASQUERADE))
    })?;
    if !is_reply {
        sys::copy(tuple, &packet.key);
    }
    (entry.may_be_offloaded() && state::is_steady(entry, packet)).then_some(())?;
    let generation = offload::learn(hook, packet, packet.key.digest(), tuple, entry)?;
    // An entry at ingress was checked on the way in. A reply's at egress has nothing to check.
    if !was_checked {
        (entry.seen, entry.generation) = (clock::now(), generation);
    }
    Some(())
}
