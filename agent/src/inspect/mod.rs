//! What the operator's commands find out about a node. Printing is left to `cli`.
//!
//! The types that derive `Serialize` are the commands' JSON, which is a lasting interface.

pub(crate) mod backends;
pub mod explain;
mod finding;
pub mod flows;
mod names;
mod place;
pub mod preflight;
pub mod report;
mod routes;
mod selector;
pub mod services;
pub(crate) mod stack;
pub mod status;
mod sysctl;
pub mod trace;
pub mod verify;

pub use finding::{Finding, Level};
pub use names::{Names, Tuple, full_name};
pub use place::Place;
pub use selector::Selector;
