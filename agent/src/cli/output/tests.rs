use proptest::prelude::*;
use serde_json::{Value, json};

use serde::Serialize;

use super::*;

#[derive(Serialize)]
struct Note {
    text: String,
}

impl Render for Note {
    const KIND: &'static str = "Note";

    fn render(&self, screen: &mut Screen) {
        let mut table = TextTable::new(["TEXT", "LENGTH", "MORE"]).wide_columns(1);
        table.row([Tone::Bad.of(&self.text), self.text.len().into(), "more".into()]);
        table.print(screen);
    }
}

fn shown(format: Format, text: &str) -> String {
    Screen::capture(format, |screen| screen.show(&Note { text: text.into() })).unwrap()
}

#[test]
fn columns_line_up_and_wide_adds_some() {
    assert_eq!(shown(Format::Text, "caf\u{e9}s"), "TEXT    LENGTH\ncaf\u{e9}s   6\n");
    assert_eq!(shown(Format::Wide, "a\nb"), "TEXT   LENGTH   MORE\na\\nb   3        more\n");
}

#[test]
fn quantities_read_as_in_kubectl() {
    let ages = [0, 119, 120, 185, 601, 3660, 90_000, 180_000].map(age);
    assert_eq!(ages, ["0s", "119s", "2m", "3m5s", "10m", "1h1m", "25h", "2d2h"]);
    assert_eq!([0, 1023, 1536, u64::MAX].map(bytes), ["0", "1023", "1.5Ki", "15.9Ei"]);
    assert_eq!([0, 2, 4].map(|n| list(0..n, 2)), ["<none>", "0,1", "0,1 + 2 more"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_stays_text_and_reads_back(
        text in "[a-c:#'\" \\\\\n\r\t\u{1b}\u{7f}\u{9b}\u{85}\u{2028}\u{202e}\u{e9}]{0,12}",
    ) {
        let [table, json, yaml] = [Format::Text, Format::Json, Format::Yaml].map(|f| shown(f, &text));
        for output in [&table, &json, &yaml] {
            assert!(!output.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'));
        }
        prop_assert_eq!(table.lines().count(), 2);
        let document = json!({"apiVersion": "weir/v1", "kind": "Note", "text": text});
        prop_assert_eq!(&serde_json::from_str::<Value>(&json).unwrap(), &document);
        prop_assert_eq!(&serde_saphyr::from_str::<Value>(&yaml).unwrap(), &document);
    }
}
