use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use weir::dataplane::{Access, Maps};
use weir_tests::{Failure, Family, Lab, Process, Signal, eventually};

use crate::support::{command, records, refusal};

fn trace(lab: &Lab, words: &str) -> Process {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let log = lab.folder().join(format!("trace-{}.log", COUNT.fetch_add(1, Ordering::Relaxed)));
    let mut trace = Process::start(command(&lab.n1, &format!("trace -o json {words}")), &log);
    eventually(|| {
        ensure!(is_on(lab) || trace.status().is_some(), trace.log());
        Ok(())
    });
    trace
}

/// The packets of a trace that ends at its `--count`.
#[track_caller]
fn packets(lab: &Lab, words: &str, traffic: impl Fn()) -> Vec<Value> {
    // On a machine that stalls, tracing may lapse and miss the traffic.
    eventually(|| {
        let mut trace = trace(lab, words);
        traffic();
        let ended = eventually(|| match trace.status() {
            None if !trace.log().contains("\"gap\"") => anyhow::bail!("so far: {}", trace.log()),
            ended => Ok(ended),
        });
        ensure!(!trace.log().contains("\"gap\""), "tracing lapsed");
        assert!(ended.is_some_and(|status| status.success()), "{}", trace.log());
        Ok(records(&trace.log()))
    })
}

fn is_on(lab: &Lab) -> bool {
    Maps::open(&lab.n1.pins(), Access::ReadOnly).unwrap().runtime.only().unwrap().trace_until != 0
}

#[test]
fn shows_the_decisions_that_pass_its_filter() {
    let lab = Lab::builder().start_n1();
    let web = lab.deploy(lab.service().named("web").backends(&[&lab.b1]).balancer(lab.n1.vip()));
    let empty = lab.deploy(lab.service().named("empty"));
    let traffic = || {
        assert_eq!(lab.c1.tcp(empty.cluster_ip(Family::V4)).ask(), Err(Failure::Refused));
        lab.client.udp(web.vip(Family::V6)).answer();
        lab.n1.tcp(web.cluster_ip(Family::V4)).answer();
    };

    let events = packets(&lab, "web --count 2", traffic);
    let summary = |event: &Value| {
        let fields = ["service", "hook", "device", "protocol", "dropped", "newFlow"];
        json!([fields.map(|field| &event[field]), event["translated"]["destination"]])
    };
    let backend = |family| lab.b1.at(family, 8080);
    assert_eq!(
        events.iter().map(summary).collect::<Vec<_>>(),
        [
            json!([["default/web", "ingress", "eth0", "UDP", false, true], backend(Family::V6)]),
            json!([["default/web", "socket", null, "TCP", false, true], backend(Family::V4)]),
        ]
    );
    assert_eq!(events[0]["packet"]["destination"], json!(web.vip(Family::V6)));
    assert!(!is_on(&lab));

    lab.n1.stop(Signal::SIGKILL);
    let drop = &packets(&lab, "--drops --count 1", traffic)[0];
    assert_eq!(
        summary(drop),
        json!([["default/empty", "ingress", "veth-c1", "TCP", true, false], null])
    );
    assert_eq!(drop["outcome"], "no_endpoints");

    let words =
        format!("--address {} --port 8080 --protocol udp --packets -c 2", backend(Family::V6).ip());
    let events = packets(&lab, &words, traffic);
    assert_eq!([&events[0]["reply"], &events[1]["reply"]], [false, true]);
    assert_eq!(events[1]["translated"]["source"], json!(web.vip(Family::V6)));

    assert!(refusal(&lab.n1, "trace wbe").contains("did you mean default/web?"));
    assert!(refusal(&lab.n1, "trace -n default").contains("Services match"));
}

