//! Which pinned maps an agent can use as they are, and which it must make anew.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use tracing::{info, warn};
use weir_abi::names;

use super::entries;
use super::layout::{DERIVED, Layout, Pinned, is_derived, open_pinned, pin_with_format};
use super::map::is_full;
use super::object::Object;
use super::pins::{self, MapDirectory, PinDir};
use super::segments::Segments;
use super::shared::{PresenceFilter, RuntimeWords};
use super::sizes::flag_for;

/// Returns the maps for this agent's programs, all pinned under its layout.
///
/// A map that it displaces stays pinned beside them, so a crash at any point loses nothing.
pub fn adopt(
    pins: &PinDir,
    object: &Object,
    layout: &Layout,
) -> Result<BTreeMap<String, Segments>> {
    let own = MapDirectory::of(pins.path(), layout.version);
    let directories = pins::map_directories(pins.path()).context("cannot list the pins")?;
    let foreign: Vec<_> = directories.iter().filter(|dir| dir.version != own.version).collect();
    let fits = |name: &str, pinned: &Pinned| {
        pinned.format == layout.format(name)
            && pinned.map.first.shape().differs_only_in_size(&object.shape(name))
    };

    let (mut kept, mut unusable) = (BTreeMap::new(), Vec::new());
    for name in object.lasting_maps() {
        if let Some(pinned) = open_pinned(&own, name)?.filter(|pinned| fits(name, pinned)) {
            kept.insert(name, pinned.map);
        } else {
            unusable.push(name);
        }
    }
    unusable.sort_unstable();
    if let Some(other) = foreign.last() {
        info!(found = other.version, own = own.version, "building beside another layout");
    } else if !unusable.is_empty() && own.path.exists() {
        warn!(
            maps = unusable.join(","),
            "the pinned state is damaged; building beside it, without what these maps held"
        );
    }
    if !unusable.is_empty() || !foreign.is_empty() {
        // From here on, a restart must not take the Service maps for complete.
        mark_unsynced(kept.get(names::RUNTIME))?;
    }
    if unusable.iter().any(|name| is_derived(name)) {
        kept.retain(|name, _| !is_derived(name));
        // All go before any comes, so that a crash cannot leave old and new ones mixed.
        for name in DERIVED {
            let pin = own.path.join(name);
            (pins::remove(&pin).and_then(|()| Segments::unpin_from(&pin, 1)))
                .with_context(|| format!("cannot unpin {name}"))?;
        }
    }

    let old_flows = kept.get(names::FLOWS).map(|flows| flows.first.id());
    let is_shared = |maps: &BTreeMap<String, Segments>| {
        !foreign.is_empty() || old_flows != Some(maps[names::FLOWS].first.id())
    };
    let mut maps = BTreeMap::new();
    // In this order, `weir_flows` comes before `weir_pending`.
    for name in object.lasting_maps().collect::<BTreeSet<_>>() {
        let mut found = kept.remove(name);
        for directory in foreign.iter().rev().filter(|_| !is_derived(name)) {
            let shared = open_pinned(directory, name)?.filter(|pinned| fits(name, pinned));
            found = found.or(shared.map(|pinned| pinned.map));
        }
        let map = match found {
            Some(map) if is_right_size(object, name, &map) => {
                map.with_limit(object.shape(name).max_entries)
            }
            // Old and new programs must share it while the flows are copied, or if they add to it.
            Some(map) if name == names::PENDING && (is_shared(&maps) || map.count()? != 0) => map,
            Some(map) => resize(object, name, map)?,
            None if name == names::HINTS && !directories.is_empty() => {
                // The flows may be older than this filter, and the old programs still add more.
                let filter = object.create(name, 0)?;
                PresenceFilter::map_raw(&filter.first).context("cannot map weir_hints")?.set_all();
                filter
            }
            None if name == names::FLOWS => object.create(name, pinned_capacity(pins, name))?,
            None => object.create(name, 0)?,
        };
        if name == names::RUNTIME && !foreign.is_empty() {
            mark_unsynced(Some(&map))?;
        }
        install(pins.path(), &own, name, &map, layout)
            .with_context(|| format!("cannot pin {name} in {}", own.path.display()))?;
        maps.insert(name.to_owned(), map);
    }
    Ok(maps)
}

