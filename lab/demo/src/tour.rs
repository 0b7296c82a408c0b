//! What the demo says and does.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use weir_lab::addresses::BALANCER;
use weir_lab::{Node, Process, Signal, eventually, stdout_of};

use super::download;
use super::stage::Stage;

pub fn introduce(stage: &Stage) -> Result<()> {
    stage.chapter("A small cluster, made of network namespaces")?;
    stage.say(
        "
                                +-- n1 192.0.2.11 -- pods a1, a2, c1 (10.244.1.x)
    client -------- router -----+
    198.51.100.10               +-- n2 192.0.2.12 -- pods b1, b2, c2 (10.244.2.x)

It has no link to your network. Each node runs `weir run --manifests` on a copy of examples/,
and no kube-proxy. The router sends the balancer addresses 203.0.113.10, .20 and .50 to n1.",
    );
    Ok(())
}

pub fn lead(stage: &Stage) -> Result<()> {
    balancing(stage)?;
    local_policy(stage)?;
    moving(stage)?;
    ip_modes(stage)?;
    inspection(stage)?;
    tracing(stage)?;
    agent_down(stage)?;
    maps(stage)
}

fn balancing(stage: &Stage) -> Result<()> {
    stage.chapter("Balancing (web.yaml)")?;
    stage.say("Requests to one address are spread over three pods, on both nodes.");
    let command = "for i in $(seq 60); do curl -sS -m5 203.0.113.10; done | sort | uniq -c";
    stage.run(&stage.lab.client, command, &["a1", "a2", "b1"])?;
    stage.say("As with kube-proxy, the pods see one of n1's addresses, not the client's.");
    Ok(())
}

fn local_policy(stage: &Stage) -> Result<()> {
    stage.chapter("externalTrafficPolicy: Local (local.yaml)")?;
    stage.say("Now only n1's own pod answers, and it sees who is calling.");
    let command = "for i in $(seq 10); do curl -sS -m5 203.0.113.20; done | sort | uniq -c";
    stage.run(&stage.lab.client, command, &["10 a1 saw a request from 198.51.100.10"])?;
    stage.say("A balancer finds the nodes that have a pod by asking their health-check port.");
    stage.run(&stage.lab.client, "curl -sS -m5 192.0.2.11:32021", &["\"localEndpoints\": 1"])
}

fn moving(stage: &Stage) -> Result<()> {
    let lab = stage.lab;
    stage.chapter("The client's address on any node, and an address that moves (moving.yaml)")?;
    let brake = download::serve(&lab.b1, 8000, lab.folder().join("access.log"))?;
    let wait_for = |node: &Node, words: &str, expected: &str| {
        eventually(|| {
            let shown = stdout_of(&mut node.weir(&words.split(' ').collect::<Vec<_>>()));
            ensure!(shown.contains(expected), "`weir {words}` does not show {expected:?}");
            Ok(())
        });
    };
    lab.n1.wait_for_log("a node answers in the tunnel");
    stage.say("A download enters at n1, and goes through the tunnel to a pod on n2.");
    let command =
        "curl -sS -m60 -o /dev/null -w 'got all %{size_download} bytes\\n' 203.0.113.50/film";
    stage.prompt(&lab.client, &format!("{command} &"));
    let mut curl =
        Process::start(stage.command(&lab.client, command), &lab.folder().join("curl.log"));
    wait_for(&lab.n1, "flows moving", "to-tunnel");
    stage.run(&lab.n2, "weir flows moving", &["via 192.0.2.11"])?;
    stage.say(
        "The address moves to n2, as MetalLB or kube-vip would move it. The download goes on.",
    );
    stage.run(&lab.router, "ip route add 203.0.113.50 via 192.0.2.12", &[])?;
    wait_for(&lab.n2, "flows moving -o wide", "stack");
    drop(brake);
    curl.wait();
    stage.say("");
    stage.show_output(&curl.log());
    ensure!(curl.log().contains(&format!("all {} bytes", download::BYTES)), "the download broke");
    stage.say("\nAnd the pod has logged the real client.");
    stage.run(&lab.b1, "cat access.log", &["198.51.100.10"])
}

