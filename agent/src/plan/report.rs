//! What the planner has to tell.

use weir_abi::{Frontend, Service, family, frontend_kind};

use super::WriteError;
use super::distinct::distinct;
use crate::model::ServiceKey;

/// Why a Service stays as it was.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Obstacle {
    Full { map: &'static str },
    Failed { map: &'static str, cause: String },
}

impl Obstacle {
    pub fn map(&self) -> &'static str {
        let (Self::Full { map } | Self::Failed { map, .. }) = self;
        map
    }
}

impl From<WriteError> for Obstacle {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::Full { map } => Self::Full { map },
            WriteError::Failed { map, source } => Self::Failed { map, cause: source.to_string() },
        }
    }
}

/// What one step did.
#[derive(Debug, Default)]
pub struct Report {
    /// The Services that are now as the cluster had them when their turn came.
    pub applied: Vec<ServiceKey>,
    /// By Service ID; `None` if it has no health-check port any more.
    pub health_checks: Vec<(u64, Option<Service>)>,
    /// Each is told once, though it is retried. Upkeep belongs to no Service.
    pub obstacles: Vec<(Option<ServiceKey>, Obstacle)>,
    /// The Services whose obstacle has gone.
    pub recovered: Vec<ServiceKey>,
    /// The map of each attempt that failed or found no room.
    pub failed_writes: Vec<&'static str>,
    /// How many entries or sets of a map something else had edited.
    pub repairs: Vec<(&'static str, usize)>,
    /// Whether a UDP flow or socket may have lost its backend or frontend.
    pub udp_backends_left: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct MapUse {
    pub map: &'static str,
    pub entries: usize,
    pub capacity: usize,
}

/// How many Service ports drop new flows because a `Local` policy finds no endpoint on this node.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Dropping([u32; 4]);

impl Dropping {
    pub fn ports(self, family: u8, external: bool) -> u32 {
        self.0[Self::index(family, external)]
    }

    pub(super) fn among<'a>(frontends: impl Iterator<Item = &'a Frontend>) -> Self {
        let drops =
            |it: &&Frontend| it.local_policy != 0 && it.local_count == 0 && it.has_endpoints != 0;
        let index =
            |it: &Frontend| Self::index(it.key.family, it.kind != frontend_kind::CLUSTER_IP);
        let mut counts = Self::default();
        for (index, _) in distinct(frontends.filter(drops).map(|it| (index(it), it.service_port))) {
            counts.0[index] += 1;
        }
        counts
    }

    pub(super) fn replace(&mut self, old: Self, new: Self) {
        for (index, total) in self.0.iter_mut().enumerate() {
            *total = *total + new.0[index] - old.0[index];
        }
    }

    fn index(family: u8, external: bool) -> usize {
        2 * family::index(family) + usize::from(external)
    }
}
