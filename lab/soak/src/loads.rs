//! Heavy, ordinary traffic, which the kernel's NAT carries without a loss.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use nix::sys::socket::{setsockopt, sockopt::TcpRepair};
use socket2::{Domain, Socket, Type};
use weir_lab::addresses::{BALANCER, CLIENT, OTHER_CLIENT, unique_port};
use weir_lab::raw::Sender;
use weir_lab::{Addresses, Family, Lab, Protocol, Service, craft, request};

/// Has a lab to itself, with the default sizes, and the address family to use.
pub type Load = fn(&Lab, Family, &mut Rng) -> Result<()>;

pub const ALL: [(&str, Load); 7] = [
    ("late answers", late_answers),
    ("open connections", open_connections),
    ("short connections", short_connections),
    ("stray segments", stray_segments),
    ("a change of ipMode", change_of_mode),
    ("reversed fragments", reversed_fragments),
    ("many clients with affinity", crowded_affinity),
];

/// More than the range that source ports come from at first.
const MANY: usize = 35_000;
const PATIENCE: Duration = Duration::from_secs(3);
/// The lab's router drops whatever is sent back to these.
const NOBODY: Addresses = Addresses::new([10, 240, 0, 0], [0xfd00, 0x240, 0, 0, 0, 0, 0, 0]);

/// A balancer address whose one backend is a new port of a remote pod. Returns both.
fn remote_backend(lab: &Lab, family: Family) -> (SocketAddr, SocketAddr) {
    let mut service = lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip());
    service.slices[0].port = unique_port();
    let service = lab.deploy(service);
    (service.vip(family), lab.b1.at(family, service.slices[0].port))
}

/// The client has two addresses, and so more ports than one would give it. Ephemeral ports are
/// left out, since the lab's first requests may have left some in TIME-WAIT.
fn source(family: Family, number: usize) -> SocketAddr {
    let mut ports = (2000..32_768).chain(61_000..=u16::MAX);
    let port = ports.nth(number / 2).expect("there are enough ports");
    [CLIENT, OTHER_CLIENT][number % 2].at(family, port)
}

fn connect(from: SocketAddr, to: SocketAddr) -> Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&from.into()).with_context(|| format!("cannot bind {from}"))?;
    socket.connect_timeout(&to.into(), PATIENCE).with_context(|| format!("{from} to {to}"))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket.into())
}

/// The backend answers a few queries only after all of them have come.
fn late_answers(lab: &Lab, family: Family, _: &mut Rng) -> Result<()> {
    let (frontend, backend) = remote_backend(lab, family);
    let server = lab.b1.enter(|| UdpSocket::bind(backend))?;
    server.set_read_timeout(Some(PATIENCE))?;
    lab.client.enter(|| {
        let mut waiting = Vec::new();
        for number in 0..MANY {
            let client = UdpSocket::bind(source(family, number))?;
            client.send_to(b"?", frontend)?;
            let (_, seen_as) = server.recv_from(&mut [0; 1])?;
            waiting.extend((number % 100 == 0).then_some((number, client, seen_as)));
        }
        for (number, client, seen_as) in waiting {
            server.send_to(&number.to_be_bytes(), seen_as)?;
            let mut answer = [0; size_of::<usize>()];
            client.set_read_timeout(Some(PATIENCE))?;
            client.recv(&mut answer)?;
            ensure!(answer == number.to_be_bytes(), "client {number} got another's answer");
        }
        Ok(())
    })
}

/// A process may not have so many descriptors, so most ends are closed without a word, which leaves
/// their connections open for the node.
fn open_connections(lab: &Lab, family: Family, _: &mut Rng) -> Result<()> {
    const OPEN: usize = 50_000;
    let (frontend, backend) = remote_backend(lab, family);
    let server = lab.b1.enter(|| TcpListener::bind(backend))?;
    let (mut pairs, mut ports) = (Vec::new(), BTreeSet::new());
    lab.client.enter(|| {
        (0..OPEN).try_for_each(|number| {
            let client = connect(source(family, number), frontend)?;
            let (accepted, peer) = server.accept()?;
            ensure!(ports.insert(peer.port()), "{peer} was given out twice");
            if number % 20 == 0 {
                pairs.push((client, accepted));
            } else {
                [client, accepted].iter().try_for_each(|end| setsockopt(end, TcpRepair, &1))?;
            }
            Ok(())
        })
    })?;
    for (client, accepted) in &mut pairs {
        accepted.write_all(b"!")?;
        client.read_exact(&mut [0; 1])?;
    }
    Ok(())
}

