//! A first start beside kube-proxy, held at each of its steps under traffic.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::ensure;
use weir::dataplane::{Access, Maps, now};
use weir_abi::{Counter, tick};
use weir_tests::Protocol::{Tcp, Udp};
use weir_tests::{Family, Host, Lab, Process, Proxy, Signal, eventually, scaled};

use crate::hold::{Holder, LINK_CREATE};
use crate::traffic::{Traffic, probes};

/// Longer than the silence after which the socket programs stand in for the agent.
const STALL: u32 = 3 * tick::SECOND;

/// A network namespace in the node's cgroup that is no pod: it has no route to any backend.
fn guest(lab: &Lab) -> Host {
    let guest = lab.n1.bare_pod("guest");
    lab.n1.ip(&format!(
        "link add guest type veth peer name eth0 netns {}
         address add 198.18.0.1/24 dev guest
         link set guest up",
        guest.netns().display()
    ));
    guest.ip("address add 198.18.0.2/24 dev eth0\nlink set eth0 up");
    guest
}

fn stall() {
    let began = now();
    eventually(|| {
        ensure!(tick::since(began, now()) > STALL, "the clock stands still");
        Ok(())
    });
}

#[test]
fn no_request_fails_wherever_the_agent_is_held() {
    let lab = Lab::builder().proxy(Proxy::Weir).api_server().build();
    let (node, guest) = (&lab.n1, guest(&lab));
    // Before Linux 6.6 weir needs this qdisc, and a device sends nothing while it is being added.
    node.sh(r"ip -br link | sed 's/[@ ].*//' | xargs -I{} tc qdisc add dev {} clsact");
    let mut paths = Vec::new();
    let mut held = Vec::new();
    for backend in [&lab.a1, &lab.b1] {
        let service = lab.service().balancer(node.vip()).backends(&[backend]);
        lab.apply(&service);
        let node_port = service.node_port(node, Family::V4).port();
        paths.push(guest.tcp(SocketAddr::from(([198, 18, 0, 1], node_port))));
        paths.extend(probes(&lab, &service, &[Tcp]));
        held.extend(probes(&lab, &service, &[Tcp, Udp]));
    }
    let log = lab.folder().join("kube-proxy.log");
    let _kube_proxy = Process::start(node.proxy_command(Proxy::Iptables), &log);
    for path in &paths {
        eventually(|| Ok(path.clone().timeout(scaled(Duration::from_millis(250))).ask()?));
    }
    // A lost SYN would be sent again after a second, and so go unnoticed by the client.
    let resent = || {
        let clients = [&lab.client, &lab.c1, &**node, &guest];
        clients.map(|host| host.sh("nstat -asz TcpExtTCPSynRetrans | awk 'NR > 1 { print $2 }'"))
    };
    let resent_before = resent();
    let (new, held) = (Traffic::new(&paths), Traffic::held(&held));

    let mut command = node.proxy_command(Proxy::Weir);
    Holder::prepare(&mut command);
    node.launch_command(command);
    let holder = Holder::of(node.pid().unwrap());
    let (mut links, deadline) = (0, Instant::now() + scaled(Duration::from_mins(5)));
    while !node.log().contains("serving services=") {
        node.assert_running();
        assert!(Instant::now() < deadline, "the start does not end");
        holder.step(|command| {
            links += usize::from(command == LINK_CREATE);
            if command == LINK_CREATE && links == 1 {
                stall();
            }
            new.goes_on();
        });
    }
    assert!(links >= weir_abi::names::program::SOCKET.len(), "only {links} links were held");

    node.signal(Signal::SIGSTOP);
    stall();
    let opened = node.counter(Counter::FlowOpened);
    new.finish();
    held.finish();
    assert!(node.counter(Counter::FlowOpened) > opened, "weir takes no flows");
    assert_eq!(resent(), resent_before, "SYNs were lost");
}

#[test]
fn the_next_agent_finishes_a_start_that_was_cut_short() {
    let lab = Lab::builder().proxy(Proxy::Weir).build();
    let node = &lab.n1;
    let service = lab.service().backends(&[&lab.a1]).with_node_ports();
    lab.apply(&service);
    let mut command = node.proxy_command(Proxy::Weir);
    Holder::prepare(&mut command);
    node.launch_command(command);
    let holder = Holder::of(node.pid().unwrap());
    let mut links = 0;
    while links < 3 {
        node.assert_running();
        holder.step(|command| links += usize::from(command == LINK_CREATE));
    }
    node.stop(Signal::SIGKILL);
    let runtime = Maps::open(&node.pins(), Access::ReadOnly).unwrap().runtime;
    assert_ne!(runtime.only().unwrap().draining, 0);

    node.start(&[]);
    assert_eq!(runtime.only().unwrap().draining, 0);
    lab.probes(&lab.clients(), service.on(node)).reach(&["a1"]);
}
