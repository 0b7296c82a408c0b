//! The legacy iptables backend, whose tables are read and replaced whole through socket options.
//!
//! A table is a run of entries. A built-in chain ends with its policy; any other chain lies between
//! an entry that names it and one that returns. Jumps and hooks are offsets into the run.

use std::collections::{BTreeSet, HashMap};
use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut, cast_slice};
use socket2::{Domain, Socket, Type};

use super::chains::{self, Edit};
use super::pass::Pass;
use crate::host::nftables::{Chain, Rule, Target};
use crate::netlink::netfilter::Family;

const LOCK: &str = "/run/xtables.lock";
const HOOKS: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

// From <linux/netfilter_ipv4/ip_tables.h>; IPv6 has the same numbers.
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const REPLACE: i32 = 64;
const ADD_COUNTERS: i32 = 65;
/// A target's size and name come before its data.
const TARGET_HEADER: usize = 32;
const DROP: i32 = -1;

type Name = [u8; 32];
type Counters = [u64; 2];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Info {
    name: Name,
    valid_hooks: u32,
    starts: [u32; 5],
    policies: [u32; 5],
    entries: u32,
    size: u32,
}

/// What precedes a table's entries, or its counters.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Prefix {
    name: Name,
    amount: u32,
    padding: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Replacement {
    name: Name,
    valid_hooks: u32,
    entries: u32,
    size: u32,
    starts: [u32; 5],
    policies: [u32; 5],
    old_entries: u32,
    old_counters: u64,
}

struct Entry {
    bytes: Range<usize>,
    /// Where its target's data starts.
    data: usize,
    kind: Kind,
}

#[derive(PartialEq)]
enum Kind {
    /// Starts the named chain, or ends the table.
    Head(String),
    Verdict(i32),
    /// The offset of a chain's first rule or, for a rule with no target, of the next rule.
    Jump(usize),
    Extension(String),
}

struct Table {
    socket: Socket,
    level: i32,
    info: Info,
    bytes: Vec<u8>,
    entries: Vec<Entry>,
}

pub(super) fn iptables_table(pass: &mut Pass, family: Family, name: &str) -> Result<bool> {
    // Reading a table that is not listed would create it.
    let listed = fs::read_to_string(format!("/proc/net/{}_tables_names", family.name()));
    if listed.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        || !listed.context("cannot list the legacy iptables tables")?.lines().any(|it| it == name)
    {
        return Ok(false);
    }
    let lock = File::options().append(true).create(true).open(LOCK);
    let _lock = (lock.and_then(|file| file.lock().map(|()| file)))
        .with_context(|| format!("cannot lock {LOCK}; mount the node's there"))?;
    let place = format!("{}tables-legacy {name}", family.name());
    let table = Table::read(family, name).with_context(|| format!("cannot read {place}"))?;
    chains::migrate(pass, &place, &table.chains(), |edit| table.apply(edit))
}

