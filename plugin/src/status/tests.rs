use serde_json::{Value, json};

use super::{ClusterStatus, Status};
use crate::ask::{Answers, Document};
use crate::output::Format;
use crate::unanswered::Reason;

fn dropping(packets: u32) -> Value {
    let message = format!("{packets} packets just now: no_endpoints.");
    json!({
        "healthy": true,
        "findings": [{"level": "warning", "check": "drops", "message": message, "remedy": "Trace."}],
        "agent": {"running": true},
        "syncAgeSeconds": 1,
        "settings": {"forward": "direct", "socketLb": "host"},
        "maps": [{"name": "weir_flows", "entries": 120}],
        "dropped": [{"recent": packets}, {"recent": 0}],
    })
}

/// The last is of a version that the plugin does not know.
fn answers() -> Answers<Document<Status>> {
    let findings = json!([{"level": "hint", "check": "new"}, {"level": "error", "check": "odd", "message": "\u{1b}[2J"}]);
    let strange = json!({"healthy": false, "findings": findings, "maps": {}, "more": 1});
    let mut answers = Answers::given(&[dropping(2), dropping(31), strange]);
    let no_pod =
        |number| Reason::NoPod.because("it has no weir pod").on(&format!("p{number}"), None);
    answers.unanswered.extend((1..=7).map(no_pod));
    answers
}

#[test]
fn text() {
    let answers = answers();
    let show = |format: Format| format.show(&ClusterStatus::of(&answers)).unwrap();
    insta::assert_snapshot!(format!("{}--- wide\n{}", show(Format::Text), show(Format::Wide)));
}

#[test]
fn json() {
    let mut answers = answers();
    answers.unanswered.truncate(1);
    insta::assert_snapshot!(Format::Json.show(&ClusterStatus::of(&answers)).unwrap());
}
