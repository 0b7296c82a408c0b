use std::net::IpAddr;
use std::time::Duration;

use super::{assert_refused, from_flags};
use crate::config::{DetectLocal, Forward, Mode, Settings, duration};

fn settings(line: &str) -> Settings {
    from_flags(line).unwrap().settings
}

#[test]
fn k3s_flags() {
    let loaded = from_flags(
        "--proxy-mode=iptables --healthz-bind-address=127.0.0.1 --kubeconfig=/k.yaml \
         --cluster-cidr=10.42.0.1/16 --hostname-override=Node-1 --conntrack-max-per-core=0 \
         --conntrack-tcp-timeout-established=0s --conntrack-tcp-timeout-close-wait=0s",
    )
    .unwrap();
    let settings = &loaded.settings;
    assert_eq!(settings.node_name, "node-1");
    assert_eq!(settings.http.healthz, Some("127.0.0.1:10256".parse().unwrap()));
    let pods = vec!["10.42.0.0/16".parse().unwrap()];
    assert_eq!(settings.detect_local, DetectLocal::ClusterCidr(pods));
    assert_eq!((settings.conntrack.max_per_core, settings.conntrack.tcp_established), (0, None));
    assert_eq!(loaded.ignored, ["--conntrack-max-per-core"]);
}

#[test]
fn go_spellings() {
    for line in ["-v 2", "-v=2", "-v2", "--v=2", "--v 2", "--v=9 -v 2"] {
        assert_eq!(settings(line).log.verbosity, 2, "{line}");
    }
    for (spelling, value) in [("", true), ("=true", true), ("=1", true), ("=False", false)] {
        assert_eq!(settings(&format!("--masquerade-all{spelling}")).masquerade_all, value);
    }
    assert!(!settings("--iptables-localhost-nodeports=false").localhost_node_ports);
    assert_eq!(settings("--oom-score-adj -500").oom_score_adj, -500);
    assert_eq!(settings("--forward=direct --forward=stack").forward, Forward::Stack);
    let lists = settings("--nodeport-addresses=10.0.0.0/8,primary --nodeport-addresses=fd00::/8");
    assert_eq!(lists.node_port_addresses.networks.len(), 2);
    let devices = settings("--xdp=eth*,ens? --xdp=bond0").devices.xdp;
    assert_eq!(devices, ["eth*", "ens?", "bond0"]);
    assert!(settings("--xdp=").devices.xdp.is_empty());
}

#[test]
fn the_mode_picks_defaults_and_sections() {
    let iptables = settings("");
    assert_eq!(iptables.mode, Mode::Iptables);
    assert!(iptables.localhost_node_ports && !iptables.node_port_addresses.primary);
    let periods = "--iptables-sync-period=7s --ipvs-sync-period=9s --masquerade-all";
    let nftables = settings(&format!("--proxy-mode=nftables {periods}"));
    assert!(!nftables.localhost_node_ports && nftables.node_port_addresses.primary);
    assert_eq!((nftables.sync_period.as_secs(), nftables.masquerade_all), (7, true));
    let ipvs = settings(&format!("--proxy-mode=ipvs {periods}"));
    assert_eq!((ipvs.sync_period.as_secs(), ipvs.masquerade_all), (9, true));
}

#[test]
fn feature_gates() {
    let loaded =
        from_flags("--feature-gates=PreferSameTrafficDistribution=false,New=true").unwrap();
    assert!(!loaded.settings.node_hints && settings("").node_hints);
    assert_eq!(loaded.ignored, ["the feature gate New"]);
    let gate = "--proxy-mode=nftables --feature-gates=KubeProxyNFTablesLocalhostNodePorts=true";
    assert!(!settings(gate).localhost_node_ports);
    assert!(settings(&format!("{gate} --nodeport-addresses=localhost")).localhost_node_ports);
}

#[test]
fn node_port_addresses() {
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    for (list, address, admitted) in [
        ("", "192.0.2.9", true),
        ("primary", "192.0.2.1", true),
        ("primary", "192.0.2.9", false),
        ("primary", "2001:db8::9", true),
        ("10.0.0.0/8", "192.0.2.1", false),
        ("10.0.0.0/8,0.0.0.0/0", "192.0.2.9", true),
        ("localhost", "2001:db8::9", false),
        ("primary,all", "192.0.2.9", true),
    ] {
        let addresses = settings(&format!("--nodeport-addresses={list}")).node_port_addresses;
        let node = [ip("192.0.2.1"), ip("::1")];
        assert_eq!(addresses.admits(ip(address), &node), admitted, "{address} in {list}");
    }
}

