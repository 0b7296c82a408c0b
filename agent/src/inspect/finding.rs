//! One thing that a check found, with what to do about it.

use serde::Serialize;

use crate::units::most;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// Service traffic suffers, or is not kept up to date. Fails the command.
    Error,
    Warning,
    /// The check could not be made.
    Unknown,
    Note,
    Ok,
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize)]
pub struct Finding {
    pub level: Level,
    /// A lasting name for scripts; the sentences may change.
    pub check: &'static str,
    pub message: String,
    pub remedy: Option<String>,
}

impl Level {
    pub fn of(self, check: &'static str, message: impl Into<String>) -> Finding {
        Finding { level: self, check, message: message.into(), remedy: None }
    }
}

impl Finding {
    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    pub fn is_error(&self) -> bool {
        self.level == Level::Error
    }
}

/// One Service's outage must not hide the node's, so findings of one check are cut to a few.
pub(super) fn first_few(findings: impl IntoIterator<Item = Finding>) -> Vec<Finding> {
    let mut findings = findings.into_iter();
    let mut few: Vec<_> = findings.by_ref().take(most(10)).collect();
    if let Some(next) = findings.next() {
        let message = format!("There are {} more such findings.", findings.count() + 1);
        few.push(next.level.of(next.check, message).remedy("`weir status --all` shows them."));
    }
    few
}
