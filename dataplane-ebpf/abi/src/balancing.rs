//! What a Service's annotations choose, and the flags that stand in for them.

use crate::{Config, Frontend};

/// A setting with a few named values. Their numbers are stored state, and zero is the default.
pub trait Choice: Copy + Default + 'static {
    const ALL: &[Self];

    fn name(self) -> &'static str;

    fn meaning(self) -> &'static str;

    fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|choice| choice.name() == name)
    }
}

macro_rules! choice {
    ($(#[$doc:meta])* $kind:ident { $($(#[$default:meta])? $variant:ident = $number:literal, $name:literal, $meaning:literal;)* }) => {
        $(#[$doc])*
        #[repr(u8)]
        #[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
        pub enum $kind {
            $($(#[$default])? $variant = $number,)*
        }

        impl $kind {
            /// A value that only a later release knows counts as the default.
            #[inline]
            pub fn from_number(number: u8) -> Self {
                match number {
                    $($number => Self::$variant,)*
                    _ => Self::default(),
                }
            }
        }

        impl Choice for $kind {
            const ALL: &[Self] = &[$(Self::$variant,)*];

            fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }
        }
    };
}

choice! {
    /// Which backend of its set a new flow gets.
    Algorithm {
        #[default]
        Random = 0, "random", "Any backend";
        Maglev = 1, "maglev", "By a consistent hash of the flow's addresses and ports";
        SourceHash = 2, "source-hash", "By a consistent hash of the client's address";
        RoundRobin = 3, "round-robin", "The next in turn";
        LeastConnections = 4, "least-connections", "The one with the fewest open flows through this node";
    }
}

impl Algorithm {
    /// Whether a choice depends on earlier ones, so that nobody can repeat it.
    #[inline]
    pub const fn has_memory(self) -> bool {
        matches!(self, Self::RoundRobin | Self::LeastConnections)
    }
}

choice! {
    /// How an outside client reaches a backend under `externalTrafficPolicy: Cluster`.
    ExternalTraffic {
        #[default]
        Snat = 0, "snat", "The backend sees a node's address";
        Tunnel = 1, "tunnel", "The backend sees the client, and replies leave by the entry node";
        Dsr = 2, "dsr", "The backend sees the client, and replies leave by the backend's node";
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Balancing {
    pub algorithm: Algorithm,
    pub external_traffic: ExternalTraffic,
    pub failover: bool,
}

impl Default for Balancing {
    fn default() -> Self {
        Self {
            algorithm: Algorithm::Random,
            external_traffic: ExternalTraffic::Snat,
            failover: true,
        }
    }
}

impl Balancing {
    #[inline]
    pub fn tunnels(self) -> bool {
        self.external_traffic != ExternalTraffic::Snat
    }

    /// Whether a new flow's backend is chosen by the hash. In the tunnel that stands in for `random`,
    /// so that an entry node need keep nothing of a first packet.
    #[inline]
    pub fn hashes(self) -> bool {
        !self.algorithm.has_memory() && (self.algorithm != Algorithm::Random || self.tunnels())
    }

    #[inline]
    fn from_numbers(algorithm: u8, external_traffic: u8, failover: bool) -> Self {
        Self {
            algorithm: Algorithm::from_number(algorithm),
            external_traffic: ExternalTraffic::from_number(external_traffic),
            failover,
        }
    }
}

/// Which parts of a [`Balancing`] come from annotations, and not from the agent's flags.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Annotated {
    pub algorithm: bool,
    pub external_traffic: bool,
    pub failover: bool,
}

// The bits of `Frontend::reserved[2]`.
const ALGORITHM_ANNOTATED: u8 = 1;
const EXTERNAL_TRAFFIC_ANNOTATED: u8 = 1 << 1;
const FAILOVER_ANNOTATED: u8 = 1 << 2;
const FAILOVER: u8 = 1 << 3;
const CLUSTER_SET_WEIGHTED: u8 = 1 << 4;
const LOCAL_SET_WEIGHTED: u8 = 1 << 5;

#[doc(hidden)]
impl Frontend {
    /// Its `external_traffic` is `Snat` wherever that setting does not apply.
    #[inline]
    pub fn balancing(&self) -> Balancing {
        Balancing::from_numbers(self.reserved[0], self.reserved[1], self.has(FAILOVER))
    }

    pub const fn annotated(&self) -> Annotated {
        Annotated {
            algorithm: self.has(ALGORITHM_ANNOTATED),
            external_traffic: self.has(EXTERNAL_TRAFFIC_ANNOTATED),
            failover: self.has(FAILOVER_ANNOTATED),
        }
    }

    pub const fn set_balancing(&mut self, balancing: Balancing, annotated: Annotated) {
        self.reserved[0] = balancing.algorithm as u8;
        self.reserved[1] = balancing.external_traffic as u8;
        self.set(FAILOVER, balancing.failover);
        self.set(ALGORITHM_ANNOTATED, annotated.algorithm);
        self.set(EXTERNAL_TRAFFIC_ANNOTATED, annotated.external_traffic);
        self.set(FAILOVER_ANNOTATED, annotated.failover);
    }

    /// Its Local or its Cluster set, and how many of that get new flows.
    #[inline]
    pub const fn backend_set(&self, local: bool) -> (u64, u32) {
        if local {
            (self.local_set, self.local_count)
        } else {
            (self.cluster_set, self.cluster_count)
        }
    }

    /// Whether the weights of that set differ.
    #[inline]
    pub const fn is_weighted(&self, local: bool) -> bool {
        self.has(if local { LOCAL_SET_WEIGHTED } else { CLUSTER_SET_WEIGHTED })
    }

    pub const fn set_weighted(&mut self, cluster: bool, local: bool) {
        self.set(CLUSTER_SET_WEIGHTED, cluster);
        self.set(LOCAL_SET_WEIGHTED, local);
    }

    #[inline]
    const fn has(&self, bit: u8) -> bool {
        self.reserved[2] & bit != 0
    }

    const fn set(&mut self, bit: u8, on: bool) {
        self.reserved[2] = self.reserved[2] & !bit | if on { bit } else { 0 };
    }
}

#[doc(hidden)]
impl Config {
    /// For the Services that have no annotation. Only user space reads it.
    pub fn default_balancing(&self) -> Balancing {
        Balancing::from_numbers(self.reserved[3], self.reserved[4], self.reserved[5] == 0)
    }

    pub const fn set_default_balancing(&mut self, balancing: Balancing) {
        self.reserved[3] = balancing.algorithm as u8;
        self.reserved[4] = balancing.external_traffic as u8;
        self.reserved[5] = !balancing.failover as u8;
    }
}
