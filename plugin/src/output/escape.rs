//! Keeps text from the cluster from driving a terminal.

use std::fmt::Write;

use anyhow::Result;
use serde::Serialize;

/// Controls, line separators, and the marks that reorder text.
fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// As one line.
pub fn escape(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// JSON lets most of them stand in a string. Escaped, they mean the same.
pub fn json(document: &str) -> String {
    let mut text = String::with_capacity(document.len() + 1);
    for character in document.chars() {
        if character != '\n' && is_unsafe(character) {
            // Writing to a string cannot fail.
            _ = write!(text, "\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    text + "\n"
}

pub fn yaml(value: &impl Serialize) -> Result<String> {
    let text = serde_saphyr::to_string(value)?;
    if text.contains(|character| character != '\n' && is_unsafe(character)) {
        // Only a quoted string can hold an escape, and JSON is YAML in which all are quoted.
        return Ok(json(&serde_json::to_string_pretty(value)?));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    const TEXT: &str = "café\n\u{1b}[2J\u{9b}\u{202e}";

    #[test]
    fn text_stays_one_inert_line() {
        assert_eq!(super::escape(TEXT), r"café\n\u{1b}[2J\u{9b}\u{202e}");
    }

    #[test]
    fn data_is_inert_and_means_the_same() {
        let value = json!({"message": TEXT});
        for document in [super::json(&value.to_string()), super::yaml(&value).unwrap()] {
            assert!(!document.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{document:?}");
            assert_eq!(serde_saphyr::from_str::<Value>(&document).unwrap(), value);
        }
    }
}
