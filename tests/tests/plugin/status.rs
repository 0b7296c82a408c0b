use std::io::Read;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::{Arc, Barrier};

use anyhow::ensure;
use serde_json::json;
use weir_tests::{Signal, eventually_within};

use crate::support::{PATIENCE, Ran, Stage, column, running};

#[test]
fn shows_every_node_and_names_those_that_do_not_answer() {
    let stage = Stage::new();
    // An agent that is starved of CPU is unhealthy for a moment.
    let until = |words: &str, code| {
        eventually_within(PATIENCE, || {
            let ran = stage.run(words);
            ensure!(ran.code == code, "{ran}");
            Ok(ran)
        })
    };
    let ran = until("status", 0);
    ran.says(0, &["\nn1 healthy running", "\nn2 healthy running", "2 nodes: 2 healthy"]);
    assert_eq!(ran.stderr, "");

    let crash = json!({"waiting": {"reason": "CrashLoopBackOff", "message": "wait\u{1b}[2J"}});
    stage.add_node("bare", None);
    stage.add_node("crashing", Some(&crash));
    stage.add_node("down", Some(&running()));
    let ran = until("status", 3);
    ran.says(
        3,
        &[
            "\nbare no-pod",
            "\ncrashing not-running",
            "\ndown no-answer",
            "\nn2 healthy",
            "No answer from bare: it has no weir pod",
            r"the pod weir-crashing is not running: CrashLoopBackOff: wait\u{1b}[2J",
            "connection refused",
            "5 nodes: 2 healthy, 0 unhealthy, 3 without an answer.",
        ],
    );

    // The maps outlive the agent, and tell of its absence.
    stage.n2.stop(Signal::SIGKILL);
    until("status --node n2", 1);
    let status = eventually_within(PATIENCE, || {
        let status = stage.json("status", 1);
        ensure!(status["nodes"][0]["answer"]["healthy"] == true, "{status:#}");
        ensure!(status["nodes"][1]["answer"]["agent"]["running"] == false, "{status:#}");
        Ok(status)
    });
    assert_eq!(column(&status["nodes"], "node"), ["n1", "n2"]);
    assert_eq!(column(&status["unanswered"], "node"), ["bare", "crashing", "down"]);
    assert_eq!(column(&status["unanswered"], "reason"), ["NoPod", "NotRunning", "ExecFailed"]);
    let findings = status["findings"].as_array().unwrap();
    let down = findings.iter().find(|finding| finding["check"] == "agent").unwrap();
    assert_eq!(down["nodes"], json!(["n2"]));

    stage.n1.stop(Signal::SIGKILL);
    eventually_within(PATIENCE, || {
        let ran = stage.run("status");
        ensure!(ran.stdout.contains("error (agent) on all 2 nodes"), "{ran}");
        assert_eq!(ran.stdout.matches("error (agent)").count(), 1, "{ran}");
        Ok(())
    });
}

#[test]
fn asks_in_parallel_and_gives_up_on_a_silent_node() {
    let mut stage = Stage::new();
    stage.add_node("silent", Some(&running()));
    let _never_accepts = stage.listen_for("silent");
    let status = stage.json("status --node silent --timeout 500ms", 2);
    assert_eq!(column(&status["unanswered"], "reason"), ["Timeout"]);

    // Each answer says whether another was in the making.
    let mark = stage.folder().join("busy");
    for node in ["n1", "n2"] {
        let mark = mark.clone();
        stage.set_runtime(node, move |_| {
            let script = r#"mkdir "$0" && sleep 1 && rmdir "$0" && echo '{"healthy": true}'"#;
            let mut shell = Command::new("sh");
            shell.args(["-c", script]).arg(&mark);
            shell
        });
    }
    assert_eq!(stage.json("status --node n1,n2 --parallel 1", 0)["healthy"], true);

    // Neither answers until both are asked.
    let both = Arc::new(Barrier::new(2));
    for (node, answer) in [("n1", r#"{"healthy": true}"#), ("n2", "<html>")] {
        let both = both.clone();
        stage.set_runtime(node, move |_| {
            both.wait();
            let mut echo = Command::new("echo");
            echo.arg(answer);
            echo
        });
    }
    let status = stage.json("status --node n1,n2", 3);
    assert_eq!(column(&status["unanswered"], "reason"), ["BadAnswer"]);
}

#[test]
fn shows_progress_on_a_terminal_except_with_json() {
    let stage = Stage::new();
    assert!(on_terminal(stage.command("status")).contains("Asking the nodes"));
    assert_eq!(on_terminal(stage.command("status -o json")), "");
}

/// What a command prints on standard error, if that and its input are a terminal.
fn on_terminal(mut command: Command) -> String {
    let (mut terminal, device) = pty_process::blocking::open().unwrap();
    let end = || Stdio::from(device.as_fd().try_clone_to_owned().unwrap());
    command.env("TERM", "xterm").stdin(end()).stderr(end());
    drop(device);
    std::thread::scope(|scope| {
        let ran = scope.spawn(|| Ran::of(command));
        let mut shown = Vec::new();
        // Linux reports a terminal's end as an error.
        _ = terminal.read_to_end(&mut shown);
        assert!(ran.join().unwrap().stdout.contains("n2"));
        String::from_utf8_lossy(&shown).into_owned()
    })
}
