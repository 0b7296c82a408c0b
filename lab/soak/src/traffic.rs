//! The load that must never fail: new flows and held ones, from every kind of client.

use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockWriteGuard};
use std::thread;
use std::time::Duration;

use weir_lab::{Answer, Failure, Load, Probe};

const PAUSE: Duration = Duration::from_millis(200);

pub struct Traffic {
    new_flows: Vec<Load>,
    held_flows: Vec<Load>,
    gate: Arc<RwLock<()>>,
    failures: Arc<Mutex<Vec<String>>>,
}

pub struct Totals {
    pub new_flows: u64,
    pub held_flows: usize,
    pub held_requests: u64,
    pub failures: Vec<String>,
}

impl Traffic {
    pub fn start(probes: impl IntoIterator<Item = Probe>) -> Self {
        let mut traffic = Self {
            new_flows: Vec::new(),
            held_flows: Vec::new(),
            gate: Arc::default(),
            failures: Arc::default(),
        };
        for probe in probes {
            let (flow, _) = probe.hold();
            let name = format!("held {probe}, port {}", flow.local().port());
            traffic.held_flows.push(traffic.load(name, move || flow.ask()));
            let gate = traffic.gate.clone();
            traffic.new_flows.push(traffic.load(format!("new {probe}"), move || {
                let _open = gate.read();
                probe.ask()
            }));
        }
        traffic
    }

    fn load(
        &self,
        name: String,
        ask: impl Fn() -> Result<Answer, Failure> + Send + 'static,
    ) -> Load {
        let failures = self.failures.clone();
        Load::start(move || {
            thread::sleep(PAUSE);
            ask().inspect_err(|failure| {
                let mut failures = failures.lock().unwrap_or_else(PoisonError::into_inner);
                failures.push(format!("{name}: {failure}"));
            })
        })
    }

    /// Opens no new flow until the guard is dropped. The held ones go on.
    pub fn hold_new_flows(&self) -> RwLockWriteGuard<'_, ()> {
        self.gate.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until every client has been through a whole request.
    pub fn advance(&self) {
        weir_lab::matrix::in_parallel(self.new_flows.iter().chain(&self.held_flows), |load| {
            load.advance(2);
        });
    }

    /// The failures since the last call.
    pub fn take_failures(&self) -> Vec<String> {
        std::mem::take(&mut self.failures.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn stop(mut self) -> Totals {
        let total = |loads: &mut Vec<Load>| loads.drain(..).map(|load| load.stop().total()).sum();
        Totals {
            held_flows: self.held_flows.len(),
            new_flows: total(&mut self.new_flows),
            held_requests: total(&mut self.held_flows),
            failures: self.take_failures(),
        }
    }
}