impl Table {
    fn read(family: Family, name: &str) -> io::Result<Self> {
        let (domain, level, offsets_at) = match family {
            Family::V4 => (Domain::IPV4, libc::IPPROTO_IP, 88),
            Family::V6 => (Domain::IPV6, libc::IPPROTO_IPV6, 140),
        };
        let socket = Socket::new(domain, Type::DGRAM, None)?;
        let mut info = Info::zeroed();
        info.name[..name.len()].copy_from_slice(name.as_bytes());
        get_option(&socket, level, GET_INFO, bytes_of_mut(&mut info))?;

        let prefix = Prefix { name: info.name, amount: info.size, padding: 0 };
        let mut bytes = bytes_of(&prefix).to_vec();
        bytes.resize(size_of::<Prefix>() + info.size as usize, 0);
        get_option(&socket, level, GET_ENTRIES, &mut bytes)?;
        bytes.drain(..size_of::<Prefix>());
        let entries = parse(&bytes, offsets_at)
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
    fn spans(&self) -> Vec<(String, Option<u32>, Range<usize>)> {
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

    fn chains(&self) -> Vec<Chain> {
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
        };
        let chains = spans.iter().map(|(name, hook, span)| Chain {
            name: name.clone(),
            hook: *hook,
            drops_by_default: self.entries[span.end - 1].kind == Kind::Verdict(DROP),
            rules: (span.start + usize::from(hook.is_none())..span.end - 1).map(rule).collect(),
        });
        chains.collect()
    }

    fn survivors(&self, edit: &Edit) -> Vec<usize> {
        let rules = edit.flush.iter().flat_map(|chain| &chain.rules);
        let rules = rules.chain(edit.delete_rules.iter().map(|(_, rule)| *rule));
        let mut gone: BTreeSet<u64> = rules.map(|rule| rule.id).collect();
        let deleted: BTreeSet<_> = edit.delete.iter().map(|chain| &chain.name).collect();
        for (.., span) in self.spans().into_iter().filter(|(name, ..)| deleted.contains(name)) {
            gone.extend(span.map(|index| index as u64));
        }
        (0..self.entries.len()).filter(|&index| !gone.contains(&(index as u64))).collect()
    }

    #[expect(clippy::cast_possible_truncation, reason = "the table only shrinks")]
    fn apply(&self, edit: &Edit) -> io::Result<()> {
        let survivors = self.survivors(edit);
        let (mut size, mut places) = (0, Vec::new());
        for entry in survivors.iter().map(|&index| &self.entries[index]) {
            places.push((entry.bytes.start, size as u32));
            size += entry.bytes.len();
        }
        // Whatever pointed at a deleted entry now points at the next one that stays.
        let moved = |old: usize| {
            places.get(places.partition_point(|&(from, _)| from < old)).map_or(0, |&(_, to)| to)
        };

        let mut counters = vec![Counters::default(); self.entries.len()];
        let replacement = Replacement {
            name: self.info.name,
            valid_hooks: self.info.valid_hooks,
            entries: survivors.len() as u32,
            size: size as u32,
            starts: self.info.starts.map(|offset| moved(offset as usize)),
            policies: self.info.policies.map(|offset| moved(offset as usize)),
            old_entries: self.info.entries,
            old_counters: counters.as_mut_ptr().expose_provenance() as u64,
        };
        let mut bytes = bytes_of(&replacement).to_vec();
        for entry in survivors.iter().map(|&index| &self.entries[index]) {
            let verdict = bytes.len() + entry.data - entry.bytes.start;
            bytes.extend(&self.bytes[entry.bytes.clone()]);
            if let Kind::Jump(offset) = entry.kind {
                bytes[verdict..verdict + 4].copy_from_slice(&moved(offset).to_ne_bytes());
            }
        }
        // SAFETY: `counters` outlives the call, and has the `old_entries` elements that it writes.
        unsafe { self.set_option(REPLACE, &bytes) }?;

        let kept: Vec<Counters> = survivors.iter().map(|&index| counters[index]).collect();
        let prefix = Prefix { name: self.info.name, amount: kept.len() as u32, padding: 0 };
        // SAFETY: this option's value holds no pointer.
        unsafe { self.set_option(ADD_COUNTERS, &[bytes_of(&prefix), cast_slice(&kept)].concat()) }
    }

    /// # Safety
    ///
    /// Any pointer within `value` must be valid for what the option does with it.
    unsafe fn set_option(&self, option: i32, value: &[u8]) -> io::Result<()> {
        let length = value.len().try_into().map_err(io::Error::other)?;
        // SAFETY: the kernel reads `length` bytes of `value`; the caller vouches for the rest.
        let result = unsafe {
            libc::setsockopt(
                self.socket.as_raw_fd(),
                self.level,
                option,
                value.as_ptr().cast(),
                length,
            )
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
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

/// `offsets_at` is where an entry has the offsets of its target and of the next entry.
fn parse(table: &[u8], offsets_at: usize) -> Option<Vec<Entry>> {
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
        entries.push(Entry { bytes: start..end, data: target + TARGET_HEADER, kind });
        start = end;
    }
    Some(entries)
}
