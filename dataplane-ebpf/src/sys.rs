//! Safe forms of the helpers that need no packet.

use core::{arch::asm, ffi::c_void, ptr};

use aya_ebpf::helpers::generated as helpers;
use weir_abi::tick;

pub const ALREADY_EXISTS: i32 = -17;
/// `E2BIG`, from a hash map.
pub const FULL: i32 = -7;
/// The index of `lo`, in every network namespace.
pub const LOOPBACK: u32 = 1;

/// The loader sets it on a machine that may reorder two reads, or two writes. The verifier then knows its value.
#[unsafe(no_mangle)]
static WEIR_WEAK_MEMORY: u8 = 0;

#[inline(always)]
pub fn now() -> u32 {
    // SAFETY: the helper takes no argument.
    tick::from_nanos(unsafe { helpers::bpf_ktime_get_coarse_ns() })
}

#[inline(always)]
pub fn precise_nanos() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { helpers::bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn random() -> u32 {
    // SAFETY: the helper takes no argument.
    unsafe { helpers::bpf_get_prandom_u32() }
}

/// Uniform in `0..bound`.
#[inline(always)]
pub fn random_below(bound: u32) -> u32 {
    ((u64::from(random()) * u64::from(bound)) >> 32) as u32
}

/// Names the device for the redirect that the program is about to return.
#[inline(always)]
pub fn redirect(ifindex: u32, flags: u32) {
    // SAFETY: the helper takes no pointer.
    unsafe { helpers::bpf_redirect(ifindex, flags.into()) };
}

/// Sets the error with which a socket hook refuses its call.
#[inline(always)]
pub fn set_errno(errno: i32) {
    // SAFETY: the helper takes no pointer.
    unsafe { helpers::bpf_set_retval(-errno) };
}

/// A `struct bpf_redir_neigh`: an address family, and an address of it.
pub type Gateway = [u32; 5];

/// Like [`redirect`], but the kernel's neighbour code writes the link addresses.
#[inline(always)]
pub fn redirect_via(ifindex: u32, mut gateway: Gateway) {
    let size = const { size_of::<Gateway>().cast_signed() as i32 };
    // SAFETY: `gateway` has the layout and size that the helper expects.
    unsafe { helpers::bpf_redirect_neigh(ifindex, gateway.as_mut_ptr().cast(), size, 0) };
}

/// Like [`redirect_via`], to the next hop that the kernel finds on that device.
#[inline(always)]
pub fn redirect_by_route(ifindex: u32) {
    // SAFETY: the helper allows a null pointer with a size of zero.
    unsafe { helpers::bpf_redirect_neigh(ifindex, ptr::null_mut(), 0, 0) };
}

/// Keeps reads in their order across it, and writes in theirs.
#[inline(always)]
pub fn barrier() {
    // SAFETY: the first pointer comes from a reference, the exchange touches only `word`, and the
    // jump does nothing.
    unsafe {
        if ptr::read_volatile(&raw const WEIR_WEAK_MEMORY) != 0 {
            // BPF has no fence, but an atomic that returns a value is fully ordered.
            let mut word = 0_u64;
            asm!("{0} = xchg_64({1} + 0, {0})", inout(reg) 0_u64 => _, in(reg) &raw mut word);
        }
        // Not empty, since the kernel refuses line information for an instruction of no length.
        asm!("goto +0", options(nostack));
    }
}

/// Stores `new` if `place` holds `expected`, and returns what it held. It is fully ordered.
#[inline(always)]
pub fn compare_exchange(place: &mut u32, expected: u32, new: u32) -> u32 {
    let held;
    // SAFETY: the pointer comes from a reference.
    unsafe {
        asm!(
            "w0 = cmpxchg32_32({place} + 0, w0, {new})",
            place = in(reg) ptr::from_mut(place),
            new = in(wreg) new,
            inout("w0") expected => held,
            options(nostack),
        );
    }
    held
}

/// Stores `word`, and returns what `place` held. It is fully ordered.
#[inline(always)]
pub fn exchange(place: &mut u32, mut word: u32) -> u32 {
    // SAFETY: the pointer comes from a reference.
    unsafe {
        asm!("{0} = xchg32_32({1} + 0, {0})", inout(wreg) word, in(reg) ptr::from_mut(place));
    }
    word
}

#[inline(always)]
pub fn increment(place: &mut u64) {
    // SAFETY: the pointer comes from a reference.
    unsafe { asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) ptr::from_mut(place), in(reg) 1_u64) };
}

