use std::fmt::Write;
use std::fs;
use std::os::unix::fs::symlink;

use super::{HEAD, assert_refused, from_file, from_flags};
use crate::config::file::{LARGEST_FILE, parse};
use crate::config::{FileWatch, Loaded};

const KUBEADM: &str = include_str!("kubeadm.yaml");
const EKS: &str = include_str!("eks.yaml");

#[track_caller]
fn assert_same(one: &Loaded, other: &Loaded) {
    assert_eq!(format!("{:#?}", one.settings), format!("{:#?}", other.settings));
}

#[test]
fn the_files_of_kubeadm_and_eks_mean_what_their_flags_would() {
    for (file, flags) in [
        (
            KUBEADM,
            "--kubeconfig=/var/lib/kube-proxy/kubeconfig.conf \
             --cluster-cidr=10.244.0.0/16,fd00:10:244::/56",
        ),
        (
            EKS,
            "--kubeconfig=/var/lib/kube-proxy/kubeconfig --proxy-mode=iptables \
             --metrics-bind-address=0.0.0.0:10249 --oom-score-adj=-998",
        ),
    ] {
        let loaded = from_file(file, "").unwrap();
        assert_same(&loaded, &from_flags(flags).unwrap());
        assert_eq!((loaded.ignored, loaded.warnings), (vec![], vec![]));
    }
}

#[test]
fn the_file_replaces_flags_but_for_the_name_and_logging() {
    let file = format!("{HEAD}hostnameOverride: a\nlogging: {{verbosity: 1, format: json}}");
    let flags =
        "--masquerade-all --hostname-override=b --v=5 --master=https://api --healthz-port=0";
    let Loaded { settings, warnings, .. } = from_file(&file, flags).unwrap();
    assert!(!settings.masquerade_all && settings.http.healthz.is_some());
    assert!(warnings[0].starts_with("--masquerade-all has no effect"), "{warnings:?}");
    assert_eq!((&*settings.node_name, settings.log.verbosity, settings.log.json), ("b", 5, true));
    assert_eq!(settings.api.master.as_deref(), Some("https://api"));
    assert_eq!(from_file(&file, "--hostname-override=").unwrap().settings.node_name, "a");
}

#[test]
fn each_mode_reads_its_own_section() {
    let sections = "iptables: {masqueradeAll: true, syncPeriod: 2s}\nnftables: {syncPeriod: 3s}\n\
                    ipvs: {syncPeriod: 4s, strictARP: true}\n";
    for (mode, expected) in [("iptables", (true, 2)), ("nftables", (false, 3)), ("ipvs", (true, 4))]
    {
        let loaded = from_file(format!("{HEAD}{sections}mode: {mode}"), "").unwrap();
        assert_eq!(
            (loaded.settings.masquerade_all, loaded.settings.sync_period.as_secs()),
            expected
        );
        assert_eq!(loaded.ignored, ["ipvs.strictARP"]);
    }
}

#[test]
fn an_ipv6_bind_address_moves_the_default_ports() {
    let http = from_file(format!("{HEAD}bindAddress: '::'"), "").unwrap().settings.http;
    assert_eq!(
        (http.healthz, http.metrics),
        ("[::]:10256".parse().ok(), "[::1]:10249".parse().ok())
    );
}

#[test]
fn every_way_of_saving_reads_alike() {
    let clean = from_file(KUBEADM, "").unwrap();
    let json: serde_json::Value = serde_saphyr::from_str(KUBEADM).unwrap();
    let windows = format!("\u{feff}{}", KUBEADM.replace('\n', "\r\n"));
    for variant in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        json.to_string().into_bytes(),
        KUBEADM.replace("burst: 0", "burst: 10.0").into_bytes(),
        format!("{json:#}").replace("  ", "\t").into_bytes(),
        format!("---\nkind: InitConfiguration\n---\n{KUBEADM}---\n# the end\n").into_bytes(),
        clean.to_yaml().unwrap().into_bytes(),
    ] {
        assert_same(&from_file(variant, "").unwrap(), &clean);
    }
}

