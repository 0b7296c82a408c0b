//! The agent against a real API server. One contender runs at a time, from a cold start.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use weir_lab::matrix::in_parallel;
use weir_lab::usage::Usage;
use weir_lab::{ApiServer, Lab};

use super::{Entrant, control};
use crate::contender::Contender::{self, Iptables, Nftables, Nothing, Weir};
use crate::fleet::{self, Mover};
use crate::measure::{self, Measure};
use crate::results::real;
use crate::wire::{self, Route, Wire};
use crate::{Effort, Run, maps};

/// Long enough for any proxy to have finished with the previous change.
const REST: Duration = Duration::from_millis(400);

pub fn measure(run: &mut Run) {
    let control = control();
    control.apply(&wire::service(&control));
    let mut mover = Mover::new(&control);
    let effort = run.effort.clone();
    let mut present = 0;
    for (step, &count) in effort.cluster_sizes.iter().enumerate() {
        run.show(step, effort.cluster_sizes.len(), &format!("making {count} Services"));
        create(&control, present..count);
        present = count;
        let contenders: &[_] = if count <= effort.largest_for_kube_proxy {
            &[Weir, Nftables, Iptables, Nothing]
        } else {
            &[Weir, Nothing]
        };
        for &contender in contenders.iter().cycle().take(contenders.len() * effort.starts) {
            let title = format!("{} with {count} Services", contender.title());
            run.show(step, effort.cluster_sizes.len(), &title);
            let add = &mut |measure, value| run.results.add(measure, contender, Some(count), value);
            visit(contender, &control, count, &mut mover, &effort, add);
        }
    }
}

fn create(control: &Lab, indices: Range<u32>) {
    const WRITERS: usize = 4;
    in_parallel(0..WRITERS, |writer| {
        for index in indices.clone().skip(writer).step_by(WRITERS) {
            for object in fleet::member(control, index).objects() {
                let path = ApiServer::path(&object);
                let (collection, _) = path.rsplit_once('/').expect("a path has a name");
                let made = control.cluster.api().request("POST", collection, Some(&object));
                made.unwrap_or_else(|error| panic!("cannot make {path}: {error}"));
            }
        }
    });
}

fn visit(
    contender: Contender,
    control: &Lab,
    count: u32,
    mover: &mut Mover,
    effort: &Effort,
    add: &mut dyn FnMut(Measure, f64),
) {
    let Entrant { lab, relay, .. } = &Entrant::new(contender, control);
    let mut changes = |add: &mut dyn FnMut(Measure, f64)| {
        for (measure, pause) in
            [(measure::LONE_CHANGE, REST), (measure::RAPID_CHANGE, Duration::ZERO)]
        {
            for _ in 0..effort.changes {
                thread::sleep(pause);
                add(measure, mover.change(control, lab));
            }
        }
        thread::sleep(REST);
        real(2 * effort.changes)
    };
    if contender == Nothing {
        changes(add);
        return;
    }

    let wire = Wire::new(lab);
    add(measure::COLD_START, fleet::start(lab, count, &[]));
    let usage = Usage(lab.n1.pid().expect("the proxy runs"));
    wait_until_quiet(usage);
    add(measure::START_REQUESTS, lab.n1.metrics().sum("rest_client_requests_total", &[]));
    add(measure::START_BYTES, real(relay.bytes()) / 1024.0);

    let (cpu, bytes) = (usage.cpu(), relay.bytes());
    let made = changes(add);
    add(measure::CHANGE_CPU, milliseconds_since(usage, cpu) / made);
    add(measure::CHANGE_BYTES, real(relay.bytes() - bytes) / made);
    let resident = real(usage.peak_memory()) / 1024.0;
    add(measure::PEAK_MEMORY, resident);
    let maps = if contender == Weir { maps::mebibytes(lab) } else { 0.0 };
    add(measure::TOTAL_MEMORY, resident + maps);

    let cpu = usage.cpu();
    thread::sleep(effort.idle);
    add(measure::IDLE_CPU, milliseconds_since(usage, cpu) / effort.idle.as_secs_f64());
    for _ in 0..3 {
        add(measure::CLUSTER_FIRST_PACKET, wire.first_packet(Route::Balancer, effort.new_flows));
    }
}

fn milliseconds_since(usage: Usage, before: Duration) -> f64 {
    usage.cpu().saturating_sub(before).as_secs_f64() * 1e3
}

/// What is left of the start must not count towards the changes.
fn wait_until_quiet(usage: Usage) {
    for _ in 0..50 {
        let before = usage.cpu();
        thread::sleep(REST);
        if milliseconds_since(usage, before) < 5.0 {
            return;
        }
    }
}
