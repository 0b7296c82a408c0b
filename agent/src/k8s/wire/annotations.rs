//! A Service's `weir/` annotations.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use weir_abi::balancing::Choice;

use super::{Faults, Meta};
use crate::model::Annotations;
use crate::suggest::nearest;

const PREFIX: &str = "weir/";
const KEYS: [&str; 2] = [Annotations::ALGORITHM, Annotations::EXTERNAL_TRAFFIC];

pub(super) fn read(meta: &Meta, faults: &mut Faults) -> Annotations {
    for key in meta.annotation_keys().filter(|key| key.starts_with(PREFIX) && !KEYS.contains(key)) {
        faults.add("metadata.annotations", key, fault(key, &KEYS));
    }
    Annotations {
        algorithm: choice(meta, Annotations::ALGORITHM, faults),
        external_traffic: choice(meta, Annotations::EXTERNAL_TRAFFIC, faults),
    }
}

fn choice<T: Choice>(meta: &Meta, key: &'static str, faults: &mut Faults) -> Option<T> {
    faults.check(key, meta.annotation(key)?, |text| {
        let text = text.trim().to_lowercase();
        let names = || T::ALL.iter().map(|choice| choice.name()).collect::<Vec<_>>();
        T::named(&text).ok_or_else(|| fault(&text, &names()))
    })
}

/// The text holds nothing of `given`, so there are only a few, and each is kept for good.
fn fault(given: &str, known: &[&str]) -> &'static str {
    static TEXTS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let guess = nearest(given, known.iter().copied()).map(|name| format!("; did you mean {name}?"));
    let text = format!("is not one of {}{}", known.join(", "), guess.unwrap_or_default());
    let mut texts = TEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    let kept = texts.get(&*text).copied().unwrap_or_else(|| text.leak());
    texts.insert(kept);
    kept
}
