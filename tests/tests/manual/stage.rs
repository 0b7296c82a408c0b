//! The cluster that the manual speaks of, and shells in it.

use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, ensure};
use serde_json::json;
use weir_tests::{Addresses, Host, Lab, POD_CAPABILITIES, Service, tools, with_capabilities};

use crate::page::repository;

const DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/weir";
const POD: &str = "weir-n1";

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Installation {
    Absent,
    Chart,
    Manifests,
}

/// A node that runs weir, the Service `shop/web`, and kube-proxy's objects as kubeadm names them.
pub struct Stage {
    pub lab: Lab,
    pub web: Service,
    /// The shells' folder. It stands for a checkout, and takes the files that they write.
    home: PathBuf,
}

impl Stage {
    pub fn new() -> Self {
        let lab = Lab::builder().api_server().start_n1();
        let shop = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}});
        lab.cluster.api().put(&shop).unwrap();
        let mut web =
            lab.service().named("web").backends(&[&lab.a1, &lab.b1]).balancer(lab.n1.vip());
        web.namespace = "shop".into();
        web.cluster_ips = Addresses::new([10, 96, 0, 20], [0xfd00, 0x96, 0, 0, 0, 0, 0, 0x20]);
        let web = lab.deploy(web);
        lab.n1.nft("table inet filter { chain forward { type filter hook forward priority 0; }; }");

        let stage = Self { home: lab.folder().join("home"), lab, web };
        stage.fill_home();
        stage.add_kube_proxy();
        stage.install(Installation::Chart);
        stage.add_pod();
        stage
    }

    /// The shells find no other programs than these, so a pipeline cannot hide an unknown one.
    fn fill_home(&self) {
        let bin = self.home.join("bin");
        fs::create_dir_all(&bin).unwrap();
        symlink(repository().join("deploy"), self.home.join("deploy")).unwrap();
        symlink(tools::weir(), bin.join("weir")).unwrap();
        let built = ["weir-lab", "xtask"].map(|name| tools::weir_lab().with_file_name(name));
        let installed = ["helm", "kubeadm", "kubectl"].map(tools::installed);
        let system = ["bash", "bpftool", "nft", "openssl", "sed"].map(on_path);
        for program in built.iter().chain(&installed).chain(&system) {
            assert!(program.is_file(), "{} is missing: run `cargo build`", program.display());
            symlink(program, bin.join(program.file_name().unwrap())).unwrap();
        }
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": self.lab.cluster.api().kubeconfig("kube-proxy")},
        });
        fs::write(self.home.join("config.conf"), config.to_string()).unwrap();
    }

    fn add_kube_proxy(&self) {
        let metadata = json!({"name": "kube-proxy", "namespace": "kube-system"});
        let data = json!({"config.conf": "mode: iptables", "kubeconfig.conf": "kind: Config"});
        let labels = json!({"k8s-app": "kube-proxy"});
        let spec = json!({
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {"containers": [{"name": "kube-proxy", "image": "kube-proxy"}]},
            },
        });
        for object in [
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}),
            json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec}),
        ] {
            self.lab.cluster.api().put(&object).unwrap();
        }
    }

    /// Does the work of the DaemonSet's controller, which the lab does not run.
    fn add_pod(&self) {
        let api = self.lab.cluster.api();
        let mut pod = api.get(DAEMON_SET).unwrap()["spec"]["template"].take();
        (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
        pod["metadata"]["name"] = POD.into();
        api.request("POST", "/api/v1/namespaces/kube-system/pods", Some(&pod)).unwrap();
    }

    fn installation(&self) -> Installation {
        match self.lab.cluster.api().get(DAEMON_SET) {
            Ok(it) if it["metadata"]["annotations"]["meta.helm.sh/release-name"].is_string() => {
                Installation::Chart
            }
            Ok(_) => Installation::Manifests,
            Err(error) if error.code == 404 => Installation::Absent,
            Err(error) => panic!("{error}"),
        }
    }

    /// Changes weir's objects in the API server. The node's agent does not depend on them.
    pub fn install(&self, wanted: Installation) {
        let removal = match self.installation() {
            present if present == wanted && present != Installation::Absent => return,
            Installation::Chart => "helm uninstall weir -n kube-system --no-hooks",
            Installation::Manifests => "kubectl delete -k deploy",
            Installation::Absent => "",
        };
        let addition = match wanted {
            Installation::Chart => "helm install weir deploy/chart -n kube-system",
            Installation::Manifests => "kubectl apply -k deploy",
            Installation::Absent => "",
        };
        // Helm does not adopt one that was made by hand.
        let secret = "kubectl -n kube-system delete secret weir-tunnel --ignore-not-found";
        self.in_cluster(&[removal, secret, addition].join("\n")).unwrap();
    }

    /// Puts the lab's names in the place of the manual's.
    pub fn fill_in(&self, command: &str) -> String {
        let node = &self.lab.n1;
        command
            .replace("/sys/fs/bpf/weir", node.pin_dir().to_str().unwrap())
            .replace("/sys/fs/cgroup", node.cgroup_root().to_str().unwrap())
            .replace("REGISTRY", "registry.invalid")
            .replace("CONTROL_PLANE", "192.0.2.1")
            .replace(" NODE", " n1")
            .replace(" POD", &format!(" {POD}"))
    }

    pub fn in_cluster(&self, script: &str) -> Result<String> {
        let mut shell = self.shell(&self.lab.switch, script);
        shell.env("KUBECONFIG", self.lab.cluster.api().kubeconfig("admin"));
        output(shell)
    }

    pub fn on_node(&self, script: &str) -> Result<String> {
        output(self.shell(&self.lab.n1, script))
    }

    pub fn in_pod(&self, script: &str) -> Result<String> {
        let node = &self.lab.n1;
        let mut shell = self.shell(node, script);
        shell.env("WEIR_PIN_DIR", node.pin_dir()).env("WEIR_CGROUP_ROOT", node.cgroup_root());
        shell.env("WEIR_CONFIG", self.home.join("config.conf")).env("WEIR_NODE_NAME", "n1");
        output(with_capabilities(shell, &POD_CAPABILITIES))
    }

    fn shell(&self, host: &Host, script: &str) -> Command {
        let bin = self.home.join("bin");
        let mut shell = host.command(bin.join("bash"));
        shell.args(["--norc", "-euo", "pipefail", "-c", &format!("cd\n{script}")]);
        shell.env_clear().env("PATH", bin).env("HOME", &self.home);
        shell
    }
}

fn on_path(name: &str) -> PathBuf {
    let folders = env::var_os("PATH").unwrap();
    let found = env::split_paths(&folders).map(|it| it.join(name)).find(|it| it.is_file());
    found.unwrap_or_else(|| panic!("{name} is missing: run `cargo xtask setup`"))
}

/// Both streams of a shell that has succeeded.
fn output(mut shell: Command) -> Result<String> {
    let output = shell.output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    // The shell goes on after a failure within an argument's `$(...)`.
    let succeeded = output.status.success() && !text.contains("command not found");
    ensure!(succeeded, "{}\n{text}", output.status);
    Ok(text)
}
