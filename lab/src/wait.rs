//! Waiting for conditions, on machines of any speed.

use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

/// Stretches a deadline by `$WEIR_SLOW`, for emulated machines.
pub fn scaled(duration: Duration) -> Duration {
    static FACTOR: LazyLock<f64> = LazyLock::new(|| {
        env::var("WEIR_SLOW").map_or(1.0, |text| text.parse().expect("WEIR_SLOW must be a number"))
    });
    duration.mul_f64(*FACTOR)
}

/// Repeats `check` until it succeeds, and panics with its last error after half a minute.
#[track_caller]
pub fn eventually<T>(check: impl FnMut() -> anyhow::Result<T>) -> T {
    eventually_within(Duration::from_secs(30), check)
}

#[track_caller]
pub fn eventually_within<T>(limit: Duration, mut check: impl FnMut() -> anyhow::Result<T>) -> T {
    let limit = scaled(limit);
    let start = Instant::now();
    let mut pause = Duration::from_millis(5);
    loop {
        match check() {
            Ok(value) => return value,
            Err(error) => {
                assert!(start.elapsed() < limit, "still failing after {limit:?}: {error:#}");
            }
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}
