//! weir alone, with more Services than an API server on one machine can hold.

use std::fs;
use std::os::fd::{AsFd, AsRawFd};

use aya::maps::MapData;
use weir::dataplane::Sizes;
use weir_abi::names;
use weir_lab::usage::{Usage, field};
use weir_lab::{Builder, Lab, Signal, stdout_of};

use crate::contender::Contender::Weir;
use crate::results::real;
use crate::wire::{self, Route, Wire};
use crate::{Run, fleet, measure};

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
            add(measure::MAP_MEMORY, real(map_bytes(&lab)) / real(1 << 20));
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

/// What the kernel charges for the pinned maps.
fn map_bytes(lab: &Lab) -> u64 {
    let folder = lab.n1.map_pin(names::FLOWS).with_file_name("");
    let pins = fs::read_dir(folder).expect("the maps are pinned").flatten();
    let charge = |map: MapData| {
        let path = format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd());
        field(&fs::read_to_string(path).ok()?, "memlock:")
    };
    pins.filter(|pin| pin.path().is_file())
        .map(|pin| MapData::from_pin(pin.path()).ok().and_then(charge).expect("the map has a size"))
        .sum()
}
