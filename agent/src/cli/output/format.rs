//! The forms of output, and the envelope of JSON and YAML.

use serde::Serialize;

/// Fields may be added under this version; none is removed, renamed or given another meaning.
const API_VERSION: &str = "weir/v1";

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    /// Text with more detail
    Wide,
    Json,
    Yaml,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Document<'a, T> {
    api_version: &'static str,
    kind: &'static str,
    #[serde(flatten)]
    body: &'a T,
}

impl<'a, T> Document<'a, T> {
    pub fn of(kind: &'static str, body: &'a T) -> Self {
        Self { api_version: API_VERSION, kind, body }
    }
}
