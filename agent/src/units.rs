//! Quantities as people read them.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static CUTS_LISTS: AtomicBool = AtomicBool::new(true);

/// For `--all`. It holds for the rest of the process, which runs one command.
pub fn never_cut_lists() {
    CUTS_LISTS.store(false, Relaxed);
}

/// How many items to show of a list that is usually cut at `usual`.
pub fn most(usual: usize) -> usize {
    if CUTS_LISTS.load(Relaxed) { usual } else { usize::MAX }
}

/// In its two largest units, as kubectl writes an age.
pub fn age(seconds: u64) -> String {
    let (size, unit, lesser_size, lesser_unit) = match seconds {
        0..120 => return format!("{seconds}s"),
        120..3600 => (60, 'm', 1, 's'),
        3600..172_800 => (3600, 'h', 60, 'm'),
        _ => (86_400, 'd', 3600, 'h'),
    };
    match (seconds / size, seconds % size / lesser_size) {
        (whole, rest @ 1..) if whole < 10 => format!("{whole}{unit}{rest}{lesser_unit}"),
        (whole, _) => format!("{whole}{unit}"),
    }
}

pub fn bytes(count: u64) -> String {
    let power = count.max(1).ilog2() / 10;
    let tenths = (u128::from(count) * 10) >> (10 * power);
    match ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power as usize] {
        "" => count.to_string(),
        unit => format!("{}.{}{unit}", tenths / 10, tenths % 10),
    }
}

/// `1 flow`, `2 flows`.
pub fn plural(count: impl Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// At most `most` items, as kubectl lists endpoints.
pub fn list(items: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> =
        items.by_ref().take(self::most(most)).map(|item| item.to_string()).collect();
    match items.count() {
        0 if shown.is_empty() => "<none>".into(),
        0 => shown.join(","),
        more => format!("{} + {more} more", shown.join(",")),
    }
}

/// To two or three digits.
pub fn microseconds(count: u32) -> String {
    match count {
        0..1000 => format!("{count}us"),
        1000..10_000 => format!("{}.{}ms", count / 1000, count % 1000 / 100),
        _ => format!("{}ms", count / 1000),
    }
}
