//! The garbage collector of the flow tables. It has its own thread, so that no change waits for it.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use weir_abi::{Flow, FlowKey, Reason, Timeouts, state, tick};

use super::schedule::{Observed, Turn, is_crowded, next_turn};
use super::sockets::StaleSockets;
use crate::dataplane::{Dataplane, FlowTable, Map, now};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct GcStats {
    /// Entries in `weir_flows` after the last pass.
    pub flows: u64,
    /// Live entries in `weir_pending` after the last pass.
    pub pending: u64,
    /// Entries removed because their flow was idle.
    pub expired: u64,
    /// Connected UDP sockets closed because their backend had left.
    pub closed_sockets: u64,
    pub passes: u64,
    pub last_pass: Duration,
}

/// The thread stops when this is dropped.
pub struct GarbageCollector {
    stats: Arc<Mutex<GcStats>>,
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
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner)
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

fn work(dataplane: &Dataplane, woken: &mpsc::Receiver<()>, shared: &Mutex<GcStats>) {
    let (mut stats, mut sockets) = (GcStats::default(), StaleSockets::default());
    let (mut turn, mut opened_at_last_pass) = (Turn::FIRST, 0);
    let mut due = Instant::now() + turn.after;
    let maps = dataplane.maps();
    loop {
        let wait = due.saturating_duration_since(Instant::now());
        match woken.recv_timeout(wait.min(sockets.patience())) {
            Err(RecvTimeoutError::Disconnected) => return,
            Err(_) if Instant::now() < due && !sockets.has_stranded() => continue,
            _ => {}
        }
        if !dataplane.is_in_charge() {
            due = Instant::now() + Turn::FIRST.after;
            continue;
        }
        match sockets.close(maps) {
            Ok(closed) => stats.closed_sockets += closed,
            Err(error) => tracing::warn!("cannot close stale UDP sockets: {error:#}"),
        }
        if Instant::now() >= due {
            let before = stats;
            let opened = maps.total(Reason::FlowOpened).unwrap_or_default();
            let runs = turn.runs(opened.saturating_sub(opened_at_last_pass));
            if runs {
                opened_at_last_pass = opened;
                if let Err(error) = collect_garbage(dataplane, now, &mut stats) {
                    tracing::warn!("cannot collect the expired flows: {error}");
                }
            }
            let seen = Observed {
                skipped: if runs { 0 } else { turn.skipped + 1 },
                capacity: maps.flows.capacity().into(),
                entries: stats.flows,
                churn: stats.flows.saturating_sub(before.flows) + (stats.expired - before.expired),
                last_pass: stats.last_pass,
                udp_timeout: tick::to_duration(maps.config.only().unwrap_or_default().timeouts.udp),
            };
            turn = next_turn(&seen);
            due = Instant::now() + turn.after;
        }
        *shared.lock().unwrap_or_else(PoisonError::into_inner) = stats;
    }
}

/// One pass over both flow tables, at the time that `clock` tells.
pub fn collect_garbage(
    dataplane: &Dataplane,
    clock: impl Fn() -> u32,
    stats: &mut GcStats,
) -> io::Result<()> {
    let started = Instant::now();
    let mut timeouts = dataplane.maps().config.only()?.timeouts;
    if timeouts == Timeouts::default() {
        // The configuration is not written yet, and every flow would look idle.
        return Ok(());
    }
    if is_crowded(stats.flows, dataplane.maps().flows.capacity().into()) {
        // A closed flow only waits for stragglers; new connections need its room more.
        timeouts.closed = timeouts.closed.min(timeouts.reset);
    }

    let word = dataplane.runtime().epoch();
    let previous = word.load(Ordering::Relaxed).to_le_bytes()[0];
    let epoch = previous.checked_add(1).unwrap_or(1);
    word.store(epoch.into(), Ordering::SeqCst);

    let mut pass = Pass { dataplane, timeouts, now: 0, expired: 0 };
    stats.pending = pass.collect(FlowTable::Pending, &clock)?;
    stats.flows = pass.collect(FlowTable::Confirmed, &clock)?;
    dataplane.presence_filter().clear_except([previous, epoch]);

    stats.expired += pass.expired;
    stats.passes += 1;
    stats.last_pass = started.elapsed();
    Ok(())
}

struct Pass<'a> {
    dataplane: &'a Dataplane,
    timeouts: Timeouts,
    now: u32,
    expired: u64,
}

impl<'a> Pass<'a> {
    fn map(&self, table: FlowTable) -> &'a Map<FlowKey, Flow> {
        match table {
            FlowTable::Confirmed => &self.dataplane.maps().flows,
            FlowTable::Pending => &self.dataplane.maps().pending,
        }
    }

    /// Returns how many entries it kept.
    fn collect(&mut self, table: FlowTable, clock: impl Fn() -> u32) -> io::Result<u64> {
        self.now = clock();
        let mut kept = 0;
        for entry in self.map(table).entries() {
            let (key, flow) = entry?;
            if self.is_live(&key, &flow) || !self.expire(table, &key, &flow)? {
                self.stamp(table, &key, &flow);
                kept += 1;
            }
        }
        Ok(kept)
    }

    fn stamp(&self, table: FlowTable, key: &FlowKey, flow: &Flow) {
        self.dataplane.presence_filter().stamp(self.dataplane.runtime(), table, key, flow);
    }

    fn is_live(&self, key: &FlowKey, flow: &Flow) -> bool {
        self.timeouts.keeps_alive(key.protocol, flow, self.now)
    }

    /// Removes an idle entry and its peer, unless the peer is live. Says whether it is gone.
    fn expire(&mut self, table: FlowTable, key: &FlowKey, flow: &Flow) -> io::Result<bool> {
        if flow.state == state::MOVED {
            return self.remove_if_idle(table, key);
        }
        let peer_key = flow.peer_key(key);
        let peer = self.map(table).get(&peer_key)?;
        let peer = peer.filter(|peer| peer.peer_key(&peer_key) == *key);
        if peer.is_some_and(|peer| self.is_live(&peer_key, &peer)) {
            return Ok(false);
        }
        if !self.remove_if_idle(table, key)? {
            return Ok(false);
        }
        if peer.is_some() && !self.remove_if_idle(table, &peer_key)? {
            // A packet came for the peer just now, so the flow needs both directions.
            self.expired = self.expired.saturating_sub(1);
            self.put_back(table, key, flow)?;
            return Ok(false);
        }
        Ok(true)
    }

    /// The kernel has no conditional delete, so this takes the entry, and puts it back if a packet
    /// has just revived it.
    fn remove_if_idle(&mut self, table: FlowTable, key: &FlowKey) -> io::Result<bool> {
        // The page that named this entry may be milliseconds old.
        match self.map(table).get(key)? {
            Some(flow) if self.is_live(key, &flow) => return Ok(false),
            Some(_) => {}
            None => return Ok(true),
        }
        match self.map(table).take(key)? {
            Some(flow) if self.is_live(key, &flow) => {
                self.put_back(table, key, &flow)?;
                return Ok(false);
            }
            Some(flow) if flow.state != state::MOVED => self.expired += 1,
            _ => {}
        }
        Ok(true)
    }

    fn put_back(&self, table: FlowTable, key: &FlowKey, flow: &Flow) -> io::Result<()> {
        self.stamp(table, key, flow);
        self.map(table).put_new(key, flow).map(drop)
    }
}
