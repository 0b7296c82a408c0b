//! Small datagrams from a sender, through the first node, to a sink.
//!
//! All three run on the sender's core. The node's share is the time per packet, less that of a
//! packet sent straight to the sink on a link of their own.

use std::io::IoSlice;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;

use nix::sys::socket::{MsgFlags, MultiHeaders, SockaddrIn, sendmmsg};
use weir_abi::state;
use weir_abi::tunnel::{Header, PORT, flag, kind};
use weir_lab::addresses::{ECHO_PORT, SERVICE_NETWORK, pod_network};
use weir_lab::matrix::in_parallel;
use weir_lab::raw::Sender;
use weir_lab::{Addresses, Endpoint, Family, Host, Lab, Protocol, Service, craft, join, tunnel};

use super::results::real;
use super::{bare, cores, fleet};

const FLOWS: usize = 256;
const BATCH: usize = 16;
/// Makes a frame of 64 bytes.
const PAYLOAD: [u8; 18] = [0; 18];
const SINK_LINK_ADDRESS: [u8; 6] = [2, 0, 0, 0, 3, 2];

/// The networks of the three links. The node or the sender is host 1 on them, and the other host 2.
const IN: Addresses = Addresses::new([198, 18, 1, 0], [0x2001, 0xdb8, 0xb, 1, 0, 0, 0, 0]);
const OUT: Addresses = Addresses::new([10, 244, 3, 0], [0xfd00, 0x244, 3, 0, 0, 0, 0, 0]);
const STRAIGHT: Addresses = Addresses::new([198, 18, 2, 0], [0x2001, 0xdb8, 0xb, 2, 0, 0, 0, 0]);
const BALANCER: Addresses = Addresses::new([203, 0, 113, 1], [0x2001, 0xdb8, 0xb, 3, 0, 0, 0, 1]);

/// The sender's and the sink's numbers as pods of the node, and that of the Service of those pods.
const SENDER_POD: u32 = 98;
const SINK_POD: u32 = 99;
const LOCAL_SERVICE: u32 = 999;

#[derive(Clone, Copy)]
pub enum Route {
    Straight,
    /// Through the node, to the sink's own address.
    Routed,
    Balancer,
    /// This and the next are to [`tunnelled_services`].
    Tunnel,
    Dsr,
    /// This and the next are to [`local_service`].
    LocalBalancer,
    FromPod,
}

impl Route {
    const ALL: [Self; 7] = [
        Self::Straight,
        Self::Routed,
        Self::Balancer,
        Self::Tunnel,
        Self::Dsr,
        Self::LocalBalancer,
        Self::FromPod,
    ];

    fn target(self) -> SocketAddr {
        match self {
            Self::Straight => STRAIGHT.plus(2).at(Family::V4, ECHO_PORT),
            Self::Routed => OUT.plus(2).at(Family::V4, ECHO_PORT),
            Self::Balancer => BALANCER.at(Family::V4, 80),
            Self::Tunnel => BALANCER.plus(2).at(Family::V4, 81),
            Self::Dsr => BALANCER.plus(3).at(Family::V4, 81),
            Self::LocalBalancer => BALANCER.plus(1).at(Family::V4, 80),
            Self::FromPod => Service::numbered(LOCAL_SERVICE).cluster_ip(Family::V4),
        }
    }
}

/// The Service whose backend is the sink, as a pod of the node.
pub fn local_service(lab: &Lab) -> Service {
    let sink = Endpoint { addresses: pod_network(1).plus(SINK_POD), ..lab.a1.endpoint() };
    let service = Service { families: vec![Family::V4], ..Service::numbered(LOCAL_SERVICE) };
    service.protocols(&[Protocol::Udp]).endpoints([sink]).balancer(BALANCER.plus(1)).local()
}

/// The Service whose backend is the sink, as a pod of a third node.
pub fn service(lab: &Lab) -> Service {
    let sink = Endpoint { addresses: OUT.plus(2), node: Some("n3".into()), ..lab.b1.endpoint() };
    let service = Service { families: vec![Family::V4], ..lab.service() };
    service.protocols(&[Protocol::Udp]).endpoints([sink]).balancer(BALANCER)
}

/// Another like it, with no backend yet.
pub fn service_at(lab: &Lab, number: u32) -> Service {
    service(lab).balancer(BALANCER.plus(number))
}

/// The same in each of the tunnel's modes.
pub fn tunnelled_services(lab: &Lab) -> [Service; 2] {
    [("tunnel", 2), ("dsr", 3)].map(|(mode, number)| {
        service(lab).on_port(81).balancer(BALANCER.plus(number)).annotated("external-traffic", mode)
    })
}

