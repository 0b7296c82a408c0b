//! What a TCP client sees.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use socket2::SockRef;
use weir_lab::addresses::ECHO_PORT;
use weir_lab::{Family, Host, Lab};

use super::{Entrant, control};
use crate::contender::Contender::{Iptables, Nftables, Nothing, Weir, WeirXdp};
use crate::results::real;
use crate::wire::timed;
use crate::{Run, cores, fleet, measure};

/// Two servers, so that a direct and a translated connection never share a tuple.
const BEHIND_SERVICE: u16 = 7000;
const DIRECT: u16 = 7001;

pub fn measure(run: &mut Run) {
    let control = control();
    let [local, remote] = [&control.a1, &control.b1].map(|backend| {
        fleet::plain(control.service()).backends(&[backend]).balancer(control.n1.vip())
    });
    let mut brief = fleet::plain(control.service()).backends(&[&control.a1]);
    brief.slices[0].port = BEHIND_SERVICE;
    for service in [&local, &remote, &brief] {
        control.apply(service);
    }
    let entrants = [Weir, WeirXdp, Nftables, Iptables, Nothing].map(|contender| {
        let entrant = Entrant::new(contender, &control);
        prepare(&entrant.lab);
        entrant.start(&control);
        entrant
    });
    let (exchanges, bytes) = (run.effort.exchanges, run.effort.bulk_bytes);
    run.interleave(&entrants, |results, Entrant { contender, lab, .. }| {
        let mut add = |measure, value| results.add(measure, *contender, None, value);
        if ![Nothing, WeirXdp].contains(contender) {
            let targets = [lab.a1.at(Family::V4, DIRECT), brief.cluster_ip(Family::V4)];
            add(measure::CONNECTIONS, share(&lab.c1, targets, exchanges / 4, 1));
            add(measure::ROUND_TRIPS, share(&lab.c1, targets, 1, exchanges));
        }
        for (measure, client, target, backend) in [
            (measure::BULK_POD_LOCAL, &lab.c1, local.cluster_ip(Family::V4), &lab.a1),
            (measure::BULK_POD_REMOTE, &lab.c1, remote.cluster_ip(Family::V4), &lab.b1),
            (measure::BULK_NODE, &lab.n1, local.cluster_ip(Family::V4), &lab.a1),
            (measure::BULK_OUTSIDE_LOCAL, &lab.client, local.vip(Family::V4), &lab.a1),
            (measure::BULK_OUTSIDE_REMOTE, &lab.client, remote.vip(Family::V4), &lab.b1),
        ] {
            let target =
                if *contender == Nothing { backend.at(Family::V4, ECHO_PORT) } else { target };
            let seconds = timed(|| drop(client.tcp(target).sizes(bytes / 2, bytes / 2).answer()));
            add(measure, real(bytes * 8) / seconds / 1e9);
        }
    });
}

fn prepare(lab: &Lab) {
    // With no proxy, outsiders reach the pods by their own addresses.
    for node in lab.nodes() {
        let pods = weir_lab::addresses::pod_network(node.number).v4;
        lab.router.ip(&format!("route add {pods}/24 via {}", node.addresses.v4));
    }
    for port in [BEHIND_SERVICE, DIRECT] {
        let address = lab.a1.at(Family::V4, port);
        let listener = lab.a1.enter(|| TcpListener::bind(address)).expect("the port is free");
        thread::spawn(move || {
            cores::pin(0);
            for mut stream in listener.incoming().flatten() {
                let mut byte = [0];
                while stream.read_exact(&mut byte).and_then(|()| stream.write_all(&byte)).is_ok() {}
            }
        });
    }
}

/// The rate through the second target, in percent of that through the first.
fn share(client: &Host, targets: [SocketAddr; 2], connections: usize, trips: usize) -> f64 {
    /// Short turns, so that both meet the same noise.
    const TURNS: usize = 8;
    let converse = |target| {
        let mut stream = TcpStream::connect(target)?;
        // Leaves nothing in TIME_WAIT.
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        for _ in 0..trips.div_ceil(TURNS) {
            stream.write_all(&[0])?;
            stream.read_exact(&mut [0])?;
        }
        io::Result::Ok(())
    };
    client.enter(|| {
        cores::pin(0);
        let mut seconds = [0.0; 2];
        for which in (0..2 * TURNS).map(|turn| turn % 2) {
            seconds[which] += timed(|| {
                (0..connections.div_ceil(TURNS))
                    .try_for_each(|_| converse(targets[which]))
                    .unwrap_or_else(|error| panic!("{}: {error}", targets[which]));
            });
        }
        100.0 * seconds[0] / seconds[1]
    })
}
