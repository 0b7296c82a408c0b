//! What a rule does to a packet other than to accept, drop, count or log it.

use std::fmt;

// From <linux/netfilter/xt_CT.h>.
const CT_NOTRACK: u16 = 0b11;
const CT_HELPER_NAME: usize = 12;

/// Masquerading is not among them: weir does the same to a flow that skips the stack.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Effect {
    Mark,
    Mangle,
    ClampMss,
    Dnat,
    Snat,
    Tproxy,
    Queue,
    Duplicate,
    Forward,
    Notrack,
    Helper,
    /// Any other setting of the conntrack entry.
    Conntrack,
    /// An expression or a target, by name.
    Unknown(String),
}

impl Effect {
    /// Whether the packets that skip the rule would be treated otherwise, with no probe showing it.
    pub fn needs_each_packet(&self) -> bool {
        use Effect::{Conntrack, Duplicate, Forward, Helper, Mangle, Queue, Unknown};
        matches!(self, Mangle | Queue | Duplicate | Forward | Helper | Conntrack | Unknown(_))
    }

    /// Of an iptables target with this data, in either backend.
    pub(super) fn of_target(name: &str, data: &[u8]) -> Option<Self> {
        Some(match name {
            "AUDIT" | "CHECKSUM" | "IDLETIMER" | "LED" | "LOG" | "MASQUERADE" | "NFLOG"
            | "RATEEST" | "REJECT" | "SET" | "TRACE" => return None,
            "CONNMARK" | "CONNSECMARK" | "HMARK" | "MARK" | "SECMARK" => Self::Mark,
            "CLASSIFY" | "DSCP" | "ECN" | "HL" | "TCPOPTSTRIP" | "TOS" | "TTL" => Self::Mangle,
            "TCPMSS" => Self::ClampMss,
            "DNAT" | "DNPT" | "REDIRECT" => Self::Dnat,
            "SNAT" | "SNPT" => Self::Snat,
            "TPROXY" => Self::Tproxy,
            "NFQUEUE" => Self::Queue,
            "TEE" => Self::Duplicate,
            "NOTRACK" => Self::Notrack,
            "CT" if data.get(CT_HELPER_NAME).is_some_and(|letter| *letter != 0) => Self::Helper,
            "CT" => match data.first_chunk().map(|flags| u16::from_ne_bytes(*flags)) {
                Some(flags) if flags & CT_NOTRACK != 0 => Self::Notrack,
                _ => Self::Conntrack,
            },
            _ => Self::Unknown(name.into()),
        })
    }
}

/// Goes on from the name of a rule.
impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mark => "sets a mark",
            Self::Mangle => "rewrites the packet or its priority",
            Self::ClampMss => "sets a TCP option, such as the MSS",
            Self::Dnat => "translates the destination (DNAT)",
            Self::Snat => "translates the source (SNAT)",
            Self::Tproxy => "diverts to a local socket (tproxy)",
            Self::Queue => "queues to a program",
            Self::Duplicate => "sends a copy",
            Self::Forward => "forwards to a device",
            Self::Notrack => "turns conntrack off",
            Self::Helper => "assigns a conntrack helper",
            Self::Conntrack => "changes the conntrack entry",
            Self::Unknown(name) => return write!(f, "uses {name}, which weir cannot judge"),
        })
    }
}
