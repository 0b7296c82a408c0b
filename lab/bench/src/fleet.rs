//! Many Services, and the wait until a proxy serves them.

use std::thread;
use std::time::{Duration, Instant};

use weir_lab::{Addresses, Endpoint, Family, Host, Lab, Protocol, Service};

pub const ENDPOINTS: u32 = 10;

/// An endpoint on the second node that nothing ever asks.
pub fn idle_endpoint(lab: &Lab, number: u32) -> Endpoint {
    const FIRST: Addresses = Addresses::new([10, 128, 0, 1], [0xfd00, 0x128, 0, 0, 0, 0, 0, 1]);
    let pod = Some(format!("member-7d4b9c8f6d-{number:05x}"));
    Endpoint { addresses: FIRST.plus(number), pod, ..lab.b1.endpoint() }
}

/// Narrows a Service to one TCP port in IPv4, so that it has one frontend and one slice.
pub fn plain(service: Service) -> Service {
    Service { families: vec![Family::V4], ..service }.protocols(&[Protocol::Tcp])
}

/// One of the many. It has a backend that answers, and that is the only local one.
pub fn member(lab: &Lab, index: u32) -> Service {
    let idle = (1..ENDPOINTS).map(|offset| idle_endpoint(lab, index * ENDPOINTS + offset));
    let service = plain(Service::numbered(1000 + index)).endpoints(idle.chain([lab.a1.endpoint()]));
    if is_witness(index) { service.with("internalTrafficPolicy", "Local") } else { service }
}

/// These are asked, to learn that a proxy has started.
fn is_witness(index: u32) -> bool {
    index.is_power_of_two() || (index + 1).is_multiple_of(100)
}

/// Starts the first node's proxy. Gives the seconds until it reports its first sync, and Services
/// from all over the first `count` answer.
pub fn start(lab: &Lab, count: u32, flags: &[&str]) -> f64 {
    let witnesses: Vec<_> = (0..count).rev().filter(|&index| is_witness(index)).collect();
    let sample = witnesses.iter().step_by(witnesses.len().div_ceil(8).max(1));
    let services: Vec<_> = sample.map(|&index| member(lab, index)).collect();
    let start = Instant::now();
    lab.n1.launch(flags);
    for service in &services {
        wait_for_backend(lab, service, &lab.a1);
    }
    let synced = ("kubeproxy_sync_proxy_rules_last_timestamp_seconds", [("ip_family", "IPv4")]);
    poll(lab, |_| lab.n1.metrics().sum(synced.0, &synced.1) > 0.0);
    start.elapsed().as_secs_f64()
}

/// Waits until `backend` answers a pod at the Service's ClusterIP. With no proxy, asks it directly.
pub fn wait_for_backend(lab: &Lab, service: &Service, backend: &Host) {
    let target = match lab.n1.pid() {
        Some(_) => service.cluster_ip(Family::V4),
        None => backend.at(Family::V4, service.slices[0].port),
    };
    poll(lab, |patience| {
        lab.c1.tcp(target).timeout(patience).ask().is_ok_and(|answer| answer.by == backend.name)
    });
}

/// Pauses and patience grow with the wait, so that they add a few percent to it at most.
fn poll(lab: &Lab, is_done: impl Fn(Duration) -> bool) {
    let start = Instant::now();
    while !is_done(Duration::from_millis(5).max(start.elapsed() / 50)) {
        lab.n1.assert_running();
        assert!(start.elapsed() < Duration::from_mins(15), "{:?} never caught up", lab.proxy);
        thread::sleep(start.elapsed() / 50);
    }
}

/// A Service whose one endpoint goes back and forth between two pods.
pub struct Mover(Service);

impl Mover {
    pub fn new(control: &Lab) -> Self {
        let service = plain(control.service()).backends(&[&control.a1]);
        control.apply(&service);
        Self(service)
    }

    /// Milliseconds from the start of the write until the new backend answers in `lab`.
    pub fn change(&mut self, control: &Lab, lab: &Lab) -> f64 {
        let endpoint = &mut self.0.slices[0].endpoints[0];
        let next = if endpoint.addresses == lab.a1.addresses { &lab.a2 } else { &lab.a1 };
        *endpoint = next.endpoint();
        let start = Instant::now();
        control.apply(&self.0);
        wait_for_backend(lab, &self.0, next);
        start.elapsed().as_secs_f64() * 1e3
    }
}
