//! Open connections whose backend has left.

use std::io::{Read, Write};
use std::time::Duration;

use weir_abi::Reason;
use weir_tests::matrix::{in_parallel, on_each_cni};
use weir_tests::request;
use weir_tests::{Failure, Flow, Protocol};

use super::*;

fn hold(lab: &Lab, mode: &str, service: &Service) -> Vec<(Probe, Flow)> {
    let probes = clients(lab, mode, service).only(Protocol::Tcp).into_iter();
    let held = probes
        .map(|probe| probe.timeout(Duration::from_secs(20)))
        .map(|it| (it.clone(), it.hold().0));
    held.collect()
}

#[test]
fn a_connection_is_reset_once_its_backend_has_left_and_is_silent() {
    on_each_cni(|builder| {
        let lab = builder.start();
        let services = MODES.map(|mode| (mode, deploy_in(&lab, mode, service(&lab, &[&lab.b1]))));
        let held: Vec<_> =
            services.iter().flat_map(|(mode, service)| hold(&lab, mode, service)).collect();
        let _dead = Rule::silence(&lab.b1);
        for (_, service) in services {
            lab.deploy(service.backends(&[&lab.b2]));
        }
        in_parallel(held, |(probe, flow)| assert_eq!(flow.ask(), Err(Failure::Reset), "{probe}"));
        assert_eq!(lab.n1.total(Reason::BackendGone), 4, "those in the tunnel wait for a segment");
    });
}

#[test]
fn a_client_that_has_all_but_given_up_is_reset_without_sending_again() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(service(&lab, &[&lab.b1]));
    let held = hold(&lab, "snat", &service);
    let _dead = Rule::silence(&lab.b1);
    for (_, flow) in &held {
        (&flow.socket).write_all(&request(0, 0)).unwrap();
    }
    std::thread::sleep(weir_tests::scaled(Duration::from_secs(5)));
    let _backed_off = lab
        .clients()
        .map(|host| Rule::on(host, "output", "tcp flags & psh != 0 ct direction original drop"));
    for (probe, flow) in &held {
        assert!(
            flow.socket.take_error().unwrap().is_none(),
            "{probe}: its backend is still listed"
        );
    }
    lab.apply(&service.endpoints([lab.b1.endpoint().unready(), lab.b2.endpoint()]));
    for (probe, flow) in &held {
        let read = (&flow.socket).read(&mut [0]).map_err(Failure::from);
        assert_eq!(read, Err(Failure::Reset), "{probe}");
    }
}

#[test]
fn one_whose_backend_answers_again_or_that_has_failover_off_is_left_alone() {
    let lab = Lab::builder().start();
    let services = MODES.map(|mode| (mode, deploy_in(&lab, mode, service(&lab, &[&lab.b1]))));
    let opted_out = lab.deploy(service(&lab, &[&lab.b2]).annotated("failover", "false"));
    let held: Vec<_> =
        services.iter().flat_map(|(mode, service)| hold(&lab, mode, service)).collect();
    let waiting = hold(&lab, "snat", &opted_out);
    let send = |all: &[(Probe, Flow)]| {
        for (_, flow) in all {
            (&flow.socket).write_all(&request(0, 0)).unwrap();
        }
    };

    let stalls = [&lab.b1, &lab.b2].map(Rule::silence);
    let [brief, long] = stalls;
    lab.deploy(opted_out.backends(&[&lab.a1]));
    send(&held);
    send(&waiting);
    std::thread::sleep(Duration::from_secs(2));
    drop(brief);
    for (probe, flow) in &held {
        assert_eq!(flow.receive().unwrap().by, "b1", "{probe}");
    }
    for (_, service) in services {
        lab.deploy(service.backends(&[&lab.a1]));
    }
    std::thread::sleep(Duration::from_secs(3));
    drop(long);
    for (probe, flow) in &held {
        assert_eq!(flow.ask().unwrap().by, "b1", "{probe}");
    }
    for (probe, flow) in &waiting {
        assert_eq!(flow.receive().unwrap().by, "b2", "{probe}");
    }
}