/// The backend closes first, and so keeps each port in TIME-WAIT.
fn short_connections(lab: &Lab, family: Family, _: &mut Rng) -> Result<()> {
    let (frontend, backend) = remote_backend(lab, family);
    let server = lab.b1.enter(|| TcpListener::bind(backend))?;
    let repeated = || lab.client.sh("nstat -asz TcpExtTCPSynRetrans");
    let before = repeated();
    lab.client.enter(|| {
        (0..2 * MANY).try_for_each(|number| {
            let mut client = connect(source(family, number), frontend)?;
            drop(server.accept()?);
            ensure!(client.read(&mut [0; 1])? == 0, "the backend sent nothing");
            Ok(())
        })
    })?;
    ensure!(repeated() == before, "SYNs were sent again: {before} became {}", repeated());
    Ok(())
}

fn stray_segments(lab: &Lab, family: Family, rng: &mut Rng) -> Result<()> {
    let service = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
    let paths = [(&lab.client, service.vip(family)), (&lab.c1, service.cluster_ip(family))];
    let held = paths.map(|(host, target)| {
        let ((flow, _), sender) = (host.tcp(target).hold(), Sender::new(host, target.ip()));
        for _ in 0..200 {
            sender.send(&craft::tcp(flow.local(), target, &[], |header| {
                (header.sequence_number, header.acknowledgment_number) = (rng.u32(..), rng.u32(..));
                (header.rst, header.fin, header.ack) = (rng.bool(), rng.bool(), rng.bool());
            }));
        }
        flow
    });
    // Longer than a flow that was reset is kept.
    thread::sleep(Duration::from_secs(23));
    held.iter().try_for_each(|flow| Ok(flow.ask().map(drop)?))
}

/// Enough other flows pass meanwhile to overwrite every note of a foreign one.
fn change_of_mode(lab: &Lab, family: Family, _: &mut Rng) -> Result<()> {
    let port = unique_port();
    lab.serve(&lab.router, "balancer", BALANCER, port);
    let service = lab.service().backends(&[&lab.b1]).on_port(port).balancer(BALANCER);
    lab.deploy(service.clone().ip_mode("Proxy"));
    let open = |host: &weir_lab::Host| host.tcp(service.vip(family)).hold().0;
    let held: Vec<_> = (0..100).flat_map(|_| [open(&lab.c1), open(&lab.n1)]).collect();
    lab.deploy(service.clone().ip_mode("VIP"));
    lab.c1.tcp(service.vip(family)).reaches(&["b1"]);
    let sender = Sender::new(&lab.c1, NOBODY.at(family, 0).ip());
    for number in 0..300_000 {
        sender.send(&craft::udp(lab.c1.at(family, 9), NOBODY.plus(number).at(family, 9), &[]));
    }
    for flow in held {
        ensure!(flow.ask()?.by == "balancer", "an open connection has moved");
    }
    lab.delete(&service);
    Ok(())
}

fn reversed_fragments(lab: &Lab, family: Family, _: &mut Rng) -> Result<()> {
    let target = lab.deploy(lab.service().backends(&[&lab.a1])).cluster_ip(family);
    let (flow, sender) = (lab.c1.udp(target).connect()?, Sender::new(&lab.c1, target.ip()));
    let datagram = craft::udp(flow.local(), target, &request(3000, 0));
    for id in 1..8000 {
        craft::fragments(&datagram, id).iter().rev().for_each(|fragment| sender.send(fragment));
        flow.receive()?;
    }
    // The node's reassembly queues have room for a bystander's datagram.
    lab.a2.udp(lab.b1.at(family, 8080)).sizes(4000, 0).gets_through("b1");
    Ok(())
}

/// Another Service gets more clients than there is room for.
fn crowded_affinity(lab: &Lab, family: Family, _: &mut Rng) -> Result<()> {
    let sticky = || {
        let service = lab.service().protocols(&[Protocol::Udp]).backends(&[&lab.a1, &lab.a2]);
        lab.deploy(service.balancer(lab.n1.vip()).local().affinity(20))
    };
    let (quiet, busy): (Vec<Service>, _) = ((0..20).map(|_| sticky()).collect(), sticky());
    let backends = || quiet.iter().map(|it| lab.client.udp(it.vip(family)).answer().by);
    let (before, mut renewed) = (backends().collect::<Vec<_>>(), Instant::now());
    let sender = Sender::new(&lab.client, busy.vip(family).ip());
    for number in 0..100_000 {
        sender.send(&craft::udp(NOBODY.plus(number).at(family, 9), busy.vip(family), &[]));
        if renewed.elapsed() > Duration::from_secs(10) {
            (_, renewed) = (backends().count(), Instant::now());
        }
    }
    ensure!(backends().eq(before), "a client has lost its backend");
    Ok(())
}
