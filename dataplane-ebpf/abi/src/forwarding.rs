//! The ways in which a translated packet goes on.

use crate::side;

/// What [`Flow::path`](crate::Flow::path) stores. Match it in full, so that a new way cannot
/// compile until each place handles it.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Forwarding {
    /// On through the kernel's stack.
    Stack = 0,
    /// Straight to the next hop.
    Direct = 1,
    /// Back the way that it came.
    Hairpin = 2,
    /// To the stack, through the device that routes to its source.
    RedirectToIngress = 3,
    /// Wrapped, to the backend's node.
    IntoTunnel = 4,
    /// Through the stack, for a flow that entered the cluster at another node.
    FromTunnel = 5,
}

impl Forwarding {
    /// A way that only a later release knows is left to the stack.
    #[inline]
    pub const fn from_path(path: u8) -> Self {
        match path {
            1 => Self::Direct,
            2 => Self::Hairpin,
            3 => Self::RedirectToIngress,
            4 => Self::IntoTunnel,
            5 => Self::FromTunnel,
            _ => Self::Stack,
        }
    }

    /// The side on which the other direction is met, if this one is met on `side`.
    #[inline]
    pub const fn peer_side(self, side: u8) -> u8 {
        match self {
            Self::Stack | Self::FromTunnel => side::opposite(side),
            Self::Direct | Self::IntoTunnel => side::INGRESS,
            Self::Hairpin => side,
            Self::RedirectToIngress => side::EGRESS,
        }
    }

    /// How the replies go on, if the requests are met on `side` and go on this way.
    #[inline]
    pub const fn of_replies(self, side: u8) -> Self {
        match self {
            Self::Direct if side == side::EGRESS => Self::RedirectToIngress,
            Self::Stack
            | Self::Direct
            | Self::Hairpin
            | Self::RedirectToIngress
            | Self::IntoTunnel
            | Self::FromTunnel => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Forwarding::*, *};
    use crate::side::{EGRESS, INGRESS};

    #[test]
    fn the_stored_numbers_are_those_of_layout_1() {
        let ways = [0, 1, 2, 3].map(Forwarding::from_path);
        assert_eq!(ways, [Stack, Direct, Hairpin, RedirectToIngress]);
        assert_eq!(ways.map(|way| way as u8), [0, 1, 2, 3]);
    }

    #[test]
    fn each_direction_of_a_flow_finds_the_other() {
        let anywhere = [Stack, Direct, Hairpin].map(|way| [(way, INGRESS), (way, EGRESS)]);
        for &(way, side) in anywhere.as_flattened().iter().chain(&[(RedirectToIngress, EGRESS)]) {
            let (back, other_side) = (way.of_replies(side), way.peer_side(side));
            assert_eq!(back.peer_side(other_side), side, "{way:?} on side {side}");
        }
    }
}
