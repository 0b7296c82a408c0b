//! Steady traffic in the background, while something else happens.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::ensure;

use crate::{Answer, Failure, Flow, Probe, eventually};

/// Leaves the processor to what is being tested.
const PAUSE: Duration = Duration::from_millis(2);

#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// By the server's name.
    pub answers: BTreeMap<String, u64>,
    pub failures: BTreeMap<Failure, u64>,
}

impl Tally {
    pub fn total(&self) -> u64 {
        self.answers.values().chain(self.failures.values()).sum()
    }

    pub fn servers(&self) -> Vec<&str> {
        self.answers.keys().map(String::as_str).collect()
    }
}

/// Makes one request after another, until it is dropped.
pub struct Load {
    stopped: Arc<AtomicBool>,
    tally: Arc<Mutex<Tally>>,
    thread: Option<JoinHandle<()>>,
}

impl Probe {
    /// Opens one new flow after another.
    pub fn load(self) -> Load {
        Load::start(move || self.ask())
    }
}

impl Flow {
    /// Keeps asking on this one flow.
    pub fn load(self) -> Load {
        Load::start(move || self.ask())
    }
}

impl Load {
    pub fn start(mut ask: impl FnMut() -> Result<Answer, Failure> + Send + 'static) -> Self {
        let mut load = Self { stopped: Arc::default(), tally: Arc::default(), thread: None };
        let (stopped, tally) = (load.stopped.clone(), load.tally.clone());
        load.thread = Some(thread::spawn(move || {
            while !stopped.load(Ordering::Relaxed) {
                let outcome = ask();
                let mut tally = tally.lock().expect("counting does not panic");
                match outcome {
                    Ok(answer) => *tally.answers.entry(answer.by).or_default() += 1,
                    Err(failure) => *tally.failures.entry(failure).or_default() += 1,
                }
                drop(tally);
                thread::sleep(PAUSE);
            }
        }));
        load
    }

    pub fn tally(&self) -> Tally {
        self.tally.lock().expect("counting does not panic").clone()
    }

    /// Waits until `count` more requests have ended, well or badly.
    #[track_caller]
    pub fn advance(&self, count: u64) {
        let goal = self.tally().total() + count;
        eventually(|| {
            let tally = self.tally();
            ensure!(tally.total() >= goal, "the load is stuck at {tally:?}");
            Ok(())
        });
    }

    /// Lets the request in flight end, and stops.
    pub fn stop(mut self) -> Tally {
        self.stopped.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join).transpose().expect("the load does not panic");
        self.tally()
    }

    /// Stops after a few more requests, and panics if any ever failed.
    #[track_caller]
    pub fn finish(self) -> Tally {
        self.advance(5);
        let tally = self.stop();
        assert!(tally.failures.is_empty(), "requests failed: {tally:?}");
        tally
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::Relaxed);
    }
}
