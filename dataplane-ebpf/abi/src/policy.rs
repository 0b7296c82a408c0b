//! kube-proxy's rules for which backends a client gets, and who is masqueraded. The programs and
//! `weir explain` both ask here.

use crate::{Config, Frontend, detector, family, frontend_kind};

/// Who opens a flow, as far as traffic policies care.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Client {
    /// Also a pod that no detector tells from the rest.
    #[default]
    Outside,
    Pod,
    Node,
}

/// What the rules need to know of a frontend.
#[derive(Clone, Copy, Debug)]
pub struct TrafficPolicy {
    /// Whether `internalTrafficPolicy` governs the frontend, rather than `externalTrafficPolicy`.
    pub internal: bool,
    /// Whether that policy is `Local`.
    pub local: bool,
}

impl TrafficPolicy {
    #[inline]
    pub const fn of(frontend: &Frontend) -> Self {
        Self {
            internal: frontend.kind == frontend_kind::CLUSTER_IP,
            local: frontend.local_policy != 0,
        }
    }

    /// `externalTrafficPolicy` does not bind clients that are known to be inside the cluster.
    #[inline]
    pub const fn uses_local_set(self, client: Client) -> bool {
        self.local && (self.internal || matches!(client, Client::Outside))
    }

    #[inline]
    pub const fn masquerades(self, client: Client, config: &Config, family: u8) -> bool {
        if self.internal {
            let detects_pods = config.families[family::index(family)].detector != detector::NONE;
            config.masquerade_all != 0 || detects_pods && !matches!(client, Client::Pod)
        } else {
            !self.local || matches!(client, Client::Node)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Client::*, *};

    const CLIENTS: [Client; 3] = [Outside, Pod, Node];

    fn policy(internal: bool, local: bool) -> TrafficPolicy {
        TrafficPolicy { internal, local }
    }

    #[test]
    fn a_local_policy_binds_all_clients_of_a_cluster_ip_and_otherwise_only_outsiders() {
        let bound = |policy: TrafficPolicy| CLIENTS.map(|client| policy.uses_local_set(client));
        assert_eq!(bound(policy(true, true)), [true; 3]);
        assert_eq!(bound(policy(false, true)), [true, false, false]);
        assert_eq!(bound(policy(true, false)), [false; 3]);
        assert_eq!(bound(policy(false, false)), [false; 3]);
    }

    #[test]
    fn clients_are_masqueraded_as_by_kube_proxy() {
        let blind = Config::default();
        let all = Config { masquerade_all: 1, ..blind };
        let mut detecting = blind;
        detecting.families[family::index(family::IPV4)].detector = detector::CIDR;
        for (policy, config, family, expected) in [
            (policy(true, false), blind, family::IPV4, [false; 3]),
            (policy(true, false), detecting, family::IPV4, [true, false, true]),
            (policy(true, true), detecting, family::IPV4, [true, false, true]),
            (policy(true, false), detecting, family::IPV6, [false; 3]),
            (policy(true, false), all, family::IPV4, [true; 3]),
            (policy(false, false), blind, family::IPV4, [true; 3]),
            (policy(false, true), detecting, family::IPV4, [false, false, true]),
            (policy(false, true), all, family::IPV4, [false, false, true]),
        ] {
            let masqueraded = CLIENTS.map(|client| policy.masquerades(client, &config, family));
            assert_eq!(masqueraded, expected, "{policy:?} in IPv{family} with {config:?}");
        }
    }
}
