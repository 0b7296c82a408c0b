//! Reads Prometheus's text format.

/// One scrape.
pub struct Metrics {
    pub text: String,
}

impl Metrics {
    /// The sum of the samples of `name` that have all of `labels`; `None` if there is none.
    pub fn get(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let labels: Vec<_> =
            labels.iter().map(|(key, value)| format!("{key}=\"{value}\"")).collect();
        self.text
            .lines()
            .filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '))
            .filter(|(rest, _)| rest.is_empty() || rest.starts_with('{'))
            .filter(|(rest, _)| {
                let has = |label: &String| {
                    ['{', ','].iter().any(|mark| rest.contains(&format!("{mark}{label}")))
                };
                labels.iter().all(has)
            })
            .filter_map(|(_, value)| value.parse::<f64>().ok())
            .reduce(|sum, value| sum + value)
    }

    /// Like [`Self::get`], with zero for a series that does not exist yet.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.get(name, labels).unwrap_or(0.0)
    }
}
