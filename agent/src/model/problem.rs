use std::fmt;

use weir_abi::FrontendKey;

use super::{FrontendKind, Invalid, ObjectName, ServiceKey, describe_frontend};

/// Something lasting that keeps part of a Service from being served. The text names no node, so
/// that every node words it alike.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Problem {
    Invalid(Invalid),
    InvalidInSlice(ObjectName, Invalid),
    LostClaim(LostClaim),
}

impl Problem {
    /// The `reason` of its Kubernetes Event.
    pub const fn reason(&self) -> &'static str {
        match self {
            Self::Invalid(_) | Self::InvalidInSlice(..) => "InvalidEntry",
            Self::LostClaim(_) => "AddressConflict",
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(invalid) => invalid.fmt(f),
            Self::InvalidInSlice(slice, invalid) => {
                write!(f, "in EndpointSlice {slice}, {invalid}")
            }
            Self::LostClaim(lost) => lost.fmt(f),
        }
    }
}

/// A frontend that another Service holds.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct LostClaim {
    pub key: FrontendKey,
    pub kind: FrontendKind,
    pub winner: ServiceKey,
    pub precedence: Precedence,
}

/// Why the winner of a claim wins.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Precedence {
    /// The address is the winner's ClusterIP.
    ClusterIp,
    /// The address is the node's, and the port is the winner's NodePort or health-check port.
    NodePort,
    Older,
    /// They are of one age, and the winner has the lower UID, or failing that the lower name.
    TieBreak,
}

impl fmt::Display for LostClaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key, kind, winner, precedence } = self;
        write!(f, "{kind} {} is not served: ", describe_frontend(key))?;
        match precedence {
            Precedence::ClusterIp => write!(f, "the address is the ClusterIP of {winner}"),
            Precedence::NodePort => {
                write!(f, "the address is a node's, and the port is a NodePort of {winner}")
            }
            Precedence::Older => write!(f, "{winner} claims it too and is older"),
            Precedence::TieBreak => {
                write!(f, "{winner} claims it too, is as old, and sorts first by UID and name")
            }
        }
    }
}
