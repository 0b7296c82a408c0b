//! Which other nodes answer in the tunnel, and when each is asked again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weir_abi::family;
use weir_abi::tunnel::Peer;

use crate::model::{RemoteNode, ServiceKey, node_id};

/// A Service's change waits for a new node's answer, so that node has only a quarter of a second.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// Between the hellos to a node that has stopped answering.
const DOUBTING_PAUSE: Duration = Duration::from_millis(400);
const MOST_MISSED: u32 = 5;
const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
/// So a node sends no more than 500 hellos a second to the nodes that answer.
const PERIOD_PER_PEER: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Standing {
    Unknown,
    Answering,
    Silent,
}

struct Known {
    name: Arc<str>,
    /// An endpoint there of each Service that tunnels. Hellos go to each in turn.
    endpoints: BTreeMap<ServiceKey, IpAddr>,
    standing: Standing,
    /// The hellos since its last answer.
    missed: u32,
    /// What an answer must repeat, so that an old one counts for nothing.
    nonce: u32,
    due: Instant,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Hello {
    pub peer: Peer,
    pub to: IpAddr,
    pub nonce: u32,
}

#[derive(Debug, Eq, PartialEq)]
pub(super) struct Change {
    pub peer: Peer,
    pub name: Arc<str>,
    /// `Unknown` once no Service needs it.
    pub standing: Standing,
}

#[derive(Default)]
pub(super) struct Peers {
    known: BTreeMap<Peer, Known>,
    of_service: HashMap<ServiceKey, Vec<Peer>>,
    queue: BTreeSet<(Instant, Peer)>,
    /// Those that answered the last agent, and that no Service has named yet.
    inherited: BTreeSet<Peer>,
    changes: Vec<Change>,
}

impl Peers {
    pub fn inherit(inherited: BTreeSet<Peer>) -> Self {
        Self { inherited, ..Self::default() }
    }

