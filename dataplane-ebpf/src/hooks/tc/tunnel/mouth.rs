//! Where packets go into the tunnel and come out, on any node.

use weir_abi::{Reason, device_role, tunnel::kind};

use super::super::{scratch::Scratch, step::Step};
use crate::{
    context::Hook,
    forward::{self, limits, link, split},
    maps::{self, DEVICES, Lookup},
    nat,
    packet::shape,
    report,
    tunnel::{self, envelope},
};

#[inline(always)]
pub fn unwrap(hook: &Hook, scratch: &mut Scratch) -> Step {
    let Scratch { packet, envelope, layers, passage, .. } = scratch;
    let (key, settings) = (&packet.key, tunnel::settings());
    let is_to_this_node = || maps::local_address(&key.destination, key.family).is_some();
    if packet.shape == shape::ICMP_ERROR {
        let is_ours =
            is_to_this_node() && envelope::readdress_error(hook, layers, envelope).is_some();
        return if is_ours { Step::Pass } else { Step::Track };
    }
    if !envelope::read(hook, packet, envelope) {
        return Step::Track;
    }
    let names_this_node = u32::from_be(envelope.header.node) == settings.node;
    if is_from_uplink(hook) {
        if !names_this_node && !is_to_this_node() {
            // This node only routes it.
            return Step::Pass;
        }
        if settings.accepts(envelope) && envelope.header.family() == key.family {
            match (envelope.header.kind, names_this_node) {
                (kind::HELLO, true) => return answer_hello(hook, scratch),
                (kind::WELCOME, _) => return Step::Pass,
                // It was made here, and queued to be sent from this hook.
                (kind::CLAIM, true) => return bounce(hook),
                (kind::REQUEST, true)
                | (kind::RETURN | kind::CLAIM | kind::UNCLAIMED | kind::REFUSED, false) => {
                    if envelope::unwrap(hook, key.family).is_none() {
                        return scratch.fail_untracked(0, Reason::RewriteFailed);
                    }
                    passage.unwrapped = envelope.header.kind;
                    return Step::Parse;
                }
                _ => {}
            }
        }
    }
    scratch.fail_untracked(0, Reason::TunnelRejected)
}

#[inline(always)]
pub(super) fn is_from_uplink(hook: &Hook) -> bool {
    DEVICES.find(&hook.skb.ifindex()).is_some_and(|device| device.role == device_role::UPLINK)
}

#[inline(always)]
fn answer_hello(hook: &Hook, Scratch { packet, envelope, .. }: &mut Scratch) -> Step {
    if forward::tunnel::is_usable(packet.key.family)
        && envelope::welcome(hook, packet, envelope).is_some()
    {
        bounce(hook)
    } else {
        Step::Drop
    }
}

#[inline(always)]
pub(super) fn bounce(hook: &Hook) -> Step {
    if link::hairpin(hook) == Reason::Redirected { Step::Redirect } else { Step::Drop }
}

/// What becomes of a packet that exceeds the MTU of the flow's next hop, if it does.
#[inline(always)]
pub(super) fn check_length(hook: &Hook, scratch: &mut Scratch) -> Option<Step> {
    let (packet, mtu) = (&scratch.packet, scratch.connection.flow.next_hop.mtu);
    if hook.ip_length(packet) <= mtu || limits::segment_length(hook, packet) <= mtu {
        return None;
    }
    let can_be_split = packet.shape != shape::ICMP_ERROR
        && split::is_allowed(hook, packet)
        && (packet.shape != shape::WHOLE || nat::skb::is_summed(hook.skb, packet));
    Some(if can_be_split { Step::Split } else { scratch.fail(Reason::TooBig) })
}

#[inline(always)]
pub fn wrap(hook: &Hook, scratch: &mut Scratch) -> Step {
    // A reply was checked before it was translated.
    if hook.at_ingress()
        && let Some(instead) = check_length(hook, scratch)
    {
        return instead;
    }
    let Scratch { packet, connection, envelope, route, .. } = scratch;
    scratch.outcome = match envelope::wrap(hook, packet, connection.digest, envelope) {
        Some(()) => forward::tunnel::send_wrapped(hook, &connection.flow.next_hop, route),
        None => Reason::RewriteFailed,
    };
    Step::Conclude
}

#[inline(always)]
pub fn split(hook: &Hook, scratch: &mut Scratch) -> Step {
    let is_split =
        split::into_fragments(hook, &scratch.packet, scratch.connection.flow.next_hop.mtu);
    report::count(if is_split { Reason::PacketSplit } else { Reason::RewriteFailed });
    if is_split { Step::Redirect } else { Step::Drop }
}