#[inline(always)]
pub fn fetch_add(place: &mut u32, mut word: u32) -> u32 {
    let place = ptr::from_mut(place);
    // SAFETY: the pointer comes from a reference.
    unsafe {
        asm!("{0} = atomic_fetch_add((u32 *)({1} + 0), {0})", inout(wreg) word, in(reg) place);
    }
    word
}

/// Reads a value that another CPU may be changing, after every read before it.
#[inline(always)]
pub fn reread<T: Copy>(place: &T) -> T {
    barrier();
    read_once(place)
}

/// Reads a value whole, and exactly once.
#[inline(always)]
pub fn read_once<T: Copy>(place: &T) -> T {
    // SAFETY: the pointer comes from a reference.
    unsafe { ptr::read_volatile(place) }
}

/// Assigns without the detour over the stack that the compiler takes for values in maps.
#[inline(always)]
pub fn copy<T: Copy>(to: &mut T, from: &T) {
    // SAFETY: a unique and a shared reference do not overlap.
    unsafe { ptr::copy_nonoverlapping(from, to, 1) }
}

/// Ends a function that returns nothing. Older verifiers refuse one that happens to leave a stack
/// address in the return register.
#[inline(always)]
pub fn clear_return_register() {
    // SAFETY: the assembly changes only the register that it names.
    unsafe { asm!("r0 = 0", out("r0") _, options(nostack)) }
}

/// Hides what the compiler knows of a number, so that it keeps a check that the verifier needs.
#[inline(always)]
pub fn opaque(mut number: usize) -> usize {
    // SAFETY: the assembly changes nothing.
    unsafe { asm!("{0} = {0}", inout(reg) number, options(nomem, nostack, pure)) };
    number
}

/// Hides what a pointer points to, so that the compiler assumes nothing of its size.
#[inline(always)]
pub fn disguised<A, B>(pointer: *const A) -> *mut B {
    ptr::with_exposed_provenance_mut(opaque(pointer.expose_provenance()))
}

/// For a global function's argument, which the verifier does not know to be a reference.
#[inline(always)]
pub fn non_null<T>(argument: &T) -> Option<&T> {
    // SAFETY: the pointer comes from a reference with the same lifetime.
    unsafe { disguised::<T, T>(argument).as_ref() }
}

#[inline(always)]
pub fn non_null_mut<T>(argument: &mut T) -> Option<&mut T> {
    // SAFETY: as above, and that reference is unique.
    unsafe { disguised::<T, T>(ptr::from_mut(argument)).as_mut() }
}

/// The same number, as a new one each time. Otherwise the compiler computes what follows from it before a
/// loop, and keeps that on the stack.
#[inline(always)]
pub fn afresh(mut number: u32) -> u32 {
    // SAFETY: the assembly changes nothing.
    unsafe { asm!("{0} = {0}", inout(wreg) number, options(nomem, nostack)) };
    number
}

/// Zero, which the verifier cannot know if it does not know `number`.
#[inline(always)]
pub fn hidden_zero(number: u32) -> u32 {
    number ^ afresh(number)
}

/// The lesser of two numbers, in one register, so that the verifier learns the bound.
#[inline(always)]
pub fn at_most(mut number: usize, limit: usize) -> usize {
    // SAFETY: the assembly only compares and copies its operands.
    unsafe {
        asm!(
            "if {number} <= {limit} goto +1",
            "{number} = {limit}",
            number = inout(reg) number,
            limit = in(reg) limit,
            options(nomem, nostack, pure),
        );
    }
    number
}

/// What [`repeat`] does next.
#[repr(u64)]
pub enum Step {
    Continue = 0,
    Break = 1,
}

/// Calls `body` with 0, 1, ... up to `times` times. `state` must be on the stack.
///
/// Linux 6.1 verifies only the first call, and removes the branches that it cannot take. So whatever
/// `body` changes and tests must start as a value that the verifier does not know: see [`hidden_zero`].
#[inline(always)]
pub fn repeat<T>(times: u32, state: &mut T, body: extern "C" fn(u32, &mut T) -> Step) {
    // SAFETY: the kernel calls `body` with the index and `state`, which outlives the loop.
    unsafe { helpers::bpf_loop(times, body as *mut c_void, ptr::from_mut(state).cast(), 0) };
}
