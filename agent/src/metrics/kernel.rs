//! The programs' counters, which are read when Prometheus asks.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeLabelSet, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use weir_abi::diagnosis::FaultKind;
use weir_abi::{Counter, Reason, Traffic};

/// One reading of the programs' counters, summed over the CPUs.
#[derive(Default)]
pub struct Reading {
    pub counters: Vec<(Reason, u64)>,
    pub services: Vec<ServiceTraffic>,
    pub faults: Vec<ServiceFault>,
}

/// The namespace and the name are empty for the Services that have no series of their own.
#[derive(Debug, Eq, PartialEq)]
pub struct ServiceFault {
    pub namespace: String,
    pub name: String,
    pub kind: FaultKind,
    pub count: u64,
}

impl From<KernelSample> for Reading {
    fn from(KernelSample { counters, services }: KernelSample) -> Self {
        let counters = counters.into_iter().map(|(counter, count)| (counter.into(), count));
        Self { counters: counters.collect(), services, faults: Vec::new() }
    }
}

/// A reading with only the reasons of layout 1.
#[derive(Clone, Debug, Default)]
pub struct KernelSample {
    pub counters: Vec<(Counter, u64)>,
    pub services: Vec<ServiceTraffic>,
}

#[derive(Clone, Debug)]
pub struct ServiceTraffic {
    pub namespace: String,
    pub name: String,
    pub traffic: Traffic,
}

type Reader = Arc<dyn Fn() -> anyhow::Result<Reading> + Send + Sync>;

#[derive(Clone, Default)]
pub(super) struct Kernel(Arc<Mutex<Option<Reader>>>);

impl Kernel {
    pub(super) fn set_reader(&self, reader: Reader) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(reader);
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Kernel")
    }
}

impl Collector for Kernel {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let reader = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        match reader.map(|read| read()) {
            Some(Ok(sample)) => {
                encode_counters(&mut encoder, &sample.counters)?;
                encode_services(&mut encoder, &sample.services)?;
                encode_faults(&mut encoder, &sample.faults)
            }
            Some(Err(error)) => {
                tracing::warn!("cannot read the programs' counters: {error:#}");
                Ok(())
            }
            None => Ok(()),
        }
    }
}

fn encode_counters(encoder: &mut DescriptorEncoder, counters: &[(Reason, u64)]) -> fmt::Result {
    let rows = |label: &'static str, wanted: fn(Reason) -> bool| {
        (counters.iter())
            .filter(move |(counter, _)| wanted(*counter))
            .map(move |(counter, count)| ([(label, counter.name())], *count))
    };
    let help = "Packets that were translated and sent on.";
    encode(encoder, "weir_forwarded_packets", help, rows("path", Reason::is_forward))?;
    let help = "Packets that were dropped or refused.";
    encode(encoder, "weir_dropped_packets", help, rows("reason", Reason::is_failure))?;
    let events = rows("event", |counter| !counter.is_forward() && !counter.is_failure());
    encode(encoder, "weir_flow_events", "What happened to flows on their way.", events)
}

fn encode_services(encoder: &mut DescriptorEncoder, services: &[ServiceTraffic]) -> fmt::Result {
    // A Service that was made again may briefly appear twice, which would fail the whole scrape.
    let services: BTreeMap<_, _> =
        services.iter().map(|s| ((s.namespace.as_str(), s.name.as_str()), s.traffic)).collect();
    // Prometheus gives each target the labels `namespace` and `service` of its own.
    let rows = |field: fn(&Traffic) -> u64| {
        services.iter().map(move |(&(namespace, name), traffic)| {
            ([("service_namespace", namespace), ("service_name", name)], field(traffic))
        })
    };
    let help = "A Service's packets, in both directions.";
    encode(encoder, "weir_service_packets", help, rows(|traffic| traffic.packets))?;
    let help = "A Service's bytes, in both directions.";
    encode(encoder, "weir_service_bytes", help, rows(|traffic| traffic.bytes))?;
    encode(encoder, "weir_service_flows", "A Service's new flows.", rows(|traffic| traffic.flows))
}

fn encode_faults(encoder: &mut DescriptorEncoder, faults: &[ServiceFault]) -> fmt::Result {
    let (mut drops, mut failures) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
    for ServiceFault { namespace, name, kind, count } in faults {
        let (series, reason) = match kind {
            FaultKind::Drop(reason) => (&mut drops, reason.name()),
            FaultKind::Backend(failure) => (&mut failures, failure.name()),
        };
        let labels =
            [("service_namespace", &**namespace), ("service_name", name), ("reason", reason)];
        *series.entry(labels).or_default() += count;
    }
    let help = "A Service's packets that were dropped or refused.";
    encode(encoder, "weir_service_dropped_packets", help, drops.into_iter())?;
    let help = "Flows that a backend failed: it `refuses`, is `silent` or is `unreachable`.";
    encode(encoder, "weir_service_backend_failures", help, failures.into_iter())
}

fn encode(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    rows: impl Iterator<Item = (impl EncodeLabelSet, u64)>,
) -> fmt::Result {
    let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
    for (labels, count) in rows {
        ConstCounter::new(count).encode(metric.encode_family(&labels)?)?;
    }
    Ok(())
}
