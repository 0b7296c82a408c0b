//! Learns from a flow how its backend fares, and takes the flow from one that fails it.

use weir_abi::{Load, Reason, family, health::Failure, protocol, state, tunnel::kind};

use super::{
    scratch::{Scratch, Sign},
    step::Step,
    tunnel::backend,
};
use crate::{
    allowance,
    conntrack::{stall, table},
    context::Hook,
    lb::{
        health::{self, Handshake},
        load, timing,
    },
    report,
};

#[inline(always)]
pub fn observe(hook: &Hook, scratch: &mut Scratch) -> Step {
    let (key, flow) = (&scratch.packet.key, &scratch.connection.flow);
    match scratch.observation.sign {
        Sign::None => Step::Forward,
        Sign::State => follow_state(scratch),
        Sign::Error => match failure_of_error(hook, scratch) {
            Some(failure) => take_error(scratch, failure),
            None => Step::Forward,
        },
        Sign::Retry if flow.state != state::OPENING => leave(hook, scratch, Failure::Refuses),
        Sign::Retry => {
            blame(scratch, Failure::Silent);
            if !scratch.connection.flow.may_move() {
                return Step::Forward;
            }
            leave(hook, scratch, Failure::Silent)
        }
        Sign::Unanswered => {
            if !health::bars_flow(key, flow) {
                return Step::Forward;
            }
            leave(hook, scratch, Failure::Refuses)
        }
        Sign::Stalled => {
            if !stall::note(key, flow, scratch.observation.acknowledged, scratch.connection.now) {
                return Step::Forward;
            }
            table::remove(key, flow);
            scratch.fail(Reason::BackendGone)
        }
    }
}

#[inline(always)]
fn follow_state(scratch: &mut Scratch) -> Step {
    let Scratch { packet, connection, observation, .. } = scratch;
    let (key, flow, after) = (&packet.key, &connection.flow, observation.state);
    if Load::counts(flow.state) && !Load::counts(after) {
        load::remove_flow(key, flow);
    }
    match (flow.state, after) {
        (state::OPENING, state::REPLIED) => {
            health::note_answer(key, flow);
            timing::note_answer(key, flow);
        }
        (state::OPENING, state::RESET) if flow.reply != 0 => {
            health::stop_waiting(key, flow);
            // Most ports of a range are closed at any time.
            if !flow.keeps_port() {
                let is_hidden = flow.may_move();
                blame(scratch, Failure::Refuses);
                return if is_hidden { scratch.fail(Reason::BackendFailed) } else { Step::Forward };
            }
        }
        (state::REPLIED, state::ESTABLISHED | state::HALF_CLOSED)
            if flow.reply == 0 && health::is_troubled(flow.service) =>
        {
            health::note_completion(connection.digest, &key.source);
        }
        _ => {}
    }
    Step::Forward
}

#[inline(always)]
fn failure_of_error(hook: &Hook, scratch: &Scratch) -> Option<Failure> {
    let (key, flow) = (&scratch.packet.key, &scratch.connection.flow);
    // To an open connection, an error is only a hint.
    (key.protocol == protocol::UDP || flow.state == state::OPENING).then_some(())?;
    let mut type_and_code = [0; 2];
    hook.skb.load(scratch.layers.outer.transport, &mut type_and_code)?;
    Failure::of_error(key.family == family::IPV4, type_and_code)
        .filter(|failure| *failure != Failure::Refuses || !flow.keeps_port())
}

/// A datagram's sender gets the error, since it alone can send the datagram again.
#[inline(always)]
fn take_error(scratch: &mut Scratch, failure: Failure) -> Step {
    blame(scratch, failure);
    let (key, flow) = (&scratch.packet.key, &scratch.connection.flow);
    let Some(request) = flow.may_move().then(|| table::find_peer(key, flow)).flatten() else {
        return Step::Forward;
    };
    if key.protocol == protocol::UDP {
        // Its next datagram is checked.
        request.generation = request.generation.wrapping_sub(1);
        return Step::Forward;
    }
    request.state = state::RESET;
    if let Some(reply) = table::find(key) {
        reply.state = state::RESET;
    }
    load::remove_flow(key, flow);
    scratch.fail(Reason::BackendFailed)
}

#[inline(always)]
fn blame(scratch: &Scratch, failure: Failure) {
    let Scratch { packet, connection, .. } = scratch;
    health::note_failure(&packet.key, &connection.flow, failure, handshake(scratch));
}

#[inline(never)]
fn handshake(Scratch { packet, connection, .. }: &Scratch) -> Handshake {
    let flow = &connection.flow;
    if flow.reply == 0 {
        Handshake::new(connection.digest, packet.segment.sequence)
    } else {
        Handshake::new(flow.to.applied_to(&packet.key).digest(), flow.handshake)
    }
}

/// Ends the flow, so that this packet opens one to another backend.
#[inline(always)]
fn leave(hook: &Hook, scratch: &mut Scratch, failure: Failure) -> Step {
    let Scratch { packet, connection, new_flow, passage, .. } = scratch;
    let (key, flow) = (&packet.key, &connection.flow);
    if Load::counts(flow.state) {
        load::remove_flow(key, flow);
    }
    // No flood may fill the table with such entries, which cannot be evicted.
    let may_answer_late =
        key.protocol != protocol::UDP && flow.state == state::OPENING && allowance::take_hold();
    table::abandon(key, flow, may_answer_late);
    report::count(Reason::FlowFailedOver);
    new_flow.has_moved = true;
    if hook.at_ingress() && passage.arrival == kind::REQUEST {
        backend::refuse(hook, scratch, Some(failure))
    } else {
        Step::Classify
    }
}
