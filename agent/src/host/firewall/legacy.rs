//! Reads the legacy iptables backend, whose tables come whole through socket options.
//!
//! A table is a run of entries. A built-in chain ends with its policy; any other chain lies between
//! an entry that names it and one that returns. Jumps and hooks are offsets into the run.

use std::collections::HashMap;
use std::ffi::CStr;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::{fs, io};

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use socket2::{Domain, Socket, Type};

use super::effect::Effect;
use super::outline::{Chain, Outline, Rule, Target};
use super::{kube_proxy, variance};
use crate::netlink::netfilter::Family;

const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

// From <linux/netfilter_ipv4/ip_tables.h>; IPv6 has the same numbers.
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
/// A target's size and name come before its data.
const TARGET_HEADER: usize = 32;
const DROP: i32 = -1;
const QUEUE: i32 = -4;
/// How often a table is read while others keep replacing it.
const READ_ATTEMPTS: usize = 4;

pub type Name = [u8; 32];

#[repr(C)]
#[derive(Clone, Copy, Eq, PartialEq, Pod, Zeroable)]
pub struct Info {
    pub name: Name,
    pub valid_hooks: u32,
    pub starts: [u32; 5],
    pub policies: [u32; 5],
    pub entries: u32,
    size: u32,
}

/// What precedes a table's entries, or its counters.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Prefix {
    pub name: Name,
    pub amount: u32,
    pub padding: u32,
}

pub struct Entry {
    pub bytes: Range<usize>,
    /// Where its target's data starts.
    pub data: usize,
    pub kind: Kind,
    unconditional: bool,
    varies_by: Option<String>,
}

#[derive(PartialEq)]
pub enum Kind {
    /// Starts the named chain, or ends the table.
    Head(String),
    Verdict(i32),
    /// The offset of a chain's first rule or, for a rule with no target, of the next rule.
    Jump(usize),
    Extension(String),
}

pub struct LegacyTable {
    pub socket: Socket,
    pub level: i32,
    pub info: Info,
    pub bytes: Vec<u8>,
    pub entries: Vec<Entry>,
}

/// The tables that exist. Asking for any other would create it.
pub fn names(family: Family) -> io::Result<Vec<String>> {
    match fs::read_to_string(format!("/proc/thread-self/net/{}_tables_names", family.name())) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => Ok(listed?.lines().map(String::from).collect()),
    }
}

fn each_table<T>(read: impl Fn(Family, &str) -> io::Result<T>) -> io::Result<Vec<T>> {
    let mut all = Vec::new();
    for family in Family::ALL {
        for name in names(family)? {
            all.push(read(family, &name)?);
        }
    }
    Ok(all)
}

/// The tables' sizes, which are cheap to read and change with nearly every edit.
pub fn fingerprint() -> io::Result<Vec<Info>> {
    each_table(|family, name| Ok(ask_info(family, name)?.2))
}

pub fn outlines() -> io::Result<Vec<Outline>> {
    each_table(|family, name| {
        let was_replaced = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        let mut attempts = (0..READ_ATTEMPTS).map(|_| LegacyTable::read(family, name));
        let table = (attempts.find(|read| !read.as_ref().is_err_and(was_replaced)))
            .ok_or_else(|| io::Error::other("another program keeps changing the rules"))??;
        Ok(Outline {
            title: format!("{}tables-legacy {name}", family.name()),
            family: Some(family),
            link_layer: false,
            legacy: true,
            chains: table.chains_where(|chain| !kube_proxy::is_known(name, chain)),
        })
    })
}

/// With the socket that was asked, and the level of its options.
fn ask_info(family: Family, name: &str) -> io::Result<(Socket, i32, Info)> {
    let (domain, level) = match family {
        Family::V4 => (Domain::IPV4, libc::IPPROTO_IP),
        Family::V6 => (Domain::IPV6, libc::IPPROTO_IPV6),
    };
    let socket = Socket::new(domain, Type::DGRAM, None)?;
    let mut info = Info::zeroed();
    info.name[..name.len()].copy_from_slice(name.as_bytes());
    get_option(&socket, level, GET_INFO, bytes_of_mut(&mut info))?;
    Ok((socket, level, info))
}

impl LegacyTable {
    pub fn read(family: Family, name: &str) -> io::Result<Self> {
        let (socket, level, info) = ask_info(family, name)?;
        let prefix = Prefix { name: info.name, amount: info.size, padding: 0 };
        let mut bytes = bytes_of(&prefix).to_vec();
        bytes.resize(size_of::<Prefix>() + info.size as usize, 0);
        get_option(&socket, level, GET_ENTRIES, &mut bytes)?;
        bytes.drain(..size_of::<Prefix>());
        let entries = parse(&bytes, family)
            .ok_or_else(|| io::Error::other("the table has an unknown layout"))?;
        Ok(Self { socket, level, info, bytes, entries })
    }

    fn hook_at(&self, offsets: [u32; 5], entry: &Entry) -> Option<u32> {
        (0..5).zip(offsets).find_map(|(hook, offset)| {
            let used = self.info.valid_hooks & (1 << hook) != 0;
            (used && offset as usize == entry.bytes.start).then_some(hook)
        })
    }

