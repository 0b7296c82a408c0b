//! The switching commands on a node where they must hold back.

use anyhow::ensure;
use weir_tests::{Family, Lab, Process, Proxy, eventually, stdout_of};

use crate::{assert_says, refusal_of};

#[test]
fn the_only_proxy_is_not_removed_by_accident() {
    let lab = Lab::builder().proxy(Proxy::Weir).build();
    let node = &lab.n1;
    assert_says(&refusal_of(&mut node.weir(&["migrate"])), "weir has pinned nothing");
    assert_says(&stdout_of(&mut node.weir(&["cleanup", "--drain"])), "Removed 0 hooks");

    node.start(&[]);
    let service = lab.deploy(lab.service().backends(&[&lab.a1]));
    let probe = lab.c1.tcp(service.cluster_ip(Family::V4));
    let drain = |flag| node.weir(&["cleanup", "--drain", flag]);
    assert_says(&refusal_of(&mut drain("--timeout=0")), "so weir serves on");
    probe.ask().unwrap();

    let interrupted = Process::start(drain("--timeout=1h"), &lab.folder().join("drain.log"));
    eventually(|| {
        ensure!(interrupted.log().contains("Waiting for kube-proxy"));
        Ok(())
    });
    drop(interrupted);
    assert_says(&refusal_of(&mut node.weir(&["migrate"])), "giving this node back");
    probe.ask().unwrap();
    stdout_of(&mut node.weir(&["cleanup", "--cancel-drain"]));
    node.wait_healthy();

    let _open = probe.hold();
    assert_says(&stdout_of(drain("--timeout=0").arg("--force")), "cutting");
    assert!(!node.pins().exists());
}

#[test]
fn an_agent_whose_programs_were_released_is_not_ready() {
    let lab = Lab::builder().proxy(Proxy::Weir).build();
    let node = &lab.n1;
    node.start(&["--readiness-bind-address=127.0.0.1:10300"]);
    let ask = |path| node.get("127.0.0.1:10300".parse().unwrap(), path).unwrap();
    node.wait_for_log("serving");
    assert_eq!(ask("/readyz").status, 200);

    stdout_of(&mut node.weir(&["cleanup", "--drain", "--timeout=0", "--force"]));
    let answer = ask("/readyz");
    assert_eq!(answer.status, 503);
    assert_says(&answer.body, "released its programs");
    // A restart would take the node again.
    assert_eq!(ask("/livez").status, 200);
}

#[test]
fn chains_that_others_rely_on_stay() {
    let lab = Lab::builder().proxy(Proxy::Weir).build();
    let node = &lab.n1;
    node.start(&[]);
    for tool in ["iptables-nft", "iptables-legacy", "ip6tables-nft", "ip6tables-legacy"] {
        node.sh(&format!(
            "{tool}-restore <<END
*filter
:INPUT ACCEPT
:FORWARD DROP
:KUBE-FORWARD -
:KUBE-NODEPORTS -
:KUBE-KUBELET-CANARY -
-A INPUT -j KUBE-NODEPORTS
-A INPUT -p tcp
-A FORWARD -j KUBE-FORWARD
-A KUBE-FORWARD -j ACCEPT
COMMIT
*nat
:KUBE-SERVICES -
:KUBE-MARK-MASQ -
:KUBE-POSTROUTING -
:KUBE-SVC-TCOU7JCQXEZGVUNU -
:PORT-MAP -
-A PREROUTING -j KUBE-SERVICES
-A PREROUTING -g PORT-MAP
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-SERVICES -j KUBE-SVC-TCOU7JCQXEZGVUNU
-A KUBE-SVC-TCOU7JCQXEZGVUNU -j KUBE-MARK-MASQ
-A PORT-MAP -j KUBE-MARK-MASQ
COMMIT
END"
        ));
        let rules = || node.sh(&format!("{tool} -S; {tool} -t nat -S"));
        let gone =
            |line: &&str| ["NODEPORTS", "SERVICES", "SVC"].iter().any(|it| line.contains(it));
        let before = rules();
        let report = stdout_of(&mut node.weir(&["migrate"]));
        assert_says(&report, &format!("{tool} nat: keep KUBE-MARK-MASQ, since PORT-MAP jumps"));
        assert_says(&report, &format!("{tool} filter: keep KUBE-FORWARD, since FORWARD may drop"));
        let kept: Vec<_> = before.lines().filter(|line| !gone(line)).collect();
        assert_eq!(rules().lines().collect::<Vec<_>>(), kept, "{tool}");
    }
}

#[test]
#[ignore = "needs IPVS: cargo xtask test --vm 6.1"]
fn ipvs_drains_by_weight_and_keeps_other_owners_servers() {
    let lab = Lab::builder().proxy(Proxy::Weir).build();
    let node = &lab.n1;
    node.start(&[]);
    let targets = Family::ALL.map(|family| lab.service().cluster_ip(family));
    node.sh("ip link add kube-ipvs0 type dummy; ipvsadm -A -t 192.0.2.200:6443 -s rr");
    node.sh(
        "ipset create KUBE-6-LOAD-BALANCER-SOURCE-CID hash:ip; ipset create KUBE-DST-1 hash:ip",
    );
    node.sysctls(&[("ipv4/vs/conntrack", "1")]);
    for (target, family) in targets.iter().zip(Family::ALL) {
        let (address, backend) = (target.ip(), lab.a1.at(family, 8080));
        node.sh(&format!(
            "ip addr add {address} dev kube-ipvs0
             ipvsadm -A -t {target} -s rr; ipvsadm -a -t {target} -r {backend} -m"
        ));
    }
    let probes = targets.map(|target| lab.c1.tcp(target));
    for probe in &probes {
        probe.reaches(&["a1"]);
    }
    let flows = probes.each_ref().map(|probe| probe.hold().0);

    assert_says(&stdout_of(&mut node.weir(&["migrate", "--timeout=0"])), "The chains stay");
    assert_eq!(node.sh("ipvsadm -Sn").matches("-m -w 0").count(), 2);
    for (probe, flow) in probes.iter().zip(&flows) {
        probe.is_unserved();
        flow.ask().unwrap();
    }

    stdout_of(&mut node.weir(&["migrate", "--timeout=0", "--force"]));
    let left = node.sh("ipvsadm -Sn; ipset list -n; ip -br link show type dummy");
    assert_eq!(left, "-A -t 192.0.2.200:6443 -s rr\nKUBE-DST-1\n");
}
