//! Runs each page's commands in their order, as a reader would.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use weir_tests::{Family, eventually};

use crate::kinds::{Check, check_for};
use crate::page::{Page, spans};
use crate::stage::{Installation, Stage};

#[test]
fn the_manuals_commands_work() {
    let stage = Stage::new();
    let _held = stage.lab.c1.tcp(stage.web.cluster_ip(Family::V4)).hold();
    let pages: Vec<_> = Page::all().into_iter().filter(|page| !page.has_its_own_test()).collect();
    assert!(pages.iter().flat_map(|page| &page.blocks).flatten().count() > 50);

    for page in &pages {
        let mut reader = Reader { stage: &stage, functions: String::new() };
        for block in &page.blocks {
            if let Some(installation) = presumed_by(block) {
                stage.install(installation);
            }
            for statement in block {
                reader.must_run(page, statement);
            }
        }
        for command in in_tables_of_symptoms(page) {
            reader.must_run(page, command);
        }
    }
    those_in_sentences_parse(&stage, &pages);
    faults_are_noticed(&stage);
}

/// What a block expects the cluster to have, if it speaks to the cluster.
fn presumed_by(block: &[String]) -> Option<Installation> {
    let has = |words: &str| block.iter().any(|statement| statement.contains(words));
    if has("helm install") || has("apply -k") || has("create secret") {
        Some(Installation::Absent)
    } else if has("delete -k") {
        Some(Installation::Manifests)
    } else {
        (has("helm ") || has("kubectl ")).then_some(Installation::Chart)
    }
}

fn in_tables_of_symptoms(page: &Page) -> BTreeSet<&str> {
    if page.path != Path::new("docs/troubleshooting.md") {
        return BTreeSet::new();
    }
    let rows = page.prose.lines().filter(|line| line.starts_with('|'));
    let commands: BTreeSet<_> = rows.flat_map(spans).filter(|it| it.starts_with("weir ")).collect();
    assert!(commands.len() > 10, "{commands:?}");
    commands
}

/// A command in a sentence is often incomplete, or would end the node, so it does not run.
fn those_in_sentences_parse(stage: &Stage, pages: &[Page]) {
    let mentions: BTreeSet<_> = pages.iter().flat_map(|page| spans(&page.prose)).collect();
    for mention in mentions.into_iter().map(|it| it.replace('\n', " ")) {
        let outcome = match check_for(&mention) {
            Some(Check::InPod) if mention != "weir" => parses(stage, "weir", &mention),
            Some(Check::Parses(program)) => parses(stage, program, &mention),
            _ => continue,
        };
        outcome.unwrap_or_else(|error| panic!("{mention}: {error:#}"));
    }
}

fn faults_are_noticed(stage: &Stage) {
    let mut reader = Reader { stage, functions: String::new() };
    for (statement, complaint) in [
        ("curl localhost", "no known kind"),
        ("kubectl get nodes | jq", "jq: command not found"),
        ("kubectl get nodes --selector=$(jq)", "jq: command not found"),
        ("kubectl -n kube-system exec none -- weir status", "not found"),
        ("kubectl -n kube-system exec --none POD -- weir status", "unknown flag"),
        ("helm template weir deploy/none", "deploy"),
        ("kubeadm init --none", "unknown flag"),
        ("cargo xtask dist --none", "unexpected argument"),
        ("cargo xtask soak --minutes many", "invalid value"),
        ("skopeo copy oci-archive:dist/weir-0.0.0.oci.tar", "does not name"),
    ] {
        let error = format!("{:#}", reader.run(statement).expect_err(statement));
        assert!(error.contains(complaint), "{statement}: {error}");
    }
}

/// One page's reader, whose shell keeps the functions that the page defines.
struct Reader<'a> {
    stage: &'a Stage,
    functions: String,
}

impl Reader<'_> {
    fn must_run(&mut self, page: &Page, statement: &str) {
        // The harness shows this if a wait runs out.
        println!("{}: {statement}", page.path.display());
        if let Err(error) = self.run(statement) {
            panic!("{}: {statement}: {error:#}", page.path.display());
        }
    }

    fn run(&mut self, statement: &str) -> Result<()> {
        let stage = self.stage;
        let command = stage.fill_in(statement);
        if command.lines().next().is_some_and(|line| line.ends_with("() {")) {
            self.functions.extend([&command, "\n"]);
            return stage.in_cluster(&self.functions).map(drop);
        }
        match check_for(&command).context("it is of no known kind; see kinds.rs")? {
            Check::InPod => in_pod(stage, &command),
            Check::OnNode => says_enough(&command, &stage.on_node(&command)?)?,
            Check::InCluster(flags) => {
                let output = stage.in_cluster(&format!("{}{command} {flags}", self.functions))?;
                says_enough(&command, &output)?;
            }
            Check::Exec => {
                let (outer, inner) = command.split_once(" -- ").context("it lacks `--`")?;
                parses(stage, "kubectl", outer)?;
                let (kubectl, rest) = outer.split_once(" exec ").context("it has no target")?;
                let target = rest.rsplit(' ').next().unwrap_or(rest);
                let kind = if target.contains('/') { "" } else { "pod/" };
                stage.in_cluster(&format!("{kubectl} get {kind}{target}"))?;
                ensure!(check_for(inner) == Some(Check::InPod), "the image holds only weir");
                in_pod(stage, inner);
            }
            Check::Parses(program) => parses(stage, program, &command)?,
            Check::NamesTheImage => {
                let version = env!("CARGO_PKG_VERSION");
                let archive = format!("dist/weir-{version}.oci.tar");
                ensure!(command.contains(&archive), "it does not name {archive}");
                let mut tags = command.split("/weir:").skip(1);
                ensure!(tags.all(|tag| tag.starts_with(version)), "its tag is not {version}");
            }
            Check::Syntax => drop(stage.in_cluster(&format!("set -n\n{command}"))?),
        }
        Ok(())
    }
}

/// Tries until it works, since the agent may lag behind the last command's change to the cluster.
fn in_pod(stage: &Stage, command: &str) {
    let mut words: Vec<_> = command.split(' ').collect();
    // Nobody is here to press Ctrl-C, or to wait.
    if command.starts_with("weir trace") {
        match words.iter().position(|&word| word == "--duration") {
            Some(flag) => words[flag + 1] = "10ms",
            None => words.insert(2, "--duration=10ms"),
        }
    }
    eventually(|| says_enough(command, &stage.in_pod(&words.join(" "))?));
}

fn parses(stage: &Stage, program: &str, command: &str) -> Result<()> {
    let arguments = command.trim_start_matches("cargo ").split_once(' ').unwrap_or_default().1;
    stage.in_cluster(&format!("{program} {arguments} --help")).map(drop)
}

/// Some commands succeed though they have found nothing.
fn says_enough(command: &str, output: &str) -> Result<()> {
    let expected = match command.split_whitespace().collect::<Vec<_>>()[..] {
        ["weir", "services" | "explain", ..] => "shop/web",
        ["weir", "report", ..] => "verify.txt: exit status: 0",
        ["bpftool", "map", "dump", ..] => "\"octets\"",
        ["bpftool", "cgroup", ..] => "weir_connect4",
        ["kubectl", "-n", _, "get", "pods", ..] => "weir-n1",
        ["task", ..] => "created",
        // With no event, its JSON is empty.
        ["weir" | "bpftool", ..] if !command.starts_with("weir trace") => "\n",
        _ => "",
    };
    ensure!(output.contains(expected), "it does not say {expected:?}: {output}");
    Ok(())
}
