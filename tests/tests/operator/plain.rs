//! The judge of a plain node, against real rules, with a running agent.

use anyhow::ensure;
use serde_json::{Value, json};
use weir_tests::{Cni, Lab, Node, Proxy, Signal, eventually};

use crate::support::{finds, run};

const PLAIN: [&str; 2] = ["plain"; 2];
const NETFILTER: [&str; 2] = ["netfilter"; 2];
const NETFILTER_4: [&str; 2] = ["netfilter", "plain"];
const ROUTING_4: [&str; 2] = ["routing", "plain"];
const ROUTING_6: [&str; 2] = ["plain", "routing"];

/// Waits for the grades that the programs go by, and for a reason with these words, or for none.
#[track_caller]
fn graded(node: &Node, grades: [&str; 2], words: &str) -> Value {
    eventually(|| {
        let status = run(node, "status -o json --sample=0").json();
        let stack = &status["stack"];
        let explained = match words {
            "" => stack["reasons"] == json!([]),
            _ => stack["reasons"].to_string().contains(words),
        };
        ensure!(
            stack["ipv4"] == grades[0] && stack["ipv6"] == grades[1] && explained,
            "{words}: {stack}"
        );
        Ok(status)
    })
}

#[track_caller]
fn while_set(node: &Node, [set, unset]: [&str; 2], grades: [&str; 2], words: &str) {
    node.sh(set);
    graded(node, grades, words);
    node.sh(unset);
    graded(node, PLAIN, "");
}

#[test]
fn each_nftables_effect_is_found() {
    let lab = Lab::builder().start_n1();
    let mangle = "filter hook prerouting priority -150";
    for (hook, rule, words) in [
        (mangle, "meta mark set 1", "sets a mark"),
        (mangle, "ct mark set 1", "sets a mark"),
        (mangle, "ct zone set 1", "changes the conntrack entry"),
        (mangle, "ip dscp set cs1", "rewrites"),
        (mangle, "meta priority set 0x10001", "rewrites"),
        (mangle, "tcp option maxseg size set 1200", "MSS"),
        (mangle, "tcp dport 1 tproxy to :2", "tproxy"),
        (mangle, "tcp dport 1 notrack", "turns conntrack off"),
        ("filter hook forward priority 0", "tcp dport 1 synproxy", "uses synproxy"),
        ("nat hook prerouting priority -100", "tcp dport 1 redirect to :2", "DNAT"),
        ("nat hook postrouting priority 100", "tcp dport 1 snat ip to 192.0.2.9", "SNAT"),
    ] {
        let set = format!("nft 'table inet t {{ chain c {{ type {hook}; {rule}; }}; }}'");
        while_set(&lab.n1, [&set, "nft delete table inet t"], NETFILTER, words);
    }
    let copy = "nft 'table netdev t { chain c { type filter hook ingress device eth0 priority 0;
        tcp dport 1 dup to lo; }; }'";
    while_set(
        &lab.n1,
        [copy, "nft delete table netdev t"],
        NETFILTER,
        "netdev t c (handle 2) sends",
    );
}

#[test]
fn a_rule_counts_while_a_forwarded_packet_can_reach_it() {
    let lab = Lab::builder().start_n1();
    lab.n1.nft(
        "table ip t {
            map ports { type inet_service : verdict; }
            chain marks { meta mark set 1; }
            chain out { type route hook output priority 0; jump marks; }
            chain pre { type filter hook prerouting priority 0; tcp dport vmap @ports; }
        }",
    );
    let element = ["nft 'add element ip t ports { 1 : goto marks }'", "nft flush map ip t ports"];
    while_set(&lab.n1, element, NETFILTER_4, "ip t marks (handle");
    let jump = ["nft add rule ip t pre jump marks", "nft 'add table ip t { flags dormant; }'"];
    while_set(&lab.n1, jump, NETFILTER_4, "ip t marks (handle");
}

#[test]
fn iptables_targets_are_found_in_both_backends() {
    let lab = Lab::builder().start_n1();
    for (command, table, rule, grades, words) in [
        (
            "iptables-nft",
            "mangle",
            "FORWARD -p tcp --syn -j TCPMSS --set-mss 1200",
            NETFILTER_4,
            "MSS",
        ),
        ("iptables-nft", "filter", "FORWARD -p tcp --dport 1 -j NFQUEUE", NETFILTER_4, "queues"),
        ("iptables-nft", "raw", "PREROUTING -p tcp --dport 1 -j CT --notrack", NETFILTER_4, "off"),
        ("iptables-legacy", "filter", "FORWARD -p tcp --dport 1 -j QUEUE", NETFILTER_4, "queues"),
        (
            "iptables-legacy",
            "raw",
            "PREROUTING -p tcp --dport 21 -j CT --helper ftp",
            NETFILTER_4,
            "helper",
        ),
        (
            "ip6tables-legacy",
            "mangle",
            "POSTROUTING -j MARK --set-mark 1",
            ["plain", "netfilter"],
            "ip6tables-legacy mangle POSTROUTING (rule 1) sets a mark",
        ),
    ] {
        let [add, delete] =
            ["-A", "-D"].map(|verb| format!("{command} -w -t {table} {verb} {rule}"));
        while_set(&lab.n1, [&add, &delete], grades, words);
    }
}

