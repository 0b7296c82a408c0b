//! Names that were released, and that weir itself has better ones for.

use bytemuck::{Pod, Zeroable};

pub use crate::presence::Presence as Hint;
use crate::{Flow, FlowKey, Forwarding, PresenceFilter, Reason};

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

macro_rules! counters {
    ($($variant:ident)*) => {
        /// The [`Reason`]s of layout 1. Programs may match it in full, so it does not grow.
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
        pub enum Counter {
            $($variant = Reason::$variant as u8,)*
        }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            const fn reason(self) -> Reason {
                match self { $(Self::$variant => Reason::$variant,)* }
            }
        }
    };
}

counters! {
    Stack Redirected Xdp Socket
    FlowOpened FlowMoved FlowRenumbered FlowTableFull AnswerSuppressed FragmentReplayed
    NoEndpoints NoLocalEndpoints SourceRange UnknownPort UnallocatedAddress UnknownFlow NoRoute
    NoSourceAddress PortsExhausted TooBig TtlExceeded OrphanFragment FragmentedSctp BackendMissing
    FlowNotStored RewriteFailed
}

impl Counter {
    pub const fn name(self) -> &'static str {
        self.reason().name()
    }

    pub const fn meaning(self) -> &'static str {
        self.reason().meaning()
    }

    pub fn from_index(index: u8) -> Option<Self> {
        Self::ALL.iter().copied().find(|counter| *counter as u8 == index)
    }

    pub const fn is_forward(self) -> bool {
        self.reason().is_forward()
    }

    pub const fn is_failure(self) -> bool {
        self.reason().is_failure()
    }
}

impl From<Counter> for Reason {
    fn from(counter: Counter) -> Self {
        counter.reason()
    }
}

/// A later reason becomes the most general counter of its kind.
impl From<Reason> for Counter {
    fn from(reason: Reason) -> Self {
        Self::from_index(reason as u8).unwrap_or(match reason {
            _ if reason.is_failure() => Self::NoRoute,
            _ if reason.is_forward() => Self::Redirected,
            _ => Self::FlowMoved,
        })
    }
}
