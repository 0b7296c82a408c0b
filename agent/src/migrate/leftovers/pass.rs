//! One walk over kube-proxy's leftovers.

use anyhow::{Context, Result};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Stage {
    /// Keeps new flows out of kube-proxy's rules, while open ones are still translated.
    Disable,
    /// Removes the rest. Without the last NAT rule or chain the kernel translates nothing.
    Remove,
}

/// Takes or only lists the steps of one stage.
pub struct Pass<'a> {
    pub stage: Stage,
    pub dry_run: bool,
    pub report: &'a mut dyn FnMut(&str),
}

impl Pass<'_> {
    pub(super) fn step(
        &mut self,
        what: &str,
        act: impl FnOnce() -> std::io::Result<()>,
    ) -> Result<()> {
        if !self.dry_run {
            act().with_context(|| format!("failed at \"{what}\""))?;
        }
        (self.report)(what);
        Ok(())
    }
}
