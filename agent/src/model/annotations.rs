use std::ops::RangeInclusive;
use std::sync::Arc;

use weir_abi::balancing::{Algorithm, Annotated, Balancing, ExternalTraffic};

use super::{Event, Protocol};

/// What a Service's `weir/` annotations ask for.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub(crate) struct Annotations {
    pub algorithm: Option<Algorithm>,
    pub external_traffic: Option<ExternalTraffic>,
    pub failover: Option<bool>,
    pub weights: Arc<[Group]>,
    /// Sorted. Those of one protocol neither overlap nor touch.
    pub port_ranges: Arc<[PortRange]>,
}

impl Annotations {
    pub const ALGORITHM: &str = "weir/algorithm";
    pub const EXTERNAL_TRAFFIC: &str = "weir/external-traffic";
    pub const FAILOVER: &str = "weir/failover";
    pub const WEIGHTS: &str = "weir/weights";
    pub const PORT_RANGES: &str = "weir/port-ranges";

    pub fn over(&self, defaults: Balancing) -> Balancing {
        Balancing {
            algorithm: self.algorithm.unwrap_or(defaults.algorithm),
            external_traffic: self.external_traffic.unwrap_or(defaults.external_traffic),
            failover: self.failover.unwrap_or(defaults.failover),
        }
    }

    pub fn present(&self) -> Annotated {
        Annotated {
            algorithm: self.algorithm.is_some(),
            external_traffic: self.external_traffic.is_some(),
            failover: self.failover.is_some(),
        }
    }
}

/// The endpoints whose pods' names match a pattern, and their share of new flows.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Group {
    pub pattern: Box<str>,
    pub percent: u8,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct PortRange {
    pub protocol: Protocol,
    pub ports: RangeInclusive<u16>,
}

/// What weights need of an EndpointSlice.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub(crate) struct SliceDetails {
    pub weight: Option<u16>,
    /// A line for each endpoint, up to the last that has a pod. One text takes a third of the memory
    /// of many.
    pub pods: Box<str>,
}

impl SliceDetails {
    pub const WEIGHT: &str = "weir/weight";
    pub const USUAL_WEIGHT: u16 = 100;
}

/// An [`Event`], with what its object says beyond the types that are released.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Update {
    pub event: Event,
    pub annotations: Annotations,
    pub details: SliceDetails,
}

impl From<Event> for Update {
    fn from(event: Event) -> Self {
        Self { event, annotations: Annotations::default(), details: SliceDetails::default() }
    }
}
