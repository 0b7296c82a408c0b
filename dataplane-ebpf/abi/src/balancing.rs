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

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Balancing {
    pub algorithm: Algorithm,
    pub external_traffic: ExternalTraffic,
}

impl Balancing {
    #[inline]
    pub fn tunnels(self) -> bool {
        self.external_traffic != ExternalTraffic::Snat
    }

    /// An entry node keeps nothing of a first packet, so the tunnel needs a choice that it can repeat.
    #[inline]
    pub fn hashes(self) -> bool {
        self.algorithm != Algorithm::Random || self.tunnels()
    }

    #[inline]
    fn from_numbers(algorithm: u8, external_traffic: u8) -> Self {
        Self {
            algorithm: Algorithm::from_number(algorithm),
            external_traffic: ExternalTraffic::from_number(external_traffic),
        }
    }
}

/// Which parts of a [`Balancing`] come from annotations, and not from the agent's flags.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Annotated {
    pub algorithm: bool,
    pub external_traffic: bool,
}

#[doc(hidden)]
impl Frontend {
    /// Its `external_traffic` is `Snat` wherever that setting does not apply.
    #[inline]
    pub fn balancing(&self) -> Balancing {
        Balancing::from_numbers(self.reserved[0], self.reserved[1])
    }

    pub const fn annotated(&self) -> Annotated {
        Annotated {
            algorithm: self.reserved[2] & 1 != 0,
            external_traffic: self.reserved[2] & 2 != 0,
        }
    }

    pub const fn set_balancing(&mut self, balancing: Balancing, annotated: Annotated) {
        self.reserved[0] = balancing.algorithm as u8;
        self.reserved[1] = balancing.external_traffic as u8;
        self.reserved[2] = annotated.algorithm as u8 | (annotated.external_traffic as u8) << 1;
    }
}

#[doc(hidden)]
impl Config {
    /// For the Services that have no annotation. Only user space reads it.
    pub fn default_balancing(&self) -> Balancing {
        Balancing::from_numbers(self.reserved[3], self.reserved[4])
    }

    pub const fn set_default_balancing(&mut self, balancing: Balancing) {
        self.reserved[3] = balancing.algorithm as u8;
        self.reserved[4] = balancing.external_traffic as u8;
    }
}
