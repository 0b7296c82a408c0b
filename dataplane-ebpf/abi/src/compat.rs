//! Names that were released, and that weir itself has better ones for.

use bytemuck::{Pod, Zeroable};

pub use crate::presence::Presence as Hint;
use crate::{Flow, FlowKey, Forwarding, PresenceFilter};

pub const HINT_COUNT: usize = size_of::<PresenceFilter>() / size_of::<Hint>();

/// [`PresenceFilter`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Hints {
    pub hints: [Hint; HINT_COUNT],
}

pub(crate) mod digest {
    pub use crate::digest::of_reply as of_answer;
}

/// Values of [`Flow::path`].
pub mod path {
    use crate::Forwarding;

    pub const STACK: u8 = Forwarding::Stack as u8;
    pub const DIRECT: u8 = Forwarding::Direct as u8;
    pub const TURN: u8 = Forwarding::Hairpin as u8;
    pub const HAND_IN: u8 = Forwarding::RedirectToIngress as u8;
}

impl Flow {
    /// The side on which the other direction of a flow is met.
    pub const fn peer_side(side: u8, path: u8) -> u8 {
        Forwarding::from_path(path).peer_side(side)
    }

    /// [`Self::set_nat`].
    pub fn aim(&mut self, key: &FlowKey, to: &FlowKey) {
        self.set_nat(key, to);
    }
}
