//! Whether heavy work holds up a small change.

use std::net::{IpAddr, Ipv4Addr};
use std::thread;
use std::time::Duration;

use weir::dataplane::{self, Access, Maps};
use weir_abi::{Flow, FlowKey, family, protocol, state};
use weir_lab::{Lab, Port, Service, Signal, Slice};

use super::{Entrant, control};
use crate::contender::Contender::{Nothing, Weir};
use crate::fleet::{self, Mover};
use crate::{Run, measure};

const REST: Duration = Duration::from_millis(100);

pub fn measure(run: &mut Run) {
    let control = control();
    let mut mover = Mover::new(&control);
    let mut heavy = [
        (measure::CHANGE_AFTER_ENDPOINTS, many_endpoints(&control)),
        (measure::CHANGE_AFTER_PORTS, many_ports(&control)),
    ];
    for (_, service) in &heavy {
        control.apply(service);
    }
    let (flows, changes) = (run.effort.collected_flows, run.effort.rounds * 2);
    let room = format!("--max-flows={}", flows + flows / 2);
    let mut fresh = 10_000..;
    // A watching agent would slow the other contender, so they take whole turns.
    for (step, contender) in [Nothing, Weir].into_iter().enumerate() {
        run.show(step, 2, contender.title());
        let Entrant { lab, .. } = &Entrant::new(contender, &control);
        if contender == Weir {
            // More than half full, the table is collected most often.
            lab.n1.start(&[&room]);
        }
        mover.change(&control, lab);
        for _ in 0..changes {
            thread::sleep(REST);
            run.results.add(measure::QUIET_CHANGE, contender, None, mover.change(&control, lab));
            for (measure, service) in &mut heavy {
                thread::sleep(REST);
                let number = fresh.next().expect("the numbers never end");
                service.slices[0].endpoints[0] = fleet::idle_endpoint(&control, number);
                // As one write, with no time spent on the objects that stay as they are.
                let slice = Service { slices: service.slices[..1].to_vec(), ..service.clone() };
                control.cluster.api().put(&slice.objects()[0]).expect("the slice is valid");
                run.results.add(*measure, contender, None, mover.change(&control, lab));
            }
        }
        if contender == Weir {
            fill(lab, flows, &room);
            collect_garbage(run, lab, || mover.change(&control, lab));
        }
    }
}

fn many_endpoints(lab: &Lab) -> Service {
    let slice = |index: u32| Slice {
        weight: None,
        port: 8080,
        endpoints: (index * 100..(index + 1) * 100)
            .map(|it| fleet::idle_endpoint(lab, it))
            .collect(),
    };
    Service { slices: (0..50).map(slice).collect(), ..fleet::plain(lab.service()) }
}

fn many_ports(lab: &Lab) -> Service {
    let endpoints = (0..fleet::ENDPOINTS).map(|it| fleet::idle_endpoint(lab, it));
    let service = fleet::plain(lab.service()).endpoints(endpoints);
    let port = |port| Port { name: format!("p{port}"), port, ..service.ports[0] };
    Service { ports: (1..=1000).map(port).collect(), ..service }
}

/// Writes both entries of `count` established connections.
fn fill(lab: &Lab, count: u32, flag: &str) {
    let open = || Maps::open(&lab.n1.pins(), Access::ReadWrite).expect("the maps are pinned").flows;
    let mut flows = open();
    let address = |first: [u8; 4], number: u32| {
        IpAddr::from(Ipv4Addr::from_bits(u32::from_be_bytes(first) + number)).into()
    };
    let idle = Flow { seen: dataplane::now(), state: state::ESTABLISHED, ..Flow::default() };
    for number in 0..count {
        let request = FlowKey {
            source: address([100, 64, 0, 0], number),
            destination: address([203, 0, 113, 1], 0),
            source_port: 40_000,
            destination_port: 80,
            protocol: protocol::TCP,
            family: family::IPV4,
            ..FlowKey::default()
        };
        let (mut forward, mut back) = (idle, Flow { reply: 1, ..idle });
        forward.set_nat(&request, &FlowKey { destination: address([10, 128, 0, 1], 0), ..request });
        let reply = forward.peer_key(&request);
        back.set_nat(&reply, &request.reversed(reply.side));
        while flows.put_all(&[request, reply], &[forward, back]).is_err() {
            // The programs did not add these, so only a new agent's first pass finds them at once.
            lab.n1.stop(Signal::SIGTERM);
            let growths = || lab.n1.log().matches("the flow table has grown").count();
            let before = growths();
            lab.n1.start(&[flag]);
            weir_lab::eventually(|| {
                anyhow::ensure!(growths() > before, "the flow table has not grown");
                Ok(())
            });
            flows = open();
        }
    }
}

/// Makes changes for as long as it takes to collect the table three times.
fn collect_garbage(run: &mut Run, lab: &Lab, mut change: impl FnMut() -> f64) {
    let passes = || {
        let metrics = lab.n1.metrics();
        ["count", "sum"]
            .map(|part| metrics.sum(&format!("weir_sweep_duration_seconds_{part}"), &[]))
    };
    let mut last = passes();
    // The first pass may have begun before the table was full.
    for pass in 0..4 {
        let now = loop {
            for _ in 0..10 {
                thread::sleep(REST / 5);
                let time = change();
                if pass > 0 {
                    run.results.add(measure::CHANGE_IN_GC, Weir, None, time);
                }
            }
            let now = passes();
            if now[0] > last[0] {
                break now;
            }
        };
        if pass > 0 {
            run.results.add(
                measure::GC_PASS,
                Weir,
                None,
                1e3 * (now[1] - last[1]) / (now[0] - last[0]),
            );
        }
        last = now;
    }
}
