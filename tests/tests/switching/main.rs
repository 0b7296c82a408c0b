//! Switching a node from the real kube-proxy and back, and standing in for it as a process.

mod hold;
mod process;
mod round_trip;
mod slow_start;
mod traffic;
mod without_kube_proxy;

use std::process::Command;

/// Runs a command that must fail, and returns its one line of explanation.
#[track_caller]
fn refusal_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), error.lines().count()), (Some(1), 1), "{error}");
    error
}

#[track_caller]
fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
