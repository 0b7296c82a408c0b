//! The agent's part in failover. The programs see backends fail and avoid them; the agent gives the second
//! opinion that ejects one, notices its return, and knows when a stalled connection's backend has left.

mod probe;
mod reset;
mod stalls;
mod suspects;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Interval, MissedTickBehavior, interval};
use weir_abi::names;

use self::stalls::Stalls;
use self::suspects::Suspects;
pub use self::suspects::{Change, Turn};
use crate::dataplane::Dataplane;
use crate::model::ServiceView;

const PERIOD: Duration = Duration::from_millis(250);

pub struct Failover {
    dataplane: Arc<Dataplane>,
    looks: Interval,
    suspects: Suspects,
    stalls: Stalls,
    /// While both maps are empty, the programs' word as it was before they were read.
    calm_since: Option<u32>,
}

impl Failover {
    pub fn adopt(dataplane: Arc<Dataplane>) -> Result<Self> {
        let mut looks = interval(PERIOD);
        looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            suspects: Suspects::adopt(dataplane.lasting(names::HEALTH)?)?,
            stalls: Stalls::new(dataplane.lasting(names::STALLS)?, dataplane.maps().flows.clone()),
            dataplane,
            looks,
            calm_since: None,
        })
    }

    /// Takes the probes' verdicts until a look is due. Safe to cancel.
    pub async fn wait(&mut self) {
        loop {
            tokio::select! {
                () = self.suspects.take_verdict() => {}
                _ = self.looks.tick() => if self.calm_since != Some(self.trouble_at()) {
                    return;
                },
            }
        }
    }

    /// `service` finds a Service by its ID. Returns the ejections and returns since the last look.
    pub fn look<'a>(
        &mut self,
        service: impl Fn(u64) -> Option<ServiceView<'a>>,
    ) -> io::Result<Vec<Change>> {
        let word = self.trouble_at();
        let has_stalls = self.stalls.look(&service)?;
        let changes = self.suspects.look(&service)?;
        // The programs may write the same tick again.
        let is_over = word != crate::dataplane::now();
        self.calm_since = (is_over && !has_stalls && self.suspects.is_empty()).then_some(word);
        Ok(changes)
    }

    pub fn ejected(&self) -> usize {
        self.suspects.ejected()
    }

    fn trouble_at(&self) -> u32 {
        self.dataplane.runtime().trouble_at().load(Relaxed)
    }
}
