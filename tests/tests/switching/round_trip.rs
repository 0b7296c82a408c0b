//! From each mode of kube-proxy to weir and back, under traffic.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::ensure;
use weir_abi::Counter;
use weir_tests::Protocol::{Tcp, Udp};
use weir_tests::{
    Cni, Family, Flow, Lab, Process, Proxy, Service, Signal, eventually, eventually_within, scaled,
    stdout_of, tools,
};

use crate::traffic::{Traffic, probes};
use crate::{assert_says, refusal_of};

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Nftables,
    Iptables,
    Legacy,
    Ipvs,
}

#[test]
fn from_nftables() {
    round_trip(Mode::Nftables, Cni::Routed);
}

#[test]
fn from_iptables() {
    round_trip(Mode::Iptables, Cni::Overlay);
}

#[test]
#[ignore = "left to `cargo xtask test --vm 6.1`, for time"]
fn from_legacy_iptables() {
    round_trip(Mode::Legacy, Cni::Routed);
}

#[test]
#[ignore = "needs IPVS: cargo xtask test --vm 6.1"]
fn from_ipvs() {
    round_trip(Mode::Ipvs, Cni::Routed);
}

fn round_trip(mode: Mode, cni: Cni) {
    let lab = Lab::builder().proxy(Proxy::Weir).cni(cni).api_server().build();
    // With no rule of the CNI's, only kube-proxy's keep conntrack and NAT running.
    lab.n1.nft("delete table inet cni");
    if !tools::linux_is_at_least(6, 6) {
        // Without tcx weir needs this qdisc, and a device sends nothing while it is being added.
        lab.n1.sh(r"ip -br link | sed 's/[@ ].*//' | xargs -I{} tc qdisc add dev {} clsact");
    }
    let node = Switching { lab: &lab, mode };
    node.iptables(|tool| {
        format!("{tool} -t nat -N OTHER; {tool} -t nat -A OTHER -c 7 420 -p icmp -j RETURN")
    });
    let service = || lab.service().balancer(lab.n1.vip());
    let web = service().backends(&[&lab.a1, &lab.a2, &lab.b1, &lab.b2]);
    let [dns, retired] = [(); 2].map(|()| service().backends(&[&lab.b1]));
    for service in [&web, &dns, &retired] {
        lab.apply(service);
    }

    let mut kube_proxy = node.start_kube_proxy();
    for service in [&retired, &dns, &web] {
        for probe in probes(&lab, service, &[Tcp]) {
            eventually(|| Ok(probe.clone().timeout(scaled(Duration::from_millis(250))).ask()?));
        }
    }
    let held = Traffic::held(&probes(&lab, &web, &[Tcp, Udp]));
    let queries: Vec<_> = probes(&lab, &dns, &[Udp]).iter().map(|probe| probe.hold().0).collect();
    let new = Traffic::new(&probes(&lab, &web, &[Tcp]));

    node.start_weir(&[]);
    node.sees_weir_take_new_flows(&new);
    held.goes_on();
    assert_says(&refusal_of(&mut node.migrate("--timeout=0")), "kube-proxy is still running");
    kube_proxy.stop(Signal::SIGTERM);
    lab.n1.wait_healthy();
    assert!(lab.n1.metrics().sum("weir_imported_flows_total", &[]) >= 12.0);

    // Nothing but weir is left to move these flows when their backend goes.
    lab.apply(&dns.backends(&[&lab.a1]));
    let is_the_nodes = |flow: &&Flow| {
        [&lab.client, &lab.c1]
            .iter()
            .all(|host| !host.addresses.both().contains(&flow.local().ip()))
    };
    let moves = |flow: &Flow| {
        eventually(|| {
            ensure!(flow.ask()?.by == "a1", "{} has not moved", flow.local());
            Ok(())
        });
    };
    queries.iter().filter(|flow| !is_the_nodes(flow)).for_each(moves);

    node.disables_stale_rules(&retired);
    // IPVS has a table of its own, where a connected socket of the node's keeps its backend.
    queries.iter().filter(|flow| mode != Mode::Ipvs && is_the_nodes(flow)).for_each(moves);
    held.finish();
    node.expire_udp_flows();
    node.removes_the_rest();
    new.goes_on();

    node.goes_back(&web, &new);
    new.finish();
}

struct Switching<'a> {
    lab: &'a Lab,
    mode: Mode,
}

