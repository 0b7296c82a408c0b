//! Small tables that cost no lookup. Keys may share a place, and all may be overwritten: that costs a
//! lookup, a probe or a retry.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use weir_abi::{BackendId, Frontend};

use crate::{maps::Only, sys};

#[btf_map(name = "weir_signs")]
static SIGNS: Array<Signs, 1> = Array::new();

#[repr(C)]
struct Signs {
    services: [ServiceSigns; 1024],
    winners: [u32; 1024],
    awaited: [Mark; 4096],
    shunned: [Mark; 8192],
    retries: [Retry; 2048],
    samples: [Sample; 2048],
}

#[repr(C)]
pub struct ServiceSigns {
    /// The tick of a backend's last failure or trial; zero for none.
    pub troubled: u32,
    /// 1 if a handshake was refused wherever it went, and no backend has answered since.
    pub all_refuse: u16,
    /// 1 if it has used `least-connections`.
    pub counts_flows: u16,
}

/// Something that has held for one key since `tick`.
#[repr(C)]
pub struct Mark {
    pub fingerprint: u32,
    pub tick: u32,
}

/// A handshake that a backend has failed.
#[repr(C)]
pub struct Retry {
    /// The record of the last such backend.
    pub subject: BackendId,
    pub handshake: u64,
    pub failures: u32,
    pub refusals: u32,
}

/// The flow of a backend that is being timed.
#[repr(C)]
pub struct Sample {
    pub fingerprint: u32,
    pub tick: u32,
    /// In microseconds.
    pub started: u32,
    pub client_port: u16,
    /// 1 once the backend has answered any flow.
    pub is_heard: u16,
}

#[inline(always)]
fn place<T, const N: usize>(table: &mut [T; N], digest: u64) -> &mut T {
    // Hidden, so that the mask is the last thing that the verifier sees.
    &mut table[sys::opaque((digest >> 48) as usize) % N]
}

#[inline(always)]
pub fn fingerprint(digest: u64) -> u32 {
    (digest >> 16) as u32 | 1
}

#[inline(always)]
pub fn of_service<'run>(service: u64) -> &'run mut ServiceSigns {
    place(&mut SIGNS.only().services, service)
}

/// The slot that `least-connections` last chose.
#[inline(always)]
pub fn last_winner<'run>(frontend: &Frontend) -> &'run mut u32 {
    place(&mut SIGNS.only().winners, frontend.service_port)
}

/// By a backend's digest: it has answered no SYN.
#[inline(always)]
pub fn awaited<'run>(digest: u64) -> &'run mut Mark {
    place(&mut SIGNS.only().awaited, digest)
}

/// By the digest of a backend and a client: the one has failed the other.
#[inline(always)]
pub fn shunned<'run>(digest: u64) -> &'run mut Mark {
    place(&mut SIGNS.only().shunned, digest)
}

#[inline(always)]
pub fn retry<'run>(connection: u64) -> &'run mut Retry {
    place(&mut SIGNS.only().retries, connection)
}

/// By a backend's digest.
#[inline(always)]
pub fn sample<'run>(digest: u64) -> &'run mut Sample {
    place(&mut SIGNS.only().samples, digest)
}
