use std::fmt;

/// An entry of an object that was left out.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Invalid {
    pub field: &'static str,
    pub value: Box<str>,
    /// Completes "it ...".
    pub fault: &'static str,
}

impl Invalid {
    const LONGEST_VALUE: usize = 80;

    pub fn new(field: &'static str, value: impl fmt::Display, fault: &'static str) -> Self {
        let value = value.to_string().chars().take(Self::LONGEST_VALUE).collect();
        Self { field, value, fault }
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} \"{}\" is ignored: it {}", self.field, self.value.escape_debug(), self.fault)
    }
}
