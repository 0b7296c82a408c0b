//! The same Services with a consistent hash and without.

use weir_lab::usage::Usage;
use weir_lab::{Lab, Service};

use crate::contender::Contender::{Weir, WeirMaglev};
use crate::results::real;
use crate::{Run, fleet, maps, measure};

const SERVICES: u32 = 2000;
const SYNCS: &str = "kubeproxy_sync_proxy_rules_duration_seconds_sum";

pub fn measure(run: &mut Run) {
    let labs = [Weir, WeirMaglev].map(|contender| {
        let lab = contender.builder().build();
        let objects: Vec<_> =
            (0..SERVICES).flat_map(|it| fleet::member(&lab, it).objects()).collect();
        lab.cluster.set("fleet", &objects);
        fleet::start(&lab, SERVICES, &[]);
        let resident = real(Usage(lab.n1.pid().expect("the agent runs")).peak_memory()) / 1024.0;
        run.results.add(measure::HASHING_MEMORY, contender, None, resident + maps::mebibytes(&lab));
        (contender, lab)
    });
    let mut changes = 0;
    run.interleave(&labs, |results, (contender, lab)| {
        changes += 1;
        for (measure, size) in
            [(measure::HASHING_CHANGE, 10), (measure::HASHING_LARGE_CHANGE, 1000)]
        {
            results.add(measure, *contender, None, change(lab, size, changes));
        }
    });
}

/// The microseconds that the agent reports for a Service that gets a set which it has never had.
fn change(lab: &Lab, size: u32, number: u32) -> f64 {
    let idle = (1..size).map(|offset| fleet::idle_endpoint(lab, number + offset));
    let service =
        fleet::plain(Service::numbered(size / 10)).endpoints(idle.chain([lab.a1.endpoint()]));
    let spent = || lab.n1.metrics().sum(SYNCS, &[("ip_family", "IPv4")]);
    let before = spent();
    lab.apply(&service);
    weir_lab::eventually(|| {
        let seconds = spent() - before;
        anyhow::ensure!(seconds > 0.0, "the change is not applied");
        Ok(seconds * 1e6)
    })
}
