//! The standard `process_*` metrics.

use std::time::Duration;
use std::{fmt, fs};

use jiff::Timestamp;
use nix::sys::resource::{Resource, getrlimit};
use nix::time::{ClockId, clock_gettime};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

use super::register::saturate;

#[derive(Debug)]
pub(super) struct Process {
    started: Timestamp,
}

impl Process {
    pub(super) fn new() -> Self {
        Self { started: Timestamp::now() }
    }
}

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut put = |name: &str, help: &str, metric: &dyn EncodeMetric| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        };
        if let Ok(time) = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID) {
            let seconds = ConstCounter::new(Duration::from(time).as_secs_f64());
            put("process_cpu_seconds", "User and system CPU time of the agent.", &seconds)?;
        }

        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let bytes = |field: &str| {
            let line = status.lines().find_map(|line| line.strip_prefix(field))?;
            Some(line.split_whitespace().next()?.parse::<i64>().ok()? * 1024)
        };
        let open = fs::read_dir("/proc/self/fd").ok().map(|entries| saturate(entries.count()));
        let limit = getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(soft, _)| saturate(soft));
        for (name, help, value) in [
            ("process_resident_memory_bytes", "Resident memory of the agent.", bytes("VmRSS:")),
            ("process_virtual_memory_bytes", "Virtual memory of the agent.", bytes("VmSize:")),
            ("process_open_fds", "Open file descriptors.", open),
            ("process_max_fds", "The limit on open file descriptors.", limit),
            ("process_start_time_seconds", "When the agent began.", Some(self.started.as_second())),
        ] {
            if let Some(value) = value {
                put(name, help, &ConstGauge::new(value))?;
            }
        }
        Ok(())
    }
}
