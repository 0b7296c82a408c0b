use std::fmt;
use std::time::Duration;

use http::StatusCode;

/// Why a request to the API server failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Transport(String),
    #[error("nothing came for {} s", .0.as_secs())]
    Silent(Duration),
    #[error("{code}: {}{}", printable(message), remedy(*code))]
    Refused { code: StatusCode, message: String, retry_after: Option<Duration> },
    #[error("the answer could not be read: {}", printable(.0))]
    Malformed(String),
}

impl Error {
    pub(super) fn transport(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Transport(format!("{:#}", anyhow::Error::from_boxed(error.into())))
    }

    /// kube's wrapper would say its cause twice.
    pub(super) fn of_client(error: kube::Error) -> Self {
        match error {
            kube::Error::Service(cause) => Self::transport(cause),
            other => Self::transport(other),
        }
    }

    pub(super) fn malformed(error: impl fmt::Display) -> Self {
        Self::Malformed(error.to_string())
    }

    pub(super) fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Refused { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    pub(super) fn code(&self) -> Option<StatusCode> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }
}

fn remedy(code: StatusCode) -> &'static str {
    match code {
        StatusCode::UNAUTHORIZED => "; check the kubeconfig's token or client certificate",
        StatusCode::FORBIDDEN => "; bind weir's account to the ClusterRole system:node-proxier",
        _ => "",
    }
}

/// One line of bounded length, from text that others wrote.
pub(super) fn printable(text: &str) -> String {
    let mut line = String::new();
    for character in text.trim().chars().take(500) {
        if character.is_control() {
            line.extend(character.escape_debug());
        } else {
            line.push(character);
        }
    }
    line
}