#[test]
fn shows_tcp_flags_and_filters_by_socket_address_and_by_network() {
    let lab = Lab::builder().start_n1();
    let [web, other] = [&lab.b1, &lab.a1].map(|pod| lab.deploy(lab.service().backends(&[pod])));
    for (family, network) in [(Family::V4, "10.244.2.0/24"), (Family::V6, "fd00:244:2::/64")] {
        let traffic = || {
            // Its frontend and its backend have the same ports.
            lab.c1.tcp(other.cluster_ip(family)).answer();
            lab.c1.tcp(web.cluster_ip(family)).answer();
        };
        let places = [lab.b1.at(family, 8080), web.cluster_ip(family)].map(|it| it.to_string());
        for place in [network, &places[0], &places[1]] {
            let events = packets(&lab, &format!("--address {place} -c 1"), traffic);
            assert_eq!(events[0]["service"], format!("default/{}", web.name));
            assert_eq!(events[0]["tcpFlags"], "SYN");
        }
    }

    let probe = lab.c1.tcp(web.cluster_ip(Family::V4)).bound(lab.c1.at(Family::V4, 8081));
    let words = format!("--address {} --packets -c 3", lab.c1.at(Family::V4, 8081));
    let events = packets(&lab, &words, || {
        lab.c1.udp(web.cluster_ip(Family::V4)).answer();
        probe.answer();
    });
    let flags: Vec<_> = events.iter().map(|event| &event["tcpFlags"]).collect();
    assert_eq!(flags, ["SYN", "SYN,ACK", "ACK"]);
}

#[test]
fn shows_what_xdp_forwards() {
    let lab = Lab::builder().xdp().start_n1();
    let web = lab.deploy(lab.service().backends(&[&lab.b1]).balancer(lab.n1.vip()));
    let (flow, _) = lab.client.tcp(web.vip(Family::V4)).hold();
    let trace = trace(&lab, "--packets");
    let event = eventually(|| {
        flow.ask()?;
        let log = trace.log();
        let by_xdp = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        by_xdp
            .rev()
            .find(|event| event["hook"] == "xdp" && event["reply"] == false)
            .context(log.clone())
    });
    assert_eq!(event["translated"]["destination"], json!(lab.b1.at(Family::V4, 8080)));
}

#[test]
fn owns_up_to_what_it_missed_and_stops_with_its_reader() {
    let lab = Lab::builder().start_n1();
    let service = lab.deploy(lab.service().backends(&[&lab.a1]));
    let (flow, _) =
        lab.c1.udp(service.cluster_ip(Family::V4)).timeout(Duration::from_secs(1)).hold();
    let wait_for = |trace: &Process, kind: &str, act: &dyn Fn()| {
        eventually(|| {
            act();
            let line = trace.log().lines().rfind(|line| line.contains(kind)).map(str::to_owned);
            line.with_context(|| format!("no {kind} event"))
        })
    };
    let wait_until_off = || {
        eventually(|| {
            // The first packet after the lapse is the last to pay for it.
            flow.socket.send(b"\n")?;
            ensure!(!is_on(&lab), "tracing is still on");
            Ok(())
        });
    };

    let mut first = trace(&lab, "--packets");
    assert!(refusal(&lab.n1, "trace").contains("another `weir trace`"));
    let lost =
        || Maps::open(&lab.n1.pins(), Access::ReadOnly).unwrap().runtime.only().unwrap().trace_lost;
    let pid = nix::unistd::Pid::from_raw(first.id().cast_signed());
    let signal = |signal| nix::sys::signal::kill(pid, signal).unwrap();
    wait_for(&first, "\"lost\"", &|| {
        if lost() == 0 {
            signal(Signal::SIGSTOP);
            (0..12_000).for_each(|_| drop(flow.socket.send(b"\n")));
            signal(Signal::SIGCONT);
        }
    });
    assert!(first.stop(Signal::SIGINT).success());
    assert!(!is_on(&lab));

    let mut second = trace(&lab, "--drops");
    second.signal(Signal::SIGSTOP);
    wait_until_off();
    second.signal(Signal::SIGCONT);
    wait_for(&second, "\"gap\"", &|| {});
    second.stop(Signal::SIGKILL);
    wait_until_off();
}
