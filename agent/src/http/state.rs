//! What the agent has told the HTTP thread.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio::sync::Notify;

use crate::config::{HttpSettings, Mode, Settings};
use crate::metrics::Metrics;

/// A Service's health-check port that could not be bound. weir keeps trying.
#[derive(Clone, Debug)]
pub struct BindFailure {
    pub service: u64,
    pub namespace: String,
    pub name: String,
    pub port: u16,
    pub error: String,
}

pub(super) struct Shared {
    pub settings: HttpSettings,
    pub mode: Mode,
    pub metrics: Arc<Metrics>,
    /// Signalled when the set of sockets to listen on may have changed.
    pub listeners_changed: Notify,
    pub scrape_turn: Arc<tokio::sync::Mutex<()>>,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub(super) enum Readiness {
    #[default]
    Starting,
    Ready,
    /// The agent has let go of its programs, for good.
    Retired,
}

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "the facts are independent")]
pub(super) struct State {
    pub readiness: Readiness,
    pub open: bool,
    pub released: bool,
    pub extra_metrics: Option<SocketAddr>,
    pub stopping: bool,
    pub node_eligible: bool,
    pub families: [bool; 2],
    pub last_sync: Option<Timestamp>,
    pub waiting_since: Option<Instant>,
    longest_wait: Duration,
    pub check_addresses: [Option<Vec<IpAddr>>; 2],
    /// By port and Service: a port may pass to a new Service before the old one is seen to go.
    pub checks: BTreeMap<(u16, u64), Check>,
    check_ports: HashMap<u64, u16>,
    pub bind_failures: Vec<BindFailure>,
}

#[derive(Clone, Debug)]
pub(super) struct Check {
    pub namespace: String,
    pub name: String,
    pub port: u16,
    /// By family; `None` where the Service does not exist.
    pub local_endpoints: [Option<u32>; 2],
}

impl Check {
    pub fn of(service: &weir_abi::Service) -> Option<Self> {
        let text = |padded: &[u8]| String::from_utf8_lossy(padded).trim_end_matches('\0').into();
        (service.health_check_node_port != 0).then(|| Self {
            namespace: text(&service.namespace),
            name: text(&service.name),
            port: service.health_check_node_port,
            local_endpoints: [0, 1]
                .map(|i| (service.families[i] != 0).then_some(service.local_endpoints[i])),
        })
    }

    /// What decides which sockets it needs.
    fn sockets(&self) -> (u16, [bool; 2]) {
        (self.port, self.local_endpoints.map(|count| count.is_some()))
    }
}

impl State {
    pub fn healthy(&self) -> bool {
        self.waiting_since.is_none_or(|since| since.elapsed() < self.longest_wait)
    }

    /// The Service that answers on a health-check port, with its ID.
    pub fn check(&self, port: u16, ipv6: bool) -> Option<(u64, &Check)> {
        (self.checks.range((port, 0)..=(port, u64::MAX)))
            .find(|(_, check)| check.local_endpoints[usize::from(ipv6)].is_some())
            .map(|(&(_, id), check)| (id, check))
    }
}

impl Shared {
    pub fn new(settings: &Settings, metrics: Arc<Metrics>) -> Self {
        let state = State {
            families: [true; 2],
            longest_wait: settings.sync_period.saturating_mul(2),
            ..State::default()
        };
        Self {
            settings: settings.http.clone(),
            mode: settings.mode,
            metrics,
            listeners_changed: Notify::new(),
            scrape_turn: Arc::default(),
            state: Mutex::new(state),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sets a field that the listeners depend on, and wakes them only if it changed.
    pub fn set_for_listeners<T: PartialEq>(&self, field: fn(&mut State) -> &mut T, value: T) {
        let mut state = self.state();
        let field = field(&mut state);
        if *field != value {
            *field = value;
            self.listeners_changed.notify_one();
        }
    }

    pub fn set_check(&self, id: u64, check: Option<Check>) {
        let mut state = self.state();
        let old = state.check_ports.remove(&id).and_then(|port| state.checks.remove(&(port, id)));
        if old.as_ref().map(Check::sockets) != check.as_ref().map(Check::sockets) {
            self.listeners_changed.notify_one();
        }
        if let Some(check) = check {
            state.check_ports.insert(id, check.port);
            state.checks.insert((check.port, id), check);
        }
    }
}
