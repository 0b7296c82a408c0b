//! What the suites in `tests/` are written with: the lab, and the rig for single packets.

pub use weir_lab::*;
pub use weir_rig as rig;
