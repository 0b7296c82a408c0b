//! Chooses Services by name.

use anyhow::{Result, anyhow, bail};

use crate::suggest;

/// A missing part matches all.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    pub namespace: Option<String>,
    pub name: Option<String>,
}

impl Selector {
    pub fn is_all(&self) -> bool {
        self.namespace.is_none() && self.name.is_none()
    }

    /// `full_name` is `namespace/name`.
    pub fn matches(&self, full_name: &str) -> bool {
        let (namespace, name) = full_name.split_once('/').unwrap_or_default();
        self.namespace.as_deref().is_none_or(|wanted| wanted == namespace)
            && self.name.as_deref().is_none_or(|wanted| wanted == name)
    }

    /// The only one of `names` that matches.
    pub fn one<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Result<&'a str> {
        let mut found: Vec<_> = names.clone().filter(|name| self.matches(name)).collect();
        found.sort_unstable();
        found.dedup();
        match found[..] {
            [] => Err(self.not_found(names)),
            [name] => Ok(name),
            [first, second, ..] => {
                bail!("{} Services match; name one, such as {first} or {second}", found.len())
            }
        }
    }

    pub fn not_found<'a>(&self, names: impl Iterator<Item = &'a str>) -> anyhow::Error {
        let given = match (&self.namespace, &self.name) {
            (Some(namespace), Some(name)) => format!("{namespace}/{name}"),
            (None, Some(name)) => name.clone(),
            (Some(namespace), None) => {
                let namespaces = names.filter_map(|name| Some(name.split_once('/')?.0));
                let hint = suggest::nearest(namespace, namespaces);
                let hint = hint.map(|it| format!("; did you mean {it}?")).unwrap_or_default();
                return anyhow!("no Service in the namespace {namespace}{hint}");
            }
            (None, None) => return anyhow!("no Services"),
        };
        match suggest::nearest(&given, names) {
            Some(nearest) => anyhow!("no Service {given}; did you mean {nearest}?"),
            None => anyhow!("no Service {given}"),
        }
    }
}
