//! Whether the node is plain, so that weir knows what the stack would do and may skip it.

mod judge;
#[cfg(test)]
mod tests;
mod verdict;
mod watch;

pub use verdict::{Reason, Verdict};
pub use watch::{RuleWatch, read};
