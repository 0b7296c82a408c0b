//! Durations on the command line: the plugin's own, and the agents'.

use std::time::Duration;

use jiff::SignedDuration;

/// The longest that an agent takes.
const LONGEST: Duration = Duration::from_nanos(i64::MAX.unsigned_abs());

pub fn parse(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse::<SignedDuration>().ok().and_then(|it| it.try_into().ok());
    duration
        .filter(|it| (Duration::from_millis(1)..LONGEST).contains(it))
        .ok_or("expected a duration such as 500ms, 30s or 1h30m")
}

/// As Go writes it, which the agents read.
pub fn format(duration: Duration) -> String {
    match duration.as_millis() {
        millis if millis % 60_000 == 0 => format!("{}m", millis / 60_000),
        millis if millis % 1000 == 0 => format!("{}s", millis / 1000),
        millis => format!("{millis}ms"),
    }
}

#[cfg(test)]
mod tests {
    use super::{format, parse};

    #[test]
    fn durations_are_read_as_kubectl_reads_them() {
        for (given, passed) in [("1h30m", "90m"), ("1.5s", "1500ms"), ("1m30s", "90s")] {
            assert_eq!(format(parse(given).unwrap()), passed);
        }
        for bad in ["", "5", "0s", "-1s", "soon", "9999999h"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
