//! Runs the user's kubectl, with the flags that they gave the plugin.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, FromArgMatches, value_parser};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::process::Command;

pub const CANNOT_START: &str = "cannot start kubectl, which must be on the PATH";

/// Stands for the value of a flag that needs none.
const SWITCH: &str = "BOOL";

/// Each one's name, value and help.
const FLAGS: [(&str, &str, &str); 21] = [
    ("kubeconfig", "FILE", "The kubeconfig file"),
    ("context", "NAME", "The kubeconfig's context"),
    ("cluster", "NAME", "The kubeconfig's cluster"),
    ("user", "NAME", "The kubeconfig's user"),
    ("server", "URL", "The API server"),
    ("token", "TOKEN", "A bearer token"),
    ("username", "NAME", "The user, for basic authentication"),
    ("password", "PASSWORD", "The password, for basic authentication"),
    ("as", "USER", "The user to impersonate"),
    ("as-group", "GROUP", "A group to impersonate; may be repeated"),
    ("as-uid", "UID", "The UID to impersonate"),
    ("certificate-authority", "FILE", "The certificate of the API server's authority"),
    ("client-certificate", "FILE", "The client's certificate"),
    ("client-key", "FILE", "The client's key"),
    ("tls-server-name", "NAME", "The name that the API server's certificate must have"),
    ("insecure-skip-tls-verify", SWITCH, "Do not check the API server's certificate"),
    ("request-timeout", "DURATION", "How long one request to the API server may take"),
    ("disable-compression", SWITCH, "Do not ask for compressed responses"),
    ("match-server-version", SWITCH, "Require the API server to have kubectl's version"),
    ("cache-dir", "DIR", "kubectl's cache"),
    ("kuberc", "FILE", "kubectl's preferences"),
];

pub struct Kubectl {
    flags: Vec<OsString>,
}

impl Kubectl {
    /// Its output and errors go to pipes, and it is killed when it is dropped.
    pub fn command(&self, verb: &str) -> Command {
        let mut command = self.on_terminal(verb);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// The same, with its input, output and errors left open.
    pub fn on_terminal(&self, verb: &str) -> Command {
        let mut command = Command::new("kubectl");
        command.arg(verb).args(&self.flags).kill_on_drop(true);
        command
    }

    /// Lets a credential plugin prompt, once: the later kubectls run many at a time, unseen.
    pub async fn sign_in(&self) -> Result<()> {
        if io::stdin().is_terminal() && io::stderr().is_terminal() {
            let mut get = self.on_terminal("get");
            let status = get.arg("--raw=/version").stdout(Stdio::null()).status().await;
            ensure!(status.context(CANNOT_START)?.success(), "kubectl cannot reach the cluster");
        }
        Ok(())
    }

    pub async fn list<T: DeserializeOwned>(&self, arguments: &[&str]) -> Result<Vec<T>> {
        #[derive(Deserialize)]
        struct List<T> {
            items: Vec<T>,
        }

        let mut get = self.command("get");
        let output =
            get.args(arguments).arg("--output=json").output().await.context(CANNOT_START)?;
        ensure!(output.status.success(), complaint(&output.stderr, output.status));
        let list: List<T> =
            serde_json::from_slice(&output.stdout).context("kubectl's output is not a list")?;
        Ok(list.items)
    }
}

/// Why kubectl failed. It says so last, after any log records.
pub fn complaint(stderr: &[u8], status: std::process::ExitStatus) -> String {
    let stderr = String::from_utf8_lossy(stderr);
    let last = stderr.lines().map(str::trim).rfind(|line| !line.is_empty());
    last.map_or_else(|| format!("kubectl ended with {status}"), Into::into)
}

impl clap::Args for Kubectl {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(FLAGS.map(|(name, value, help)| {
            let flag = Arg::new(name)
                .long(name)
                .short((name == "server").then_some('s'))
                .value_name(value)
                .value_parser(value_parser!(OsString))
                .action(ArgAction::Append)
                .global(true)
                .help(help)
                .help_heading("As for kubectl");
            if value == SWITCH {
                flag.num_args(0..=1).require_equals(true).default_missing_value("true")
            } else {
                flag
            }
        }))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Kubectl {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut flags = Vec::new();
        for (name, ..) in FLAGS {
            for value in matches.get_many::<OsString>(name).into_iter().flatten() {
                let mut flag = OsString::from(format!("--{name}="));
                flag.push(value);
                flags.push(flag);
            }
        }
        Ok(Self { flags })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}