pub struct Wire {
    sender: Host,
    sink: Host,
    /// By route.
    flows: [Vec<UdpSocket>; Route::ALL.len()],
    sources: AtomicU32,
    /// The sink's number in the tunnel.
    sink_node: AtomicU32,
}

impl Wire {
    pub fn new(lab: &Lab) -> Self {
        let (node, sender, sink) = (&*lab.n1, lab.n2.bare_pod("sender"), lab.n2.bare_pod("sink"));
        let links = [
            (node, &sender, "eth1", IN),
            (node, &sink, "eth2", OUT),
            (&sender, &sink, "eth3", STRAIGHT),
        ];
        for ((near, far, name, network), number) in links.into_iter().zip([1, 3, 2]) {
            let ends = [1, 2].map(|end| format!("02:00:00:00:0{number}:0{end}"));
            near.ip(&format!(
                "link add {name} index 20{number} address {} type veth peer name {name} address {} netns {}",
                ends[0],
                ends[1],
                far.netns().display()
            ));
            for (host, own, other) in [(near, 1, 2), (far, 2, 1)] {
                let (neighbour, at) = (network.plus(other).v4, &ends[other as usize - 1]);
                let joined = join(name, network.plus(own));
                host.ip(&format!("{joined}neighbour add {neighbour} lladdr {at} dev {name}"));
                host.sh(&format!("ethtool -K {name} tx off tso off"));
            }
        }
        sender.ip(&format!("route add default via {}", IN.plus(1).v4));
        for (host, number) in [(&sender, SENDER_POD), (&sink, SINK_POD)] {
            make_pod(node, host, number);
        }
        sink.sh("ethtool -K eth2 gro on; ethtool -K eth3 gro on");
        sink.nft(&format!(
            "table ip sink {{
                chain arriving {{
                    type filter hook prerouting priority raw
                    udp length {hello} accept
                    udp dport {{ {ECHO_PORT}, {PORT} }} counter drop
                }}
            }}",
            hello = size_of::<Header>()
        ));
        let open = |route: Route| {
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
            socket.connect(route.target()).map(|()| socket)
        };
        let flows = Route::ALL.map(|route| {
            sender.enter(|| (0..FLOWS).map(|_| open(route).expect("a socket opens")).collect())
        });
        Self { sender, sink, flows, sources: AtomicU32::new(0), sink_node: AtomicU32::new(0) }
    }

    /// So many pods of a third node, all of which the sink stands for.
    pub fn many_backends(lab: &Lab, count: u32) -> Vec<Endpoint> {
        let network = fleet::idle_endpoint(lab, 0).addresses.v4;
        lab.n1.ip(&format!(
            "route add {}/16 via {}",
            network & Ipv4Addr::new(255, 255, 0, 0),
            OUT.plus(2).v4
        ));
        (0..count)
            .map(|number| Endpoint { node: Some("n3".into()), ..fleet::idle_endpoint(lab, number) })
            .collect()
    }

    pub fn attach_bare(lab: &Lab, hook: bare::Hook) -> OwnedFd {
        lab.n1.enter(|| {
            let index = |name| nix::net::if_::if_nametoindex(name).expect("the wire is laid");
            bare::redirect(hook, index("eth1"), index("eth2"), SINK_LINK_ADDRESS)
        })
    }

    /// A UDP flow stays in the tunnel only while its backend's node answers.
    pub fn answer_hellos(&self, lab: &Lab) {
        self.sink_node.store(tunnel::answer_hellos(&self.sink, &lab.n1), Ordering::Relaxed);
    }

    /// Has the sink claim the route's flows, as their backend's node would.
    pub fn claim(&self, lab: &Lab, route: Route) {
        let settings = tunnel::settings(&lab.n1);
        let header = Header {
            kind: kind::CLAIM,
            flags: if matches!(route, Route::Tunnel) { flag::RETURNS } else { 0 },
            state: state::ESTABLISHED,
            port: ECHO_PORT.to_be(),
            node: self.sink_node.load(Ordering::Relaxed).to_be(),
            ..Header::default()
        };
        let ends = [2, 1].map(|host| OUT.plus(host).ip(Family::V4));
        let sender = Sender::new(&self.sink, ends[1]);
        for flow in &self.flows[route as usize] {
            let inner =
                craft::udp(flow.local_addr().expect("it is bound"), route.target(), &PAYLOAD);
            sender.send(&tunnel::wrap(settings.sending_key(), ends, header, &inner));
        }
    }

    /// A flow with no entry is wrapped all the same, but at the price of a first packet.
    pub fn assert_tracked(lab: &Lab, route: Route) {
        let target = route.target().to_string();
        let listed = lab.n1.weir(&["flows", "-ojson", "--address", &target]).output();
        let listed = String::from_utf8(listed.expect("weir runs").stdout).expect("it is JSON");
        assert_eq!(listed.lines().count(), FLOWS, "the node has not kept the flows to {target}");
    }

    /// The node's nanoseconds for a packet of a flow that it knows.
    pub fn later_packet(&self, route: Route, count: usize) -> f64 {
        let time = |route: Route| {
            let flows = &self.flows[route as usize];
            cores::on_first(|| send(flows, 3 * FLOWS * BATCH));
            self.time(count, || cores::on_first(|| send(flows, count)))
        };
        time(route) - time(Route::Straight)
    }

    /// The node's nanoseconds for a packet from a client that it has never seen.
    pub fn first_packet(&self, route: Route, count: usize) -> f64 {
        self.first_packet_to(route.target(), count)
    }

    pub fn first_packet_to(&self, target: SocketAddr, count: usize) -> f64 {
        let time = |target: SocketAddr| {
            let packet = |_| {
                // Apart from the ephemeral ports, which the known flows have.
                let number = self.sources.fetch_add(1, Ordering::Relaxed);
                let source_port = u16::try_from(1024 + number / 240).expect("a run is short");
                let source = IN.plus(10 + number % 240).at(Family::V4, source_port);
                craft::udp(source, target, &PAYLOAD)
            };
            let sender = Sender::new(&self.sender, target.ip());
            self.time(count, || {
                let packets: Vec<_> = (0..count).map(packet).collect();
                cores::on_first(|| timed(|| packets.iter().for_each(|packet| sender.send(packet))))
            })
        };
        time(target) - time(Route::Straight.target())
    }

    /// The packet rate of two senders, on a core and flows of their own each, over that of one.
    pub fn two_cores(&self, route: Route, count: usize) -> f64 {
        let halves: Vec<_> = self.flows[route as usize].chunks(FLOWS / 2).collect();
        let [one, two] = [1, 2].map(|senders| {
            let sender = |index| {
                cores::pin(index);
                send(halves[index], count);
            };
            self.time(senders * count, || timed(|| in_parallel(0..senders, sender)))
        });
        one / two
    }

    /// Nanoseconds for each of the `count` packets that `work` sends, once they have all arrived.
    /// On a busy machine a link's queue can overflow, and then the sample is taken again.
    fn time(&self, count: usize, work: impl Fn() -> f64) -> f64 {
        let mut arrived = 0;
        for _ in 0..8 {
            let before = self.sunk();
            let seconds = work();
            arrived = self.sunk() - before;
            if arrived >= count * 99 / 100 {
                return seconds * 1e9 / real(count);
            }
        }
        panic!("only {arrived} of {count} packets reached the sink");
    }

    fn sunk(&self) -> usize {
        let rules = self.sink.sh("nft list table ip sink");
        let mut words = rules.split_whitespace().skip_while(|&word| word != "packets");
        words.nth(1).and_then(|count| count.parse().ok()).expect("the sink counts")
    }
}

