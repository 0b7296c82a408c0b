use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;
use serde_json::Value;
use weir_tests::{Node, eventually, with_capabilities};

/// `weir` with these words, as `kubectl exec` would run it.
pub fn command(node: &Node, words: &str) -> Command {
    let words: Vec<_> = words.split_whitespace().collect();
    with_capabilities(node.weir(&words), &weir_tests::POD_CAPABILITIES)
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Self { code: output.status.code().unwrap_or(-1), stdout, stderr }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

pub fn run(node: &Node, words: &str) -> Ran {
    Ran::of(&mut command(node, words))
}

/// The output of a command that must succeed.
#[track_caller]
pub fn text(node: &Node, words: &str) -> String {
    let ran = run(node, words);
    assert_eq!(ran.code, 0, "weir {words}: {ran:?}");
    ran.stdout
}

/// The one line of a command that must fail.
#[track_caller]
pub fn refusal(node: &Node, words: &str) -> String {
    let ran = run(node, words);
    assert!(ran.code == 1 && ran.stdout.is_empty() && ran.stderr.lines().count() == 1, "{ran:?}");
    ran.stderr
}

/// The whole lines of JSON in a stream's output.
pub fn records(output: &str) -> Vec<Value> {
    let lines = output.split_inclusive('\n').filter(|it| it.starts_with('{') && it.ends_with('\n'));
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The element of a JSON array whose `field` is `value`.
#[track_caller]
pub fn find<'a>(array: &'a Value, field: &str, value: &str) -> &'a Value {
    let found = array.as_array().unwrap().iter().find(|element| element[field] == value);
    found.unwrap_or_else(|| panic!("no {field} is {value} in {array:#}"))
}

/// Whether a finding of this level and check mentions `words`, in its message or its remedy.
pub fn finds(answer: &Value, level: &str, check: &str, words: &str) -> bool {
    let findings = answer["findings"].as_array().unwrap().iter();
    let mut alike = findings.filter(|it| it["level"] == level && it["check"] == check);
    alike.any(|it| format!("{} {}", it["message"], it["remedy"]).contains(words))
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// The messages and remedies of the warnings and errors of `weir status`.
#[track_caller]
pub fn complaints(node: &Node) -> Vec<String> {
    let status = run(node, "status -o json --sample 0").json();
    let findings = status["findings"].as_array().unwrap().iter();
    let grave = findings.filter(|it| it["level"] == "warning" || it["level"] == "error");
    grave.map(|it| format!("{} {}", it["message"], it["remedy"])).collect()
}

/// Repeats `act` until one complaint has all of `words`, and returns every complaint.
#[track_caller]
pub fn complains(node: &Node, words: &[&str], act: impl Fn()) -> String {
    eventually(|| {
        act();
        let all = complaints(node);
        let has_words = |one: &String| words.iter().all(|word| one.contains(word));
        ensure!(all.iter().any(has_words), "no {words:?} in {all:#?}");
        Ok(all.join("\n"))
    })
}

/// Repeats `act` until there is no complaint.
#[track_caller]
pub fn calms_down(node: &Node, act: impl Fn()) {
    eventually(|| {
        act();
        let all = complaints(node);
        ensure!(all.is_empty(), "{all:#?}");
        Ok(())
    });
}
