//! One pass of the garbage collector over the flows.

use std::io;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use weir_abi::{Flow, FlowKey, Timeouts, eviction, state, tcp};

use super::census::Census;
use super::schedule::{is_crowded, is_nearly_full};
use crate::dataplane::{Dataplane, FlowTable, Map};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct GcStats {
    /// Entries of confirmed flows after the last pass.
    pub flows: u64,
    /// Entries of the other flows.
    pub pending: u64,
    /// Entries removed because their flow was idle.
    pub expired: u64,
    /// Connected UDP sockets closed because their backend had left.
    pub closed_sockets: u64,
    pub passes: u64,
    pub last_pass: Duration,
}

impl GcStats {
    pub(crate) fn entries(&self) -> u64 {
        self.flows + self.pending
    }
}

/// One pass over all flows, at the time that `clock` tells.
pub fn collect_garbage(
    dataplane: &Dataplane,
    clock: impl Fn() -> u32,
    stats: &mut GcStats,
) -> io::Result<()> {
    let (started, maps) = (Instant::now(), dataplane.maps());
    let mut timeouts = maps.config.only()?.timeouts;
    if timeouts == Timeouts::default() {
        // The configuration is not written yet, and every flow would look idle.
        return Ok(());
    }
    let (capacity, evictable) = (maps.flows.capacity().into(), dataplane.evictable()?);
    let mut to_enlist = 0;
    // A closed flow only waits for stragglers and holds its port; new ones need its room more.
    if is_nearly_full(stats.entries(), capacity) {
        timeouts.closed = timeouts.closed.min(timeouts.reset);
        to_enlist = evictable.capacity();
    } else if is_crowded(stats.entries(), capacity) {
        timeouts.closed = timeouts.closed.min(tcp::TIME_WAIT);
    }

    let word = dataplane.runtime().epoch();
    let previous = word.load(Ordering::Relaxed).to_le_bytes()[0];
    let epoch = previous.checked_add(1).unwrap_or(1);
    word.store(epoch.into(), Ordering::SeqCst);

    let found = GcStats { flows: 0, pending: 0, ..*stats };
    let census = Census::begin(dataplane, clock())?;
    let mut pass = Pass { dataplane, timeouts, now: 0, found, evictable, to_enlist, census };
    let mut table = FlowTable::Confirmed;
    for segment in maps.flows.split().iter().chain([&maps.pending]) {
        pass.now = clock();
        pass.collect(segment, table)?;
        table = FlowTable::Pending;
    }
    dataplane.presence_filter().clear_except([previous, epoch]);
    *stats = GcStats { passes: stats.passes + 1, last_pass: started.elapsed(), ..pass.found };
    pass.census.finish()
}

/// Removes the affinities that have timed out, and returns how many others there are.
pub fn expire_affinities(dataplane: &Dataplane, now: u32) -> io::Result<u64> {
    let (affinities, mut kept) = (&dataplane.maps().affinity, 0);
    for entry in affinities.entries() {
        let (key, affinity) = entry?;
        if !affinity.has_expired(now) {
            kept += 1;
        } else if let Some(renewed) = affinities.take(&key)?.filter(|it| !it.has_expired(now)) {
            affinities.put_new(&key, &renewed)?;
            kept += 1;
        }
    }
    Ok(kept)
}

struct Pass<'a> {
    dataplane: &'a Dataplane,
    timeouts: Timeouts,
    now: u32,
    found: GcStats,
    evictable: Map<u32, FlowKey>,
    /// How many more flows to offer the programs for eviction.
    to_enlist: u32,
    census: Census,
}

impl Pass<'_> {
    fn collect(&mut self, segment: &Map<FlowKey, Flow>, table: FlowTable) -> io::Result<()> {
        for entry in segment.entries() {
            let (key, flow) = entry?;
            if self.is_live(&key, &flow) || !self.expire(segment, &key, &flow)? {
                self.dataplane.presence_filter().stamp(
                    self.dataplane.runtime(),
                    table,
                    &key,
                    &flow,
                );
                let found = &mut self.found;
                *(if flow.is_confirmed() { &mut found.flows } else { &mut found.pending }) += 1;
                self.enlist(&key, &flow)?;
                self.census.count(&key, &flow);
            }
        }
        Ok(())
    }

    fn enlist(&mut self, key: &FlowKey, flow: &Flow) -> io::Result<()> {
        if self.to_enlist != 0
            && flow.reply == 0
            && eviction::reason(key.protocol, flow, eviction::ATTEMPTS - 1, self.now).is_some()
        {
            self.to_enlist -= 1;
            self.evictable.put(&eviction::slot(flow, self.evictable.capacity()), key)?;
        }
        Ok(())
    }

    fn is_live(&self, key: &FlowKey, flow: &Flow) -> bool {
        self.timeouts.keeps_alive(key.protocol, flow, self.now)
    }

    /// Removes an idle entry and its peer, unless the peer is live. Says whether it is gone.
    fn expire(
        &mut self,
        segment: &Map<FlowKey, Flow>,
        key: &FlowKey,
        flow: &Flow,
    ) -> io::Result<bool> {
        if flow.state == state::MOVED {
            return self.remove_if_idle(segment, key);
        }
        let (maps, peer_key) = (self.dataplane.maps(), flow.peer_key(key));
        let mut peer = None;
        for map in [&maps.flows, &maps.pending] {
            if peer.is_none() {
                let found = map.get(&peer_key)?.filter(|peer| peer.peer_key(&peer_key) == *key);
                peer = found.map(|peer| (map, peer));
            }
        }
        if peer.is_some_and(|(_, peer)| self.is_live(&peer_key, &peer))
            || !self.remove_if_idle(segment, key)?
        {
            return Ok(false);
        }
        if let Some((map, _)) = peer
            && !self.remove_if_idle(map, &peer_key)?
        {
            // A packet came for the peer just now, so the flow needs both directions.
            self.found.expired = self.found.expired.saturating_sub(1);
            self.put_back(key, flow)?;
            return Ok(false);
        }
        Ok(true)
    }

    /// The kernel has no conditional delete, so this takes the entry, and puts it back if a packet
    /// has just revived it.
    fn remove_if_idle(&mut self, map: &Map<FlowKey, Flow>, key: &FlowKey) -> io::Result<bool> {
        // The page that named this entry may be milliseconds old.
        match map.get(key)? {
            Some(flow) if self.is_live(key, &flow) => return Ok(false),
            Some(_) => {}
            None => return Ok(true),
        }
        match map.take(key)? {
            Some(flow) if self.is_live(key, &flow) => {
                self.put_back(key, &flow)?;
                return Ok(false);
            }
            Some(flow) if flow.state != state::MOVED => self.found.expired += 1,
            _ => {}
        }
        Ok(true)
    }

    fn put_back(&self, key: &FlowKey, flow: &Flow) -> io::Result<()> {
        self.dataplane.presence_filter().stamp_anywhere(self.dataplane.runtime(), key, flow);
        self.dataplane.maps().flows.put_new(key, flow).map(drop)
    }
}
