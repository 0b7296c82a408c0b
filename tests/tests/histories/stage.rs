//! Two labs that differ in one thing: weir translates in one, and nftables in the other.

use std::fmt::Write;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use weir_lab::addresses::{OTHER_CLIENT, balancer_network};
use weir_lab::{Lab, Protocol, Service};

use crate::history::{History, Host, Socket, Via};
use crate::wire::{Wire, in_lab};

/// Indexes of whatever exists once for each lab.
pub const KERNEL: usize = 0;
pub const WEIR: usize = 1;

#[derive(Clone, Debug, Default)]
pub struct Setup {
    pub flags: &'static [&'static str],
    /// Without the CNI's rules, weir's node has no conntrack, and reassembles nothing.
    pub no_firewall: bool,
    /// The only ports to masquerade with.
    pub ports: Option<RangeInclusive<u16>>,
}

pub struct Stage {
    pub setup: Setup,
    pub wires: [Wire; 2],
    labs: [Lab; 2],
    services: u16,
}

/// A history's Service. Its addresses and ports are its own, so histories do not meet.
pub struct Site {
    pub number: u16,
    pub history: History,
    pub endpoints: Vec<Host>,
    /// The endpoints that have left since the last [`Stage::deploy`].
    pub removed: Vec<Host>,
}

impl Site {
    pub fn backend_port(&self) -> u16 {
        10_000 + self.number
    }

    pub fn masquerades(&self, via: Via) -> bool {
        matches!(via, Via::Balancer | Via::NodePort) && !self.history.local
    }
}

impl Stage {
    /// More Services than this would share ports.
    const CAPACITY: u16 = 10_000;

    pub fn new(setup: &Setup) -> Self {
        // The kernel's NAT has no failover to compare with.
        let mut builder =
            weir_lab::Builder::default().flags(&["--failover=false"]).flags(setup.flags);
        if let Some(ports) = &setup.ports {
            builder = builder.flags(&[&format!("--snat-ports={}-{}", ports.start(), ports.end())]);
        }
        let labs = [weir_lab::Builder::default().build(), builder.build()];
        if setup.no_firewall {
            labs[WEIR].n1.nft("flush ruleset");
        }
        labs[WEIR].n1.start(&[]);
        Self { setup: setup.clone(), wires: labs.each_ref().map(Wire::new), labs, services: 0 }
    }

    pub fn site(&mut self, history: History) -> Site {
        self.services += 1;
        assert!(self.services < Self::CAPACITY, "the stage is used up");
        let endpoints = history.endpoints.clone();
        Site { number: self.services, history, endpoints, removed: Vec::new() }
    }

    pub fn client(&self, site: &Site, socket: Socket) -> SocketAddr {
        let own = in_lab(&self.labs[WEIR], socket.host).addresses;
        let port = 33_000 + 2 * site.number + u16::from(socket.second_port);
        if socket.second_address { OTHER_CLIENT } else { own }.at(site.history.family, port)
    }

    pub fn address(&self, site: &Site, via: Via) -> SocketAddr {
        let (lab, family) = (&self.labs[WEIR], site.history.family);
        match via {
            Via::ClusterIp => self.service(site).cluster_ip(family),
            Via::Balancer => self.service(site).vip(family),
            Via::NodePort => self.service(site).node_port(&lab.n1, family),
            Via::Address(host) => in_lab(lab, host).at(family, site.backend_port()),
        }
    }

    fn service(&self, site: &Site) -> Service {
        let hosts = site.endpoints.iter().map(|&host| in_lab(&self.labs[WEIR], host).endpoint());
        let mut service = Service::numbered(site.number.into())
            .protocols(&[site.history.protocol])
            .endpoints(hosts);
        service.families = vec![site.history.family];
        service.slices[0].port = site.backend_port();
        service = service.balancer(balancer_network(1).plus(site.number.into()));
        if site.history.local { service.local() } else { service }
    }

    /// Makes these the only Services of both labs.
    pub fn deploy(&self, sites: &[&Site]) {
        let objects: Vec<_> = sites.iter().flat_map(|site| self.service(site).objects()).collect();
        self.labs[WEIR].cluster.set("histories", &objects);
        self.labs[KERNEL].n1.nft(&self.rules(sites));
        for site in sites.iter().filter(|site| site.history.protocol == Protocol::Udp) {
            site.removed.iter().for_each(|&host| self.forget_flows(site, host));
        }
        self.labs[WEIR].settle();
        self.wires.iter().for_each(Wire::clear);
    }

    /// As kube-proxy does for a UDP endpoint that has left.
    fn forget_flows(&self, site: &Site, host: Host) {
        let backend = self.address(site, Via::Address(host));
        // The command fails if there was no flow, so its summary is what tells of success.
        self.labs[KERNEL].n1.sh(&format!(
            "conntrack -D -p udp --dst-nat --reply-src {} --reply-port-src {} 2>&1 | grep deleted",
            backend.ip(),
            backend.port()
        ));
    }

    /// What kube-proxy's rules come to. The lab's CNI drops what conntrack finds invalid.
    fn rules(&self, sites: &[&Site]) -> String {
        let mut rules = String::new();
        for site in sites {
            let ip = site.history.family.pick("ip", "ip6");
            let protocol = site.history.protocol.name().to_lowercase();
            for via in [Via::ClusterIp, Via::Balancer, Via::NodePort] {
                let (frontend, mark) = (self.address(site, via), u8::from(site.masquerades(via)));
                for (index, &host) in site.endpoints.iter().enumerate() {
                    writeln!(
                        rules,
                        "{ip} daddr {} {protocol} dport {} numgen random mod {} 0 \
                         meta mark set {mark} dnat {ip} to {}",
                        frontend.ip(),
                        frontend.port(),
                        site.endpoints.len() - index,
                        self.address(site, Via::Address(host)),
                    )
                    .unwrap();
                }
            }
        }
        let ports = self.setup.ports.as_ref();
        let ports = ports.map(|ports| format!("to :{}-{}", ports.start(), ports.end()));
        format!(
            "add table inet services
            flush table inet services
            table inet services {{
                chain arriving {{
                    type nat hook prerouting priority dstnat
                    {rules}
                }}
                chain leaving {{
                    type nat hook postrouting priority srcnat
                    meta mark 1 meta l4proto {{ tcp, udp }} masquerade {} fully-random
                }}
            }}",
            ports.unwrap_or_default()
        )
    }
}
