//! Tables, chains and rules, reduced to where a rule leads and what it does besides.

use super::effect::Effect;
use crate::netlink::netfilter::Family;

pub const PREROUTING: u32 = 0;
pub const FORWARD: u32 = 2;
pub const POSTROUTING: u32 = 4;
pub const INGRESS: u32 = 5;

/// One table, without kube-proxy's chains.
#[derive(Clone, Debug, Default)]
pub struct Outline {
    /// As in `inet filter` or `iptables-legacy mangle`.
    pub title: String,
    /// `None` if it sees both.
    pub family: Option<Family>,
    /// Whether it is a `bridge` or `netdev` table, whose hooks have numbers of their own.
    pub link_layer: bool,
    /// Whether its rules are known by position, and not by handle.
    pub legacy: bool,
    pub chains: Vec<Chain>,
}

#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub name: String,
    /// The netfilter hook of a base chain.
    pub hook: Option<u32>,
    pub drops_by_default: bool,
    /// Whether it is a base chain for NAT.
    pub translates: bool,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, Default)]
pub struct Rule {
    /// The kernel's name for it.
    pub id: u64,
    pub target: Target,
    /// Whether it matches every packet.
    pub unconditional: bool,
    pub effect: Option<Effect>,
    /// Whether it has a verdict or a jump, and does not only count or log.
    pub decides: bool,
    /// What it matches on that may differ between the packets of one flow.
    pub varies_by: Option<String>,
}

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub enum Target {
    Chain(String),
    /// DROP or REJECT.
    Deny,
    /// Whatever the verdict map of this name says.
    Map(String),
    #[default]
    Other,
}

impl Chain {
    pub fn jumps(&self) -> impl Iterator<Item = (&Rule, &str)> {
        self.rules.iter().filter_map(|rule| match &rule.target {
            Target::Chain(name) => Some((rule, name.as_str())),
            _ => None,
        })
    }

    pub fn denies(&self) -> bool {
        self.drops_by_default || self.rules.iter().any(|rule| rule.target == Target::Deny)
    }

    /// Whether it denies all that no rule accepts, by its policy or by a rule.
    pub fn is_closed(&self) -> bool {
        self.drops_by_default
            || self.rules.iter().any(|rule| rule.unconditional && rule.target == Target::Deny)
    }

    /// Whether it is a base chain with rules that see a packet before it is routed or sent.
    pub fn dispatches(&self) -> bool {
        self.hook.is_some_and(|hook| hook != POSTROUTING) && !self.rules.is_empty()
    }
}
