//! The exit codes.

pub const HELP: &str = "\
Exit codes:
  0  Every node answered, and none found an error
  1  A node found an error
  2  The command failed, or no node answered
  3  Some nodes did not answer, and the others found no error";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Exit {
    Well = 0,
    Problem = 1,
    /// The same as clap's for a bad command line.
    Failed = 2,
    Partial = 3,
    Interrupted = 130,
}

impl Exit {
    pub fn of(answered: usize, unanswered: usize, has_error: bool) -> Self {
        match (answered, unanswered) {
            (0, _) => Self::Failed,
            _ if has_error => Self::Problem,
            (_, 0) => Self::Well,
            _ => Self::Partial,
        }
    }
}
