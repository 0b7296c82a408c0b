//! Finds a packet's flow entry, and takes a copy of it that no other CPU changes.

use weir_abi::Flow;

use super::{presence, state, table};
use crate::{
    maps::{Only, RUNTIME},
    packet::{Packet, shape},
    sys,
};

/// What conntrack knows of the packet in hand.
#[repr(C)]
pub struct Connection {
    /// The entry for this direction: a copy of the stored one, or a new one being built.
    pub flow: Flow,
    /// Of the packet's key.
    pub digest: u64,
    pub now: u32,
    /// Whether this packet opened a Service's flow.
    pub opened: bool,
}

impl Connection {
    #[inline(always)]
    pub fn start(&mut self, packet: &Packet, now: u32) {
        (self.digest, self.now, self.opened) = (packet.key.digest(), now, false);
    }

    /// Fills in `flow`, and returns the stored entry.
    #[inline(always)]
    pub fn look_up<'run>(&mut self, packet: &Packet) -> Option<&'run mut Flow> {
        let entry = self.copy_entry(packet)?;
        if self.is_whole_copy_of(entry) { Some(entry) } else { self.look_up_again(packet) }
    }

    #[inline(never)]
    pub fn look_up_again<'run>(&mut self, packet: &Packet) -> Option<&'run mut Flow> {
        self.copy_entry(packet).filter(|entry| self.is_whole_copy_of(entry))
    }

    /// Whether the packet can go on with nothing to check or record.
    #[inline(always)]
    pub fn is_settled(&self, packet: &Packet) -> bool {
        packet.shape != shape::ICMP_ERROR
            && state::is_steady(&self.flow, packet)
            && state::is_checked(&self.flow, RUNTIME.only().generation, self.now)
    }

    /// A steady packet takes the slow path only when its flow is checked.
    #[inline(always)]
    pub fn is_due_for_probe(&self, packet: &Packet) -> bool {
        self.flow.may_be_offloaded()
            && self.flow.next_hop.is_worth_a_probe()
            && state::is_steady(&self.flow, packet)
    }

    #[inline(always)]
    fn copy_entry<'run>(&mut self, packet: &Packet) -> Option<&'run mut Flow> {
        let entry = table::lookup(&packet.key, presence::of(self.digest))?;
        sys::copy(&mut self.flow, entry);
        Some(entry)
    }

    #[inline(always)]
    fn is_whole_copy_of(&self, entry: &Flow) -> bool {
        self.flow.check == self.digest as u32 && table::was_not_reused(entry, self.digest)
    }
}
