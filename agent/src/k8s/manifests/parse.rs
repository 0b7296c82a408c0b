//! One manifest file, as YAML or JSON and within limits.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde_saphyr::Spanned;

use super::document::Document;
use crate::k8s::error::printable;
use crate::model::Update;
use crate::text;

/// About twice what kubectl writes for 100,000 Services with a million endpoints.
const LARGEST_FILE: u64 = 1 << 30;
const DEEPEST: usize = 64;
/// How many keys and values the aliases of one file may stand for.
const MOST_ALIASED: usize = 1_000_000;

pub(super) fn read(path: &Path) -> Result<Vec<Update>> {
    let text = text::read(path, LARGEST_FILE)?;
    parse(&text).map_err(|fault| anyhow!("{}: {}", path.display(), printable(&fault)))
}

pub(crate) fn parse(text: &str) -> Result<Vec<Update>, String> {
    if text.starts_with("//") || text.starts_with("/*") {
        return Err("line 1 is a comment of a kind that neither JSON nor YAML has".into());
    }
    if !text.trim_start().starts_with(['{', '[']) {
        return yaml(text);
    }
    let error = match json(text) {
        Ok(documents) => return documents.finish(),
        Err(error) => error,
    };
    // YAML's flow style begins as JSON does, and allows comments and `---`.
    match error.is_syntax().then(|| yaml(text)) {
        Some(Ok(events)) => Ok(events),
        Some(Err(fault)) if error.line() == 1 && !text.trim_start().starts_with("{\"") => {
            Err(fault)
        }
        _ => Err(error.to_string()),
    }
}

#[derive(Default)]
struct Documents {
    events: Vec<Update>,
    /// The line of the first document that is no object.
    stray: Option<u64>,
}

impl Documents {
    fn add(&mut self, Document(events): Document, line: impl FnOnce() -> u64) {
        match events {
            Some(events) if self.events.is_empty() => self.events = events,
            Some(events) => self.events.extend(events),
            None => self.stray = self.stray.or_else(|| Some(line())),
        }
    }

    fn finish(self) -> Result<Vec<Update>, String> {
        self.stray.map_or(Ok(self.events), |line| {
            Err(format!(
                "line {line} is not a Kubernetes object, as `kubectl get -o yaml` writes one"
            ))
        })
    }
}

impl Extend<Spanned<Document>> for Documents {
    fn extend<I: IntoIterator<Item = Spanned<Document>>>(&mut self, documents: I) {
        for document in documents {
            self.add(document.value, || document.referenced.line());
        }
    }
}

fn json(text: &str) -> Result<Documents, serde_json::Error> {
    let mut documents = Documents::default();
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    while let Some(document) = values.next() {
        documents.add(document?, || text[..values.byte_offset()].lines().count() as u64);
    }
    Ok(documents)
}

fn yaml(text: &str) -> Result<Vec<Update>, String> {
    // Without aliases a text cannot hold more than its size allows, so that is the measure.
    let most = 2 * text.len() + 2 * MOST_ALIASED;
    let options = serde_saphyr::options! {
        with_snippet: false,
        emit_comments: false,
        non_finite_float_policy: serde_saphyr::NonFiniteFloatPolicy::AsString,
        budget: serde_saphyr::budget! {
            max_depth: DEEPEST,
            max_events: most,
            max_nodes: most,
            max_documents: most,
            max_merge_keys: MOST_ALIASED,
            max_aliases: MOST_ALIASED,
            max_total_scalar_bytes: text.len() + (64 << 20),
            max_total_comment_bytes: text.len(),
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_ALIASED },
    };
    serde_saphyr::from_str_multiple_with_options::<Spanned<Document>, Documents>(text, options)
        .map_err(|error| error.render_with_formatter(&serde_saphyr::UserMessageFormatter))?
        .finish()
}
