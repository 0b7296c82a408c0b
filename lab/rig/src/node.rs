//! The node that the rig's programs believe they are on: two devices, with routes and neighbours.

use std::fs::{self, File};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::ops::Range;
use std::process::Command;

use ipnet::IpNet;
use nix::sched::{CloneFlags, setns, unshare};
use weir::dataplane::Maps;
use weir_abi::{
    Address, Config, Device, FamilyConfig, LocalAddress, Timeouts, detector, device_role, tick,
};

use weir_lab::{Family, craft, stdout_of};

pub const SNAT_PORTS: Range<u16> = 1024..30_000;

const NETWORK: &str = "
    ip link add eth0 index 10 address 02:00:00:00:00:0a type veth peer name eth0-peer index 11
    ip link add pod0 index 20 address 02:00:00:00:00:14 type veth peer name pod0-peer index 21
    for link in lo eth0 eth0-peer pod0 pod0-peer; do ip link set $link up; done
    ip address add 192.0.2.11/24 dev eth0
    ip address add 2001:db8::11/64 dev eth0 nodad
    ip address add 10.244.1.1/24 dev pod0
    ip address add fd00:244:1::1/64 dev pod0 nodad
    for router in 192.0.2.2 2001:db8::2; do
        ip neighbour add $router dev eth0 lladdr 02:00:00:00:00:02
        ip route add default via $router
    done";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Link {
    Uplink,
    Pod,
}

impl Link {
    /// The link address of whatever is at the other end.
    pub const NEIGHBOUR: [u8; 6] = [2, 0, 0, 0, 0, 2];

    fn number(self) -> u8 {
        if self == Self::Uplink { 10 } else { 20 }
    }

    pub fn index(self) -> u32 {
        self.number().into()
    }

    pub fn address(self) -> [u8; 6] {
        [2, 0, 0, 0, 0, self.number()]
    }

    /// As the neighbour sends it.
    pub(super) fn frame(self, ipv4: bool, packet: &[u8]) -> Vec<u8> {
        craft::frame(Self::NEIGHBOUR, self.address(), ipv4, packet)
    }

    /// As the node sends it.
    pub(super) fn outgoing_frame(self, ipv4: bool, packet: &[u8]) -> Vec<u8> {
        craft::frame(self.address(), Self::NEIGHBOUR, ipv4, packet)
    }
}

/// The addresses of one family that fixtures use.
#[derive(Clone, Copy, Debug)]
pub struct Sites {
    pub client: SocketAddr,
    pub node: SocketAddr,
    /// The node's address on the pod's link.
    pub gateway: SocketAddr,
    pub router: SocketAddr,
    pub local_pod: SocketAddr,
    pub client_pod: SocketAddr,
    pub remote_pod: SocketAddr,
    pub frontend: SocketAddr,
    pub other_frontend: SocketAddr,
    pub empty_frontend: SocketAddr,
}

impl Sites {
    pub fn of(family: Family) -> Self {
        let at =
            |v4: &str, v6: &str, port| SocketAddr::new(family.pick(v4, v6).parse().unwrap(), port);
        Self {
            client: at("198.51.100.10", "2001:db8:c::10", 40_000),
            node: at("192.0.2.11", "2001:db8::11", 40_000),
            gateway: at("10.244.1.1", "fd00:244:1::1", 0),
            router: at("192.0.2.2", "2001:db8::2", 0),
            local_pod: at("10.244.1.10", "fd00:244:1::10", 8080),
            client_pod: at("10.244.1.12", "fd00:244:1::12", 40_000),
            remote_pod: at("10.244.2.10", "fd00:244:2::10", 8080),
            frontend: at("203.0.113.1", "2001:db8:1b::1", 80),
            other_frontend: at("203.0.113.2", "2001:db8:1b::2", 80),
            empty_frontend: at("203.0.113.3", "2001:db8:1b::3", 80),
        }
    }
}

pub struct Node {
    home: File,
    /// The namespace is the thread's.
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Node {
    pub fn new(maps: &Maps) -> Self {
        let home = File::open("/proc/thread-self/ns/net").expect("/proc is mounted");
        unshare(CloneFlags::CLONE_NEWNET)
            .expect("the rig needs root: run it through `cargo xtask`");
        for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
            fs::write(format!("/proc/sys/net/{setting}"), "1").expect("the namespace is ours");
        }
        stdout_of(Command::new("sh").args(["-ec", NETWORK]));
        describe(maps);
        Self { home, _stays_on_its_thread: PhantomData }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        setns(&self.home, CloneFlags::CLONE_NEWNET).expect("the thread can go back");
    }
}

fn describe(maps: &Maps) {
    let sites = Family::ALL.map(Sites::of);
    for (link, role) in [(Link::Uplink, device_role::UPLINK), (Link::Pod, device_role::POD_LINK)] {
        let own = |sites: Sites| if link == Link::Uplink { sites.node } else { sites.gateway };
        let source = sites.map(|sites| Address::from(own(sites).ip()));
        let device = Device {
            source,
            mtu: 1500,
            peer_netns: -1,
            link_address: link.address(),
            role,
            ethernet: 1,
            xdp_target: 1,
            ..Device::default()
        };
        maps.devices.put(&link.index(), &device).unwrap();
        let local = LocalAddress { node_ports: 1, owned: 1, ..LocalAddress::default() };
        maps.addresses.put_all(&source, &[local; 2]).unwrap();
    }

    let families = ["::ffff:10.244.0.0/112", "fd00:244::/32"].map(|pods| {
        let pods: IpNet = pods.parse().unwrap();
        FamilyConfig {
            pod_network: pods.network().into(),
            pod_mask: pods.netmask().into(),
            detector: detector::CIDR,
            ..FamilyConfig::default()
        }
    });
    let minute = 60 * tick::SECOND;
    let config = Config {
        families,
        timeouts: Timeouts {
            opening: 10 * minute,
            established: 1000 * minute,
            half_closed: 60 * minute,
            closed: 10 * minute,
            reset: 10 * minute,
            udp: 10 * minute,
            udp_stream: 20 * minute,
        },
        answers_per_tick: u32::MAX,
        snat_first_port: SNAT_PORTS.start,
        snat_port_count: SNAT_PORTS.end - SNAT_PORTS.start,
        forward_direct: 1,
        ..Config::default()
    };
    maps.config.put(&0, &config).unwrap();
}
