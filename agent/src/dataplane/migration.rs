//! Map migration: copies what the programs have learned from displaced maps into their successors.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use aya_obj::generated::bpf_map_type;
use bytemuck::pod_read_unaligned;
use tracing::{info, warn};
use weir_abi::{Flow, names, state, tick};

use super::entries::for_each_entry;
use super::layout::{self, Conversion, Layout, Pinned};
use super::map::{RawMap, is_full};
use super::maps::Maps;
use super::pins::{self, PinDir};
use super::segments::Segments;
use super::shared::{FlowTable, PresenceFilter, RuntimeWords};

/// Longer than any one run of a program, so that all have seen a change.
const GRACE: Duration = Duration::from_millis(20);

/// The maps whose loss a client can notice.
const NOTICED: [&str; 4] = [names::FLOWS, names::PENDING, names::AFFINITY, names::SOCKETS];

/// The maps that take the place of the displaced ones.
#[derive(Clone, Copy)]
pub struct Successors<'a> {
    pub maps: &'a Maps,
    pub runtime: &'a RuntimeWords,
    pub presence: &'a PresenceFilter,
}

/// One displaced map and its successor.
struct MapCopy {
    name: String,
    from: RawMap,
    to: RawMap,
    conversion: Option<Conversion>,
}

#[derive(Default)]
struct Tally {
    copied: u64,
    lost: u64,
}

impl MapCopy {
    fn table(&self) -> Option<FlowTable> {
        match self.name.as_str() {
            names::FLOWS => Some(FlowTable::Confirmed),
            names::PENDING => Some(FlowTable::Pending),
            _ => None,
        }
    }

    fn is_array(&self) -> bool {
        self.to.shape().is(bpf_map_type::BPF_MAP_TYPE_ARRAY)
            || self.to.shape().is(bpf_map_type::BPF_MAP_TYPE_PERCPU_ARRAY)
    }

    /// Adds the entries that the successor lacks; those that it has are newer.
    fn run(&self, new: Successors<'_>) -> Result<Tally> {
        let mut tally = Tally::default();
        let mut put = |entry: Option<(&[u8], &[u8])>| {
            let sizes = (self.to.key_length(), self.to.value_length());
            let Some((key, value)) = entry.filter(|(key, value)| (key.len(), value.len()) == sizes)
            else {
                tally.lost += 1;
                return Ok(());
            };
            if let Some(table) = self.table() {
                let (key, flow) = (pod_read_unaligned(key), pod_read_unaligned::<Flow>(value));
                if flow.state == state::MOVED {
                    return Ok(());
                }
                new.presence.stamp(new.runtime, table, &key, &flow);
            }
            let written = if self.is_array() {
                self.to.update(key, value)
            } else {
                self.to.insert_new(key, value).map(drop)
            };
            match written {
                Ok(()) => tally.copied += 1,
                // A shorter array has fewer counters, as it was asked to.
                Err(error) if is_full(&error) => tally.lost += u64::from(!self.is_array()),
                Err(error) => return Err(error),
            }
            Ok(())
        };
        for_each_entry(&self.from, |key, value| match self.conversion {
            None => put(Some((key, value))),
            Some(conversion) => {
                let converted = (conversion.convert)(key, value);
                put(converted.as_ref().map(|(key, value)| (&key[..], &value[..])))
            }
        })
        .with_context(|| format!("cannot copy {}", self.name))?;
        Ok(tally)
    }
}

/// The step from an earlier agent's maps to this one's.
pub struct MapMigration {
    copies: Vec<MapCopy>,
    /// Maps of a format that this agent cannot read.
    abandoned: Vec<(String, Pinned)>,
    directories: Vec<PathBuf>,
}

impl MapMigration {
    pub fn prepare(
        pins: &PinDir,
        layout: &Layout,
        maps: &BTreeMap<String, Segments>,
    ) -> Result<Self> {
        let own = pins::layout_path(pins.path(), layout.version);
        let mut directories = pins::map_directories(pins.path()).context("cannot list the pins")?;
        directories.retain(|directory| directory.path != own);

        let (mut copies, mut abandoned) = (Vec::new(), Vec::new());
        for directory in directories.iter().rev() {
            for (name, to) in maps.iter().filter(|(name, _)| !layout::is_derived(name)) {
                let Some(from) = layout::open_pinned(directory, name)? else { continue };
                let to = &to.first;
                if from.map.first.id() == to.id() {
                    continue;
                }
                let conversion = (layout.conversions.iter().copied())
                    .find(|known| known.map == name && known.from_format == from.format);
                let alike = from.format == layout.format(name)
                    && from.map.first.shape().differs_only_in_size(&to.shape());
                if alike || conversion.is_some() {
                    let copy =
                        |from| MapCopy { name: name.clone(), from, to: to.clone(), conversion };
                    copies.extend(from.map.all().map(copy));
                } else {
                    abandoned.push((name.clone(), from));
                }
            }
        }
        // Pending flows change fastest, so they are copied closest to the switch.
        copies.sort_by_key(|step| step.name == names::PENDING);
        let directories = directories.into_iter().map(|directory| directory.path).collect();
        Ok(Self { copies, abandoned, directories })
    }

