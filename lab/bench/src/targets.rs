//! The ratios that weir is held to.

use super::contender::Contender::{self, BareTc, BareXdp, Nothing, Weir, WeirXdp};
use super::measure::{self, Measure};
use super::results::{Results, real, rounded};

#[derive(Clone, Copy)]
enum Against {
    Peer(Contender),
    /// Whichever mode has the better figure.
    KubeProxy,
    /// The same in another measure, where kube-proxy has no such feature.
    KubeProxyIn(Measure),
    /// weir itself, with so many Services.
    Services(u32),
    /// weir itself, in another measure.
    Own(Measure),
    /// The figure is compared as it stands.
    Unit,
}

#[derive(Clone, Copy)]
enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

struct Target(Measure, Contender, Option<u32>, Against, Bound);

const TARGETS: &[Target] = {
    use Against::{KubeProxy, KubeProxyIn, Own, Peer, Services, Unit};
    use Bound::{AtLeast, AtMost};
    &[
        Target(measure::PACKET, Weir, None, KubeProxy, AtMost(0.35)),
        Target(measure::PACKET, Weir, None, Peer(BareTc), AtMost(1.25)),
        Target(measure::PACKET, WeirXdp, None, Peer(BareXdp), AtMost(1.2)),
        Target(measure::LOCAL_PACKET, Weir, None, KubeProxy, AtMost(0.45)),
        Target(measure::LOCAL_PACKET, Weir, None, Peer(BareTc), AtMost(1.5)),
        Target(measure::POD_PACKET, Weir, None, KubeProxy, AtMost(0.45)),
        Target(measure::TUNNEL_PACKET, Weir, None, KubeProxyIn(measure::PACKET), AtMost(0.5)),
        Target(measure::DSR_PACKET, Weir, None, KubeProxyIn(measure::PACKET), AtMost(0.5)),
        Target(measure::FOREIGN_PACKET, Weir, None, KubeProxy, AtMost(1.1)),
        Target(measure::CONNECTIONS, Weir, None, Unit, AtLeast(98.0)),
        Target(measure::ROUND_TRIPS, Weir, None, Unit, AtLeast(110.0)),
        Target(measure::BULK_POD_LOCAL, Weir, None, KubeProxy, AtLeast(1.0)),
        Target(measure::BULK_POD_REMOTE, Weir, None, KubeProxy, AtLeast(1.0)),
        Target(measure::BULK_NODE, Weir, None, KubeProxy, AtLeast(1.0)),
        Target(measure::BULK_OUTSIDE_LOCAL, Weir, None, KubeProxy, AtLeast(1.0)),
        Target(measure::BULK_OUTSIDE_REMOTE, Weir, None, KubeProxy, AtLeast(1.0)),
        Target(measure::XDP_V4, WeirXdp, None, Peer(Nothing), AtMost(3.0)),
        Target(measure::XDP_V6, WeirXdp, None, Peer(Nothing), AtMost(3.0)),
        Target(measure::COLD_START, Weir, Some(2000), KubeProxy, AtMost(0.05)),
        Target(measure::START_BYTES, Weir, Some(2000), KubeProxy, AtMost(1.1)),
        Target(measure::LONE_CHANGE, Weir, Some(2000), Peer(Nothing), AtMost(1.3)),
        Target(measure::RAPID_CHANGE, Weir, Some(2000), Peer(Nothing), AtMost(1.3)),
        Target(measure::LONE_CHANGE, Weir, Some(10_000), Peer(Nothing), AtMost(1.3)),
        Target(measure::RAPID_CHANGE, Weir, Some(10_000), Peer(Nothing), AtMost(1.3)),
        Target(measure::CHANGE_CPU, Weir, Some(2000), KubeProxy, AtMost(0.005)),
        Target(measure::PEAK_MEMORY, Weir, Some(2000), KubeProxy, AtMost(0.2)),
        Target(measure::TOTAL_MEMORY, Weir, Some(2000), KubeProxy, AtMost(0.6)),
        Target(measure::PEAK_MEMORY, Weir, Some(10_000), Unit, AtMost(64.0)),
        Target(measure::GROWN_FIRST_PACKET, Weir, Some(100_000), Services(10), AtMost(1.1)),
        Target(measure::GROWN_PACKET, Weir, Some(100_000), Services(10), AtMost(1.1)),
        Target(measure::GROWN_START, Weir, Some(100_000), Services(10_000), AtMost(12.0)),
        Target(measure::GROWN_MEMORY, Weir, Some(100_000), Services(10_000), AtMost(12.0)),
        Target(measure::FIRST_WEIGHTED, Weir, None, Own(measure::FIRST_RANDOM), AtMost(1.2)),
        Target(measure::FIRST_ROUND_ROBIN, Weir, None, Own(measure::FIRST_RANDOM), AtMost(1.2)),
        Target(measure::FIRST_LEAST, Weir, None, Own(measure::FIRST_RANDOM), AtMost(1.2)),
        Target(measure::FIRST_MAGLEV, Weir, None, Own(measure::FIRST_RANDOM), AtMost(1.2)),
        Target(measure::FIRST_SOURCE_HASH, Weir, None, Own(measure::FIRST_RANDOM), AtMost(1.2)),
        Target(measure::CHANGE_AFTER_ENDPOINTS, Weir, None, Peer(Nothing), AtMost(1.3)),
        Target(measure::CHANGE_AFTER_PORTS, Weir, None, Peer(Nothing), AtMost(1.3)),
        Target(measure::CHANGE_IN_GC, Weir, None, Own(measure::QUIET_CHANGE), AtMost(1.3)),
    ]
};

pub const HEADER: [&str; 5] = ["Target", "Against", "Bound", "Measured", "Met"];

/// A row for each target whose figures were measured.
pub fn rows(results: &Results) -> Vec<Vec<String>> {
    TARGETS.iter().filter_map(|target| target.row(results)).collect()
}

impl Target {
    fn row(&self, results: &Results) -> Option<Vec<String>> {
        let &Self(measure, contender, services, against, bound) = self;
        let median = |measure, who, services| Some(results.get(measure, who, services)?.median());
        let kube_proxy = |measure| {
            let [one, other] = Contender::KUBE_PROXY.map(|it| median(measure, it, services));
            let better = if matches!(bound, Bound::AtMost(_)) { f64::min } else { f64::max };
            Some(("kube-proxy's better mode".to_owned(), better(one?, other?)))
        };
        let (name, base) = match against {
            Against::Peer(peer) => (peer.title().to_owned(), median(measure, peer, services)?),
            Against::KubeProxy => kube_proxy(measure)?,
            Against::KubeProxyIn(other) => kube_proxy(other)?,
            Against::Services(count) => {
                let name = format!("{} Services", rounded(real(count)));
                (name, median(measure, contender, Some(count))?)
            }
            Against::Own(other) => {
                (other.title.to_lowercase(), median(other, contender, services)?)
            }
            Against::Unit => (measure.unit.to_owned(), 1.0),
        };
        let value = median(measure, contender, services)? / base;
        let (bound, is_met) = match bound {
            Bound::AtMost(most) => {
                (format!("≤ {most}"), base > 0.0 && (0.0..=most).contains(&value))
            }
            Bound::AtLeast(least) => (format!("≥ {least}"), value >= least),
        };
        let title = super::report::title(measure, services);
        Some(vec![title, name, bound, rounded(value), if is_met { "yes" } else { "no" }.to_owned()])
    }
}
