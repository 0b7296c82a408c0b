//! The lab as a whole: its hosts, and how it is given Services.

mod builder;

use std::ops::Deref;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, thread};

use anyhow::Context;
pub use builder::Builder;

use crate::addresses::{BALANCER, ECHO_PORT, OTHER_ECHO_PORT, pod_network};
use crate::parts::plugins;
use crate::process::tail;
use crate::sandbox::Sandbox;
use crate::{
    Addresses, Cluster, Cni, Family, Host, Node, Part, Probe, Process, Protocol, Proxy, Server,
    Service, eventually, network,
};

fn add_pods<const N: usize>(node: &Node, cni: Cni, parts: &[Part], names: [&str; N]) -> [Host; N] {
    let pods = names.map(|name| node.bare_pod(name));
    if parts.iter().any(|part| part.links_pods()) {
        for pod in &pods {
            plugins::link(node, pod, cni, parts);
        }
        return pods;
    }
    node.ip(&pods.each_ref().map(|pod| network::pod_link(node, pod, cni)).concat());
    for pod in &pods {
        network::wire_pod(node, pod, cni);
    }
    pods
}

/// By convention `a1`, `a2`, `b1` and `b2` are backends, and `c1` and `c2` are clients.
pub struct Lab {
    pub cni: Cni,
    pub proxy: Proxy,
    pub(crate) parts: Vec<Part>,
    pub(crate) daemons: Mutex<Vec<(String, Process)>>,
    /// What the echo servers and new Services speak.
    pub protocols: Vec<Protocol>,
    servers: Mutex<Vec<Server>>,
    services: AtomicU32,
    /// The number of the first Service that [`Self::settle`] makes.
    first_marker: u32,
    pub cluster: Cluster,
    /// Holds the bridge `br0`, whose ports are named `router`, `n1` and `n2`.
    pub switch: Host,
    /// Has `eth0` towards the nodes, and `lan` towards the client.
    pub router: Host,
    pub client: Host,
    /// Has the uplink `eth0`, and `veth-NAME` for each pod that no CNI plugin has linked.
    pub n1: Node,
    pub n2: Node,
    pub a1: Host,
    pub a2: Host,
    pub c1: Host,
    pub b1: Host,
    pub b2: Host,
    pub c2: Host,
    /// Last, so that it is dropped last.
    sandbox: Sandbox,
}

impl Lab {
    /// The routed CNI, with weir reading manifests. `WEIR_LAB_PROXY=iptables` or `nftables` makes
    /// kube-proxy the default, to check a test's expectations against it.
    pub fn builder() -> Builder {
        Builder::default().proxy(match env::var("WEIR_LAB_PROXY").as_deref() {
            Ok("iptables") => Proxy::Iptables,
            Ok("nftables") => Proxy::Nftables,
            Ok("weir") | Err(_) => Proxy::Weir,
            Ok(other) => panic!("WEIR_LAB_PROXY is {other:?}, not weir, iptables or nftables"),
        })
    }

    pub fn nodes(&self) -> [&Node; 2] {
        [&self.n1, &self.n2]
    }

    pub fn pods(&self) -> [&Host; 6] {
        [&self.a1, &self.a2, &self.c1, &self.b1, &self.b2, &self.c2]
    }

    /// A folder for files that every host can read, which goes with the lab.
    pub fn folder(&self) -> &Path {
        &self.sandbox.folder
    }

    /// Starts the proxy on both nodes, and waits until they serve.
    pub fn start_proxies(&self) {
        for node in self.nodes() {
            node.launch(&[]);
        }
        for node in self.nodes() {
            node.wait_healthy();
        }
        self.settle();
    }

    /// Links a new pod to `node`, with echo servers like the others'.
    pub fn add_pod(&self, node: &Node, name: &str) -> Host {
        let [pod] = add_pods(node, self.cni, &self.parts, [name]);
        self.serve(&pod, name, pod.addresses, ECHO_PORT);
        wait_for_answer(&node.tcp(pod.at(Family::V6, ECHO_PORT)));
        pod
    }

    /// The addresses from which `backend` sees the flows that `node` masquerades.
    pub fn masquerade_source(&self, node: &Node, backend: &Host) -> Addresses {
        let is_pod = backend.node_name() != Some(&backend.name);
        match self.cni {
            _ if !is_pod => node.addresses,
            _ if backend.node_name() == node.node_name() => pod_network(node.number).plus(1),
            Cni::Routed => node.addresses,
            Cni::Overlay => pod_network(node.number),
        }
    }

    /// Has the router send these addresses to `node`, as when a balancer's address moves.
    pub fn route(&self, addresses: Addresses, node: &Node) {
        let line = |family| {
            format!("route replace {} via {}\n", addresses.ip(family), node.address(family))
        };
        self.router.ip(&Family::ALL.map(line).concat());
    }

