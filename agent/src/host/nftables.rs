//! An outline of the node's nftables rules, which are also those of iptables-nft.

use std::collections::BTreeMap;
use std::io;

use crate::netlink::netfilter::{self, Family};
use crate::netlink::{Attributes, Request, flag};

// From <linux/netfilter/nf_tables.h>.
pub const SUBSYSTEM: u8 = 10;
pub const CHAIN_NAME: u16 = 3;
pub const RULE_CHAIN: u16 = 2;
pub const RULE_HANDLE: u16 = 3;
const GET_TABLE: u8 = 1;
const GET_CHAIN: u8 = 4;
const GET_RULE: u8 = 7;
/// The same for a table, a chain and a rule.
const TABLE: u16 = 1;
const CHAIN_HOOK: u16 = 4;
const HOOK_NUMBER: u16 = 1;
const CHAIN_POLICY: u16 = 5;
const RULE_EXPRESSIONS: u16 = 4;
const EXPRESSION_NAME: u16 = 1;
const EXPRESSION_DATA: u16 = 2;
const IMMEDIATE_VERDICT: &[u16] = &[2, 2];
const VERDICT_CODE: u16 = 1;
const VERDICT_CHAIN: u16 = 2;
const TARGET_NAME: u16 = 1;
const LOOKUP_RESULT: u16 = 3;
const VERDICT_REGISTER: u32 = 0;
const DROP: u32 = 0;
const BOTH_FAMILIES: u8 = 1;

pub const PREROUTING: u32 = 0;
pub const FORWARD: u32 = 2;
pub const POSTROUTING: u32 = 4;

const READ_ATTEMPTS: usize = 20;

#[derive(Clone, Debug, Default)]
pub struct Chain {
    pub name: String,
    /// The netfilter hook of a base chain.
    pub hook: Option<u32>,
    pub drops_by_default: bool,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug)]
pub struct Rule {
    /// The kernel's name for it.
    pub id: u64,
    pub target: Target,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Target {
    Chain(String),
    /// DROP or REJECT.
    Deny,
    /// Whatever a verdict map says.
    Map,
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

    /// Whether it is a base chain with rules that see a packet before it is routed or sent.
    pub fn dispatches(&self) -> bool {
        self.hook.is_some_and(|hook| hook != POSTROUTING) && !self.rules.is_empty()
    }
}

pub struct Table {
    /// `None` for `inet`, which covers both.
    pub family: Option<Family>,
    pub name: String,
}

impl Table {
    /// Those that see IP packets. None in a kernel without nftables.
    pub fn all() -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for family in [None, Some(Family::V4), Some(Family::V6)] {
            all.extend(undisturbed(|| {
                let mut tables = Vec::new();
                let dump = request(GET_TABLE, flag::DUMP, family);
                let whole = netfilter::open()?.exchange(dump, |message| {
                    let name = netfilter::attributes(message).text(TABLE);
                    tables.extend(name.map(|name| Self { family, name }));
                })?;
                Ok(whole.then_some(tables))
            })?);
        }
        Ok(all)
    }

    /// Its family and name, as `nft` writes them.
    pub fn title(&self) -> String {
        format!("{} {}", self.family.map_or("inet", Family::name), self.name)
    }

    pub fn request(&self, command: u8, flags: u16) -> Request {
        request(command, flags, self.family).text(TABLE, &self.name)
    }

    /// Sorted by name. None if there is no such table, or no nftables in this kernel.
    pub fn chains(&self) -> io::Result<Vec<Chain>> {
        undisturbed(|| self.read_chains())
    }

    fn read_chains(&self) -> io::Result<Option<Vec<Chain>>> {
        let (mut socket, mut chains) = (netfilter::open()?, BTreeMap::new());
        let mut whole = socket.exchange(self.request(GET_CHAIN, flag::DUMP), |message| {
            let chain = netfilter::attributes(message);
            if chain.text(TABLE).is_some_and(|table| table == self.name)
                && let Some(name) = chain.text(CHAIN_NAME)
            {
                let hook = chain.nested(CHAIN_HOOK).and_then(|hook| number(hook, HOOK_NUMBER));
                let drops_by_default = number(chain, CHAIN_POLICY) == Some(DROP);
                chains.insert(name.clone(), Chain { name, hook, drops_by_default, rules: vec![] });
            }
        })?;
        if !chains.is_empty() {
            whole &= socket.exchange(self.request(GET_RULE, flag::DUMP), |message| {
                let rule = netfilter::attributes(message);
                let chain = rule.text(RULE_CHAIN).and_then(|name| chains.get_mut(&name));
                if let (Some(chain), Some(handle)) = (chain, rule.get(RULE_HANDLE)) {
                    let target = target(rule).unwrap_or(Target::Other);
                    chain.rules.push(Rule { id: u64::from_be_bytes(handle), target });
                }
            })?;
        }
        Ok(whole.then(|| chains.into_values().collect()))
    }
}

fn request(command: u8, flags: u16, family: Option<Family>) -> Request {
    netfilter::request(SUBSYSTEM, command, flags, family.map_or(BOTH_FAMILIES, |one| one as u8))
}

/// Repeats a read that gives `None` because the rules changed meanwhile.
fn undisturbed<T>(read: impl Fn() -> io::Result<Option<Vec<T>>>) -> io::Result<Vec<T>> {
    let absent = [Some(libc::EINVAL), Some(libc::EPROTONOSUPPORT)];
    for _ in 0..READ_ATTEMPTS {
        match read() {
            Ok(None) => {}
            Ok(Some(items)) => return Ok(items),
            Err(error) if absent.contains(&error.raw_os_error()) => return Ok(Vec::new()),
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("another program keeps changing the rules"))
}

fn number(attributes: Attributes, kind: u16) -> Option<u32> {
    attributes.get(kind).map(u32::from_be_bytes)
}

fn target(rule: Attributes) -> Option<Target> {
    let last = Attributes(rule.nested(RULE_EXPRESSIONS)?.all().last()?.1);
    let data = last.nested(EXPRESSION_DATA)?;
    match last.text(EXPRESSION_NAME)?.as_str() {
        "immediate" => {
            let verdict = data.within(IMMEDIATE_VERDICT)?;
            let denial = (number(verdict, VERDICT_CODE)? == DROP).then_some(Target::Deny);
            denial.or_else(|| verdict.text(VERDICT_CHAIN).map(Target::Chain))
        }
        "target" => (data.text(TARGET_NAME)? == "REJECT").then_some(Target::Deny),
        "lookup" => (number(data, LOOKUP_RESULT)? == VERDICT_REGISTER).then_some(Target::Map),
        "reject" => Some(Target::Deny),
        _ => None,
    }
}
