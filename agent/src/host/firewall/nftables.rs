//! Reads nftables, which also holds the rules of iptables-nft.

use std::collections::BTreeMap;
use std::io;

use netlink_bindings::nftables::{
    IterableChainAttrs, IterableSetelemListAttrs, Nfgenmsg, OpGetchainDump, OpGetruleDump,
    OpGetsetelemDump, Request, VerdictCode,
};
use netlink_bindings::traits::NetlinkRequest;

use super::outline::{Chain, Outline, Rule, Target};
use super::{expressions, kube_proxy};
use crate::netlink::netfilter::{self, Family};
use crate::netlink::{Message, Socket, errno, text};

// From <linux/netfilter.h> and <linux/netfilter/nf_tables.h>.
const EVERY_FAMILY: u8 = 0;
const INET: u8 = 1;
const NETDEV: u8 = 5;
const BRIDGE: u8 = 7;
const DORMANT: u32 = 1;

const READ_ATTEMPTS: usize = 20;
/// The agent reads outlines between its other work, and tries again later.
const OUTLINE_ATTEMPTS: usize = 4;

pub struct NftTable {
    /// `None` for `inet`, which covers both.
    pub family: Option<Family>,
    pub name: String,
}

impl NftTable {
    /// Those that see IP packets. None in a kernel without nftables.
    pub fn all() -> io::Result<Vec<Self>> {
        let mut all = Vec::new();
        for family in [None, Some(Family::V4), Some(Family::V6)] {
            all.extend(undisturbed(READ_ATTEMPTS, |socket| {
                let mut tables = Vec::new();
                let dump = Request::new().op_gettable_dump(&header(number(family)));
                let whole = socket.ask(&dump, |(_, table)| {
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
        header(number(self.family))
    }

    /// Sorted by name. None if there is no such table, or no nftables in this kernel.
    pub fn chains(&self) -> io::Result<Vec<Chain>> {
        undisturbed(READ_ATTEMPTS, |socket| self.read_chains(socket))
    }

    fn read_chains(&self, socket: &mut Socket) -> io::Result<Option<Vec<Chain>>> {
        let mut chains = BTreeMap::new();
        let dump = Request::new().op_getchain_dump(&self.header());
        let mut whole = socket.ask(&dump, |(_, attributes)| {
            if let Some((table, chain)) = chain(attributes)
                && table == self.name
            {
                chains.insert(chain.name.clone(), chain);
            }
        })?;
        if !chains.is_empty() {
            let mut dump = Request::new().op_getrule_dump(&self.header());
            dump.encode().push_table_bytes(self.name.as_bytes());
            whole &= socket.ask(&dump, |(_, rule)| {
                let chain = rule.get_chain().ok().and_then(|name| chains.get_mut(&text(name)));
                if let Some(chain) = chain {
                    chain.rules.extend(expressions::rule(rule));
                }
            })?;
        }
        Ok(whole.then(|| chains.into_values().collect()))
    }
}

/// The live tables of every family that sees IP packets. A rule with a verdict map appears once
/// for each place that the map leads to.
pub fn outlines() -> io::Result<Vec<Outline>> {
    undisturbed(OUTLINE_ATTEMPTS, |socket| {
        let before = generation(socket)?;
        let outlines = read_outlines(socket);
        if generation(socket)? == before { outlines.map(Some) } else { Ok(None) }
    })
}

/// Each commit advances it.
fn generation(socket: &mut Socket) -> io::Result<Option<u32>> {
    let (request, mut id) = (Request::new().op_getgen_do(&header(EVERY_FAMILY)), None);
    socket.ask(&request, |(_, generation)| id = generation.get_id().ok())?;
    Ok(id)
}

fn read_outlines(socket: &mut Socket) -> io::Result<Vec<Outline>> {
    let mut tables = BTreeMap::new();
    socket.ask(&Request::new().op_gettable_dump(&header(EVERY_FAMILY)), |(header, table)| {
        if let Ok(name) = table.get_name().map(text)
            && table.get_flags().unwrap_or(0) & DORMANT == 0
            && let Some(outline) = empty_outline(header.nfgen_family, &name)
        {
            tables.insert((header.nfgen_family, name), outline);
        }
    })?;
    socket.ask(
        &Request::new().op_getchain_dump(&header(EVERY_FAMILY)),
        |(header, attributes)| {
            if let Some((table, chain)) = chain(attributes)
                && !kube_proxy::is_known(&table, &chain.name)
                && let Some(outline) = tables.get_mut(&(header.nfgen_family, table))
            {
                outline.chains.push(chain);
            }
        },
    )?;
    // Chain by chain, since kube-proxy's may hold a thousand times as many rules.
    for ((family, table), outline) in &mut tables {
        for chain in &mut outline.chains {
            chain.rules = read_rules(socket, &header(*family), table, &chain.name)?;
        }
    }
    Ok(tables.into_values().collect())
}

fn empty_outline(family: u8, name: &str) -> Option<Outline> {
    let one = Family::ALL.into_iter().find(|one| *one as u8 == family);
    let prefix = match family {
        INET => "inet",
        NETDEV => "netdev",
        BRIDGE => "bridge",
        _ => one?.name(),
    };
    let (title, link_layer) = (format!("{prefix} {name}"), matches!(family, NETDEV | BRIDGE));
    Some(Outline { title, family: one, link_layer, ..Outline::default() })
}

fn read_rules(
    socket: &mut Socket,
    header: &Nfgenmsg,
    table: &str,
    chain: &str,
) -> io::Result<Vec<Rule>> {
    let (mut dump, mut listed) = (Request::new().op_getrule_dump(header), Vec::new());
    dump.encode().push_table_bytes(table.as_bytes()).push_chain_bytes(chain.as_bytes());
    socket.ask(&dump, |(_, rule)| listed.extend(expressions::rule(rule)))?;
    let mut rules = Vec::new();
    for rule in listed {
        if let Target::Map(map) = &rule.target {
            let mut dump = Request::new().op_getsetelem_dump(header);
            dump.encode().push_table_bytes(table.as_bytes()).push_set_bytes(map.as_bytes());
            socket.ask(&dump, |(_, elements)| {
                let each = |target| Rule { id: rule.id, target, ..Rule::default() };
                rules.extend(verdicts(elements).map(each));
            })?;
        }
        rules.push(rule);
    }
    Ok(rules)
}

fn verdicts(list: IterableSetelemListAttrs<'_>) -> impl Iterator<Item = Target> {
    let elements = list.get_elements().unwrap_or_default().get_elem();
    elements.filter_map(|element| expressions::verdict(element.get_data().ok()?))
}

/// Whether a notification may change what [`outlines`] returns.
pub fn changes_outlines(Message { kind, payload, .. }: Message<'_>) -> bool {
    match i32::from(kind & 0xff) {
        libc::NFT_MSG_NEWCHAIN | libc::NFT_MSG_DELCHAIN => {
            chain(OpGetchainDump::decode_reply(payload).1)
                .is_none_or(|(table, chain)| !kube_proxy::is_known(&table, &chain.name))
        }
        libc::NFT_MSG_NEWRULE | libc::NFT_MSG_DELRULE => {
            let (_, rule) = OpGetruleDump::decode_reply(payload);
            let names = [rule.get_table(), rule.get_chain()];
            let [table, chain] = names.map(|name| name.map(text).unwrap_or_default());
            !kube_proxy::is_known(&table, &chain)
        }
        libc::NFT_MSG_NEWSETELEM | libc::NFT_MSG_DELSETELEM => {
            let (_, list) = OpGetsetelemDump::decode_reply(payload);
            !list.get_table().is_ok_and(|table| text(table) == kube_proxy::TABLE)
                && verdicts(list).next().is_some()
        }
        libc::NFT_MSG_NEWGEN | libc::NFT_MSG_NEWSET | libc::NFT_MSG_DELSET => false,
        _ => true,
    }
}

/// With its table's name, and no rules yet.
fn chain(chain: IterableChainAttrs<'_>) -> Option<(String, Chain)> {
    let (table, name) = (text(chain.get_table().ok()?), text(chain.get_name().ok()?));
    let hook = chain.get_hook().and_then(|hook| hook.get_num()).ok();
    let drops_by_default = chain.get_policy() == Ok(VerdictCode::Drop as u32);
    let translates = chain.get_type() == Ok(c"nat");
    Some((table, Chain { name, hook, drops_by_default, translates, rules: Vec::new() }))
}

fn number(family: Option<Family>) -> u8 {
    family.map_or(INET, |one| one as u8)
}

fn header(nfgen_family: u8) -> Nfgenmsg {
    Nfgenmsg { nfgen_family, ..Nfgenmsg::new() }
}

/// Repeats a read that gives `None` because the rules changed meanwhile.
fn undisturbed<T>(
    attempts: usize,
    read: impl Fn(&mut Socket) -> io::Result<Option<Vec<T>>>,
) -> io::Result<Vec<T>> {
    let absent = [Some(libc::EINVAL), Some(libc::EPROTONOSUPPORT)];
    for _ in 0..attempts {
        match netfilter::open().and_then(|mut socket| read(&mut socket)) {
            Ok(None) => {}
            Ok(Some(items)) => return Ok(items),
            Err(error) if absent.contains(&errno(&error)) => return Ok(Vec::new()),
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::other("another program keeps changing the rules"))
}
