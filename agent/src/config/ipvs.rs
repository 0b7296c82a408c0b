//! What kube-proxy's IPVS settings mean to weir.

use std::time::Duration;

use weir_abi::balancing::Algorithm;

use super::options::Options;

/// The default is that of the other modes.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct Ipvs {
    pub algorithm: Algorithm,
    /// These replace conntrack's timeouts in weir's own table.
    pub tcp: Option<Duration>,
    pub tcp_fin: Option<Duration>,
    pub udp: Option<Duration>,
}

impl Ipvs {
    pub(super) fn of(options: &Options, warnings: &mut Vec<String>) -> Self {
        let algorithm = match options.ipvs_scheduler.trim().to_lowercase().as_str() {
            "" | "rr" | "wrr" => Algorithm::RoundRobin,
            "lc" | "wlc" | "sed" | "nq" => Algorithm::LeastConnections,
            "mh" => Algorithm::Maglev,
            "sh" => Algorithm::SourceHash,
            other => {
                warnings.push(format!(
                    "weir has no scheduler like {other:?} (ipvs.scheduler), and takes it for \
                     round-robin; --algorithm chooses another"
                ));
                Algorithm::RoundRobin
            }
        };
        let given = |timeout: Duration| Some(timeout).filter(|timeout| !timeout.is_zero());
        Self {
            algorithm,
            tcp: given(options.ipvs_tcp_timeout),
            tcp_fin: given(options.ipvs_tcp_fin_timeout),
            udp: given(options.ipvs_udp_timeout),
        }
    }
}
