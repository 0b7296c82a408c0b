//! Runs one weir command on many nodes, a few at a time.

use std::num::NonZeroUsize;
use std::process::{ExitStatus, Output};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use serde::{Serialize, Serializer};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Child;

use crate::cluster::{Agent, Cluster, Fleet};
use crate::exit::Exit;
use crate::kubectl::{CANNOT_START, Kubectl};
use crate::output::{Format, Page};
use crate::unanswered::{self, Failure, Reason, Unanswered};

const LONGEST_ANSWER: u64 = 128 << 20;
const LONGEST_ERRORS: u64 = 64 << 10;

#[derive(Clone, Copy, clap::Args)]
pub struct ParallelFlag {
    /// How many nodes to ask at once
    #[arg(long, value_name = "N", default_value = "16")]
    pub parallel: NonZeroUsize,
}

pub struct Question {
    /// What follows `weir`.
    pub arguments: Vec<String>,
    pub parallel: NonZeroUsize,
    /// For each node, from when it is asked.
    pub timeout: Duration,
}

/// Both lists are in the order of the nodes' names.
pub struct Answers<T> {
    pub answered: Vec<(Agent, T)>,
    pub unanswered: Vec<Unanswered>,
    pub warnings: Vec<String>,
}

impl Question {
    /// Asks the chosen nodes for JSON.
    pub async fn ask_all<T: DeserializeOwned>(
        &self,
        cluster: &Cluster,
        format: Format,
    ) -> anyhow::Result<Answers<Document<T>>> {
        let fleet = cluster.find(format).await?;
        Ok(self.ask(&cluster.kubectl, fleet, format, Document::read).await)
    }

    /// `read` makes an answer of what a node printed.
    pub async fn ask<T>(
        &self,
        kubectl: &Kubectl,
        fleet: Fleet,
        format: Format,
        read: impl Fn(&Output) -> Result<T, Failure>,
    ) -> Answers<T> {
        let Fleet { agents, absent, warnings } = fleet;
        let progress = format.progress("Asking the nodes", Some(agents.len()));
        let ask = async |agent| {
            let output = tokio::time::timeout(self.timeout, self.exec(kubectl, &agent)).await;
            let output = output.unwrap_or_else(|_| Err(Failure::timeout(self.timeout)));
            (agent, output.and_then(|output| read(&output)))
        };
        let mut outcomes = stream::iter(agents).map(ask).buffer_unordered(self.parallel.get());
        let mut answers = Answers { answered: Vec::new(), unanswered: absent, warnings };
        while let Some((agent, outcome)) = outcomes.next().await {
            progress.inc(1);
            match outcome {
                Ok(answer) => answers.answered.push((agent, answer)),
                Err(failure) => answers.unanswered.push(failure.on(&agent.node, Some(&agent.pod))),
            }
        }
        answers.answered.sort_by(|(a, _), (b, _)| a.node.cmp(&b.node));
        answers.unanswered.sort_by(|a, b| a.node.cmp(&b.node));
        answers
    }

    async fn exec(&self, kubectl: &Kubectl, agent: &Agent) -> Result<Output, Failure> {
        let mut exec = kubectl.command("exec");
        let mut child =
            exec.args(agent.address()).args(&self.arguments).spawn().map_err(unstarted)?;
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (stdout, stderr) =
            tokio::try_join!(read_up_to(stdout, LONGEST_ANSWER), read_errors(stderr))?;
        Ok(Output { status: wait(&mut child).await?, stdout, stderr })
    }
}

/// `--NAME=VALUE`, which no value can turn into another flag.
pub fn flag(name: &str, value: Option<impl std::fmt::Display>) -> Option<String> {
    value.map(|value| format!("--{name}={value}"))
}

pub fn unstarted(error: impl std::fmt::Display) -> Failure {
    Reason::ExecFailed.because(format!("{CANNOT_START}: {error}"))
}

pub async fn wait(kubectl: &mut Child) -> Result<ExitStatus, Failure> {
    let status = kubectl.wait().await;
    status.map_err(|error| Reason::ExecFailed.because(format!("cannot wait for kubectl: {error}")))
}

pub async fn read_errors(pipe: Option<impl AsyncRead + Unpin>) -> Result<Vec<u8>, Failure> {
    read_up_to(pipe, LONGEST_ERRORS).await
}

async fn read_up_to(pipe: Option<impl AsyncRead + Unpin>, limit: u64) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let mut pipe = pipe.expect("kubectl writes to a pipe").take(limit + 1);
    match pipe.read_to_end(&mut bytes).await {
        Ok(_) if pipe.limit() > 0 => Ok(bytes),
        Ok(_) => Err(Reason::BadAnswer.because(format!("it printed more than {limit} bytes"))),
        Err(error) => Err(Reason::ExecFailed.because(format!("cannot read from kubectl: {error}"))),
    }
}

pub fn succeeded(output: &Output) -> Result<(), Failure> {
    if output.status.success() {
        Ok(())
    } else {
        Err(Failure::of_exec(&output.stderr, output.status))
    }
}

/// A node's JSON: what the plugin understands of it, and the whole, which it passes on.
pub struct Document<T> {
    pub fields: T,
    whole: Value,
}

impl<T: DeserializeOwned> Document<T> {
    fn read(output: &Output) -> Result<Self, Failure> {
        // A command that finds an error fails, and has answered nevertheless.
        Self::parse(&output.stdout).or_else(|error| {
            succeeded(output)?;
            Err(Reason::BadAnswer.because(format!("its answer cannot be read: {error}")))
        })
    }

    fn parse(json: &[u8]) -> serde_json::Result<Self> {
        let whole = serde_json::from_slice(json)?;
        Ok(Self { fields: T::deserialize(&whole)?, whole })
    }
}

impl<T> Serialize for Document<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.whole.serialize(serializer)
    }
}

impl<T> Answers<T> {
    pub fn exit(&self, has_error: bool) -> Exit {
        Exit::of(self.answered.len(), self.unanswered.len(), has_error)
    }

    pub fn render_unanswered(&self, page: &mut Page) {
        unanswered::render(&self.unanswered, &self.warnings, page);
    }
}

impl<T: Serialize> Serialize for Answers<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Entry<'a, T> {
            node: &'a str,
            pod: &'a str,
            image: &'a str,
            answer: &'a T,
        }
        #[derive(Serialize)]
        struct Fields<'a, T> {
            nodes: Vec<Entry<'a, T>>,
            unanswered: &'a [Unanswered],
            warnings: &'a [String],
        }

        let nodes = (self.answered.iter())
            .map(|(Agent { node, pod, image, .. }, answer)| Entry { node, pod, image, answer })
            .collect();
        Fields { nodes, unanswered: &self.unanswered, warnings: &self.warnings }
            .serialize(serializer)
    }
}

#[cfg(test)]
impl<T: DeserializeOwned> Answers<Document<T>> {
    /// From the nodes `n1`, `n2` and so on.
    pub fn given(documents: &[Value]) -> Self {
        let answered = (1..).zip(documents).map(|(number, json)| {
            let (node, pod) = (format!("n{number}"), format!("weir-{number}"));
            let agent =
                Agent { node, pod, namespace: "kube-system".into(), image: "weir:1".into() };
            (agent, Document::parse(json.to_string().as_bytes()).unwrap())
        });
        Self { answered: answered.collect(), unanswered: Vec::new(), warnings: Vec::new() }
    }
}
