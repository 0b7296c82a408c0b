//! The `weir/` annotations of Services and EndpointSlices.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use weir_abi::balancing::Choice;

use super::{Faults, Meta};
use crate::model::{Annotations, Group, PortRange, Protocol, SliceDetails};
use crate::suggest::nearest;

const PREFIX: &str = "weir/";
const KEYS: [&str; 5] = [
    Annotations::ALGORITHM,
    Annotations::EXTERNAL_TRAFFIC,
    Annotations::FAILOVER,
    Annotations::WEIGHTS,
    Annotations::PORT_RANGES,
];
const MOST_PATTERNS: usize = 32;
const MOST_RANGES: usize = 64;
/// As of a pod's name.
const LONGEST_PATTERN: usize = 253;

type Parsed<T> = Result<T, &'static str>;

pub(super) fn of_service(meta: &Meta, faults: &mut Faults) -> Annotations {
    check_keys(meta, &KEYS, faults);
    Annotations {
        algorithm: read(meta, Annotations::ALGORITHM, faults, choice),
        external_traffic: read(meta, Annotations::EXTERNAL_TRAFFIC, faults, choice),
        failover: read(meta, Annotations::FAILOVER, faults, truth),
        weights: read(meta, Annotations::WEIGHTS, faults, groups).unwrap_or_default(),
        port_ranges: read(meta, Annotations::PORT_RANGES, faults, ranges).unwrap_or_default(),
    }
}

pub(super) fn weight_of_slice(meta: &Meta, faults: &mut Faults) -> Option<u16> {
    check_keys(meta, &[SliceDetails::WEIGHT], faults);
    read(meta, SliceDetails::WEIGHT, faults, |text| {
        text.parse().map_err(|_| "is not a whole number from 0 to 65535")
    })
}

fn check_keys(meta: &Meta, known: &[&str], faults: &mut Faults) {
    let is_ours =
        |key: &&str| key.get(..PREFIX.len()).is_some_and(|it| it.eq_ignore_ascii_case(PREFIX));
    for key in meta.annotation_keys().filter(is_ours).filter(|key| !known.contains(key)) {
        faults.add("metadata.annotations", key, fault(&key.to_lowercase(), known));
    }
}

/// `parse` gets the value in lower case, with no spaces around it.
fn read<T>(
    meta: &Meta,
    key: &'static str,
    faults: &mut Faults,
    parse: impl FnOnce(&str) -> Parsed<T>,
) -> Option<T> {
    faults.check(key, meta.annotation(key)?, |text| parse(&text.trim().to_lowercase()))
}

fn choice<T: Choice>(text: &str) -> Parsed<T> {
    let names = || T::ALL.iter().map(|choice| choice.name()).collect::<Vec<_>>();
    T::named(text).ok_or_else(|| fault(text, &names()))
}

fn truth(text: &str) -> Parsed<bool> {
    text.parse().map_err(|_| fault(text, &["true", "false"]))
}

/// The items between commas or on lines of their own, of which there may be `most`.
fn list<T>(
    text: &str,
    most: usize,
    too_many: &'static str,
    item: fn(&str) -> Parsed<T>,
) -> Parsed<Vec<T>> {
    let items = text.split([',', '\n']).map(str::trim).filter(|item| !item.is_empty());
    let items: Vec<_> = items.take(most + 1).map(item).collect::<Parsed<_>>()?;
    match items.len() {
        0 => Err("is empty"),
        count if count > most => Err(too_many),
        _ => Ok(items),
    }
}

fn groups(text: &str) -> Parsed<Arc<[Group]>> {
    list(text, MOST_PATTERNS, "has more than 32 patterns", group).map(Into::into)
}

fn group(text: &str) -> Parsed<Group> {
    let (pattern, share) =
        text.split_once('=').ok_or("is not a list such as web-canary-*=5, web-*=95")?;
    let (pattern, share) = (pattern.trim(), share.trim());
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-.*".contains(&byte);
    if !(1..=LONGEST_PATTERN).contains(&pattern.len()) || !pattern.bytes().all(is_allowed) {
        return Err("has a pattern that is not a pod's name, with * for any text");
    }
    let percent = share.trim_end_matches(['%', ' ']).parse().ok().filter(|percent| *percent <= 100);
    let percent = percent.ok_or("has a share that is not a whole number from 0 to 100")?;
    Ok(Group { pattern: pattern.into(), percent })
}

fn ranges(text: &str) -> Parsed<Arc<[PortRange]>> {
    let mut ranges = list(text, MOST_RANGES, "has more than 64 ranges", range)?;
    ranges.sort_by_key(|range| (range.protocol, *range.ports.start()));
    ranges.dedup_by(|next, last| {
        let joins = next.protocol == last.protocol && next.ports.start() - 1 <= *last.ports.end();
        if joins {
            last.ports = *last.ports.start()..=*last.ports.end().max(next.ports.end());
        }
        joins
    });
    Ok(ranges.into())
}

