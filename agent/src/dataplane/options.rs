//! How the programs are to be loaded.

use super::layout::Layout;
use super::sizes::Sizes;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub sizes: Sizes,
    /// Whether the programs' own log reaches the agent's. If not, the verifier removes its code.
    pub log: bool,
    pub layout: Layout,
    /// Attach with clsact filters even where the kernel has tcx.
    pub force_clsact: bool,
}
