//! Edits a legacy iptables table, which is replaced whole through socket options.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};

use super::chains::{self, Edit};
use super::pass::Pass;
use crate::host::firewall::legacy::{self, Kind, LegacyTable, Name, Prefix};
use crate::netlink::netfilter::Family;

const LOCK: &str = "/run/xtables.lock";

// From <linux/netfilter_ipv4/ip_tables.h>; IPv6 has the same numbers.
const REPLACE: i32 = 64;
const ADD_COUNTERS: i32 = 65;

type Counters = [u64; 2];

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

pub(super) fn iptables_table(pass: &mut Pass, family: Family, name: &str) -> Result<bool> {
    let listed = legacy::names(family).context("cannot list the legacy iptables tables")?;
    if !listed.iter().any(|it| it == name) {
        return Ok(false);
    }
    let lock = File::options().append(true).create(true).open(LOCK);
    let _lock = (lock.and_then(|file| file.lock().map(|()| file)))
        .with_context(|| format!("cannot lock {LOCK}; mount the node's there"))?;
    let place = format!("{}tables-legacy {name}", family.name());
    let table = LegacyTable::read(family, name).with_context(|| format!("cannot read {place}"))?;
    chains::migrate(pass, &place, &table.chains(), |edit| apply(&table, edit))
}

fn survivors(table: &LegacyTable, edit: &Edit) -> Vec<usize> {
    let rules = edit.flush.iter().flat_map(|chain| &chain.rules);
    let rules = rules.chain(edit.delete_rules.iter().map(|(_, rule)| *rule));
    let mut gone: BTreeSet<u64> = rules.map(|rule| rule.id).collect();
    let deleted: BTreeSet<_> = edit.delete.iter().map(|chain| &chain.name).collect();
    for (.., span) in table.spans().into_iter().filter(|(name, ..)| deleted.contains(name)) {
        gone.extend(span.map(|index| index as u64));
    }
    (0..table.entries.len()).filter(|&index| !gone.contains(&(index as u64))).collect()
}

#[expect(clippy::cast_possible_truncation, reason = "the table only shrinks")]
fn apply(table: &LegacyTable, edit: &Edit) -> io::Result<()> {
    let survivors = survivors(table, edit);
    let (mut size, mut places) = (0, Vec::new());
    for entry in survivors.iter().map(|&index| &table.entries[index]) {
        places.push((entry.bytes.start, size as u32));
        size += entry.bytes.len();
    }
    // Whatever pointed at a deleted entry now points at the next one that stays.
    let moved = |old: usize| {
        places.get(places.partition_point(|&(from, _)| from < old)).map_or(0, |&(_, to)| to)
    };

    let mut counters = vec![Counters::default(); table.entries.len()];
    let replacement = Replacement {
        name: table.info.name,
        valid_hooks: table.info.valid_hooks,
        entries: survivors.len() as u32,
        size: size as u32,
        starts: table.info.starts.map(|offset| moved(offset as usize)),
        policies: table.info.policies.map(|offset| moved(offset as usize)),
        old_entries: table.info.entries,
        old_counters: counters.as_mut_ptr().expose_provenance() as u64,
    };
    let mut bytes = bytes_of(&replacement).to_vec();
    for entry in survivors.iter().map(|&index| &table.entries[index]) {
        let verdict = bytes.len() + entry.data - entry.bytes.start;
        bytes.extend(&table.bytes[entry.bytes.clone()]);
        if let Kind::Jump(offset) = entry.kind {
            bytes[verdict..verdict + 4].copy_from_slice(&moved(offset).to_ne_bytes());
        }
    }
    // SAFETY: `counters` outlives the call, and has the `old_entries` elements that it writes.
    unsafe { set_option(table, REPLACE, &bytes) }?;

    let kept: Vec<Counters> = survivors.iter().map(|&index| counters[index]).collect();
    let prefix = Prefix { name: table.info.name, amount: kept.len() as u32, padding: 0 };
    // SAFETY: this option's value holds no pointer.
    unsafe { set_option(table, ADD_COUNTERS, &[bytes_of(&prefix), cast_slice(&kept)].concat()) }
}

/// # Safety
///
/// Any pointer within `value` must be valid for what the option does with it.
unsafe fn set_option(table: &LegacyTable, option: i32, value: &[u8]) -> io::Result<()> {
    let length = value.len().try_into().map_err(io::Error::other)?;
    // SAFETY: the kernel reads `length` bytes of `value`; the caller vouches for the rest.
    let result = unsafe {
        libc::setsockopt(
            table.socket.as_raw_fd(),
            table.level,
            option,
            value.as_ptr().cast(),
            length,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
