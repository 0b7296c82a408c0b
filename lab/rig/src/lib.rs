//! The programs, attached to nothing, run on one packet at a time through `BPF_PROG_TEST_RUN`.

mod dissect;
pub mod fuzz;
mod node;
pub mod packet;
mod test_run;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use weir::dataplane::{Dataplane, Maps, Options, Sizes};
use weir_abi::names::program;
use weir_abi::{
    Address, Backend, BackendKey, Config, Flow, FlowKey, Frontend, FrontendKey, Member, MemberKey,
    Reason, family, frontend_kind,
};
use weir_lab::craft::is_ipv4;

pub use dissect::Dissected;
use node::Node;
pub use node::{Link, SNAT_PORTS, Sites};
use test_run::Context;

const ETHERNET_LENGTH: usize = 14;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Hook {
    Ingress,
    Egress,
    Xdp,
}

impl Hook {
    fn frame(self, link: Link, ipv4: bool, packet: &[u8]) -> Vec<u8> {
        match self {
            Self::Ingress | Self::Xdp => link.frame(ipv4, packet),
            Self::Egress => link.outgoing_frame(ipv4, packet),
        }
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Action {
    Pass,
    Redirect,
    Drop,
}

#[derive(Debug)]
pub struct Outcome {
    pub action: Action,
    /// The destination's link address, then the source's.
    pub link_addresses: [u8; 12],
    /// From the IP header on.
    pub bytes: Vec<u8>,
    /// The counters that grew.
    pub counted: Vec<Reason>,
}

/// Keeps the thread that made it in a network namespace of its own, until it is dropped.
pub struct Rig {
    pub dataplane: Arc<Dataplane>,
    /// Gives tc's packets a NIC's sum (`CHECKSUM_COMPLETE`), and panics if a program leaves it
    /// wrong. Needs Linux 6.11.
    pub sums_packets: bool,
    _node: Node,
}

impl Default for Rig {
    fn default() -> Self {
        Self::new()
    }
}

impl Rig {
    pub fn new() -> Self {
        Self::with_sizes(Sizes::SMALL)
    }

    pub fn with_sizes(sizes: Sizes) -> Self {
        let options = Options { sizes, ..Options::default() };
        let dataplane = Dataplane::unpinned(&options).unwrap_or_else(|error| panic!("{error:#}"));
        Self { _node: Node::new(dataplane.maps()), dataplane, sums_packets: false }
    }

    pub fn maps(&self) -> &Maps {
        self.dataplane.maps()
    }

    pub fn configure(&self, change: impl FnOnce(&mut Config)) {
        let mut config = self.maps().config.only().unwrap();
        change(&mut config);
        self.maps().config.put(&0, &config).unwrap();
    }

    /// Adds or replaces a balancer address of policy `Cluster`; an unspecified one is a NodePort.
    pub fn serve(
        &self,
        protocol: u8,
        at: SocketAddr,
        backends: &[SocketAddr],
        adjust: impl FnOnce(&mut Frontend),
    ) {
        let maps = self.maps();
        let node_port = at.ip().is_unspecified();
        let address = if node_port { Address::ANY } else { at.ip().into() };
        let key = FrontendKey::new(address, at.port(), protocol, family::of(at.ip()));
        // A new ID each time, so the earlier backends are no longer members.
        let id = fastrand::u64(1..);
        for (slot, backend) in (0..).zip(backends) {
            let (address, port) = (backend.ip().into(), backend.port());
            let value = Backend { address, port, ..Backend::default() };
            maps.backends.put(&BackendKey { set: id, slot, reserved: 0 }, &value).unwrap();
            let member = Member { in_cluster_set: 1, in_local_set: 1, ..Member::default() };
            maps.members.put(&MemberKey::new(id, address, port), &member).unwrap();
        }
        let count = u32::try_from(backends.len()).unwrap();
        let mut frontend = Frontend {
            key,
            service: 1,
            service_port: id,
            cluster_set: id,
            local_set: id,
            cluster_count: count,
            local_count: count,
            traffic_slot: 1,
            kind: if node_port { frontend_kind::NODE_PORT } else { frontend_kind::LOAD_BALANCER },
            has_endpoints: (count != 0).into(),
            ..Frontend::default()
        };
        adjust(&mut frontend);
        let mut port = maps.ports.get(&at.port().into()).unwrap().unwrap();
        *(if node_port { &mut port.node_port } else { &mut port.frontend }) = 1;
        maps.ports.put(&at.port().into(), &port).unwrap();
        maps.frontends.put(&key, &frontend).unwrap();
        self.dataplane.runtime().bump_generation();
    }

    pub fn flows(&self) -> Vec<(FlowKey, Flow)> {
        self.maps().flows.entries().map(Result::unwrap).collect()
    }

    /// Changes every entry; `false` deletes it.
    pub fn edit_flows(&self, edit: impl Fn(&mut Flow) -> bool) {
        let table = &self.maps().flows;
        for (key, mut flow) in self.flows() {
            if edit(&mut flow) { table.put(&key, &flow) } else { table.delete(&key).map(drop) }
                .unwrap();
        }
    }

    pub fn forget_flows(&self) {
        self.edit_flows(|_| false);
    }

    /// Makes the flows seem to have been idle for `ticks`; a negative number keeps them fresh.
    pub fn age_flows(&self, ticks: i32) {
        self.edit_flows(|flow| {
            flow.seen = flow.seen.wrapping_sub_signed(ticks);
            flow.created = flow.created.wrapping_sub_signed(ticks.max(0));
            true
        });
    }

    pub fn run(&self, hook: Hook, link: Link, packet: &[u8]) -> Outcome {
        self.try_run(hook, link, is_ipv4(packet), packet, 0).expect("the kernel takes the packet")
    }

    /// `None` if the kernel will not make a packet of these bytes. With a `segment` size, the
    /// packet counts as several.
    pub fn try_run(
        &self,
        hook: Hook,
        link: Link,
        ipv4: bool,
        packet: &[u8],
        segment: u32,
    ) -> Option<Outcome> {
        let before = self.maps().reasons().unwrap();
        let run = self.execute(hook, link, &hook.frame(link, ipv4, packet), segment)?;
        let after = self.maps().reasons().unwrap();
        let grown = after.into_iter().zip(before).filter(|(after, before)| after != before);
        let action = match (hook, run.verdict) {
            (Hook::Xdp, 2) | (Hook::Ingress | Hook::Egress, -1) => Action::Pass,
            (Hook::Xdp, 3 | 4) | (Hook::Ingress | Hook::Egress, 7) => Action::Redirect,
            (Hook::Ingress | Hook::Egress, 2) => Action::Drop,
            unknown => panic!("weir never returns {unknown:?}"),
        };
        Some(Outcome {
            action,
            link_addresses: run.frame[..12].try_into().unwrap(),
            bytes: run.frame[ETHERNET_LENGTH..].to_vec(),
            counted: grown.map(|((counter, _), _)| counter).collect(),
        })
    }

    /// How long the kernel says that one run on `packet` took.
    pub fn time(&self, hook: Hook, link: Link, packet: &[u8]) -> Duration {
        let frame = hook.frame(link, is_ipv4(packet), packet);
        self.execute(hook, link, &frame, 0).expect("the kernel takes the packet").duration
    }

    /// The same for an XDP program that is not weir's.
    pub fn time_other(program: impl std::os::fd::AsFd, packet: &[u8]) -> Duration {
        let frame = Link::Uplink.frame(is_ipv4(packet), packet);
        test_run::once(program, &frame, None).expect("the kernel takes the packet").duration
    }

    fn execute(&self, hook: Hook, link: Link, frame: &[u8], segment: u32) -> Option<test_run::Run> {
        let tc =
            Context { ifindex: link.index(), segment_size: segment, summed: self.sums_packets };
        let (name, context) = match hook {
            Hook::Ingress => (program::INGRESS, Some(tc)),
            Hook::Egress => (program::EGRESS, Some(tc)),
            Hook::Xdp => (program::XDP, None),
        };
        let program =
            self.dataplane.programs().get(name).unwrap_or_else(|error| panic!("{error:#}"));
        test_run::once(&*program, frame, context)
    }
}

/// The address and port that stand for a NodePort in [`Rig::serve`].
pub fn node_port(like: IpAddr, port: u16) -> SocketAddr {
    (Address::ANY.to_ip(family::of(like)), port).into()
}
