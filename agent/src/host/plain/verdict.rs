//! What the judge has found.

use weir_abi::StackUse;

use crate::host::ipsec::Selector;
use crate::netlink::netfilter::Family;

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Reason {
    pub needs: StackUse,
    /// `None` for both.
    pub family: Option<Family>,
    /// Names the rule, route or device, and says what it does.
    pub text: String,
}

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Verdict {
    /// The first of each kind; none on a plain node.
    pub reasons: Vec<Reason>,
    /// Why some of netfilter's rules could not be read, so that the lists below lack them.
    pub unread: Option<String>,
    /// The base chains from which a forwarded packet can reach a rule or policy that drops it.
    pub dropping: Vec<String>,
    /// The FORWARD chains that drop all that they do not accept.
    pub closed: Vec<String>,
    /// The first rule of each table that translates destinations, as a hostPort's does.
    pub dnat: Vec<String>,
    /// The first rule of each table that assigns a conntrack helper.
    pub helpers: Vec<String>,
    /// The rules that judge each forwarded packet, so that one packet's fate does not tell the next's.
    pub per_packet: Vec<String>,
    /// What the stack does to a packet that a redirect cannot repeat, and a probe does not show.
    pub unrepeatable: Vec<String>,
    /// What the outbound IPsec policies cover.
    pub selectors: Vec<Selector>,
}

impl Verdict {
    /// For IPv4 and for IPv6.
    pub fn grades(&self) -> [StackUse; 2] {
        Family::ALL.map(|family| {
            let reasons =
                self.reasons.iter().filter(|it| it.family.is_none_or(|one| one == family));
            reasons.map(|reason| reason.needs).max().unwrap_or_default()
        })
    }

    pub(super) fn add(&mut self, needs: StackUse, family: Option<Family>, text: String) {
        self.reasons.push(Reason { needs, family, text });
    }
}
