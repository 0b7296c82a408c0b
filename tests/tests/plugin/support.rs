//! A lab in which weir is installed as the chart installs it, with a pod on each node.

use std::net::TcpListener;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use serde_json::{Value, json};
use weir_tests::{
    Family, Host, Lab, Node, POD_CAPABILITIES, Service, stdout_of, tools, with_capabilities,
};

use crate::kubelet::{API_SERVER_FLAG, Kubelet};

pub const NAMESPACE: &str = "kube-system";
/// Each kubectl takes a while to start on a busy machine.
pub const PATIENCE: Duration = Duration::from_mins(3);

pub struct Stage {
    kubelets: Vec<Kubelet>,
    lab: Lab,
}

impl Deref for Stage {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.lab
    }
}

impl Stage {
    pub fn new() -> Self {
        let lab = Lab::builder().api_server_flags(&[API_SERVER_FLAG]).start();
        let mut install = lab.cluster.api().kubectl();
        stdout_of(install.args(["apply", "--filename"]).arg(repository("deploy/weir.yaml")));
        let mut stage = Self { kubelets: Vec::new(), lab };
        stage.put_namespace("shop");
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clusterCIDR": weir_tests::addresses::POD_CIDRS,
            "clientConnection": {"kubeconfig": stage.cluster.api().kubeconfig("kube-proxy")},
        });
        fs::write(stage.folder().join("config.conf"), config.to_string()).unwrap();
        for index in 0..2 {
            let node = stage.nodes()[index];
            let (name, container) = (node.name.clone(), stage.container(node, tools::weir()));
            stage.put_pod(NAMESPACE, &name, &running());
            stage.set_runtime(&name, container);
        }
        stage
    }

    /// Runs `binary` on `node` with the environment and the capabilities of weir's container.
    pub fn container(
        &self,
        node: &Node,
        binary: PathBuf,
    ) -> impl Fn(&[String]) -> Command + Send + Sync + use<> {
        let host = Host::clone(node);
        let environment = [
            ("WEIR_PIN_DIR", node.pin_dir()),
            ("WEIR_CGROUP_ROOT", node.cgroup_root().into()),
            ("WEIR_CONFIG", self.folder().join("config.conf")),
            ("WEIR_NODE_NAME", node.name.clone().into()),
        ];
        move |words| {
            assert_eq!(words[0], "weir", "the image has no other program");
            let mut command = host.command(&binary);
            command.args(&words[1..]).envs(environment.clone());
            with_capabilities(command, &POD_CAPABILITIES)
        }
    }

    /// Gives a Node a new kubelet, which runs what `runtime` makes.
    pub fn set_runtime(
        &mut self,
        node: &str,
        runtime: impl Fn(&[String]) -> Command + Send + Sync + 'static,
    ) {
        let kubelet = Kubelet::start(self.listen_for(node), self.cluster.api().folder(), runtime);
        self.kubelets.push(kubelet);
    }

    /// The socket at which the API server now looks for a Node's kubelet.
    pub fn listen_for(&self, node: &str) -> TcpListener {
        let host = self.nodes().into_iter().find(|it| it.name == node);
        let host = host.map_or(&self.router, Deref::deref);
        let listener = host.enter(|| TcpListener::bind(host.at(Family::V4, 0))).unwrap();
        self.set_kubelet_port(node, listener.local_addr().unwrap().port());
        listener
    }

    pub fn set_kubelet_port(&self, node: &str, port: u16) {
        let status = json!({"daemonEndpoints": {"kubeletEndpoint": {"Port": port}}});
        self.set_status(&format!("/api/v1/nodes/{node}"), &status);
    }

    /// A Node whose kubelet is down. It has the router's address, and perhaps a pod in this state.
    pub fn add_node(&self, name: &str, pod: Option<&Value>) {
        let address = json!({"type": "InternalIP", "address": self.router.address(Family::V4)});
        let node = json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name},
            "status": {"addresses": [address]},
        });
        self.cluster.api().put(&node).unwrap();
        if let Some(state) = pod {
            self.put_pod(NAMESPACE, name, state);
        }
    }

    pub fn put_namespace(&self, name: &str) {
        let api = self.cluster.api();
        api.put(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
            .unwrap();
        let metadata = json!({"name": "weir", "namespace": name});
        api.put(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}))
            .unwrap();
    }

    /// Makes the pod `weir-NODE` from the DaemonSet's template, with its container in `state`.
    pub fn put_pod(&self, namespace: &str, node: &str, state: &Value) {
        let api = self.cluster.api();
        let set =
            api.get(&format!("/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/weir")).unwrap();
        let mut pod = set["spec"]["template"].clone();
        pod["metadata"]["name"] = format!("weir-{node}").into();
        pod["spec"]["nodeName"] = node.into();
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        api.request("POST", &pods, Some(&pod)).unwrap();
        let Value::Object(container) = &pod["spec"]["containers"][0] else { panic!("{pod}") };
        let container =
            json!({"name": container["name"], "image": container["image"], "state": state});
        let status = json!({"phase": "Running", "containerStatuses": [container]});
        self.set_status(&format!("{pods}/weir-{node}"), &status);
    }

    fn set_status(&self, path: &str, status: &Value) {
        let (path, change) = (format!("{path}/status"), json!({"status": status}));
        self.cluster.api().request("PATCH", &path, Some(&change)).unwrap();
    }

    /// The Service `shop/NAME`, not yet applied.
    pub fn shop(&self, name: &str) -> Service {
        let mut service = self.service().named(name);
        service.namespace = "shop".into();
        service
    }

    /// A program as the administrator runs it, with kubectl and the plugin on the `PATH`.
    pub fn shell(&self, line: &str) -> Command {
        let programs = [tools::plugin(), tools::installed("kubectl")];
        let folders = programs.iter().map(|program| program.parent().unwrap().to_owned());
        let path = env::var_os("PATH").unwrap();
        let mut shell = self.switch.command("sh");
        shell
            .args(["-c", &format!("cd '{}' && exec {line}", self.folder().display())])
            .env("PATH", env::join_paths(folders.chain(env::split_paths(&path))).unwrap())
            .env("HOME", self.folder())
            .env("KUBECONFIG", self.cluster.api().kubeconfig("admin"))
            .env_remove("WEIR_NAMESPACE");
        shell
    }

    /// `kubectl weir WORDS`, with a timeout that no slow machine reaches, unless they give one.
    pub fn command(&self, words: &str) -> Command {
        let timeout = if words.contains("--timeout") { "" } else { "--timeout=10m" };
        let (verb, rest) = words.split_once(' ').unwrap_or((words, ""));
        self.shell(&format!("kubectl weir {verb} {timeout} {rest}"))
    }

    pub fn run(&self, words: &str) -> Ran {
        Ran::of(self.command(words))
    }

    /// The document that `-o json` prints with this exit code.
    #[track_caller]
    pub fn json(&self, words: &str, code: i32) -> Value {
        let ran = self.run(&format!("{words} -o json"));
        assert!(ran.code == code && ran.stderr.is_empty(), "{words}: {ran}");
        serde_json::from_str(&ran.stdout).unwrap_or_else(|error| panic!("{error}: {ran}"))
    }

    /// The one line of a command that asks no node.
    #[track_caller]
    pub fn refusal(&self, words: &str) -> String {
        let ran = self.run(words);
        assert!(ran.code == 2 && ran.stdout.is_empty() && ran.stderr.lines().count() == 1, "{ran}");
        ran.stderr
    }
}

pub fn running() -> Value {
    json!({"running": {}})
}

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(mut command: Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        let ran = Self { code: output.status.code().unwrap_or(-1), stdout, stderr };
        // A test shows this only if it fails.
        println!("{}: {ran}", command.get_args().last().unwrap_or_default().display());
        ran
    }

    #[track_caller]
    pub fn says(&self, code: i32, phrases: &[&str]) {
        assert_eq!(self.code, code, "{self}");
        // Columns are as wide as their figures.
        let words = self.stdout.split(' ').filter(|word| !word.is_empty());
        let text = words.collect::<Vec<_>>().join(" ");
        for phrase in phrases {
            assert!(text.contains(phrase), "no {phrase:?} in {self}");
        }
    }
}

impl std::fmt::Display for Ran {
    fn fmt(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(to, "exit code {}\n{}--- stderr\n{}", self.code, self.stdout, self.stderr)
    }
}

/// One field of each element of an array.
#[track_caller]
pub fn column<'a>(array: &'a Value, field: &str) -> Vec<&'a str> {
    array.as_array().unwrap().iter().map(|element| element[field].as_str().unwrap()).collect()
}

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}
