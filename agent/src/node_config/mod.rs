//! What the agent's settings and the Node object ask of this node. The daemon applies it, and
//! `weir explain` reasons from it.

mod facts;
pub(crate) mod offload;
mod policy;
mod settings;
mod socket_lb;

pub use facts::NodeFacts;
pub use policy::policy;
pub use settings::NodeSettings;
pub use socket_lb::socket_lb_of;
