//! What the agent's settings and the Node object ask of this node. The daemon applies it, and
//! `weir explain` reasons from it.

mod facts;
mod policy;
mod settings;

pub use facts::NodeFacts;
pub use policy::policy;
pub use settings::NodeSettings;
