//! The names of kube-proxy's table and chains.

/// The table of its nftables mode.
pub const TABLE: &str = "kube-proxy";

pub const MARK: &str = "KUBE-MARK-MASQ";
pub const POSTROUTING: &str = "KUBE-POSTROUTING";
/// The chains that built-in ones jump to, and that judge new flows.
pub const DISPATCH: [&str; 5] = [
    "KUBE-SERVICES",
    "KUBE-EXTERNAL-SERVICES",
    "KUBE-PROXY-FIREWALL",
    "KUBE-IPVS-FILTER",
    "KUBE-IPVS-OUT-FILTER",
];
/// In the filter table, these accept traffic that the host's firewall might drop.
pub const OPENERS: [&str; 3] = ["KUBE-FORWARD", "KUBE-NODEPORTS", "KUBE-NODE-PORT"];
const HELPERS: [&str; 5] =
    ["KUBE-PROXY-CANARY", MARK, POSTROUTING, "KUBE-LOAD-BALANCER", "KUBE-SOURCE-RANGES-FIREWALL"];
const HASHED: [&str; 5] = ["KUBE-SVC-", "KUBE-SVL-", "KUBE-EXT-", "KUBE-FW-", "KUBE-SEP-"];

/// The prefix `KUBE-` is not enough: the kubelet and network policy agents use it too.
pub fn is_kube_proxys(chain: &str) -> bool {
    let is_hash = |hash: &str| {
        hash.len() == 16 && hash.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'2'..=b'7'))
    };
    DISPATCH.iter().chain(&OPENERS).chain(&HELPERS).any(|known| *known == chain)
        || HASHED.iter().any(|prefix| chain.strip_prefix(prefix).is_some_and(is_hash))
}

/// Whether weir does this chain's work, or it is the mark with which older kubelets drop.
pub(super) fn is_known(table: &str, chain: &str) -> bool {
    table == TABLE || is_kube_proxys(chain) || chain == "KUBE-MARK-DROP"
}
