//! Versions of the pinned state, and how a pinned map tells its format.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use weir_abi::{Affinity, LAYOUT_VERSION, names, tick};

use super::map::RawMap;
use super::pins::{self, MapDirectory};
use super::segments::Segments;
use super::sys;

/// The maps that the agent fills from the cluster and the host. They point into each other, so
/// they are kept or made anew together. All others hold what the programs have learned.
pub const DERIVED: [&str; 11] = [
    names::FRONTENDS,
    names::BACKENDS,
    names::SEEDS,
    names::MEMBERS,
    names::RANGES,
    names::SERVICES,
    names::PORTS,
    names::CONFIG,
    names::DEVICES,
    names::ADDRESSES,
    names::PREFIXES,
];

pub fn is_derived(map: &str) -> bool {
    DERIVED.contains(&map)
}

/// A key and a value.
pub type Entry = (Vec<u8>, Vec<u8>);

/// Rewrites the entries of a map from an older format into the present one.
#[derive(Clone, Copy, Debug)]
pub struct Conversion {
    pub map: &'static str,
    pub from_format: u32,
    /// `None` for an entry that the present format cannot express.
    pub convert: fn(key: &[u8], value: &[u8]) -> Option<Entry>,
}

/// A version of the pinned state.
///
/// A map's *format* is the number of the layout that last changed it. Two layouts in which a map
/// has one format share the map itself, in an upgrade and in a rollback.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub version: u32,
    /// The format of each map that has changed since layout 1.
    pub formats: &'static [(&'static str, u32)],
    pub conversions: &'static [Conversion],
}

impl Default for Layout {
    fn default() -> Self {
        Self {
            version: LAYOUT_VERSION,
            formats: &[
                (names::PREFIXES, 2),
                (names::SEEDS, 2),
                (names::TUNNEL, 2),
                (names::NODES, 2),
                (names::EVICTABLE, 2),
                (names::HEALTH, 2),
                (names::STALLS, 2),
                (names::LOADS, 2),
                (names::FAULTS, 2),
                (names::TIMINGS, 2),
                (names::AGENT, 2),
                ("weir_signs", 2),
                (names::AFFINITY, 2),
                ("weir_fragments", 2),
                ("weir_early", 2),
            ],
            conversions: &[Conversion {
                map: names::AFFINITY,
                from_format: 1,
                convert: with_longest_timeout,
            }],
        }
    }
}

/// Layout 1 does not store an affinity's timeout. The client's next flow sets the true one.
fn with_longest_timeout(key: &[u8], value: &[u8]) -> Option<Entry> {
    let reserved = tick::from_duration(Duration::from_hours(24));
    let affinity = Affinity { reserved, ..bytemuck::try_pod_read_unaligned(value).ok()? };
    Some((key.to_vec(), bytemuck::bytes_of(&affinity).to_vec()))
}

impl Layout {
    pub(super) fn format(&self, map: &str) -> u32 {
        self.formats.iter().find(|(name, _)| *name == map).map_or(1, |(_, format)| *format)
    }
}

/// A pinned map and its format.
pub struct Pinned {
    pub map: Segments,
    pub format: u32,
}

/// `None` where the pin is missing, or is not a map.
pub fn open_pinned(directory: &MapDirectory, name: &str) -> Result<Option<Pinned>> {
    let path = directory.path.join(name);
    if !path.is_file() {
        return Ok(None);
    }
    let map = match sys::open_pin(&path, false).and_then(RawMap::from_fd) {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => return Ok(None),
        map => map.with_context(|| format!("cannot open {}", path.display()))?,
    };
    let note = std::fs::read_link(directory.path.join(format_note(name))).ok();
    let format = note.and_then(|note| note.to_str()?.parse().ok()).unwrap_or(directory.version);
    Ok(Some(Pinned { map: Segments::open(map, &path, false), format }))
}

/// A symbolic link to the format's number, where that is not the layout's own.
fn format_note(map: &str) -> String {
    format!("{map}-format")
}

pub fn pin_with_format(
    directory: &MapDirectory,
    name: &str,
    map: &Segments,
    format: u32,
) -> io::Result<()> {
    let pin = directory.path.join(name);
    pins::pin(map.first.as_fd(), &pin)?;
    map.pin_rest(&pin)?;
    let note = directory.path.join(format_note(name));
    pins::remove(&note)?;
    if format != directory.version {
        std::os::unix::fs::symlink(format.to_string(), note)?;
    }
    Ok(())
}