/// Gives `host` a further link, on which it is a pod of the node.
fn make_pod(node: &Host, host: &Host, number: u32) {
    let [gateway, address] = [1, number].map(|number| pod_network(1).plus(number).v4);
    let (link, [near, far]) =
        (format!("veth-{number}"), [1, 2].map(|end| format!("02:00:00:01:{number}:0{end}")));
    node.ip(&format!(
        "link add {link} address {near} up type veth peer name pod address {far} netns {}
         address add {gateway}/32 dev {link}
         route add {address} dev {link}
         neighbour add {address} lladdr {far} dev {link}",
        host.netns().display()
    ));
    host.ip(&format!(
        "link set pod up
         address add {address}/32 dev pod
         neighbour add {gateway} lladdr {near} dev pod
         route add {}/14 via {gateway} dev pod onlink src {address}",
        SERVICE_NETWORK.v4
    ));
    node.sh(&format!("ethtool -K {link} tx off tso off"));
    host.sh("ethtool -K pod tx off tso off gro on");
}

/// The seconds that `work` takes.
pub fn timed(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

fn send(flows: &[UdpSocket], count: usize) -> f64 {
    let mut headers = MultiHeaders::<SockaddrIn>::preallocate(BATCH, None);
    let datagrams = [[IoSlice::new(&PAYLOAD)]; BATCH];
    timed(|| {
        for flow in flows.iter().cycle().take(count.div_ceil(BATCH)) {
            sendmmsg(
                flow.as_raw_fd(),
                &mut headers,
                &datagrams,
                [None; BATCH],
                [],
                MsgFlags::empty(),
            )
            .expect("the datagrams are sent");
        }
    })
}