impl Switching<'_> {
    fn backend(&self) -> &'static str {
        if self.mode == Mode::Legacy { "legacy" } else { "nft" }
    }

    /// Runs a script for each family's `iptables`.
    fn iptables(&self, script: impl Fn(&str) -> String) -> String {
        let tools = ["iptables", "ip6tables"].map(|tool| format!("{tool}-{}", self.backend()));
        tools.map(|tool| self.lab.n1.sh(&script(&tool))).concat()
    }

    /// Everything of netfilter's and IPVS's on the node, without counters.
    fn rules(&self) -> String {
        let tables = |tool: &str| format!("for t in nat filter mangle; do {tool} -t $t -S; done");
        self.iptables(tables)
            + &self.lab.n1.sh(match self.mode {
                Mode::Ipvs => "ipvsadm -Sn; ipset list -n; ip -br link",
                _ => "nft -s list ruleset 2>&1",
            })
    }

    fn start_kube_proxy(&self) -> Process {
        let (node, tools) = (&self.lab.n1, self.lab.folder().join("tools"));
        if fs::create_dir(&tools).is_ok() {
            let multi = node.sh(&format!("command -v xtables-{}-multi", self.backend()));
            for tool in ["iptables", "ip6tables"] {
                for suffix in ["", "-save", "-restore"] {
                    symlink(multi.trim(), tools.join(format!("{tool}{suffix}"))).unwrap();
                }
            }
        }
        let mut command = match self.mode {
            Mode::Nftables => node.proxy_command(Proxy::Nftables),
            _ => node.proxy_command(Proxy::Iptables),
        };
        command.args((self.mode == Mode::Ipvs).then_some("--proxy-mode=ipvs"));
        command.env("PATH", format!("{}:{}", tools.display(), env::var("PATH").unwrap()));
        Process::start(command, &self.lab.folder().join("kube-proxy.log"))
    }

    /// The health port may be kube-proxy's, so this asks the process itself.
    fn start_weir(&self, flags: &[&str]) {
        let node = &self.lab.n1;
        let probe = SocketAddr::from((Ipv4Addr::LOCALHOST, 10300));
        node.launch(&[flags, &[&format!("--readiness-bind-address={probe}")]].concat());
        eventually_within(Duration::from_mins(1), || {
            node.assert_running();
            ensure!(node.get(probe, "/readyz")?.status == 200, "weir is not ready");
            Ok(())
        });
    }

    fn migrate(&self, flag: &str) -> Command {
        self.lab.n1.weir(&["migrate", flag])
    }

    fn sees_weir_take_new_flows(&self, new: &Traffic) {
        let before = self.lab.n1.counter(Counter::FlowOpened);
        new.goes_on();
        assert!(self.lab.n1.counter(Counter::FlowOpened) >= before + 6);
    }

    fn disables_stale_rules(&self, retired: &Service) {
        let lab = self.lab;
        lab.delete(retired);
        lab.settle();
        let stale = Family::ALL.map(|family| lab.c1.tcp(retired.cluster_ip(family)));
        let (flow, _) = stale[0].hold();

        let rules = self.rules();
        assert_says(&stdout_of(&mut self.migrate("--dry-run")), ": delete ");
        assert_eq!(self.rules(), rules);

        assert_says(&stdout_of(&mut self.migrate("--timeout=0")), "The chains stay");
        for probe in &stale {
            probe.is_unserved();
        }
        flow.ask().unwrap();
    }

    /// Saves waiting two minutes. Deleting fails when it meets an entry that has just expired.
    fn expire_udp_flows(&self) {
        for family in ["ipv4", "ipv6"] {
            let flows = format!("-f {family} -p udp --reply-port-src 8080");
            let script = format!("conntrack -D {flows} >/dev/null || true; conntrack -L {flows}");
            eventually(|| {
                ensure!(self.lab.n1.sh(&script).is_empty(), "flows are left");
                Ok(())
            });
        }
    }

    fn removes_the_rest(&self) {
        let others = || self.iptables(|tool| format!("{tool} -t nat -S OTHER -v"));
        let before = others();
        assert_says(&before, "-c 7 420");
        assert_says(&stdout_of(&mut self.migrate("--timeout=2m")), "Removed what kube-proxy had");
        let rules = self.rules().replace("KUBE-FIREWALL", "");
        assert!(!rules.to_lowercase().contains("kube-") && !rules.contains("-A -t"), "{rules}");
        assert_eq!(others(), before);
        assert_says(&stdout_of(&mut self.migrate("--timeout=0")), "nothing of kube-proxy's");
    }

    fn goes_back(&self, web: &Service, new: &Traffic) {
        let node = &self.lab.n1;
        // The drain would wait two minutes for the UDP flows so far.
        node.stop(Signal::SIGTERM);
        self.start_weir(&["--conntrack-udp-timeout=1s", "--conntrack-udp-timeout-stream=1s"]);
        let held = Traffic::held(&probes(self.lab, web, &[Tcp]));

        let log = self.lab.folder().join("drain.log");
        let mut drain = Process::start(node.weir(&["cleanup", "--drain"]), &log);
        let metrics = SocketAddr::from((Ipv4Addr::LOCALHOST, 10249));
        eventually(|| {
            ensure!(node.get(metrics, "/healthz").is_err(), "the port is held");
            Ok(())
        });
        self.sees_weir_take_new_flows(new);
        let _kube_proxy = self.start_kube_proxy();
        eventually(|| {
            ensure!(drain.log().contains("open flow"), "{}", drain.log());
            Ok(())
        });
        new.goes_on();
        let opened = node.counter(Counter::FlowOpened);
        new.goes_on();
        assert_eq!(node.counter(Counter::FlowOpened), opened);
        assert_eq!(drain.status(), None);

        held.finish();
        assert!(drain.wait().success() && !drain.log().contains("cutting"), "{}", drain.log());
        node.wait_for_log("left to kube-proxy");
        new.goes_on();
        node.assert_running();
        assert!(!node.pins().exists());
    }
}
