use weir_abi::balancing::{Algorithm, Annotated, Balancing, ExternalTraffic};

use super::Event;

/// What a Service's `weir/` annotations ask for.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct Annotations {
    pub algorithm: Option<Algorithm>,
    pub external_traffic: Option<ExternalTraffic>,
}

impl Annotations {
    pub const ALGORITHM: &str = "weir/algorithm";
    pub const EXTERNAL_TRAFFIC: &str = "weir/external-traffic";

    pub fn over(self, defaults: Balancing) -> Balancing {
        Balancing {
            algorithm: self.algorithm.unwrap_or(defaults.algorithm),
            external_traffic: self.external_traffic.unwrap_or(defaults.external_traffic),
        }
    }

    pub fn present(self) -> Annotated {
        Annotated {
            algorithm: self.algorithm.is_some(),
            external_traffic: self.external_traffic.is_some(),
        }
    }
}

/// An [`Event`], with what its object says beyond the types that are released.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Update {
    pub event: Event,
    pub annotations: Annotations,
}

impl From<Event> for Update {
    fn from(event: Event) -> Self {
        Self { event, annotations: Annotations::default() }
    }
}
