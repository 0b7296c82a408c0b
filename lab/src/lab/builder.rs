//! How a lab is chosen and built.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};

use super::{Lab, SharedLab, add_pods};
use crate::addresses::{CLIENT, ROUTER, SWITCH};
use crate::host::Machine;
use crate::sandbox::Sandbox;
use crate::{
    ApiServer, Cluster, Cni, Family, Host, Node, Part, Protocol, Proxy, Relay, network, tools,
};

#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct Builder {
    cni: Cni,
    pub(crate) proxy: Proxy,
    parts: Vec<Part>,
    flags: Vec<String>,
    /// The API server's extra flags, if there is to be one.
    api_server: Option<Vec<String>>,
    oldest_kubernetes: bool,
    /// Another lab's API server, if the proxies are to use that.
    kubeconfig: Option<PathBuf>,
    sctp: bool,
}

impl Builder {
    pub fn cni(self, cni: Cni) -> Self {
        Self { cni, ..self }
    }

    /// Sets these up before the proxy starts.
    pub fn beside(mut self, parts: &[Part]) -> Self {
        self.parts.extend(parts);
        // In the order in which they build on each other.
        self.parts.sort();
        self.parts.dedup();
        self
    }

    /// kube-proxy brings an API server with it.
    pub fn proxy(self, proxy: Proxy) -> Self {
        let builder = Self { proxy, ..self };
        if proxy == Proxy::Weir { builder } else { builder.api_server() }
    }

    /// Adds flags for the proxy on both nodes.
    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|&flag| flag.to_owned()));
        self
    }

    /// Keeps the objects in a real API server, which takes seconds to start, not in manifests.
    pub fn api_server(self) -> Self {
        self.api_server_flags(&[])
    }

    /// The same, with the oldest Kubernetes that weir supports.
    pub fn oldest_api_server(self) -> Self {
        Self { oldest_kubernetes: true, ..self }.api_server()
    }

    pub fn api_server_flags(mut self, flags: &[&str]) -> Self {
        self.api_server.get_or_insert_default().extend(flags.iter().map(|&flag| flag.to_owned()));
        self
    }

    /// Builds a lab whose proxies read from the API server of `other`, while the relay lasts.
    pub fn build_beside(self, other: &Lab) -> (Lab, Relay) {
        let kubeconfig = Some(other.cluster.api().kubeconfig("kube-proxy"));
        let lab = Self { kubeconfig, api_server: None, ..self }.build();
        let address = SWITCH.at(Family::V4, ApiServer::PORT);
        let relay = Relay::new(&lab.switch, other.switch.tcp(address));
        (lab, relay)
    }

    /// Makes the echo servers speak SCTP too, which the kernel must then have.
    pub fn sctp(self) -> Self {
        Self { sctp: true, ..self }
    }

    /// Builds the lab, and starts the proxy on both nodes.
    pub fn start(self) -> Lab {
        let lab = self.build();
        lab.start_proxies();
        lab
    }

    /// Builds the lab, and starts the proxy on `n1` alone.
    pub fn start_n1(self) -> Lab {
        let lab = self.build();
        lab.n1.start(&[]);
        lab.settle();
        lab
    }

    /// The one started lab of this kind that all tests of the process share. They may add Services
    /// of their own, and must change nothing else.
    pub fn shared(self) -> SharedLab {
        static LABS: LazyLock<Mutex<HashMap<Builder, &OnceLock<Lab>>>> =
            LazyLock::new(Mutex::default);
        let mut labs = LABS.lock().unwrap_or_else(PoisonError::into_inner);
        let cell = *labs.entry(self.clone()).or_insert_with(|| Box::leak(Box::default()));
        drop(labs);
        SharedLab(cell.get_or_init(|| self.start()))
    }

    /// Builds the lab, with no proxy running yet.
    pub fn build(self) -> Lab {
        let sandbox = Sandbox::new();
        let (manifests, api_folder) =
            (sandbox.folder.join("manifests"), sandbox.folder.join("api"));
        let source = match self.kubeconfig {
            Some(path) => format!("--kubeconfig={}", path.display()),
            None if self.api_server.is_some() => {
                format!("--kubeconfig={}/kube-proxy.kubeconfig", api_folder.display())
            }
            None => format!("--manifests={}", manifests.display()),
        };
        let outside = Machine::new(None, sandbox.cgroup("outside"));
        let [switch, router, client] = [("switch", SWITCH), ("router", ROUTER), ("client", CLIENT)]
            .map(|(name, addresses)| Host::new(name, addresses, &outside));
        let [n1, n2] =
            [1, 2].map(|number| Node::new(number, &sandbox, self.proxy, &source, &self.flags));
        network::wire_switch(&switch, &[&router, &n1, &n2]);
        let program =
            if self.oldest_kubernetes { "kube-apiserver-oldest" } else { "kube-apiserver" };
        let api = (self.api_server)
            .map(|flags| ApiServer::new(&switch, api_folder, tools::installed(program), &flags));
        network::wire_outside(&router, &client);
        let [[a1, a2, c1], [b1, b2, c2]] = [(&n1, ["a1", "a2", "c1"]), (&n2, ["b1", "b2", "c2"])]
            .map(|(node, names)| {
                network::wire_node(node, self.cni);
                add_pods(node, self.cni, &self.parts, names)
            });
        api.iter().for_each(ApiServer::wait_ready);
        let lab = Lab {
            cni: self.cni,
            proxy: self.proxy,
            parts: self.parts,
            daemons: Mutex::default(),
            protocols: Protocol::COMMON
                .into_iter()
                .chain(self.sctp.then_some(Protocol::Sctp))
                .collect(),
            servers: Mutex::default(),
            services: AtomicU32::new(1),
            // An older API server allocates only the first 65,536 IPv6 addresses.
            first_marker: if self.oldest_kubernetes { 50_000 } else { 250_000 },
            cluster: Cluster::new(manifests, api),
            switch,
            router,
            client,
            n1,
            n2,
            a1,
            a2,
            c1,
            b1,
            b2,
            c2,
            sandbox,
        };
        lab.open();
        lab
    }
}
