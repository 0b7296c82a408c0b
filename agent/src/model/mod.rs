//! What this node should serve, derived from Services, EndpointSlices and its Node.
//!
//! Pure: no client, clock or map. [`Model`] takes [`Event`]s and marks the Services that they
//! affect; [`Model::service`] then says what is wanted for one of them, and why.

mod annotations;
mod claims;
mod digest;
mod event;
mod failure;
mod frontend;
mod invalid;
mod name;
mod node;
mod policy;
mod problem;
mod range_claims;
mod select;
mod service;
mod slice;
mod store;
#[cfg(test)]
pub(crate) mod tests;
mod tunnel;
mod view;
mod wanted;
mod weights;

pub(crate) use annotations::{Annotations, Group, PortRange, SliceDetails, Update};
pub use event::{Event, Resource};
pub(crate) use failure::{describe_backend, likely_cause, symptom};
pub use frontend::{FrontendKind, describe_frontend};
pub(crate) use frontend::{describe_ports, key_of_range, ports_of};
pub use invalid::Invalid;
pub use name::{ObjectName, ServiceKey};
pub use node::{Node, NodeIps};
pub use policy::{Mode, Policy};
pub use problem::{LostClaim, Precedence, Problem};
pub use select::{Basis, Candidate};
pub use service::{
    Balancer, Ingress, IpMode, Protocol, RequestedAddress, Service, ServicePort, ServiceType, Skip,
};
pub use slice::{Conditions, Endpoint, Hints, Slice, SlicePort};
pub use store::Model;
pub(crate) use tunnel::{RemoteNode, node_id};
pub use view::ServiceView;
pub use wanted::{WantedFrontend, WantedPort, WantedService, family_name};
