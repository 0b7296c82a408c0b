//! weir alone, with more Services than an API server on one machine can hold.

use weir::dataplane::Sizes;
use weir_lab::usage::Usage;
use weir_lab::{Builder, Lab, Signal, stdout_of};

use crate::contender::Contender::Weir;
use crate::results::real;
use crate::wire::{self, Route, Wire};
use crate::{Run, fleet, maps, measure};

const SERVICES_PER_FILE: u32 = 1000;

pub fn measure(run: &mut Run) {
    let effort = run.effort.clone();
    let mut labs = Vec::new();
    for (step, &count) in effort.manifest_sizes.iter().enumerate() {
        run.show(step, effort.manifest_sizes.len(), &format!("starting with {count} Services"));
        let lab = populate(count);
        let wire = Wire::new(&lab);
        let mut add = |measure, value| run.results.add(measure, Weir, Some(count), value);
        for start in 0..effort.starts {
            if start > 0 {
                lab.n1.stop(Signal::SIGTERM);
                stdout_of(&mut lab.n1.weir(&["cleanup"]));
            }
            add(measure::GROWN_START, fleet::start(&lab, count, &[]));
            let usage = Usage(lab.n1.pid().expect("the agent runs"));
            add(measure::GROWN_MEMORY, real(usage.peak_memory()) / 1024.0);
            add(measure::MAP_MEMORY, maps::mebibytes(&lab));
            lab.n1.stop(Signal::SIGTERM);
            add(measure::GROWN_RESTART, fleet::start(&lab, count, &[]));
        }
        labs.push((count, wire, lab));
    }
    run.interleave(&labs, |results, (count, wire, _)| {
        let mut add = |measure, value| results.add(measure, Weir, Some(*count), value);
        add(measure::GROWN_PACKET, wire.later_packet(Route::Balancer, effort.packets));
        add(measure::GROWN_FIRST_PACKET, wire.first_packet(Route::Balancer, effort.new_flows));
    });
}

fn populate(count: u32) -> Lab {
    let mut builder = Builder::default();
    if Sizes::default().backends <= (count + 1) * fleet::ENDPOINTS {
        let Sizes { frontends, backends, .. } = Sizes::for_memory(16 << 30);
        builder = builder.flags(&[
            &format!("--max-frontends={frontends}"),
            &format!("--max-backends={backends}"),
        ]);
    }
    let lab = builder.build();
    lab.apply(&wire::service(&lab));
    for first in (0..count).step_by(SERVICES_PER_FILE as usize) {
        let indices = first..count.min(first + SERVICES_PER_FILE);
        let objects: Vec<_> =
            indices.flat_map(|index| fleet::member(&lab, index).objects()).collect();
        lab.cluster.set(&format!("fleet-{first}"), &objects);
    }
    lab
}
