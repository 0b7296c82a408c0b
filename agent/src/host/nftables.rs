//! An outline of the node's nftables rules, which are also those of iptables-nft.

use std::collections::BTreeMap;
use std::io;

use netlink_bindings::nftables::{
    ExprOps, IterableRuleAttrs, Nfgenmsg, Registers, Request, VerdictCode,
};

use crate::netlink::netfilter::{self, Family};
use crate::netlink::{errno, text};

const DROP: u32 = VerdictCode::Drop as u32;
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
                let dump = Request::new().op_gettable_dump(&header(family));
                let whole = netfilter::open()?.ask(&dump, |(_, table)| {
                    tables.extend(table.get_name().map(|name| Self { family, name: text(name) }));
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

    /// What begins a request about it.
    pub fn header(&self) -> Nfgenmsg {
        header(self.family)
    }

    /// Sorted by name. None if there is no such table, or no nftables in this kernel.
    pub fn chains(&self) -> io::Result<Vec<Chain>> {
        undisturbed(|| self.read_chains())
    }

    fn read_chains(&self) -> io::Result<Option<Vec<Chain>>> {
        let (mut socket, mut chains) = (netfilter::open()?, BTreeMap::new());
        let dump = Request::new().op_getchain_dump(&self.header());
        let mut whole = socket.ask(&dump, |(_, chain)| {
            if chain.get_table().is_ok_and(|table| table.to_bytes() == self.name.as_bytes())
                && let Ok(name) = chain.get_name().map(text)
            {
                let hook = chain.get_hook().and_then(|hook| hook.get_num()).ok();
                let drops_by_default = chain.get_policy() == Ok(DROP);
                chains.insert(name.clone(), Chain { name, hook, drops_by_default, rules: vec![] });
            }
        })?;
        if !chains.is_empty() {
            let mut dump = Request::new().op_getrule_dump(&self.header());
            dump.encode().push_table_bytes(self.name.as_bytes());
            whole &= socket.ask(&dump, |(_, rule)| {
                let chain = rule.get_chain().ok().and_then(|name| chains.get_mut(&text(name)));
                if let (Some(chain), Ok(id)) = (chain, rule.get_handle()) {
                    chain.rules.push(Rule { id, target: target(rule).unwrap_or(Target::Other) });
                }
            })?;
        }
        Ok(whole.then(|| chains.into_values().collect()))
    }
}

fn header(family: Option<Family>) -> Nfgenmsg {
    Nfgenmsg { nfgen_family: family.map_or(BOTH_FAMILIES, |one| one as u8), ..Nfgenmsg::new() }
}

/// Repeats a read that gives `None` because the rules changed meanwhile.
fn undisturbed<T>(read: impl Fn() -> io::Result<Option<Vec<T>>>) -> io::Result<Vec<T>> {
    let absent = [Some(libc::EINVAL), Some(libc::EPROTONOSUPPORT)];
    for _ in 0..READ_ATTEMPTS {
        match read() {
            Ok(None) => {}
            Ok(Some(items)) => return Ok(items),
            Err(error) if absent.contains(&errno(&error)) => return Ok(Vec::new()),
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("another program keeps changing the rules"))
}

fn target(rule: IterableRuleAttrs<'_>) -> Option<Target> {
    match rule.get_expressions().ok()?.get_elem().last()?.get_data().ok()? {
        ExprOps::Immediate(immediate) => {
            let verdict = immediate.get_data().and_then(|data| data.get_verdict()).ok()?;
            let denial = (verdict.get_code() == Ok(DROP)).then_some(Target::Deny);
            denial.or_else(|| verdict.get_chain().ok().map(text).map(Target::Chain))
        }
        ExprOps::Target(target) => (target.get_name() == Ok(c"REJECT")).then_some(Target::Deny),
        ExprOps::Lookup(lookup) => {
            (lookup.get_dreg() == Ok(Registers::RegVerdict as u32)).then_some(Target::Map)
        }
        ExprOps::Reject(_) => Some(Target::Deny),
        _ => None,
    }
}
