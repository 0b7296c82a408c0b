//! The kernel settings that Service traffic depends on.

use std::fs;

use super::{Finding, Level};
use crate::host::Snapshot;

/// A number under `/proc/sys/net`.
pub(super) fn number(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/net/{name}")).ok()?.trim().parse().ok()
}

/// One finding for each family that the node has an address of.
pub(super) fn forwarding(host: &Snapshot) -> Vec<Finding> {
    let addresses = || host.links().flat_map(|link| host.addresses(link.index));
    let in_use = |ipv4| addresses().any(|it| it.global && it.ip().is_ipv4() == ipv4);
    let families = [("IPv4", "ipv4/ip_forward", true), ("IPv6", "ipv6/conf/all/forwarding", false)];
    let check = |(family, setting, ipv4): (&str, &str, bool)| match number(setting) {
        None => Level::Unknown.of("forwarding", format!("Cannot read /proc/sys/net/{setting}.")),
        Some(1..) => Level::Ok.of("forwarding", format!("{family} forwarding is on.")),
        Some(0) => {
            // Many nodes of IPv4 clusters have an IPv6 address that no Service uses.
            let level = if ipv4 || !in_use(true) { Level::Error } else { Level::Warning };
            level
                .of(
                    "forwarding",
                    format!("{family} forwarding is off, so its Services reach no pod."),
                )
                .remedy(format!("Run `sysctl -w net.{}=1` on the node.", setting.replace('/', ".")))
        }
    };
    families.into_iter().filter(|(.., ipv4)| in_use(*ipv4)).map(check).collect()
}

/// Flows through the stack need an entry in the kernel's conntrack too, where that is in use.
pub(super) fn conntrack_use() -> Option<Finding> {
    let read = |name| number(&format!("netfilter/nf_conntrack_{name}"));
    crowded_conntrack(read("count")?, read("max")?)
}

fn crowded_conntrack(count: u64, limit: u64) -> Option<Finding> {
    (limit != 0 && count * 10 >= limit * 9).then(|| {
        let message = format!(
            "The kernel's conntrack table holds {count} of {limit} entries. Once it is full, new \
             connections time out."
        );
        let remedy = "Raise net.netfilter.nf_conntrack_max, or conntrack.maxPerCore in the config.";
        Level::Warning.of("conntrack", message).remedy(remedy)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn conntrack_is_crowded_at_nine_tenths_of_a_limit() {
        let is_crowded = |(count, limit)| super::crowded_conntrack(count, limit).is_some();
        assert_eq!([(899, 1000), (900, 1000), (5, 0)].map(is_crowded), [false, true, false]);
    }
}
