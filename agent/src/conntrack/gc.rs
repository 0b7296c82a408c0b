//! The garbage collector of the flow tables. It has its own thread, so that no change waits for it.

use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Context, Result};
use weir_abi::{Reason, tick};

use super::census;
use super::growth::Growth;
use super::pass::{GcStats, collect_garbage, expire_affinities};
use super::schedule::{Observed, Turn, next_turn};
use super::sockets::StaleSockets;
use crate::dataplane::{Dataplane, now};

/// The flows' figures, and how many affinities there are.
type Shared = Mutex<(GcStats, u64)>;

/// The thread stops when this is dropped.
pub struct GarbageCollector {
    stats: Arc<Shared>,
    worker: Option<(SyncSender<()>, JoinHandle<()>)>,
}

impl GarbageCollector {
    pub fn start(dataplane: Arc<Dataplane>) -> Result<Self> {
        let stats = Arc::new(Mutex::default());
        let (wake, woken) = mpsc::sync_channel(1);
        let shared = Arc::clone(&stats);
        let thread = std::thread::Builder::new().name("conntrack-gc".into());
        let thread = thread.spawn(move || work(&dataplane, &woken, &shared));
        Ok(Self {
            stats,
            worker: Some((wake, thread.context("cannot start the garbage collector")?)),
        })
    }

    pub fn stats(&self) -> GcStats {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner).0
    }

    pub(crate) fn affinities(&self) -> u64 {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner).1
    }

    /// Has the connected UDP sockets closed whose backend is no longer a member. Does not wait.
    pub fn close_stale_sockets(&self) {
        if let Some((wake, _)) = &self.worker {
            // A request that is already queued covers this one.
            let _ = wake.try_send(());
        }
    }
}

impl Drop for GarbageCollector {
    fn drop(&mut self) {
        if let Some((wake, thread)) = self.worker.take() {
            drop(wake);
            let _ = thread.join();
        }
    }
}

fn work(dataplane: &Dataplane, woken: &mpsc::Receiver<()>, shared: &Shared) {
    let maps = dataplane.maps();
    let (mut stats, mut affinities) = (GcStats::default(), 0);
    let (mut sockets, mut growth) = (StaleSockets::default(), Growth::new(maps));
    let (mut turn, mut opened_at_last_pass) = (Turn::FIRST, 0);
    let mut due = Instant::now() + turn.after;
    let warn_of_size = |error| tracing::warn!("cannot resize the flow table: {error}");
    loop {
        let wait = due.saturating_duration_since(Instant::now());
        let woke = woken.recv_timeout(wait.min(sockets.patience()).min(growth.patience()));
        if woke == Err(RecvTimeoutError::Disconnected) {
            return;
        }
        if !dataplane.is_in_charge() {
            due = Instant::now() + Turn::FIRST.after;
            continue;
        }
        growth.look(maps).unwrap_or_else(warn_of_size);
        if woke.is_err() && Instant::now() < due && !sockets.has_stranded() {
            continue;
        }
        match sockets.close(maps) {
            Ok(closed) => stats.closed_sockets += closed,
            Err(error) => tracing::warn!("cannot close stale UDP sockets: {error:#}"),
        }
        if Instant::now() >= due {
            let before = stats;
            let opened = maps.total(Reason::FlowOpened).unwrap_or_default();
            let runs = turn.runs(opened.saturating_sub(opened_at_last_pass))
                || census::is_needed(dataplane).unwrap_or(true);
            if runs {
                opened_at_last_pass = opened;
                let collected = collect_garbage(dataplane, now, &mut stats)
                    .and_then(|()| expire_affinities(dataplane, now()));
                match collected {
                    Ok(kept) => affinities = kept,
                    Err(error) => tracing::warn!("cannot collect the expired flows: {error}"),
                }
                growth.count(maps, stats.entries()).unwrap_or_else(warn_of_size);
            }
            let added = stats.entries().saturating_sub(before.entries());
            let seen = Observed {
                skipped: if runs { 0 } else { turn.skipped + 1 },
                capacity: maps.flows.capacity().into(),
                entries: stats.entries(),
                churn: added + (stats.expired - before.expired),
                last_pass: stats.last_pass,
                udp_timeout: tick::to_duration(maps.config.only().unwrap_or_default().timeouts.udp),
            };
            turn = next_turn(&seen);
            due = Instant::now() + turn.after;
        }
        *shared.lock().unwrap_or_else(PoisonError::into_inner) = (stats, affinities);
    }
}
