//! Keeps the listening sockets in step with what the agent wants served.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::task::{self, JoinHandle};
use tokio::time::timeout;

use super::answer::Port;
use super::connections::{
    CHECK_CONNECTIONS, HEALTH_CONNECTIONS, METRICS_CONNECTIONS, PROBE_CONNECTIONS, Pool,
};
use super::state::{BindFailure, Shared};

/// Descriptors that listeners never take: those of connections, and the rest of the agent's.
const RESERVED_DESCRIPTORS: usize =
    HEALTH_CONNECTIONS + CHECK_CONNECTIONS + METRICS_CONNECTIONS + PROBE_CONNECTIONS + 384;
const BACKLOG: i32 = 1024;
const WILDCARDS: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];

/// Sorts the node's own ports before the Services'.
type Key = (Port, SocketAddr);

struct Listeners {
    shared: Arc<Shared>,
    bound: BTreeMap<Key, JoinHandle<()>>,
    failing: BTreeSet<Key>,
    health: Pool,
    metrics: Pool,
    checks: Pool,
}

/// Runs until the agent stops.
pub(super) async fn maintain(shared: Arc<Shared>) {
    let mut listeners = Listeners {
        bound: BTreeMap::new(),
        failing: BTreeSet::new(),
        health: Pool::new(&shared, HEALTH_CONNECTIONS),
        metrics: Pool::new(&shared, METRICS_CONNECTIONS),
        checks: Pool::new(&shared, CHECK_CONNECTIONS),
        shared: shared.clone(),
    };
    while !shared.state().stopping {
        listeners.reconcile().await;
        let changed = shared.listeners_changed.notified();
        match listeners.failing.len() as u64 {
            0 => changed.await,
            // Nothing announces that a port has come free. Many are tried less often.
            count => drop(timeout(Duration::from_millis((50 + count).min(1000)), changed).await),
        }
    }
}

impl Listeners {
    fn wanted(&self) -> BTreeSet<Key> {
        let (state, settings) = (self.shared.state(), &self.shared.settings);
        let mut wanted = BTreeSet::from_iter(state.extra_metrics.map(|it| (Port::Metrics, it)));
        if !state.open || state.released {
            return wanted;
        }
        wanted.extend(settings.healthz.map(|address| (Port::Health, address)));
        wanted.extend(settings.metrics.map(|address| (Port::Metrics, address)));
        for family in (0..2).filter(|&family| state.families[family]) {
            let addresses =
                state.check_addresses[family].as_deref().unwrap_or(&WILDCARDS[family..=family]);
            for check in state.checks.values().filter(|c| c.local_endpoints[family].is_some()) {
                let port = Port::Check { port: check.port, ipv6: family == 1 };
                wanted.extend(addresses.iter().map(|&ip| (port, SocketAddr::new(ip, check.port))));
            }
        }
        wanted
    }

    async fn reconcile(&mut self) {
        let wanted = self.wanted();
        self.failing.retain(|key| wanted.contains(key));
        let unwanted: Vec<_> = self.bound.extract_if(.., |key, _| !wanted.contains(key)).collect();
        for (_, listener) in unwanted {
            listener.abort();
            // Its port is free only once the task has ended.
            drop(listener.await);
        }

        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        let room =
            usize::try_from(limit).unwrap_or(usize::MAX).saturating_sub(RESERVED_DESCRIPTORS);
        for key in wanted {
            if !self.bound.contains_key(&key) {
                match self.listen(key, room) {
                    Ok(()) if self.failing.remove(&key) => tracing::info!("took over {}", key.1),
                    Err(error) if self.failing.insert(key) => self.report(key, &error),
                    _ => {}
                }
                task::consume_budget().await;
            }
        }
        self.shared.metrics.unbound_ports.set(self.failing.len().try_into().unwrap_or(i64::MAX));
    }

    fn listen(&mut self, (port, address): Key, room: usize) -> io::Result<()> {
        let (socket, pool) = match port {
            Port::Check { .. } if self.bound.len() >= room => {
                return Err(io::Error::other("too few file descriptors; raise RLIMIT_NOFILE"));
            }
            Port::Check { .. } => (bind(address, false)?, self.checks.clone()),
            Port::Metrics => (bind_node_port(address)?, self.metrics.clone()),
            Port::Health | Port::Probe => (bind_node_port(address)?, self.health.clone()),
        };
        let listener = TcpListener::from_std(socket)?;
        let accepting = task::spawn_local(async move {
            loop {
                pool.admit(listener.accept().await, port).await;
            }
        });
        self.bound.insert((port, address), accepting);
        Ok(())
    }

    fn report(&self, (port, address): Key, error: &io::Error) {
        tracing::warn!("cannot listen on {address}, and will keep trying: {error}");
        let mut state = self.shared.state();
        if let Port::Check { port, ipv6 } = port
            && let Some((service, check)) = state.check(port, ipv6)
        {
            let (namespace, name) = (check.namespace.clone(), check.name.clone());
            let failure = BindFailure { service, namespace, name, port, error: error.to_string() };
            state.bind_failures.push(failure);
        }
    }
}

/// Binds as Go does, where either wildcard stands for every address of both families.
pub(super) fn bind_node_port(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    if !address.ip().is_unspecified() {
        return bind(address, false);
    }
    match bind(SocketAddr::new(WILDCARDS[1], address.port()), true) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            bind(SocketAddr::new(WILDCARDS[0], address.port()), false)
        }
        result => result,
    }
}

fn bind(address: SocketAddr, both_families: bool) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(!both_families)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}
