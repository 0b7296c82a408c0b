//! One Service's way from the model to the maps: drafted, checked for room, then written.

use std::time::Instant;

use super::installed::Installed;
use super::job::Job;
use super::map_cache::Fault;
use super::room::Room;
use super::target::Draft;
use super::{ServiceMaps, Target, WriteError};
use crate::model::ServiceView;

enum Stage {
    Drafting(Draft),
    Writing(Job),
}

pub(super) enum Progress {
    Unfinished,
    Done,
    /// Nothing was written: the Service went away meanwhile, and has another turn coming.
    Obsolete,
    /// Nothing was written: there will be room once released sets have been freed.
    Postponed,
}

pub(super) struct Task {
    pub id: u64,
    /// A task with a higher number began from a later state of the cluster.
    number: u64,
    stage: Stage,
}

impl Task {
    pub fn update<M>(installed: &mut Installed<M>, id: u64) -> Self {
        installed.tasks_begun += 1;
        Self { id, number: installed.tasks_begun, stage: Stage::Drafting(Draft::new(id)) }
    }

    pub fn removal<M: ServiceMaps>(installed: &mut Installed<M>, id: u64) -> Self {
        let task = Self::update(installed, id);
        let job = Job::begin(installed, Target::nothing(id), task.number);
        Self { stage: Stage::Writing(job), ..task }
    }

    /// Works on about `budget` entries. `view` is asked for only while the Service is drafted.
    pub fn advance<'a, M: ServiceMaps>(
        &mut self,
        installed: &mut Installed<M>,
        view: impl FnOnce() -> Option<ServiceView<'a>>,
        budget: usize,
        now: Instant,
    ) -> Result<Progress, Fault> {
        if let Stage::Drafting(draft) = &mut self.stage {
            let Some(view) = view() else { return Ok(Progress::Obsolete) };
            let Some(target) = draft.advance(&view, budget) else {
                return Ok(Progress::Unfinished);
            };
            match installed.room_for(&target) {
                Room::Enough => {
                    self.stage = Stage::Writing(Job::begin(installed, target, self.number));
                }
                Room::Soon => return Ok(Progress::Postponed),
                Room::Lacking { map } => return Err(WriteError::Full { map }.into()),
            }
        }
        let Stage::Writing(job) = &mut self.stage else { return Ok(Progress::Unfinished) };
        let done = job.advance(installed, budget);
        if matches!(done, Ok(false)) {
            return Ok(Progress::Unfinished);
        }
        job.finish(installed, now).and(done).map(|_| Progress::Done)
    }
}