#[test]
fn unknown_and_repeated_fields_are_only_reported() {
    let loaded =
        from_file(format!("{HEAD}mode: ipvs\nmode: nftables\nclusterCidr: x"), "").unwrap();
    assert_eq!(loaded.settings.mode.name(), "nftables");
    let [repeated, unknown] = &loaded.warnings[..] else { panic!("{:?}", loaded.warnings) };
    assert!(repeated.contains("mode") && repeated.contains("line 4"), "{repeated}");
    assert!(unknown.ends_with("\"clusterCidr\" is ignored; is it clusterCIDR?"), "{unknown}");
}

#[test]
fn bad_files_name_their_cause() {
    for (fields, cause) in [
        ("mode: [a", "line 3"),
        ("iptables: {syncPeriod: 30}", "iptables.syncPeriod is 30: expected a duration"),
        ("mode:\u{a0}ipvs\nclusterCIDR: ''", "line 3 has a no-break space"),
        ("iptables: true", "iptables must be a mapping"),
        ("hostnameOverride: no", "put the value in quotes"),
        ("nodePortAddresses: primary", "expected a list of strings"),
        ("conntrack: {min: -1}", "conntrack.min is -1"),
        ("clusterCIDR: 10.0.0.0/33", "(clusterCIDR)"),
        ("---\nkind: KubeProxyConfiguration", "2 documents"),
    ] {
        assert_refused(from_file(format!("{HEAD}{fields}"), ""), cause);
    }
    assert_refused(from_file("", ""), "no `kind: KubeProxyConfiguration`");
    assert_refused(from_file("kind: ConfigMap", ""), "this is a ConfigMap");
    assert_refused(from_file(HEAD.replace("v1alpha1", "v2"), ""), "the apiVersion is");
    assert_refused(from_flags("--config=/no/such/file"), "/no/such/file: No such file");
}

#[test]
fn files_past_a_limit_are_refused() {
    assert_refused(from_file("#".repeat(LARGEST_FILE + 1), ""), "limit of 1 MiB");
    let deep = format!("{HEAD}a: {}{}", "[".repeat(100), "]".repeat(100));
    assert_refused(from_file(deep, ""), "too large or too complex");
    let mut aliases = format!("{HEAD}a0: &a0 [x, x]\n");
    for level in 1..12 {
        let items = format!("*a{}, ", level - 1).repeat(9);
        writeln!(aliases, "a{level}: &a{level} [{items}]").unwrap();
    }
    assert_refused(from_file(aliases, ""), "too large or too complex");
}

#[test]
fn a_damaged_file_is_read_or_refused_and_what_is_read_can_be_written() {
    const PIECES: [&str; 16] = [
        "\n",
        "  ",
        ": ",
        "- ",
        "[",
        "{",
        "\"",
        "&a ",
        "*a",
        "---\n",
        "!!binary ",
        "-1",
        "1e999",
        "\u{e9}",
        "<<: ",
        "~",
    ];
    let mut random = fastrand::Rng::with_seed(7);
    let mut read = 0;
    for _ in 0..500 {
        let mut text: Vec<char> = [KUBEADM, EKS][random.usize(..2)].chars().collect();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..text.len() - 8);
            let piece = PIECES[random.usize(..PIECES.len())];
            text.splice(start..start + random.usize(..8), piece.chars());
        }
        let text = String::from_iter(text);
        if let Ok(loaded) = parse(&text).and_then(|_| from_file(&text, "")) {
            assert_same(&from_file(loaded.to_yaml().unwrap(), "").unwrap(), &loaded);
            read += 1;
        }
    }
    assert!((50..450).contains(&read), "{read} of 500 were read");
}

#[test]
fn writing_or_renaming_is_a_change_and_a_config_map_update_is_not() {
    let folder = tempfile::tempdir().unwrap();
    let [link, old, new] = ["config", "old", "new"].map(|name| folder.path().join(name));
    fs::write(&old, "a").unwrap();
    symlink(&old, &link).unwrap();

    let watch = FileWatch::new(&link).unwrap();
    fs::write(&link, "b").unwrap();
    assert_eq!(watch.changed(), Ok(true));

    let watch = FileWatch::new(&old).unwrap();
    fs::rename(&old, &new).unwrap();
    assert_eq!(watch.changed(), Ok(true));

    fs::write(&old, "c").unwrap();
    let watch = FileWatch::new(&link).unwrap();
    fs::remove_file(&link).and_then(|()| symlink(&new, &link)).unwrap();
    fs::remove_file(&old).unwrap();
    assert_eq!(watch.changed(), Ok(false));
}
