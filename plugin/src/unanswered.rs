//! The nodes that gave no answer, and why.

use std::collections::BTreeMap;
use std::process::ExitStatus;
use std::time::Duration;

use serde::Serialize;

use crate::output::Page;
use crate::{duration, kubectl};

/// For scripts: these names last, unlike the messages.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
pub enum Reason {
    NoPod,
    NotRunning,
    Timeout,
    /// kubectl could not run weir, or lost the connection.
    ExecFailed,
    /// weir ran, and failed.
    CommandFailed,
    BadAnswer,
}

#[derive(Debug, Serialize)]
pub struct Failure {
    pub reason: Reason,
    pub message: String,
}

#[derive(Debug, Serialize)]
pub struct Unanswered {
    pub node: String,
    pub pod: Option<String>,
    #[serde(flatten)]
    pub failure: Failure,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Failure {
        Failure { reason: self, message: message.into() }
    }
}

impl Failure {
    pub fn on(self, node: &str, pod: Option<&str>) -> Unanswered {
        Unanswered { node: node.into(), pod: pod.map(Into::into), failure: self }
    }

    pub fn timeout(patience: Duration) -> Self {
        let patience = duration::format(patience);
        Reason::Timeout.because(format!("no answer in {patience}; --timeout allows more"))
    }

    /// Tells weir's errors from kubectl's, in what a failed `kubectl exec` printed.
    pub fn of_exec(errors: &[u8], status: ExitStatus) -> Self {
        const REMOTE_EXIT: &str = "command terminated with exit code ";
        let text = String::from_utf8_lossy(errors);
        // On a terminal, weir's complaints about its flags are coloured.
        let text = console::strip_ansi_codes(&text);
        let line = |start: &str| text.lines().find_map(|line| line.strip_prefix(start));
        let Some(code) = line(REMOTE_EXIT) else {
            return Reason::ExecFailed.because(kubectl::complaint(errors, status));
        };
        Reason::CommandFailed.because(match (line("weir: "), line("error: ")) {
            (Some(fatal), _) => fatal.into(),
            (None, Some(usage)) if usage.starts_with("unexpected argument") => {
                format!("{usage}: its weir is too old for that flag")
            }
            (None, Some(usage)) => usage.into(),
            (None, None) => format!("weir ended with exit code {code}"),
        })
    }
}

/// States each cause once, with its nodes.
pub fn render(unanswered: &[Unanswered], warnings: &[String], page: &mut Page) {
    let mut causes = BTreeMap::<_, Vec<_>>::new();
    for each in unanswered {
        causes.entry(&each.failure.message).or_default().push(each.node.as_str());
    }
    let mut causes = Vec::from_iter(causes);
    causes.sort_by_key(|(_, nodes)| nodes[0]);
    page.blank();
    for (message, nodes) in causes {
        page.line(format!("No answer from {}: {message}", page.list(nodes)));
    }
    for warning in warnings {
        page.line(warning);
    }
}
