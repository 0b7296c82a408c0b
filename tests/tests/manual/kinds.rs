//! The kinds of command that the manual may show, and how far each can be checked in the lab.

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Check {
    /// Runs on a node, with the environment and the capabilities of weir's pod.
    InPod,
    /// Runs on a node, as root.
    OnNode,
    /// Runs against the API server, with these flags added.
    InCluster(&'static str),
    /// Its target exists and its flags parse. What follows `--` runs as in the pod.
    Exec,
    /// This program accepts its arguments, as far as a last `--help`.
    Parses(&'static str),
    /// It names the archive that `cargo xtask dist` writes, and no other version.
    NamesTheImage,
    /// The shell can read it.
    Syntax,
}

/// By a command's first words, less kubectl's `-n NAMESPACE`. The first match counts.
const KINDS: &[(&str, Check)] = &[
    ("weir", Check::InPod),
    ("bpftool", Check::OnNode),
    ("nft", Check::OnNode),
    // No kubelet is there to enter a pod, to make one ready, or to run the hook's Job.
    ("kubectl exec", Check::Exec),
    ("kubectl rollout status", Check::InCluster("--watch=false")),
    ("helm uninstall", Check::InCluster("--no-hooks")),
    ("kubectl", Check::InCluster("")),
    ("helm", Check::InCluster("")),
    // These lead into kubectl: a manifest's edit, and the function that switching.md defines.
    ("sed", Check::InCluster("")),
    ("task", Check::InCluster("")),
    // It would make this machine a control plane.
    ("kubeadm init", Check::Parses("kubeadm")),
    // These build weir and run for minutes, some of them this very test. xtask hands the
    // arguments of the first five to `weir-lab` unread.
    ("cargo xtask bench", Check::Parses("weir-lab")),
    ("cargo xtask compare", Check::Parses("weir-lab")),
    ("cargo xtask demo", Check::Parses("weir-lab")),
    ("cargo xtask fuzz", Check::Parses("weir-lab")),
    ("cargo xtask soak", Check::Parses("weir-lab")),
    ("cargo xtask dist", Check::Parses("xtask")),
    ("cargo xtask e2e", Check::Parses("xtask")),
    ("cargo xtask kernels", Check::Parses("xtask")),
    ("cargo xtask lint", Check::Parses("xtask")),
    ("cargo xtask manifests", Check::Parses("xtask")),
    ("cargo xtask setup", Check::Parses("xtask")),
    ("cargo xtask test", Check::Parses("xtask")),
    // These need a release build, and a registry or a container runtime.
    ("skopeo copy", Check::NamesTheImage),
    ("ctr images import", Check::NamesTheImage),
    // These need a published release.
    ("cosign verify-blob", Check::Syntax),
    ("sha256sum --check", Check::Syntax),
    // It needs an account with that cloud.
    ("aws eks delete-addon", Check::Syntax),
];

pub fn check_for(command: &str) -> Option<Check> {
    let mut words: Vec<_> = command.split_whitespace().collect();
    if words.len() > 2 && words[1] == "-n" {
        words.drain(1..3);
    }
    let begins_with = |start: &str| words.starts_with(&start.split(' ').collect::<Vec<_>>());
    KINDS.iter().find(|(start, _)| begins_with(start)).map(|&(_, check)| check)
}

#[test]
fn only_listed_commands_have_a_check() {
    assert_eq!(check_for("kubectl -n kube-system exec POD -- weir status"), Some(Check::Exec));
    for unknown in ["weirder status", "cargo xtask vm 6.1 true", "kubeadm reset", "curl x"] {
        assert_eq!(check_for(unknown), None, "{unknown}");
    }
}
