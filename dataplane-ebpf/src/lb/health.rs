//! Which backends fail, by the rules of `weir_abi::health`. A Service with no trouble costs no lookup.

use aya_ebpf::{bindings::BPF_NOEXIST, btf_maps::HashMap, macros::btf_map};
use weir_abi::{
    Address, BackendId, Flow, FlowKey, Runtime, digest,
    health::{self, Failure, Health, stamp},
    protocol, tick,
};

use super::signs::{self, Retry};
use crate::{
    clock,
    maps::{self, Lookup, Only, RUNTIME, Sparse},
    report, sys,
};

#[btf_map(name = "weir_health")]
static HEALTH: Sparse<BackendId, Health, 16384> = HashMap::new();

/// Each costs the client a second or more, so the next reaches it.
const MOST_REFUSALS_HIDDEN: u32 = 2;

/// A connection's attempt to open: most of its digest, above its first sequence number.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Handshake(u64);

impl Handshake {
    /// The digest is of any key of the connection as its client sees it.
    #[inline(always)]
    pub fn new(digest: u64, sequence: u32) -> Self {
        Self(digest >> 32 << 32 | u64::from(sequence))
    }

    #[inline(always)]
    fn retry<'run>(self) -> Option<&'run mut Retry> {
        Some(signs::retry(self.0)).filter(|retry| retry.handshake == self.0)
    }
}

#[inline(always)]
pub fn is_troubled(service: u64) -> bool {
    let troubled = signs::of_service(service).troubled;
    troubled != 0 && tick::since(troubled, clock::now()) <= health::LIFETIME
}

/// Never zero. The node is one client, whichever address it sends from.
#[inline(always)]
pub fn client(address: &Address) -> u32 {
    if maps::is_node_address(*address) {
        1
    } else {
        signs::fingerprint(digest::of_address(address))
    }
}

/// Whether the backend is ejected, or has just failed this client. `backend` is used up.
#[inline(always)]
pub fn is_avoided(backend: &mut BackendId, client: u32) -> bool {
    let (pair, now) = (digest::combine(backend.digest(), client.into()), clock::now());
    let mark = signs::shunned(pair);
    if mark.fingerprint == signs::fingerprint(pair)
        && tick::since(mark.tick, now) < health::SHUNNED_FOR
    {
        return true;
    }
    let mut is_barred = false;
    each_record(backend, |record| is_barred |= record.bars(now));
    is_barred
}

/// The same for a flow that may move.
#[inline(never)]
pub fn bars_flow(key: &FlowKey, flow: &Flow) -> bool {
    if !flow.may_move() || !is_troubled(flow.service) {
        return false;
    }
    let client = client(flow.client(key));
    is_avoided(&mut BackendId::of_flow(key, flow), client)
}

/// The port's, and then the host's, which `backend` is left to name.
#[inline(always)]
fn each_record(backend: &mut BackendId, mut visit: impl FnMut(&mut Health)) {
    HEALTH.find(backend).map(&mut visit);
    (backend.port, backend.protocol) = (0, 0);
    HEALTH.find(backend).map(&mut visit);
}

/// Whether a new flow, with `count` backends to choose from, may go to another if its own fails.
#[inline(always)]
pub fn has_alternative(service: u64, count: u32, handshake: Handshake) -> bool {
    let (failures, refusals) = handshake.retry().map_or((0, 0), |it| (it.failures, it.refusals));
    signs::of_service(service).all_refuse == 0
        && failures.saturating_add(1) < count
        && refusals < MOST_REFUSALS_HIDDEN
}