    pub fn take_unclaimed(&mut self) -> BTreeSet<Peer> {
        std::mem::take(&mut self.inherited)
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub fn count(&self, standing: Standing) -> usize {
        self.known.values().filter(|known| known.standing == standing).count()
    }

    pub fn set(&mut self, service: &ServiceKey, nodes: Vec<RemoteNode>, now: Instant) {
        let mut wanted = Vec::new();
        for RemoteNode { name, endpoint } in nodes {
            let peer = Peer { node: node_id(&name), family: family::of(endpoint).into() };
            let known = self.known.entry(peer).or_insert_with(|| {
                self.queue.insert((now, peer));
                let answered = self.inherited.remove(&peer);
                let standing = if answered { Standing::Answering } else { Standing::Unknown };
                let (endpoints, nonce) = (BTreeMap::new(), fastrand::u32(..));
                Known { name, endpoints, standing, missed: 0, nonce, due: now }
            });
            known.endpoints.insert(service.clone(), endpoint);
            wanted.push(peer);
        }
        wanted.sort_unstable();
        for peer in self.of_service.remove(service).into_iter().flatten() {
            if wanted.binary_search(&peer).is_err() {
                self.release(service, peer);
            }
        }
        if !wanted.is_empty() {
            self.of_service.insert(service.clone(), wanted);
        }
    }

    fn release(&mut self, service: &ServiceKey, peer: Peer) {
        let Some(known) = self.known.get_mut(&peer) else { return };
        known.endpoints.remove(service);
        if known.endpoints.is_empty() {
            self.queue.remove(&(known.due, peer));
            self.changes.push(Change {
                peer,
                name: known.name.clone(),
                standing: Standing::Unknown,
            });
            self.known.remove(&peer);
        }
    }

    /// Whether one of the Service's nodes has yet to answer, or to run out of time.
    pub fn is_awaited(&self, service: &ServiceKey) -> bool {
        let mut peers = self.of_service.get(service).into_iter().flatten();
        peers.any(|peer| self.known[peer].standing == Standing::Unknown)
    }

    pub fn due(&self) -> Option<Instant> {
        self.queue.first().map(|(due, _)| *due)
    }

    /// The next hello that is due.
    pub fn next_hello(&mut self, now: Instant) -> Option<Hello> {
        let (_, peer) = *self.queue.first().filter(|(due, _)| *due <= now)?;
        if self.known[&peer].missed == MOST_MISSED {
            self.judge(peer, Standing::Silent);
        }
        let period = self.period();
        let known = self.known.get_mut(&peer)?;
        let to = *known.endpoints.values().nth(known.missed as usize % known.endpoints.len())?;
        let pause = match known.standing {
            Standing::Unknown => FIRST_PAUSE,
            Standing::Answering => DOUBTING_PAUSE,
            // Nodes that start together find each other soon.
            Standing::Silent => (FIRST_PAUSE * (known.missed - MOST_MISSED + 1)).min(period),
        };
        known.missed = known.missed.saturating_add(1);
        let nonce = known.nonce;
        self.reschedule(peer, now + pause);
        Some(Hello { peer, to, nonce })
    }

    pub fn answered(&mut self, peer: Peer, nonce: u32, now: Instant) {
        let Some(known) = self.known.get_mut(&peer).filter(|known| known.nonce == nonce) else {
            return;
        };
        (known.missed, known.nonce) = (0, fastrand::u32(..));
        self.judge(peer, Standing::Answering);
        self.reschedule(peer, now + self.period().mul_f64(0.75 + fastrand::f64() / 2.0));
    }

    fn period(&self) -> Duration {
        (PERIOD_PER_PEER * u32::try_from(self.known.len()).unwrap_or(u32::MAX)).max(SHORTEST_PERIOD)
    }

    fn judge(&mut self, peer: Peer, standing: Standing) {
        if let Some(known) = self.known.get_mut(&peer).filter(|known| known.standing != standing) {
            known.standing = standing;
            self.changes.push(Change { peer, name: known.name.clone(), standing });
        }
    }

    fn reschedule(&mut self, peer: Peer, due: Instant) {
        if let Some(known) = self.known.get_mut(&peer) {
            self.queue.remove(&(std::mem::replace(&mut known.due, due), peer));
            self.queue.insert((due, peer));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_one_node(mut peers: Peers, now: Instant) -> (Peers, ServiceKey) {
        let service = ServiceKey::new("shop", "web");
        let node = RemoteNode { name: "there".into(), endpoint: [10, 0, 0, 1].into() };
        peers.set(&service, vec![node], now);
        (peers, service)
    }

    /// Sends hellos that get no answer, and returns when the node's standing has changed.
    fn wait_in_vain(peers: &mut Peers) -> (Instant, Standing) {
        loop {
            let now = peers.due().unwrap();
            peers.next_hello(now).unwrap();
            if let Some(change) = peers.take_changes().pop() {
                return (now, change.standing);
            }
        }
    }

    #[test]
    fn a_change_waits_a_quarter_of_a_second_for_a_new_node() {
        let start = Instant::now();
        let (mut peers, service) = with_one_node(Peers::default(), start);
        assert!(peers.is_awaited(&service));
        assert_eq!(
            wait_in_vain(&mut peers),
            (start + Duration::from_millis(250), Standing::Silent)
        );
        assert!(!peers.is_awaited(&service));
    }

    #[test]
    fn an_answer_counts_once_and_lasts_through_a_few_lost_hellos() {
        let start = Instant::now();
        let (mut peers, _) = with_one_node(Peers::default(), start);
        let Hello { peer, nonce, .. } = peers.next_hello(start).unwrap();
        peers.answered(peer, nonce, start);
        assert_eq!(peers.take_changes()[0].standing, Standing::Answering);
        let (then, standing) = wait_in_vain(&mut peers);
        assert_eq!(standing, Standing::Silent);
        assert!((2750..=3250).contains(&(then - start).as_millis()));
        peers.answered(peer, nonce, then);
        assert_eq!(peers.count(Standing::Silent), 1);
    }

    #[test]
    fn what_answered_the_last_agent_is_not_waited_for_and_goes_with_its_last_service() {
        let [there, gone] = ["there", "gone"].map(|name| Peer { node: node_id(name), family: 4 });
        let (mut peers, service) =
            with_one_node(Peers::inherit([there, gone].into()), Instant::now());
        assert!(!peers.is_awaited(&service));
        assert_eq!(peers.take_unclaimed(), [gone].into());
        peers.set(&service, Vec::new(), Instant::now());
        assert_eq!((peers.take_changes()[0].standing, peers.due()), (Standing::Unknown, None));
    }
}
