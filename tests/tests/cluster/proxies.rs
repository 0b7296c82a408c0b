//! The API server behind a real HTTP proxy.

use std::fs;

use anyhow::ensure;
use serde_json::Value;
use weir_tests::addresses::{ROUTER, SWITCH};
use weir_tests::{Family, Lab, Process, Proxy, Signal, eventually, tools};

const BYPASSED: &str = "trying directly";

/// One test, since an API server takes long to start.
#[test]
fn the_api_server_is_reached_through_a_proxy_or_past_a_broken_one() {
    let lab = Lab::builder().api_server().build();
    let (proxy, api) = (ROUTER.at(Family::V4, 3128), SWITCH.at(Family::V4, 6443));
    let settings = lab.folder().join("tinyproxy.conf");
    fs::write(&settings, "Port 3128\nBasicAuth weir secret\n").unwrap();
    let mut tinyproxy = lab.router.command(tools::installed("tinyproxy"));
    tinyproxy.args(["-d", "-c"]).arg(settings);
    let _tinyproxy = Process::start(tinyproxy, &lab.folder().join("tinyproxy.log"));
    eventually(|| Ok(lab.n1.tcp(proxy).connect()?));

    let good = format!("http://weir:secret@{proxy}");
    let (refusing, absent) = (format!("weir:secret2@{proxy}"), format!("{}:1", ROUTER.v4));
    for (proxy_url, https_proxy, no_proxy, peer, warning) in [
        (&*good, &*absent, "*", proxy, None),
        ("", &good, "example.org,", proxy, None),
        ("", &good, "192.0.2.0/24,", api, None),
        ("", &refusing, "", api, Some(BYPASSED)),
        ("", &absent, "", api, Some(BYPASSED)),
        ("", "not a proxy", "", api, Some("ignoring HTTPS_PROXY")),
    ] {
        set_proxy_url(&lab, proxy_url);
        let earlier = lab.n1.log().len();
        let mut agent = lab.n1.proxy_command(Proxy::Weir);
        agent.env("HTTPS_PROXY", https_proxy).env("NO_PROXY", no_proxy).env_remove("no_proxy");
        lab.n1.launch_command(agent);
        lab.settle();
        // Each watch goes to that peer, and would notice if it vanished.
        eventually(|| {
            let open = lab.n1.sh("ss -Htno state established '( dport = 3128 or dport = 6443 )'");
            let is_right =
                |line: &str| line.contains(&peer.to_string()) && line.contains("keepalive");
            ensure!(
                open.lines().count() >= 3 && open.lines().all(is_right),
                "{https_proxy}: {open}"
            );
            Ok(())
        });
        lab.n1.stop(Signal::SIGTERM);
        let log = &lab.n1.log()[earlier..];
        assert!(warning.map_or(!log.contains("PROXY"), |text| log.contains(text)), "{log}");
        assert!(!log.contains("secret") && !log.contains("ERROR"), "{log}");
    }

    // A proxy that the kubeconfig asks for is never bypassed.
    set_proxy_url(&lab, &absent);
    let kubeconfig = lab.cluster.api().kubeconfig("kube-proxy");
    let output = lab.n1.weir(&["verify"]).arg("--kubeconfig").arg(kubeconfig).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && complaint.contains("Connection refused"), "{complaint}");
}

fn set_proxy_url(lab: &Lab, url: &str) {
    let path = lab.cluster.api().kubeconfig("kube-proxy");
    let mut kubeconfig: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    kubeconfig["clusters"][0]["cluster"]["proxy-url"] = url.into();
    fs::write(path, kubeconfig.to_string()).unwrap();
}