#[test]
fn bind_addresses() {
    for (line, address) in [
        ("", Some("0.0.0.0:10256")),
        ("--healthz-bind-address=::1", Some("[::1]:10256")),
        ("--healthz-bind-address=::1 --healthz-port=80", Some("[::1]:80")),
        ("--healthz-bind-address=[::1]:81 --healthz-port=80", Some("[::1]:81")),
        ("--healthz-bind-address=", None),
        ("--healthz-port=0", None),
    ] {
        assert_eq!(settings(line).http.healthz, address.map(|a| a.parse().unwrap()), "{line}");
    }
}

#[test]
fn bad_flags_name_their_cause() {
    for (line, cause) in [
        ("--no-such-flag", "--no-such-flag"),
        ("--masquerade-all false", "unexpected argument 'false'"),
        ("--masquerade-all=yes", "expected true or false"),
        ("--proxy-mode=userspace", "is not iptables, ipvs or nftables"),
        ("--bind-address=node-1", "--bind-address"),
        ("--metrics-bind-address=localhost:1", "--metrics-bind-address"),
        ("--cluster-cidr=10.0.0.0", "is not a network"),
        ("--cluster-cidr=10.0.0.0/8,11.0.0.0/8", "more than one network of a family"),
        ("--nodeport-addresses=eth0", "--nodeport-addresses"),
        ("--detect-local-mode=BridgeInterface", "needs --pod-bridge-interface"),
        ("--iptables-sync-period=0", "must be more than 0"),
        ("--iptables-sync-period=30", "expected a duration"),
        ("--iptables-min-sync-period=1m", "must not be less than"),
        ("--oom-score-adj=-1001", "from -1000 to 1000"),
        ("--hostname-override=$(NODE_NAME)", "unexpanded variable"),
        ("--snat-ports=2000-1000", "rising order"),
        ("--max-flows=0", "--max-flows"),
        ("--logging-format=xml", "is not text or json"),
    ] {
        assert_refused(from_flags(line), cause);
    }
}

#[test]
fn durations() {
    for (text, millis) in
        [("0", 0), ("-0s", 0), ("1h0m0s", 3_600_000), ("1.5m", 90_000), (".25s3ms", 253)]
    {
        assert_eq!(duration::parse(text), Ok(Duration::from_millis(millis)), "{text}");
    }
    for text in ["", "5", "s", ".s", "1.2.3s", "1d", "-1s", "1s 2s", "1s2", "9999999999999h"] {
        assert!(duration::parse(text).is_err(), "{text}");
    }
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let duration = Duration::from_nanos(random.u64(..) >> random.u32(1..64));
        assert_eq!(duration::parse(&duration::format(duration)), Ok(duration));
    }
}

#[test]
fn only_in_ipvs_mode_does_the_scheduler_stand_in_for_the_algorithm() {
    use weir_abi::balancing::Algorithm::{
        LeastConnections, Maglev, Random, RoundRobin, SourceHash,
    };
    for (flags, expected, warnings) in [
        ("--ipvs-scheduler=lc", Random, 0),
        ("--proxy-mode=ipvs", RoundRobin, 0),
        ("--proxy-mode=ipvs --ipvs-scheduler=sed", LeastConnections, 0),
        ("--proxy-mode=ipvs --ipvs-scheduler=mh", Maglev, 0),
        ("--proxy-mode=ipvs --ipvs-scheduler=sh", SourceHash, 0),
        ("--proxy-mode=ipvs --ipvs-scheduler=lblc", RoundRobin, 1),
        ("--proxy-mode=ipvs --ipvs-scheduler=lc --algorithm=random", Random, 0),
    ] {
        let loaded = crate::config::Flags::parse(flags.split(' ')).unwrap().load().unwrap();
        assert_eq!(
            (loaded.additions.balancing().algorithm, loaded.warnings.len()),
            (expected, warnings),
            "{flags}"
        );
    }
}