/// The room in the largest pinned map of this name, in any layout; zero if there is none.
pub fn pinned_capacity(pins: &PinDir, name: &str) -> u32 {
    let directories = pins::map_directories(pins.path()).unwrap_or_default();
    let pinned = directories.iter().filter_map(|directory| open_pinned(directory, name).ok()?);
    pinned.map(|pinned| pinned.map.room()).max().unwrap_or(0)
}

/// Pins the maps whose pins have gone, and returns how many.
pub fn restore(pins: &PinDir, layout: &Layout, maps: &BTreeMap<String, Segments>) -> Result<u64> {
    let own = MapDirectory::of(pins.path(), layout.version);
    let mut restored = 0;
    for (name, map) in maps.iter().filter(|(name, map)| !map.is_pinned(&own.path.join(name))) {
        pin_with_format(&own, name, map, layout.format(name))
            .with_context(|| format!("cannot pin {name} in {}", own.path.display()))?;
        restored += 1;
    }
    Ok(restored)
}

fn mark_unsynced(runtime: Option<&Segments>) -> Result<()> {
    if let Some(runtime) = runtime {
        let words = RuntimeWords::map_raw(&runtime.first).context("cannot map weir_runtime")?;
        words.synced().store(0, Ordering::SeqCst);
    }
    Ok(())
}

fn is_right_size(object: &Object, name: &str, map: &Segments) -> bool {
    let (limit, index) =
        (object.shape(name).max_entries, names::GROWING.iter().find(|it| it.0 == name));
    let may_grow = index
        .is_some_and(|(_, index)| map.all().count() <= object.shape(index).max_entries as usize);
    map.room() == limit || map.room() < limit && may_grow
}

/// Makes the map at its new size, unless the entries in use would not fit.
fn resize(object: &Object, name: &str, old: Segments) -> Result<Segments> {
    let (from, to) = (old.room(), object.shape(name).max_entries);
    let keep = |old| {
        let flag = flag_for(name).unwrap_or_default();
        warn!(map = name, from, to, flag, "not shrinking a map below the entries in use");
        Ok(old)
    };
    let must_fit = [names::FLOWS, names::AFFINITY].contains(&name);
    if must_fit && to < from && old.count()? > u64::from(to) {
        return keep(old);
    }
    let new = object.create(name, from)?;
    // What the programs write is copied later, just as they are switched.
    if is_derived(name) {
        match old.all().try_for_each(|segment| entries::copy(&segment, &new.first)) {
            Err(error) if is_full(&error) => return keep(old),
            copied => copied.with_context(|| format!("cannot copy {name}"))?,
        }
    }
    info!(map = name, from, to, "resizing a map");
    Ok(new)
}

fn install(
    pin_dir: &Path,
    own: &MapDirectory,
    name: &str,
    map: &Segments,
    layout: &Layout,
) -> Result<()> {
    let id = map.first.id();
    match open_pinned(own, name)? {
        Some(present) if present.map.first.id() == id && present.format == layout.format(name) => {
            if present.map.limit != map.limit {
                map.pin_rest(&own.path.join(name))?;
            }
            return Ok(());
        }
        Some(present) if present.map.first.id() != id && !is_derived(name) => {
            let path = pins::retired_path(pin_dir, own.version, present.map.first.id());
            let retired = MapDirectory { version: own.version, path };
            pin_with_format(&retired, name, &present.map, present.format)?;
        }
        _ => {}
    }
    Ok(pin_with_format(own, name, map, layout.format(name))?)
}
