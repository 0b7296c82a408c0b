//! What becomes of a packet next.

use aya_ebpf::bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC};

/// One of tc's actions, or a step of the slow path.
#[repr(i32)]
#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Pass = TC_ACT_UNSPEC,
    Drop = TC_ACT_SHOT,
    Redirect = TC_ACT_REDIRECT,

    /// It is a probe that has come out of the stack.
    Learn = 100,
    /// Read its headers.
    Parse,
    /// Look for its flow.
    Track,
    /// It has no flow: decide whose it is.
    Classify,
    /// Choose a backend of the frontend in the scratch.
    Balance,
    /// Prepare the reply entry of the new flow in the scratch.
    Draft,
    /// Store that entry, under a source port that is free.
    TakePort,
    /// Store the request entry.
    Store,
    /// The table is full: evict a flow, and try again.
    Evict,
    /// Translate and send it, as the flow in the scratch says.
    Forward,
    /// Count the outcome in the scratch.
    Conclude,
    /// It enters the stack as a probe.
    Probe,
}
