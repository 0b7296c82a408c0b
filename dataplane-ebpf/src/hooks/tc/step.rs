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
    /// It may be one of the tunnel's.
    Receive,
    /// It is a reply that has come back through the tunnel.
    Return,
    /// Look for its flow.
    Track,
    /// It tells something of its flow's backend.
    Observe,
    /// Its flow has an entry, and the tunnel has a say in it.
    Follow,
    /// It has no flow, and may belong in the tunnel.
    Enter,
    /// Find the next backend whose node it is offered to.
    Seek,
    /// It has come out of the tunnel, and has no flow.
    Accept,
    /// It has no flow: decide whose it is.
    Classify,
    /// Choose a backend of the frontend in the scratch.
    Balance,
    /// Route the flow in the scratch to its backend's node.
    Dispatch,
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
    /// Before that: its flow has entered the cluster at another node, or had.
    Attend,
    /// After that, for such a flow.
    Deliver,
    /// Put it into the envelope in the scratch, and send it.
    Wrap,
    /// It is too long for the tunnel.
    Split,
    /// Count the outcome in the scratch.
    Conclude,
    /// It enters the stack as a probe.
    Probe,
}