fn ip_modes(stage: &Stage) -> Result<()> {
    let lab = stage.lab;
    stage.chapter("ipMode: Proxy against VIP (cloud.yaml)")?;
    stage.say("203.0.113.200 is a real balancer. In Proxy mode weir leaves it alone, so pods go through it.");
    stage.run(&lab.c1, "curl -sS -m5 203.0.113.200", &["balancer saw"])?;
    stage.say(
        "Edit the mode to VIP, and weir takes the same request straight to the Service's pod.",
    );
    let file = lab.cluster.manifests().join("cloud.yaml");
    let original = fs::read_to_string(&file)?;
    let probe = lab.c1.tcp(SocketAddr::from((BALANCER.v4, 80)));
    stage.run(&lab.n1, "sed -i 's/ipMode: Proxy/ipMode: VIP/' manifests/cloud.yaml", &[])?;
    probe.reaches(&["b2"]);
    stage.run(&lab.c1, "curl -sS -m5 203.0.113.200", &["b2 saw"])?;
    fs::write(file, original)?;
    eventually(|| {
        ensure!(probe.ask()?.by == "balancer", "the edit has not been undone");
        Ok(())
    });
    Ok(())
}

fn inspection(stage: &Stage) -> Result<()> {
    let lab = stage.lab;
    stage.chapter("Seeing what is programmed, and why")?;
    stage.run(&lab.n1, "weir services", &["web", "203.0.113.10"])?;
    stage.say("One of these Services is broken (broken.yaml). `weir explain` names the cause.");
    stage.run(&lab.c1, "curl -sS -m5 10.96.0.40", &["Failed to connect"])?;
    stage.run(
        &lab.n1,
        "weir explain default/broken --manifests manifests --node n1",
        &["port names do not match"],
    )
}

fn tracing(stage: &Stage) -> Result<()> {
    let lab = stage.lab;
    stage.chapter("Watching the programs decide")?;
    stage.say("The client makes a request while `weir trace` listens.");
    let command = "weir trace default/web --count 4";
    stage.prompt(&lab.n1, command);
    let log = lab.folder().join("trace.log");
    let mut trace = Process::start(stage.command(&lab.n1, &format!("exec {command}")), &log);
    let probe = lab.client.tcp(SocketAddr::from(([203, 0, 113, 10], 80)));
    eventually(|| {
        if trace.log().contains("Tracing") {
            probe.ask()?;
        }
        trace.status().context("the trace has not ended")
    });
    stage.show_output(&trace.log());
    ensure!(trace.log().contains("198.51.100.10"), "the trace should have shown the client");
    Ok(())
}

fn agent_down(stage: &Stage) -> Result<()> {
    let lab = stage.lab;
    stage.chapter("The agent is not in the way of a packet")?;
    lab.n1.stop(Signal::SIGKILL);
    stage.say(
        "n1's agent has just been killed. Its programs and maps are pinned, so traffic flows on.",
    );
    stage.run(&lab.client, "curl -sS -m5 203.0.113.10", &["saw a request"])?;
    lab.n1.start(&[]);
    stage.say("A new agent has now adopted them.");
    Ok(())
}

fn maps(stage: &Stage) -> Result<()> {
    stage.chapter("The maps, as bpftool prints them")?;
    stage.say("Both nodes share this kernel, so the map goes by its pin; on a real node, `name weir_backends`.");
    let command = "bpftool map dump pinned $WEIR_PIN_DIR/maps-v2/weir_backends | head -n 16";
    // Any backend may come first, since the map is a hash.
    stage.run(&stage.lab.n1, command, &["\"octets\": ", "\"port\": "])
}

pub fn suggest(stage: &Stage) -> Result<()> {
    stage.chapter("Your turn")?;
    stage.say(&format!(
        "The network stays up until you press Ctrl-C. In another terminal:

    alias on='sudo {on}'
    on client curl 203.0.113.10     # from outside, to a balancer address
    on client curl 192.0.2.12:32010 # to a NodePort
    on c1 curl 10.96.0.10           # from a pod, to a ClusterIP
    on n1 weir status
    on n1 weir trace                # and make requests in a third terminal
    on n1 weir flows
    on n1 curl 127.0.0.1:10249/metrics
    on n1                           # a shell

weir follows your edits to the files in {manifests}.
Try to mend broken.yaml. The agents' logs are in the folder above.",
        on = stage.on.display(),
        manifests = stage.lab.cluster.manifests().display(),
    ));
    Ok(())
}