    /// Each chain's name, hook and entries: its head if it has one, its rules, and its last word.
    pub fn spans(&self) -> Vec<(String, Option<u32>, Range<usize>)> {
        let mut spans: Vec<(_, _, Range<usize>)> = Vec::new();
        let within_chains = &self.entries[..self.entries.len().saturating_sub(1)];
        for (index, entry) in within_chains.iter().enumerate() {
            if let Kind::Head(name) = &entry.kind {
                spans.push((name.clone(), None, index..index));
            } else if let Some(hook) = self.hook_at(self.info.starts, entry) {
                spans.push((HOOKS[hook as usize].to_owned(), Some(hook), index..index));
            }
            if let Some((.., span)) = spans.last_mut() {
                span.end = index + 1;
            }
        }
        spans
    }

    pub fn chains(&self) -> Vec<Chain> {
        self.chains_where(|_| true)
    }

    fn chains_where(&self, wanted: impl Fn(&str) -> bool) -> Vec<Chain> {
        let spans = self.spans();
        let by_first_rule: HashMap<_, _> = (spans.iter().filter(|(_, hook, _)| hook.is_none()))
            .map(|(name, _, span)| (self.entries[span.start].bytes.end, name))
            .collect();
        let rule = |index: usize| Rule {
            id: index as u64,
            target: match &self.entries[index].kind {
                Kind::Verdict(DROP) => Target::Deny,
                Kind::Extension(name) if name == "REJECT" => Target::Deny,
                Kind::Jump(offset) => by_first_rule
                    .get(offset)
                    .map_or(Target::Other, |&name| Target::Chain(name.clone())),
                _ => Target::Other,
            },
            unconditional: self.entries[index].unconditional,
            effect: self.effect(&self.entries[index]),
            decides: match &self.entries[index].kind {
                Kind::Jump(offset) => *offset != self.entries[index].bytes.end,
                Kind::Extension(name) => name == "REJECT",
                Kind::Head(_) | Kind::Verdict(_) => true,
            },
            varies_by: self.entries[index].varies_by.clone(),
        };
        let chains =
            spans.iter().filter(|(name, ..)| wanted(name)).map(|(name, hook, span)| Chain {
                name: name.clone(),
                hook: *hook,
                drops_by_default: self.entries[span.end - 1].kind == Kind::Verdict(DROP),
                translates: self.info.name.starts_with(b"nat\0"),
                rules: (span.start + usize::from(hook.is_none())..span.end - 1).map(rule).collect(),
            });
        chains.collect()
    }

    fn effect(&self, entry: &Entry) -> Option<Effect> {
        match &entry.kind {
            Kind::Verdict(QUEUE) => Some(Effect::Queue),
            Kind::Extension(name) => {
                Effect::of_target(name, &self.bytes[entry.data..entry.bytes.end])
            }
            Kind::Head(_) | Kind::Verdict(_) | Kind::Jump(_) => None,
        }
    }
}

fn get_option(socket: &Socket, level: i32, option: i32, value: &mut [u8]) -> io::Result<()> {
    let mut length = value.len().try_into().map_err(io::Error::other)?;
    // SAFETY: the kernel reads and writes at most `length` bytes of `value`.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            option,
            value.as_mut_ptr().cast(),
            &raw mut length,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn parse(table: &[u8], family: Family) -> Option<Vec<Entry>> {
    // An entry has its selectors, a word, the offsets of its target and of the next entry, counters,
    // and then its matches.
    let (offsets_at, matches_at) = match family {
        Family::V4 => (88, 112),
        Family::V6 => (140, 168),
    };
    let text = |bytes| Some(CStr::from_bytes_until_nul(bytes).ok()?.to_string_lossy().into_owned());
    let (mut start, mut entries) = (0, Vec::new());
    while start < table.len() {
        let offset = |at| Some(u16::from_ne_bytes(*table.get(start + at..)?.first_chunk()?));
        let target = start + usize::from(offset(offsets_at)?);
        let end = start + usize::from(offset(offsets_at + 2)?);
        let (header, data) = table.get(target..end)?.split_at_checked(TARGET_HEADER)?;
        let kind = match text(&header[2..])? {
            name if name == "ERROR" => Kind::Head(text(data)?),
            name if name.is_empty() => {
                let verdict = i32::from_ne_bytes(*data.first_chunk()?);
                usize::try_from(verdict).map_or(Kind::Verdict(verdict), Kind::Jump)
            }
            name => Kind::Extension(name),
        };
        let selectors = &table[start..start + offsets_at - 4];
        let unconditional = target == start + matches_at && selectors.iter().all(|it| *it == 0);
        // A match begins as a target does, with its size and its name.
        let (mut matches, mut varies_by) = (table.get(start + matches_at..target)?, None);
        while let Some(size) = matches.first_chunk().map(|size| u16::from_ne_bytes(*size)) {
            varies_by = varies_by.or(variance::of_match(&text(&matches[2..])?));
            matches = matches.get(usize::from(size).max(TARGET_HEADER)..)?;
        }
        entries.push(Entry {
            bytes: start..end,
            data: target + TARGET_HEADER,
            kind,
            unconditional,
            varies_by,
        });
        start = end;
    }
    Some(entries)
}
