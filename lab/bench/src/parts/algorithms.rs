//! What each algorithm costs a first packet, with a large set.

use weir_lab::{Builder, Family};

use crate::Run;
use crate::contender::Contender::Weir;
use crate::measure::{self, Measure};
use crate::wire::{self, Wire};

const BACKENDS: u32 = 1000;

/// The values of `weir/algorithm` and `weir/weights`.
const CASES: [(Measure, &str, Option<&str>); 6] = [
    (measure::FIRST_RANDOM, "random", None),
    (measure::FIRST_WEIGHTED, "random", Some("member-*0=30")),
    (measure::FIRST_ROUND_ROBIN, "round-robin", None),
    (measure::FIRST_LEAST, "least-connections", None),
    (measure::FIRST_MAGLEV, "maglev", None),
    (measure::FIRST_SOURCE_HASH, "source-hash", None),
];

pub fn measure(run: &mut Run) {
    let lab = Builder::default().build();
    let wire = Wire::new(&lab);
    lab.n1.start(&[]);
    let backends = Wire::many_backends(&lab, BACKENDS);
    let cases: Vec<_> = (10..)
        .zip(CASES)
        .map(|(number, (measure, algorithm, weights))| {
            let mut service = wire::service_at(&lab, number).endpoints(backends.clone());
            service = service.annotated("algorithm", algorithm);
            if let Some(weights) = weights {
                service = service.annotated("weights", weights);
            }
            (measure, lab.deploy(service).vip(Family::V4))
        })
        .collect();
    let flows = run.effort.new_flows;
    run.interleave(&cases, |results, (measure, target)| {
        results.add(*measure, Weir, None, wire.first_packet_to(*target, flows));
    });
}
