use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use weir_tests::{Family, Lab, Signal, stdout_of};

use crate::support::{Ran, command, refusal};

const SECRET: &str = "hush-0123456789";

/// Each file's text by its name, as tar finds them.
fn unpack(archive: &Path) -> BTreeMap<String, String> {
    let folder = tempfile::tempdir().unwrap();
    stdout_of(
        Command::new("tar")
            .arg("--strip-components=1")
            .arg("-xzf")
            .arg(archive)
            .current_dir(&folder),
    );
    let read = |entry: fs::DirEntry| {
        (entry.file_name().display().to_string(), fs::read_to_string(entry.path()).unwrap())
    };
    fs::read_dir(&folder).unwrap().map(|entry| read(entry.unwrap())).collect()
}

#[test]
fn gathers_every_answer_and_no_credential() {
    let lab = Lab::builder().start_n1();
    let node = &lab.n1;
    let web = lab.deploy(lab.service().named("web").backends(&[&lab.a1]));
    let _held = lab.c1.tcp(web.cluster_ip(Family::V4)).hold();

    let archive = lab.folder().join("up.tar.gz");
    let words = format!(
        "report default/web --node n1 --cgroup-root {} --manifests {} --file {}",
        node.cgroup_root().display(),
        lab.cluster.manifests().display(),
        archive.display()
    );
    let ran = Ran::of(command(node, &words).env("SOME_TOKEN", SECRET));
    assert_eq!(ran.code, 0, "{ran:?}");
    let files = unpack(&archive);
    let listing = stdout_of(Command::new("tar").arg("-tzf").arg(&archive));
    assert!(listing.lines().next().unwrap().ends_with("/index.txt"), "{listing}");
    for (file, words) in [
        ("status.txt", "weir_frontends"),
        ("status.json", "\"healthy\""),
        ("preflight.txt", "accepts weir's programs"),
        ("services.txt", "default/web"),
        ("flows.txt", "default/web"),
        ("explain-1.txt", "default/web"),
        ("verify.txt", "The maps match"),
        ("metrics.txt", "weir_build_info"),
        ("network.txt", "veth-a1"),
        ("index.txt", "flows.txt: exit status: 0\n    The live flows."),
        ("index.txt", "Node n1: weir run --"),
    ] {
        assert!(files.get(file).is_some_and(|text| text.contains(words)), "{file}: {}", ran.stderr);
    }
    assert!(files.values().all(|text| !text.contains(SECRET)));
    assert_eq!(archive.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(refusal(node, &words).contains("File exists"));

    // Nothing listens on the node's port 1.
    node.stop(Signal::SIGKILL);
    let kubeconfig = lab.folder().join("secret.conf");
    let config = format!(
        "{{apiVersion: v1, kind: Config, current-context: c,
           contexts: [{{name: c, context: {{cluster: k, user: u}}}}],
           clusters: [{{name: k, cluster: {{server: 'http://me:{SECRET}@127.0.0.1:1'}}}}],
           users: [{{name: u, user: {{token: {SECRET}}}}}]}}"
    );
    for config in [config.replace("user: {token:", "user: {token: ["), config] {
        fs::write(&kubeconfig, config).unwrap();
        let words = format!(
            "report --node n1 --cgroup-root {} --kubeconfig {} --file -",
            node.cgroup_root().display(),
            kubeconfig.display()
        );
        let ran = Ran::of(command(node, &words).stdout(fs::File::create(&archive).unwrap()));
        assert_eq!(ran.code, 0, "{ran:?}");
        let files = unpack(&archive);
        assert!(files["services.txt"].contains("default/web"));
        assert!(files["index.txt"].contains("metrics.txt: no answer"), "{}", ran.stderr);
        assert!(files["index.txt"].contains("verify.txt: exit status: 1"), "{}", ran.stderr);
        assert!(files.values().all(|text| !text.contains(SECRET)), "{}", ran.stderr);
    }
}
