//! weir's programs.
//!
//! The `hooks` call five stages in turn: `parse`, `conntrack`, `lb`, `nat` and `forward`, and for some
//! flows `tunnel`. A stage imports no other. What it reads and changes is in its signature, and in
//! the maps.
//!
//! Three limits of the verifier shape this code. A call chain has 8 frames and 512 bytes of stack,
//! so tc keeps its working state in a per-CPU map. A function that is not inlined takes at most five
//! arguments and returns one register. And a loop with a large body goes through `bpf_loop`, which
//! is verified once. So is a global function, but Linux 6.1 takes nothing that such a function's
//! arguments point to as a map's key.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]
#![expect(clippy::inline_always, reason = "what is inlined decides what the verifier can prove")]
#![expect(clippy::cast_possible_truncation, reason = "header fields are cut from wider registers")]

mod allowance;
mod clock;
mod conntrack;
mod context;
mod forward;
mod hooks;
mod lb;
mod maps;
mod nat;
mod packet;
mod parse;
mod report;
mod sys;
mod tunnel;

/// `bpf_fib_lookup` is only for programs under a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
