//! The key file, and the places of its keys in `weir_tunnel`.

use std::path::Path;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};
use weir_abi::tunnel::{Key, Settings};

use crate::text;

const SHORTEST: usize = 32;
const LARGEST_FILE: u64 = 1 << 20;

/// The sending key first. No error holds anything of the file's content.
pub(super) fn read(path: &Path) -> Result<Vec<Key>> {
    parse(&text::read(path, LARGEST_FILE)?)
        .map_err(|error| error.context(path.display().to_string()))
}

fn parse(text: &str) -> Result<Vec<Key>> {
    let mut keys = Vec::new();
    for (line, number) in text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty())
    {
        let length = line.chars().count();
        ensure!(
            length >= SHORTEST,
            "line {number} has {length} characters, and a key needs {SHORTEST}"
        );
        ensure!(keys.len() < 2, "line {number} is a third key, and two are the most");
        let digest: [u8; 32] = Sha256::digest(line).into();
        keys.push([0, 1].map(|half| u64::from_le_bytes(digest.as_chunks().0[half])));
    }
    ensure!(!keys.is_empty(), "the file holds no key");
    keys.dedup();
    Ok(keys)
}

/// What `old` becomes. A key that stays keeps its place, since programs are reading it.
pub(super) fn place(old: &Settings, keys: &[Key]) -> Settings {
    let place_of = |key| old.keys.iter().position(|held| held == key);
    let mut new = Settings { node: old.node, ..Settings::default() };
    let Some(first) = keys.first() else { return new };
    let second = keys.get(1);
    let sending = place_of(first).or_else(|| Some(1 - place_of(second?)?)).unwrap_or(0);
    new.keys[sending] = *first;
    new.keys[1 - sending] = second.copied().unwrap_or_default();
    (new.sending, new.key_count) = ((sending == 1).into(), 1 + u8::from(second.is_some()));
    new
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blank_lines_and_spaces_are_forgiven() {
        let [a, b] = ["a", "b"].map(|letter| letter.repeat(32));
        let clean = parse(&format!("{a}\n{b}")).unwrap();
        assert_eq!(clean.len(), 2);
        assert_eq!(parse(&format!("\n  {a} \n\n{b}\t\n\n")).unwrap(), clean);
        // Nodes of different releases must derive the same.
        assert_eq!(clean[0], [0x2660_923b_f4f5_a33b, 0x4203_a262_ee9a_c183]);
    }

    #[test]
    fn an_error_names_the_line_and_shows_no_key() {
        let key = "secret".repeat(6);
        for (text, expected) in [
            (" \n".to_owned(), "the file holds no key"),
            (format!("{key}\nsecret"), "line 2 has 6 characters, and a key needs 32"),
            (format!("{key}1\n{key}2\n\n{key}3"), "line 4 is a third key, and two are the most"),
        ] {
            assert_eq!(parse(&text).unwrap_err().to_string(), expected);
        }
    }

    #[test]
    fn no_change_moves_a_key_that_stays() {
        let [a, b, c] = [[1, 1], [2, 2], [3, 3]];
        let files: [&[Key]; 7] = [&[], &[a], &[b], &[a, b], &[b, a], &[c, a], &[b, c]];
        for (first, second, third) in (0..343).map(|it| (it / 49, it / 7 % 7, it % 7)) {
            let old = place(&place(&Settings::default(), files[first]), files[second]);
            let new = place(&old, files[third]);
            let in_force =
                new.is_on().then(|| new.sending_key()).into_iter().chain(new.other_key());
            assert!(in_force.eq(files[third]));
            for (old, new) in old.keys.iter().zip(&new.keys) {
                assert!(old == new || !files[third].contains(old));
            }
        }
    }
}
