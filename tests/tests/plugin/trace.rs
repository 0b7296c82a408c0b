use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use nix::sys::signal::killpg;
use nix::unistd::Pid;
use serde_json::Value;
use weir_tests::{Family, Node, Process, Service, Signal, eventually_within};

use crate::support::{PATIENCE, Stage, running};

struct Scene {
    web: Service,
    stage: Stage,
}

impl Scene {
    fn new() -> Self {
        let stage = Stage::new();
        Self { web: stage.deploy(stage.shop("web").backends(&[&stage.a1, &stage.b1])), stage }
    }

    fn start(&self, words: &str) -> Process {
        let log = self.stage.folder().join("trace.log");
        fs::write(&log, "").unwrap();
        Process::start(self.stage.command(&format!("trace {words}")), &log)
    }

    /// Opens flows on both nodes until `check` succeeds.
    #[track_caller]
    fn with_traffic<T>(&self, mut check: impl FnMut() -> anyhow::Result<T>) -> T {
        eventually_within(PATIENCE, || {
            for client in [&self.stage.c1, &self.stage.c2] {
                client.tcp(self.web.cluster_ip(Family::V4)).ask()?;
            }
            check()
        })
    }

    /// Starts a trace, and waits until both nodes have shown a flow.
    #[track_caller]
    fn start_on_both(&self, words: &str) -> Process {
        let trace = self.start(words);
        self.with_traffic(|| {
            let log = trace.log();
            for node in ["n1", "n2"] {
                let is_flow = |line: &str| line.contains(node) && line.contains("shop/web");
                ensure!(log.lines().any(is_flow), "nothing from {node} in {log}");
            }
            Ok(())
        });
        trace
    }

    /// Whether a node would take another trace.
    fn is_free(node: &Node) -> bool {
        node.weir(&["trace", "--duration=1ms"]).output().unwrap().status.success()
    }

    #[track_caller]
    fn assert_free(&self) {
        assert_eq!(self.stage.nodes().map(Self::is_free), [true, true]);
    }
}

#[track_caller]
fn exit_code(trace: &mut Process) -> Option<i32> {
    eventually_within(PATIENCE, || trace.status().with_context(|| trace.log())).code()
}

/// Every line, of both standard output and standard error.
#[track_caller]
fn records(trace: &Process) -> Vec<Value> {
    let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
    trace.log().lines().map(parse).collect()
}

#[test]
fn merges_the_nodes_events_and_names_those_that_are_missing() {
    let mut scene = Scene::new();
    let stage = &scene.stage;
    stage.add_node("down", Some(&running()));

    let filter = "web -n shop --protocol tcp --port 80 --address 10.244.0.0/16";
    let mut trace = scene.start_on_both(&format!("{filter} -o json"));
    trace.signal(Signal::SIGTERM);
    assert_eq!(exit_code(&mut trace), Some(3));
    let events = records(&trace);
    assert_eq!([&events[0]["type"], &events[0]["node"]], ["unanswered", "down"]);
    for event in events.iter().filter(|event| event["type"] == "packet") {
        let client = if event["node"] == "n1" { &stage.c1 } else { &stage.c2 };
        let source = event["packet"]["source"].as_str().unwrap();
        assert!(source.starts_with(&format!("{}:", client.address(Family::V4))), "{event}");
        assert_eq!(event["tcpFlags"], "SYN");
    }

    let mut counted = scene.start("shop/web --node n1,n2 --count 3 -o json");
    assert!(scene.with_traffic(|| counted.status().context("it runs on")).success());
    assert_eq!(records(&counted).iter().filter(|event| event["type"] == "packet").count(), 3);
    scene.assert_free();

    let slip = stage.run("trace shop/wbe --node n1");
    assert!(slip.code == 2 && slip.stderr.contains("n1: no Service shop/wbe; did you"), "{slip}");
    let bad = stage.run("trace --address nonsense --node n1");
    assert!(bad.code == 2 && bad.stderr.contains("n1: invalid value 'nonsense'"), "{bad}");
    assert!(stage.refusal("trace --max-nodes 2").contains("3 nodes are too many"));

    stage.add_node("silent", Some(&running()));
    let _never_accepts = stage.listen_for("silent");
    let silent = stage.run("trace --node silent --timeout 500ms");
    assert!(silent.code == 2 && silent.stderr.contains("silent: no answer in 500ms"), "{silent}");

    scene.stage.set_runtime("n2", |_| Command::new("true"));
    let cut = scene.stage.run("trace --node n2");
    assert!(cut.code == 2 && cut.stderr.contains("n2: its trace ended early"), "{cut}");
}

#[test]
fn leaves_no_trace_running() {
    let scene = Scene::new();
    let stage = &scene.stage;

    // A terminal sends Ctrl-C to the whole process group.
    let mut trace = scene.start_on_both("-o wide");
    let second = stage.run("trace --node n1");
    assert!(second.code == 2 && second.stderr.contains("n1: another `weir trace`"), "{second}");
    killpg(Pid::from_raw(trace.id().cast_signed()), Signal::SIGINT).unwrap();
    assert_eq!(exit_code(&mut trace), Some(0), "{}", trace.log());
    scene.assert_free();
    let log = trace.log();
    let head = log.lines().find(|line| line.starts_with("TIME")).unwrap().split_whitespace();
    assert_eq!(head.take(3).collect::<Vec<_>>(), ["TIME", "NODE", "HOOK"], "{log}");

    // As with `| head -1`.
    let mut trace = stage.command("trace shop/web");
    let mut trace = trace.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let stdout = BufReader::new(trace.stdout.take().unwrap());
    let reader = std::thread::spawn(|| stdout.lines().next());
    assert!(scene.with_traffic(|| trace.try_wait()?.context("it runs on")).success());
    assert!(trace.wait().unwrap().success());
    assert!(matches!(reader.join().unwrap(), Some(Ok(_))));
    scene.assert_free();

    // A plugin that is killed can tell nobody, so the nodes go by the duration.
    let mut trace = scene.start("--node n1 --duration 3s");
    eventually_within(PATIENCE, || {
        let status = stage.n1.weir(&["status", "--sample=1ms", "-o", "json"]).output()?;
        let is_tracing = serde_json::from_slice::<Value>(&status.stdout)?["tracing"] == true;
        if trace.status().is_some() {
            trace = scene.start("--node n1 --duration 3s");
        }
        ensure!(is_tracing, "the trace has not started");
        Ok(())
    });
    trace.stop(Signal::SIGKILL);
    eventually_within(PATIENCE, || Scene::is_free(&stage.n1).then_some(()).context("it runs on"));
}
