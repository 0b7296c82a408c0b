//! weir as the process that a pod written for kube-proxy starts.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::{fs, io};

use anyhow::ensure;
use nix::sys::resource::{Resource, setrlimit};
use serde_json::Value;
use weir_tests::{Family, Lab, Proxy, eventually, stdout_of, tools};

use crate::{assert_says, refusal_of};

const HEAD: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

#[test]
fn it_runs_under_kube_proxys_name_until_its_file_changes() {
    let lab = Lab::builder().proxy(Proxy::Weir).build();
    let (node, file) = (&lab.n1, lab.folder().join("config.conf"));
    fs::write(
        &file,
        format!("{HEAD}mode: ipvs\nipvs: {{strictARP: true}}\nlogging: {{format: json}}"),
    )
    .unwrap();
    let socket = format!("unix:{}/probe.sock", lab.folder().display());
    let probe = || {
        let mut command = node.command(tools::weir());
        command.args(["probe", "ready", &socket]);
        command
    };
    assert_says(&refusal_of(&mut probe()), "no agent answers");

    let mut command = node.command(tools::weir());
    command
        .arg0("/usr/local/bin/kube-proxy")
        .args(node.proxy_command(Proxy::Weir).get_args().skip(1));
    command.args(["-v", "4", "--readiness-bind-address", &socket, "--config"]).arg(&file);
    node.launch_command(command);
    eventually(|| {
        ensure!(probe().output()?.status.success(), "not ready");
        Ok(())
    });
    node.wait_healthy();
    let metrics = SocketAddr::from((Ipv4Addr::LOCALHOST, 10249));
    assert_eq!(eventually(|| Ok(node.get(metrics, "/proxyMode")?)).body, "ipvs");
    let service = lab.deploy(lab.service().backends(&[&lab.a1]));
    let client = lab.c1.tcp(service.cluster_ip(Family::V6));
    client.ask().unwrap();
    node.wait_for_log(r#""level":"DEBUG","message":"new flow to "#);

    fs::write(&file, HEAD).unwrap();
    assert_eq!(node.wait().code(), Some(1));
    client.ask().unwrap();
    let log = node.log();
    assert_eq!(log.matches("ipvs.strictARP").count(), 1, "{log}");
    let records = log.lines().map(|line| serde_json::from_str::<Value>(line).expect(line));
    let errors: Vec<_> = records.filter(|record| record["level"] == "ERROR").collect();
    assert_says(errors[0]["message"].as_str().unwrap(), "config.conf has changed");
}

#[test]
fn health_check_ports_leave_descriptors_for_the_rest() {
    const SERVICES: u16 = 1500;
    let lab = Lab::builder().proxy(Proxy::Weir).build();
    let node = &lab.n1;
    let service = |_| lab.service().balancer(node.vip()).local().object();
    let mut services: Vec<_> = (0..SERVICES).map(service).collect();
    for (service, port) in services.iter_mut().zip(2000..) {
        service["spec"]["healthCheckNodePort"] = port.into();
    }
    lab.cluster.set("many", &services);

    let mut command = node.proxy_command(Proxy::Weir);
    // SAFETY: the closure makes one system call.
    unsafe {
        command.pre_exec(|| setrlimit(Resource::RLIMIT_NOFILE, 1024, 3000).map_err(io::Error::from))
    };
    node.launch_command(command);
    node.wait_healthy();
    node.wait_for_log("too few file descriptors");
    // A socket for each family, the health and metrics ports, and 800 descriptors kept back.
    let unbound = f64::from(2 * SERVICES + 2 - (3000 - 800));
    eventually(|| {
        let now = node.metrics().sum("weir_unbound_ports", &[]);
        ensure!((now - unbound).abs() < 0.5, "{now} ports are unbound");
        Ok(())
    });
    assert_eq!(lab.client.get(node.at(Family::V6, 2000), "/").unwrap().status, 503);
    lab.add_pod(node, "late");
    lab.settle();

    lab.cluster.set("many", &services[1000..]);
    eventually(|| Ok(lab.client.get(node.at(Family::V6, 2000 + SERVICES - 1), "/")?));
}

#[test]
fn init_mounts_the_file_system_and_sets_conntracks_timeouts() {
    let lab = Lab::builder().proxy(Proxy::Weir).build();
    let node = &lab.n1;
    // The size of conntrack's table belongs to the whole machine.
    let flags = ["--conntrack-max-per-core=0", "--conntrack-tcp-timeout-close-wait=77s"];
    for _again in 0..2 {
        stdout_of(node.weir(&["init", "--bpffs=/run/bpf"]).args(flags));
    }
    assert_eq!(node.sh("grep -c '^bpf /run/bpf bpf ' /proc/self/mounts"), "1\n");
    let timeouts =
        "cd /proc/sys/net/netfilter; cat *_tcp_timeout_close_wait *_tcp_timeout_established";
    assert_eq!(node.sh(timeouts), "77\n86400\n");
}
