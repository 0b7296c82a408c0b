//! The flags that say what a command looks at.

use anyhow::{Result, bail};

use super::output::remark;
use crate::inspect::{Names, Selector};
use crate::model::Protocol;

#[derive(Clone, Debug, clap::Args)]
pub struct NamespaceFlags {
    /// The namespace of the Services
    #[arg(short, long, value_name = "NAMESPACE")]
    pub namespace: Option<String>,
    /// Accepted out of habit: without -n, every namespace is searched
    #[arg(short = 'A', long, hide = true, conflicts_with = "namespace")]
    all_namespaces: bool,
}

impl NamespaceFlags {
    /// What `-n` and a `[NAMESPACE/]NAME` select together.
    pub fn selector(&self, service: Option<&str>) -> Result<Selector> {
        let (namespace, name) = match service.and_then(|text| text.split_once('/')) {
            Some((namespace, name)) => (Some(namespace), Some(name)),
            None => (None, service),
        };
        match (namespace, self.namespace.as_deref()) {
            (Some(named), Some(flag)) if named != flag => {
                bail!("the Service is given in the namespace {named}, but -n says {flag}")
            }
            (named, flag) => Ok(Selector {
                namespace: named.or(flag).map(Into::into),
                name: name.map(Into::into),
            }),
        }
    }
}

/// An empty namespace is no error, but it may be a slip.
pub(super) fn remark_on_empty_namespace(selector: &Selector, names: &Names) {
    if selector.namespace.is_some() && !names.all().any(|name| selector.matches(name)) {
        remark(&format!("weir: {}", selector.not_found(names.all())));
    }
}

/// Reads a protocol's name in either case.
pub fn protocol(text: &str) -> Result<Protocol, &'static str> {
    let mut protocols = Protocol::ALL.into_iter();
    protocols.find(|it| it.name().eq_ignore_ascii_case(text)).ok_or("expected tcp, udp or sctp")
}
