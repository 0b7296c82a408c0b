//! Turns what is installed and what is wanted into ordered map writes.
//!
//! The [`Planner`] queues the Services that changed. Each becomes a [`Target`], which a job writes
//! in a safe order. Nothing here has a clock or touches the kernel but through [`ServiceMaps`].

mod audit;
mod checksum;
mod distinct;
mod holds;
mod installed;
mod job;
mod lists;
mod map_cache;
mod maps;
mod planner;
mod report;
mod retries;
mod room;
mod seeds;
mod sets;
mod shares;
mod slots;
mod target;
mod task;
mod turns;
mod upkeep;

pub use maps::{Cursor, ServiceMaps, ServiceTable, WriteError, table};
pub use planner::Planner;
pub use report::{Dropping, MapUse, Obstacle, Report};
pub use target::{BackendSet, RangeList, Target};

pub use crate::compat::plan::*;

/// About how many entries are handled before other work gets a turn: a fraction of a millisecond.
const SLICE: usize = 512;