#[test]
fn routing_that_one_lookup_cannot_repeat_is_found() {
    let lab = Lab::builder().start_n1();
    let ipsec = "src 198.18.0.0/24 dst 198.19.0.0/24 dir out";
    for (command, object, grades, words) in [
        ("ip rule", "pref 9 fwmark 1 table 9", ROUTING_4, "`ip rule` 9 selects by firewall mark"),
        ("ip rule", "from 198.18.0.0/24 table 9", ROUTING_4, "source address"),
        ("ip rule", "tos 0x10 table 9", ROUTING_4, "type of service"),
        ("ip -6 rule", "uidrange 7-8 table 9", ROUTING_6, "user"),
        ("ip -6 rule", "ipproto udp dport 9 table 9", ROUTING_6, "port"),
        ("ip xfrm policy", ipsec, ROUTING_4, ipsec),
        (
            "ip xfrm policy",
            "src fd18::/64 dst fd19::/64 dir fwd",
            ROUTING_6,
            "dst fd19::/64 dir fwd",
        ),
        (
            "ip route",
            "198.19.0.0/24 encap ip id 1 dst 192.0.2.9 dev eth0",
            ROUTING_4,
            "the route to 198.19.0.0/24 in table 254 encapsulates, on eth0",
        ),
        (
            "ip route",
            "198.19.0.0/24 nexthop dev lo nexthop encap ip id 1 dst 192.0.2.9 dev eth0",
            ROUTING_4,
            "encapsulates, on eth0",
        ),
    ] {
        let [add, delete] = ["add", "delete"].map(|verb| format!("{command} {verb} {object}"));
        while_set(&lab.n1, [&add, &delete], grades, words);
    }
    lab.n1.sysctls(&[("ipv4/nexthop_compat_mode", "0")]);
    let hidden =
        ["ip nexthop add id 9 dev eth0; ip route add 198.19.0.0/24 nhid 9", "ip nexthop del id 9"];
    while_set(&lab.n1, hidden, ROUTING_4, "nexthop_compat_mode");
}

#[test]
fn filters_masquerading_and_kube_proxy_leave_a_node_plain() {
    let lab = Lab::builder().cni(Cni::Overlay).build();
    let node = &lab.n1;
    node.sh("ip rule add to 198.18.0.0/24 table 9; ip rule add table main suppress_prefixlength 0
        for iptables in iptables-nft iptables-legacy; do
            $iptables -w -P FORWARD DROP
            $iptables -w -A FORWARD -m conntrack --ctstate INVALID -m limit --limit 1/s -j LOG
            $iptables -w -t nat -A POSTROUTING -s 10.244.0.0/16 -j MASQUERADE --random-fully
            $iptables -w -t nat -N KUBE-MARK-DROP
            $iptables -w -t nat -A KUBE-MARK-DROP -j MARK --or-mark 0x8000
            $iptables -w -t nat -A PREROUTING -p tcp --dport 1 -j KUBE-MARK-DROP
        done
        ip6tables-legacy -w -A FORWARD -j REJECT");
    node.nft(
        "table inet guard {
            counter seen {}
            chain forward {
                type filter hook forward priority 0
                meta mark 1 ct mark 1 tcp option maxseg size 1-500 counter name seen drop
                ct state vmap { established : accept, invalid : drop }
                counter reject
            }
        }",
    );
    node.start(&[]);
    assert_eq!(graded(node, PLAIN, "")["stack"]["mayDropForwarded"], true);
    let closed = "by default in: inet guard forward, ip filter FORWARD, iptables-legacy filter \
                  FORWARD, ip6tables-legacy filter FORWARD.";
    let preflight = run(node, "preflight -o json").json();
    assert!(finds(&preflight, "warning", "firewall", closed), "{preflight:#}");
    assert!(finds(&preflight, "ok", "stack", "plain"), "{preflight:#}");
}

#[test]
fn kube_proxys_own_rules_do_not_count() {
    for proxy in [Proxy::Iptables, Proxy::Nftables] {
        let lab = Lab::builder().proxy(proxy).start_n1();
        lab.deploy(lab.service().backends(&[&lab.a1, &lab.b1]).balancer(lab.n1.vip()));
        assert!(lab.n1.sh("nft list ruleset 2>&1").to_lowercase().contains("dnat"));
        let preflight = run(&lab.n1, "preflight -o json").json();
        assert!(finds(&preflight, "ok", "stack", "plain"), "{preflight:#}");
    }
}

#[test]
fn host_ports_and_helpers_are_named_with_what_to_do() {
    let lab = Lab::builder().start_n1();
    let node = &lab.n1;
    node.sh(
        "iptables-nft -t nat -N CNI-HOSTPORT-DNAT; iptables-nft -t nat -N CNI-DN-1
        iptables-nft -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
        iptables-nft -t nat -A CNI-HOSTPORT-DNAT -p tcp -m multiport --dports 8080 -j CNI-DN-1
        iptables-nft -t nat -A CNI-DN-1 -p tcp --dport 8080 -j DNAT --to-destination 10.244.1.9:80",
    );
    node.nft(
        r#"table ip t {
            ct helper tftp { type "tftp" protocol udp; }
            chain pre { type filter hook prerouting priority 0; udp dport 69 ct helper set "tftp"; }
        }"#,
    );
    let status = graded(node, NETFILTER_4, "CNI-DN-1");
    for answer in [status, run(node, "preflight -o json").json()] {
        assert!(finds(&answer, "warning", "host_port", "ip nat CNI-DN-1"), "{answer:#}");
        assert!(finds(&answer, "warning", "conntrack_helper", "ip t pre"), "{answer:#}");
        assert!(finds(&answer, "note", "stack", "Netfilter must see"), "{answer:#}");
    }
    node.wait_for_log("CNI-DN-1");

    node.stop(Signal::SIGKILL);
    node.sh("nft flush ruleset");
    let status = graded(node, NETFILTER_4, "");
    assert!(finds(&status, "warning", "stack", "another grade"), "{status:#}");
}