    /// Runs echo servers on `host` for as long as the lab lasts.
    pub fn serve(&self, host: &Host, name: &str, addresses: Addresses, port: u16) {
        let mut servers = self.servers.lock().unwrap_or_else(PoisonError::into_inner);
        for &protocol in &self.protocols {
            servers.extend(
                Family::ALL.map(|family| host.serve(name, protocol, addresses.at(family, port))),
            );
        }
    }

    /// A Service with a name, addresses and node ports of its own. It is not applied yet.
    pub fn service(&self) -> Service {
        Service::numbered(self.services.fetch_add(1, Ordering::Relaxed)).protocols(&self.protocols)
    }

    /// Creates or changes a Service and its slices, and does not wait for the proxies.
    pub fn apply(&self, service: &Service) {
        self.cluster.set(&group(service), &service.objects());
    }

    /// Applies a Service, waits until the proxies have seen it, and hands it back.
    #[track_caller]
    pub fn deploy(&self, service: Service) -> Service {
        self.apply(&service);
        self.settle();
        service
    }

    pub fn delete(&self, service: &Service) {
        self.cluster.set(&group(service), &[]);
    }

    /// Waits until the running proxies have caught up with every change so far. It shows this by
    /// making a Service `settle-N`, connecting to it from each node, and deleting it.
    #[track_caller]
    pub fn settle(&self) {
        // The first may overtake a change that is read in the same batch. The second cannot.
        self.pass_marker();
        self.pass_marker();
    }

    #[track_caller]
    fn pass_marker(&self) {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let count = COUNT.fetch_add(1, Ordering::Relaxed) % 10_000;
        let marker = Service::numbered(self.first_marker + count)
            .named(&format!("settle-{count}"))
            .protocols(&[Protocol::Tcp])
            .backends(&[&self.c1, &self.c2])
            .with("internalTrafficPolicy", "Local");
        self.apply(&marker);
        for node in self.nodes().into_iter().filter(|node| node.pid().is_some()) {
            node.assert_running();
            for family in Family::ALL {
                wait_for_answer(&node.tcp(marker.cluster_ip(family)));
            }
        }
        self.delete(&marker);
    }

    /// Starts the echo servers, registers the nodes, and waits until every link carries traffic.
    fn open(&self) {
        self.serve(&self.router, "balancer", BALANCER, 80);
        for node in self.nodes() {
            self.serve(node, &node.name, node.addresses, ECHO_PORT);
            self.cluster.set(&node.name, &[node.object()]);
        }
        for pod in self.pods() {
            self.serve(pod, &pod.name, pod.addresses, ECHO_PORT);
            self.serve(
                pod,
                &format!("{}:{OTHER_ECHO_PORT}", pod.name),
                pod.addresses,
                OTHER_ECHO_PORT,
            );
        }
        self.wait_for_links();
        for part in &self.parts {
            part.install(self);
            self.wait_for_links();
        }
    }

    fn wait_for_links(&self) {
        let (client, n1, n2) = (&self.client, &*self.n1, &*self.n2);
        let paths = [
            (client, n1),
            (client, n2),
            (&self.a1, &self.b1),
            (&self.a2, &self.b2),
            (&self.c1, &self.c2),
        ];
        for (from, to) in paths {
            for family in Family::ALL {
                wait_for_answer(&from.tcp(to.at(family, ECHO_PORT)));
            }
        }
    }

    fn diagnose_panic(&self) {
        if thread::panicking() {
            eprintln!(
                "--- the lab: {:?} {:?} on the {:?} CNI",
                self.proxy, self.n1.flags, self.cni
            );
            self.nodes().into_iter().for_each(Node::print_diagnosis);
            for (name, daemon) in &*self.daemons.lock().unwrap_or_else(PoisonError::into_inner) {
                eprintln!("--- {name}:\n{}", tail(&daemon.log()));
            }
        }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        self.diagnose_panic();
    }
}

fn group(service: &Service) -> String {
    format!("{}.{}", service.namespace, service.name)
}

#[track_caller]
fn wait_for_answer(probe: &Probe) {
    let mut patience = Duration::from_millis(5);
    eventually(|| {
        patience = (patience * 3 / 2).min(Duration::from_secs(1));
        probe.clone().timeout(patience).ask().with_context(|| probe.to_string())
    });
}

/// One test's use of a shared lab. If the test fails, it shows the proxies' logs.
pub struct SharedLab(&'static Lab);

impl Deref for SharedLab {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        self.0
    }
}

impl Drop for SharedLab {
    fn drop(&mut self) {
        self.0.diagnose_panic();
    }
}