    /// Copies the maps, lets `switch` replace the programs, and removes the old pins.
    pub fn run(&self, new: Successors<'_>, switch: impl FnOnce() -> Result<()>) -> Result<()> {
        let result = self.copy_around(new, switch);
        new.runtime.holding().store(0, Ordering::SeqCst);
        result?;
        settle_pending(new).context("cannot move the flows out of weir_pending")?;

        for (name, old) in self.abandoned.iter().filter(|(name, _)| NOTICED.contains(&&**name)) {
            let entries = old.map.count().ok();
            if entries != Some(0) {
                let format = old.format;
                warn!(
                    map = name,
                    format,
                    entries,
                    "could not migrate a map of unknown format; its flows start afresh"
                );
            }
        }
        for directory in &self.directories {
            pins::remove(directory)
                .with_context(|| format!("cannot remove {}", directory.display()))?;
        }
        Ok(())
    }

    fn copy_around(&self, new: Successors<'_>, switch: impl FnOnce() -> Result<()>) -> Result<()> {
        let copies = |name: &str| self.copies.iter().any(|step| step.name == name);
        // New flows wait in the table that old and new programs share, so none is missed.
        let none_added = copies(names::FLOWS) && !copies(names::PENDING);
        if none_added {
            new.runtime.holding().store(1, Ordering::SeqCst);
            std::thread::sleep(GRACE);
        }
        let tallies = self.copies.iter().map(|step| step.run(new));
        let tallies = tallies.collect::<Result<Vec<_>>>()?;
        let drop_superseded = || {
            let dropped = if copies(names::FLOWS) { drop_superseded(new.maps) } else { Ok(()) };
            dropped.context("cannot compare the flow tables")
        };
        drop_superseded()?;
        switch()?;

        for (step, mut tally) in self.copies.iter().zip(tallies).rev() {
            if !(none_added && step.name == names::FLOWS || step.is_array()) {
                // The old programs have added entries since.
                tally = step.run(new)?;
            }
            let (map, Tally { copied, lost }) = (&step.name, tally);
            if lost == 0 {
                info!(map, entries = copied, "migrated a map");
            } else {
                warn!(map, copied, lost, "could not migrate all of a map");
            }
        }
        drop_superseded()
    }
}

/// Removes the copies of flows whose ports a new flow has taken since; they would hide it.
fn drop_superseded(maps: &Maps) -> io::Result<()> {
    for entry in maps.pending.entries() {
        let (key, new) = entry?;
        let is_older = |copy: Flow| tick::since(copy.created, new.created) > 0;
        if new.state != state::MOVED && maps.flows.get(&key)?.is_some_and(is_older) {
            maps.flows.delete(&key)?;
        }
    }
    Ok(())
}

/// Moves the flows that opened during a copy, or that layout 1 had yet to confirm, to `weir_flows`.
/// One for which that has no room works on where it is.
fn settle_pending(new: Successors<'_>) -> io::Result<()> {
    let Maps { flows, pending, .. } = new.maps;
    if pending.entries().next().is_none() {
        return Ok(());
    }
    std::thread::sleep(GRACE);
    for entry in pending.entries() {
        let (key, _) = entry?;
        // Read again, to lose as little as may be of what a packet changes meanwhile.
        if let Some(flow) = pending.get(&key)?.filter(|flow| flow.state != state::MOVED) {
            new.presence.stamp_anywhere(new.runtime, &key, &flow);
            match flows.put_new(&key, &flow) {
                Err(error) if !is_full(&error) => return Err(error),
                _ => {}
            }
        }
    }
    // A program that has missed the copy must still find the original.
    std::thread::sleep(GRACE);
    for entry in pending.entries() {
        let (key, flow) = entry?;
        if flow.state == state::MOVED || flows.get(&key)?.is_some() {
            pending.delete(&key)?;
        }
    }
    Ok(())
}
