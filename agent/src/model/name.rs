use std::fmt;
use std::sync::Arc;

/// `namespace/name`, cheap to clone.
#[derive(Clone, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct ObjectName(Arc<str>);

pub type ServiceKey = ObjectName;

impl ObjectName {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, name].join("/").into())
    }

    /// The name in an entry of `weir_services`.
    pub(crate) fn of_record(record: &weir_abi::Service) -> Self {
        let [namespace, name] = [&record.namespace, &record.name].map(|field| {
            String::from_utf8_lossy(field.split(|byte| *byte == 0).next().unwrap_or_default())
        });
        Self::new(&namespace, &name)
    }

    pub fn namespace(&self) -> &str {
        self.parts().0
    }

    pub fn name(&self) -> &str {
        self.parts().1
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or(("", &self.0))
    }
}

/// Control characters are escaped, since names end up in logs and terminals.
impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.escape_debug().to_string())
    }
}

impl fmt::Debug for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
