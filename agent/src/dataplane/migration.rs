//! Carries what the programs have learned from displaced maps into their successors.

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

use super::layout::{self, Conversion, Layout, Pinned};
use super::map::{PAGE, RawMap};
use super::pins::{self, MapDirectory, PinDir};
use super::service_tables::is_full;
use super::shared::Table;
use super::sizes::Sizes;
use super::{Dataplane, Options};

/// Longer than any one run of a program, so that all have seen a change.
const GRACE: Duration = Duration::from_millis(20);

/// The maps whose loss a client can notice.
const NOTICED: [&str; 4] = [names::FLOWS, names::PENDING, names::AFFINITY, names::SOCKETS];

/// Where both flow tables are to change size: the sizes that change only the confirmed one.
pub fn intermediate_sizes(pins: &PinDir, options: &Options) -> Option<Sizes> {
    let own = MapDirectory::of(pins.path(), options.layout.version);
    let resized_from = |name| {
        let entries = layout::open_pinned(&own, name).ok()??.map.shape().max_entries;
        (Some(entries) != options.sizes.entries(name)).then_some(entries)
    };
    resized_from(names::FLOWS)?;
    resized_from(names::PENDING).map(|entries| options.sizes.with_pending_entries(entries))
}

fn for_each_entry(
    map: &RawMap,
    mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let (key_length, value_length) = (map.key_length(), map.value_length());
    let shape = map.shape();
    if shape.is(bpf_map_type::BPF_MAP_TYPE_LPM_TRIE) {
        let (mut previous, mut key) = (None::<Vec<u8>>, vec![0; key_length]);
        let mut value = vec![0; value_length];
        while map.next_key(previous.as_deref(), &mut key)? {
            if map.lookup(&key, &mut value)? {
                visit(&key, &value)?;
            }
            previous = Some(key.clone());
        }
        return Ok(());
    }
    if key_length == 0 || value_length == 0 {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let page = PAGE.min(shape.max_entries as usize + 1);
    let (mut keys, mut values) = (vec![0; page * key_length], vec![0; page * value_length]);
    let mut from = None;
    loop {
        let (count, next) = map.lookup_batch(from, &mut keys, &mut values)?;
        let entries = keys.chunks(key_length).zip(values.chunks(value_length));
        entries.take(count).try_for_each(|(key, value)| visit(key, value))?;
        from = next;
        if from.is_none() {
            return Ok(());
        }
    }
}

pub fn count(map: &RawMap) -> io::Result<u64> {
    let mut count = 0;
    for_each_entry(map, |_, _| {
        count += 1;
        Ok(())
    })?;
    Ok(count)
}

/// For a map that nothing else writes meanwhile.
pub fn copy(from: &RawMap, to: &RawMap) -> io::Result<()> {
    for_each_entry(from, |key, value| to.update(key, value))
}

/// One displaced map and its successor.
struct Move {
    name: String,
    from: RawMap,
    to: RawMap,
    conversion: Option<Conversion>,
}

#[derive(Default)]
struct Tally {
    carried: u64,
    lost: u64,
}

impl Move {
    fn table(&self) -> Option<Table> {
        match self.name.as_str() {
            names::FLOWS => Some(Table::Confirmed),
            names::PENDING => Some(Table::Pending),
            _ => None,
        }
    }

    fn is_array(&self) -> bool {
        self.to.shape().is(bpf_map_type::BPF_MAP_TYPE_ARRAY)
            || self.to.shape().is(bpf_map_type::BPF_MAP_TYPE_PERCPU_ARRAY)
    }

    /// Adds the entries that the successor lacks; those that it has are newer.
    fn run(&self, dataplane: &Dataplane) -> Result<Tally> {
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
                dataplane.hints().stamp(dataplane.runtime(), table, &key, &flow);
            }
            let written = if self.is_array() {
                self.to.update(key, value)
            } else {
                self.to.insert_new(key, value).map(drop)
            };
            match written {
                Ok(()) => tally.carried += 1,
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
pub struct Handover {
    moves: Vec<Move>,
    /// Maps of a format that this agent cannot read.
    abandoned: Vec<(String, Pinned)>,
    directories: Vec<PathBuf>,
}

impl Handover {
    pub fn prepare(
        pins: &PinDir,
        layout: &Layout,
        maps: &BTreeMap<String, RawMap>,
    ) -> Result<Self> {
        let own = pins::layout_path(pins.path(), layout.version);
        let mut directories = pins::map_directories(pins.path()).context("cannot list the pins")?;
        directories.retain(|directory| directory.path != own);

        let (mut moves, mut abandoned) = (Vec::new(), Vec::new());
        for directory in directories.iter().rev() {
            for (name, to) in maps.iter().filter(|(name, _)| !layout::is_derived(name)) {
                let Some(from) = layout::open_pinned(directory, name)? else { continue };
                if from.map.id() == to.id() {
                    continue;
                }
                let conversion = (layout.conversions.iter().copied())
                    .find(|known| known.map == name && known.from_format == from.format);
                let alike = from.format == layout.format(name)
                    && from.map.shape().differs_only_in_size(&to.shape());
                if alike || conversion.is_some() {
                    moves.push(Move {
                        name: name.clone(),
                        from: from.map,
                        to: to.clone(),
                        conversion,
                    });
                } else {
                    abandoned.push((name.clone(), from));
                }
            }
        }
        // Pending flows change fastest, so they are copied closest to the switch.
        moves.sort_by_key(|step| step.name == names::PENDING);
        let directories = directories.into_iter().map(|directory| directory.path).collect();
        Ok(Self { moves, abandoned, directories })
    }

    /// Copies the maps, lets `switch` replace the programs, and removes the old pins.
    pub fn run(&self, dataplane: &Dataplane, switch: impl FnOnce() -> Result<()>) -> Result<()> {
        let result = self.copy_around(dataplane, switch);
        dataplane.runtime().holding().store(0, Ordering::SeqCst);
        result?;

        for (name, old) in self.abandoned.iter().filter(|(name, _)| NOTICED.contains(&&**name)) {
            let entries = count(&old.map).ok();
            if entries != Some(0) {
                let format = old.format;
                warn!(
                    map = name,
                    format,
                    entries,
                    "could not carry over a map of unknown format; its flows start afresh"
                );
            }
        }
        for directory in &self.directories {
            pins::remove(directory)
                .with_context(|| format!("cannot remove {}", directory.display()))?;
        }
        Ok(())
    }

    fn copy_around(
        &self,
        dataplane: &Dataplane,
        switch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let moves = |name: &str| self.moves.iter().any(|step| step.name == name);
        let hold = || dataplane.runtime().holding().store(1, Ordering::SeqCst);
        // New flows wait in the table that old and new programs share, so none is missed.
        let none_added = moves(names::FLOWS) && !moves(names::PENDING);
        if none_added {
            hold();
            std::thread::sleep(GRACE);
        }
        let tallies = self.moves.iter().map(|step| step.run(dataplane));
        let tallies = tallies.collect::<Result<Vec<_>>>()?;
        let drop_superseded = || {
            let dropped = if moves(names::FLOWS) { drop_superseded(dataplane) } else { Ok(()) };
            dropped.context("cannot compare the flow tables")
        };
        drop_superseded()?;
        if moves(names::PENDING) {
            // A handshake that is not copied yet must be sent again, not reset.
            hold();
        }
        switch()?;

        for (step, mut tally) in self.moves.iter().zip(tallies).rev() {
            if !(none_added && step.name == names::FLOWS || step.is_array()) {
                // The old programs have added entries since.
                tally = step.run(dataplane)?;
            }
            let (map, Tally { carried, lost }) = (&step.name, tally);
            if lost == 0 {
                info!(map, entries = carried, "carried a map over");
            } else {
                warn!(map, carried, lost, "could not carry all of a map over");
            }
        }
        drop_superseded()
    }
}

/// Removes the copies of flows whose ports a new flow has taken since; they would hide it.
fn drop_superseded(dataplane: &Dataplane) -> io::Result<()> {
    let maps = dataplane.maps();
    for entry in maps.pending.entries() {
        let (key, new) = entry?;
        let is_older = |copy: Flow| tick::since(copy.created, new.created) > 0;
        if new.state != state::MOVED && maps.flows.get(&key)?.is_some_and(is_older) {
            maps.flows.delete(&key)?;
        }
    }
    Ok(())
}