/// Notes a new flow to `port`. Its SYN is the first that waits, or shows how long that has waited: not
/// every client stays for a second try.
#[inline(always)]
pub fn note_opening(backend: &mut BackendId, port: u16) {
    let (digest, now) = (backend.digest(), clock::now());
    let mark = signs::awaited(digest);
    if backend.protocol == protocol::UDP {
    } else if mark.fingerprint != signs::fingerprint(digest) {
        (mark.fingerprint, mark.tick) = (signs::fingerprint(digest), now);
    } else if tick::since(mark.tick, now) >= health::PATIENCE {
        mark.tick = now;
        let (own_port, protocol) = (backend.port, backend.protocol);
        record_failure(backend, port, Failure::Silent);
        (backend.port, backend.protocol) = (own_port, protocol);
    }
    if is_troubled(backend.service) {
        let service = signs::of_service(backend.service);
        each_record(backend, |record| {
            record.admit(now);
            if record.is_ejected(now) {
                service.troubled = stamp(now);
            }
        });
    }
}

#[inline(never)]
pub fn note_answer(key: &FlowKey, flow: &Flow) {
    stop_waiting(key, flow);
    if is_troubled(flow.service) {
        signs::of_service(flow.service).all_refuse = 0;
        let now = clock::now();
        each_record(&mut BackendId::of_flow(key, flow), |record| record.answer(now));
    }
    sys::clear_return_register();
}

#[inline(always)]
pub fn stop_waiting(key: &FlowKey, flow: &Flow) {
    let digest = BackendId::of_flow(key, flow).digest();
    let mark = signs::awaited(digest);
    if mark.fingerprint == signs::fingerprint(digest) {
        mark.fingerprint = 0;
    }
}

/// Makes the flow's backend suspect, and has the client avoid it. `handshake` means nothing for UDP.
#[inline(never)]
pub fn note_failure(key: &FlowKey, flow: &Flow, failure: Failure, handshake: Handshake) {
    let client = client(flow.client(key));
    let mut backend = BackendId::of_flow(key, flow);
    let pair = digest::combine(backend.digest(), client.into());
    let mark = signs::shunned(pair);
    (mark.fingerprint, mark.tick) = (signs::fingerprint(pair), clock::now());
    record_failure(&mut backend, flow.backend(key).1, failure);
    if key.protocol != protocol::UDP {
        note_retry(&backend, failure, handshake, flow.may_move());
    }
    sys::clear_return_register();
}

/// Leaves `backend` naming the record.
#[inline(never)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would take stack")]
fn record_failure(backend: &mut BackendId, port: u16, failure: Failure) {
    static SOUND: Health = bytemuck::must_cast([0_u32; 10]);
    let protocol = backend.protocol;
    if failure.concerns_host() {
        (backend.port, backend.protocol) = (0, 0);
    }
    // It may be there already. With no room, only the client avoids the backend.
    let _ = HEALTH.insert(&*backend, &SOUND, BPF_NOEXIST.into());
    let now = clock::now();
    if let Some(record) = HEALTH.find(backend) {
        record.fail(failure, port, protocol, now);
    }
    report::count_failure(backend.service, failure, now);
    signs::of_service(backend.service).troubled = stamp(now);
    RUNTIME.only().reserved[Runtime::TROUBLE_AT] = stamp(now);
    sys::clear_return_register();
}

/// Notes that a handshake has failed, and whether it gets another try.
#[inline(always)]
fn note_retry(subject: &BackendId, failure: Failure, handshake: Handshake, moves: bool) {
    let (retry, is_refusal) = (signs::retry(handshake.0), failure != Failure::Silent);
    if retry.handshake != handshake.0 {
        (retry.handshake, retry.failures, retry.refusals) = (handshake.0, 0, 0);
    } else if is_refusal && !moves {
        signs::of_service(subject.service).all_refuse = 1;
    }
    sys::copy(&mut retry.subject, subject);
    retry.failures = retry.failures.saturating_add(1);
    retry.refusals = retry.refusals.saturating_add(is_refusal.into());
}

/// A client that completes a handshake is real, and the Service admits it. So if another backend has
/// failed that handshake, the fault was that backend's.
#[inline(never)]
pub fn note_completion(digest: u64, client_address: &Address) {
    let retry = signs::retry(digest);
    if retry.handshake >> 32 == digest >> 32 {
        retry.handshake = 0;
        if let Some(record) = HEALTH.find(&retry.subject) {
            record.testify(client(client_address), clock::now());
        }
    }
    sys::clear_return_register();
}