fn range(text: &str) -> Parsed<PortRange> {
    const FORM: &str = "is not a list such as UDP/10000-20000, TCP/5000-5100";
    let (name, ports) = text.split_once('/').ok_or(FORM)?;
    let protocol = Protocol::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name.trim()));
    let protocol = protocol.ok_or_else(|| match nearest(name.trim(), ["tcp", "udp", "sctp"]) {
        Some("tcp") => "has an unknown protocol; did you mean TCP?",
        Some("udp") => "has an unknown protocol; did you mean UDP?",
        Some(_) => "has an unknown protocol; did you mean SCTP?",
        None => FORM,
    })?;
    let port = |text: &str| {
        let number = text.trim().parse().ok().filter(|number: &u16| *number != 0);
        number.ok_or("has a port that is not a number from 1 to 65535")
    };
    let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
    let ports = port(first)?..=port(last)?;
    if ports.is_empty() {
        return Err("has a range that ends before it starts; write the lower port first");
    }
    Ok(PortRange { protocol, ports })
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

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// With the spaces and separators that people type.
    fn spell(random: &mut Rng, items: impl Iterator<Item = Vec<String>>) -> String {
        let mut text = String::new();
        for item in items {
            for word in item {
                text.extend([&word, ["", "", " ", "\t"][random.usize(..4)]]);
            }
            text.push_str([",", ", ", ",\r\n", "\n"][random.usize(..4)]);
        }
        text
    }

    #[test]
    fn ranges_serve_exactly_the_ports_that_are_written() {
        for seed in 0..300 {
            let random = &mut Rng::with_seed(seed);
            let low = [1, 65_536 - 40][random.usize(..2)];
            let low = u16::try_from(low).unwrap();
            let written: Vec<_> = (0..random.usize(1..8))
                .map(|_| {
                    let [a, b] = [(); 2].map(|()| low + random.u16(..40));
                    (Protocol::ALL[random.usize(..3)], a.min(b), a.max(b))
                })
                .collect();
            let words = written.iter().map(|(protocol, first, last)| {
                vec![
                    protocol.name().to_lowercase(),
                    "/".into(),
                    first.to_string(),
                    "-".into(),
                    last.to_string(),
                ]
            });
            let text = spell(random, words);
            let read = ranges(&text).unwrap();
            for (protocol, port) in Protocol::ALL
                .into_iter()
                .flat_map(|it| (low..=low + 39).map(move |port| (it, port)))
            {
                let expected =
                    written.iter().any(|it| it.0 == protocol && (it.1..=it.2).contains(&port));
                let holders =
                    read.iter().filter(|it| it.protocol == protocol && it.ports.contains(&port));
                assert_eq!(holders.count(), usize::from(expected), "{protocol}/{port} of {text:?}");
            }
        }
    }

    #[test]
    fn groups_are_read_as_they_are_written() {
        for seed in 0..300 {
            let random = &mut Rng::with_seed(seed);
            let written: Vec<_> = (0..random.usize(1..=MOST_PATTERNS))
                .map(|_| Group {
                    pattern: format!("web-{}*", random.lowercase()).into(),
                    percent: random.u8(..=100),
                })
                .collect();
            let words = written
                .iter()
                .map(|it| vec![it.pattern.to_string(), "=".into(), it.percent.to_string()]);
            assert_eq!(*groups(&spell(random, words)).unwrap(), *written);
        }
    }

    #[test]
    fn no_text_makes_a_parser_panic_or_pass_its_limits() {
        let pieces =
            ["udp", "tcp", "/", "-", ",", "=", "*", " ", "0", "1", "65535", "100", "é", "\n", "%"];
        let (mut random, mut accepted) = (Rng::with_seed(15), [0, 0]);
        for _ in 0..100_000 {
            let text: String =
                (0..random.usize(..7)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            for range in ranges(&text).iter().flat_map(|all| all.iter()) {
                assert!(*range.ports.start() > 0 && !range.ports.is_empty(), "{text:?}");
                accepted[0] += 1;
            }
            for group in groups(&text).iter().flat_map(|all| all.iter()) {
                assert!(group.percent <= 100 && !group.pattern.is_empty(), "{text:?}");
                accepted[1] += 1;
            }
        }
        assert!(accepted.iter().all(|count| *count > 10), "{accepted:?}");
        assert!(ranges(&"udp/1,".repeat(MOST_RANGES)).is_ok());
        assert_eq!(ranges(&"udp/1,".repeat(MOST_RANGES + 1)), Err("has more than 64 ranges"));
        assert_eq!(groups(&"a=1,".repeat(MOST_PATTERNS + 1)), Err("has more than 32 patterns"));
    }
}
