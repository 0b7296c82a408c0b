//! The kernel's conntrack misses most of a connection, and still follows it to its end.

use std::time::Duration;

use weir_tests::{Family, Protocol, Signal};

use super::*;

/// The lab's CNI drops what is invalid, after this has counted it.
fn watched() -> Lab {
    let lab = Lab::builder().start_n1();
    lab.n1.nft(
        "table inet test { chain forward { type filter hook forward priority -5; \
         meta l4proto tcp ct state invalid counter; }; }",
    );
    lab
}

#[track_caller]
fn ends_as(lab: &Lab, port: u16, states: &[&str]) {
    eventually(|| {
        let entry = lab.n1.sh(&format!("conntrack -L -f ipv4 -p tcp --sport {port} 2>/dev/null"));
        // An RST that conntrack cannot place leaves the state, but sets the timeout of CLOSE.
        let seconds = entry.split_whitespace().nth(2).and_then(|word| word.parse::<u32>().ok());
        let has_ended = states.iter().any(|state| entry.contains(state));
        ensure!(has_ended || seconds.is_some_and(|seconds| seconds <= 10), "{entry}");
        Ok(())
    });
    let counter = lab.n1.sh("nft list table inet test");
    assert!(counter.contains("packets 0 "), "{counter}");
}

fn bulk(lab: &Lab) -> Probes {
    to_local_pod(lab).only(Protocol::Tcp).family(Family::V4).sizes(100_000, 100_000)
}

#[test]
fn it_sees_a_connection_close() {
    let lab = watched();
    for probe in bulk(&lab) {
        let port = hold_offloaded(&lab, &probe).local().port();
        ends_as(&lab, port, &["TIME_WAIT"]);
    }
}

#[test]
fn it_accepts_a_reset_after_three_gibibytes() {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    let lab = watched();
    let mut service = lab.service().backends(&[&lab.a1]);
    service.slices[0].port = weir_tests::addresses::unique_port();
    let service = lab.deploy(service);
    let server = lab.a1.enter(|| TcpListener::bind(lab.a1.at(Family::V4, service.slices[0].port)));
    let mut client = lab.c1.enter(|| TcpStream::connect(service.cluster_ip(Family::V4))).unwrap();
    let (mut accepted, _) = server.unwrap().accept().unwrap();
    accepted.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    let port = client.local_addr().unwrap().port();
    let (before, mut block) = (lab.n1.total(Reason::Offloaded), vec![0; 1 << 16]);
    for _ in 0..3 << 14 {
        client.write_all(&block).unwrap();
        accepted.read_exact(&mut block).unwrap();
    }
    assert!(lab.n1.total(Reason::Offloaded) - before > 3 << 14);
    socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
    drop(client);
    assert_eq!(accepted.read(&mut block).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    ends_as(&lab, port, &["CLOSE "]);
}

#[test]
fn with_the_agent_down_open_connections_stay_offloaded_and_new_ones_take_the_stack() {
    let lab = watched();
    let probe = bulk(&lab).0.remove(0);
    let old = hold_offloaded(&lab, &probe);
    lab.n1.stop(Signal::SIGKILL);
    let (new, _) = probe.hold();
    takes_the_stack(&lab, &new);
    becomes_offloaded(&lab, &old);
    lab.n1.start(&[]);
    becomes_offloaded(&lab, &new);
}
