//! A real etcd and kube-apiserver, in the switch's namespace.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{error, fmt, fs};

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::addresses::{SERVICE_CIDRS, SWITCH};
use crate::process::tail;
use crate::{Host, Process, Signal, eventually_within, scaled, stdout_of, tools};

/// `kube-proxy` has the role that Kubernetes gives kube-proxy; `nobody` has none.
const TOKENS: &str =
    "admin,admin,1,system:masters\nkube-proxy,system:kube-proxy,2\nnobody,nobody,3\n";

#[derive(Debug)]
pub struct ApiError {
    /// The HTTP status; zero if there was no answer.
    pub code: u16,
    pub message: String,
}

impl fmt::Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "status {}: {}", self.code, self.message)
    }
}

impl error::Error for ApiError {}

impl ApiError {
    fn unanswered(cause: impl fmt::Display) -> Self {
        Self { code: 0, message: cause.to_string() }
    }
}

pub struct ApiServer {
    host: Host,
    folder: PathBuf,
    program: PathBuf,
    flags: Vec<String>,
    client: kube::Client,
    runtime: Runtime,
    server: Mutex<Option<Process>>,
    _etcd: Process,
}

impl ApiServer {
    pub const PORT: u16 = 6443;

    /// Starts the programs, and does not wait for them.
    pub(crate) fn new(host: &Host, folder: PathBuf, program: PathBuf, flags: &[String]) -> Self {
        fs::create_dir(&folder).expect("the lab's folder is writable");
        let mut etcd = host.command(tools::installed("etcd"));
        // The host's own `/run` is in memory, where syncing costs nothing.
        etcd.arg("--data-dir=/run/etcd");
        let etcd = Process::start(etcd, &folder.join("etcd.log"));
        write_credentials(&folder);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .expect("a runtime starts");
        let client = runtime.block_on(async {
            let file = Kubeconfig::read_from(folder.join("admin.kubeconfig"))
                .expect("the kubeconfig reads");
            let config =
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await;
            let mut config = config.expect("the kubeconfig is valid");
            config.proxy_url = None;
            kube::Client::try_from(config).expect("a client can be made")
        });
        let api = Self {
            host: host.clone(),
            folder,
            program,
            flags: flags.to_vec(),
            client,
            runtime,
            server: Mutex::default(),
            _etcd: etcd,
        };
        api.launch();
        api
    }

    /// Holds `ca.crt`, `ca.key`, `server.crt`, `server.key`, `tokens` and the logs.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The kubeconfig of `admin`, `kube-proxy` or `nobody`. Each one's token is its name.
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.folder.join(format!("{user}.kubeconfig"))
    }

    /// kubectl, as the administrator.
    pub fn kubectl(&self) -> Command {
        let mut command = self.host.command(tools::installed("kubectl"));
        command
            .env("KUBECONFIG", self.kubeconfig("admin"))
            .env("KUBECACHEDIR", self.folder.join("cache"));
        command
    }

    /// Kills the API server. etcd keeps its data.
    pub fn stop(&self) {
        self.server().take();
    }

    /// Starts the API server again, and waits until it is ready.
    pub fn start(&self) {
        self.launch();
        self.wait_ready();
    }

    pub fn signal(&self, signal: Signal) {
        self.server().as_mut().expect("the API server was started").signal(signal);
    }

    /// Sends a request as the administrator. A `PATCH` is a merge patch.
    pub fn request(
        &self,
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Value, ApiError> {
        let kind =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = ::http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", kind)
            .body(body.map(Value::to_string).unwrap_or_default().into_bytes())
            .map_err(ApiError::unanswered)?;
        let exchange = async {
            tokio::time::timeout(scaled(Duration::from_secs(30)), self.client.request_text(request))
                .await
        };
        match self.host.enter(|| self.runtime.block_on(exchange)).map_err(ApiError::unanswered)? {
            Ok(text) => Ok(serde_json::from_str(&text).unwrap_or(Value::String(text))),
            Err(kube::Error::Api(status)) => {
                Err(ApiError { code: status.code, message: status.message })
            }
            Err(error) => Err(ApiError::unanswered(error)),
        }
    }

    pub fn get(&self, path: &str) -> Result<Value, ApiError> {
        self.request("GET", path, None)
    }

    /// Creates or replaces an object, with its status.
    pub fn put(&self, object: &Value) -> Result<Value, ApiError> {
        let path = Self::path(object);
        let stored = match self.request("PUT", &path, Some(object)) {
            Err(ApiError { code: 404, .. }) => {
                self.request("POST", &collection(object), Some(object))
            }
            outcome => outcome,
        }?;
        let is_empty = |status: &Value| {
            status["loadBalancer"]["ingress"][0].is_null() && status["addresses"].is_null()
        };
        if is_empty(&object["status"]) && is_empty(&stored["status"]) {
            return Ok(stored);
        }
        self.request("PUT", &format!("{path}/status"), Some(object))
    }

    pub fn delete(&self, object: &Value) -> Result<(), ApiError> {
        self.request("DELETE", &Self::path(object), None).map(drop)
    }

    /// The URL path of an object.
    pub fn path(object: &Value) -> String {
        format!(
            "{}/{}",
            collection(object),
            object["metadata"]["name"].as_str().unwrap_or_default()
        )
    }

    pub(crate) fn wait_ready(&self) {
        eventually_within(Duration::from_mins(3), || {
            let mut server = self.server();
            let process = server.as_mut().expect("the API server was started");
            assert!(process.status().is_none(), "the API server ended:\n{}", tail(&process.log()));
            self.get("/readyz")?;
            // Once this exists, so do the namespace and the address allocators.
            Ok(self.get("/api/v1/namespaces/default/services/kubernetes")?)
        });
    }

    fn launch(&self) {
        let mut command = self.host.command(&self.program);
        for (flag, file) in [
            ("--token-auth-file", "tokens"),
            ("--tls-cert-file", "server.crt"),
            ("--tls-private-key-file", "server.key"),
            ("--client-ca-file", "ca.crt"),
            ("--service-account-key-file", "server.crt"),
            ("--service-account-signing-key-file", "server.key"),
        ] {
            command.arg(flag).arg(self.folder.join(file));
        }
        command.args([
            "--etcd-servers=http://127.0.0.1:2379",
            &format!("--advertise-address={}", SWITCH.v4),
            &format!("--service-cluster-ip-range={SERVICE_CIDRS}"),
            "--service-account-issuer=https://lab.invalid",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--enable-priority-and-fairness=false",
        ]);
        command.args(&self.flags);
        let mut server = self.server();
        assert!(server.is_none(), "the API server already runs");
        *server = Some(Process::start(command, &self.folder.join("kube-apiserver.log")));
    }

    fn server(&self) -> MutexGuard<'_, Option<Process>> {
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn collection(object: &Value) -> String {
    let text = |value: &Value| value.as_str().map(str::to_lowercase);
    let version = text(&object["apiVersion"]).expect("an object has an apiVersion");
    let kind = text(&object["kind"]).expect("an object has a kind");
    let root = if version.contains('/') { "apis" } else { "api" };
    match text(&object["metadata"]["namespace"]) {
        Some(namespace) => format!("/{root}/{version}/namespaces/{namespace}/{kind}s"),
        None => format!("/{root}/{version}/{kind}s"),
    }
}

fn write_credentials(folder: &Path) {
    let request = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    let script = format!(
        "{request} -subj /CN=lab -keyout ca.key -out ca.crt
         {request} -subj /CN=kube-apiserver -keyout server.key -out server.crt -CA ca.crt -CAkey ca.key \
            -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{},IP:10.96.0.1,IP:127.0.0.1",
        SWITCH.v4
    );
    stdout_of(Command::new("sh").args(["-ec", &script]).current_dir(folder));
    let write = |name: &str, text: &str| {
        fs::write(folder.join(name), text).expect("the lab's folder is writable");
    };
    write("tokens", TOKENS);
    for user in ["admin", "kube-proxy", "nobody"] {
        let server = format!("https://{}:{}", SWITCH.v4, ApiServer::PORT);
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
            "clusters": [{"name": "lab", "cluster": {"server": server, "certificate-authority": folder.join("ca.crt")}}],
            "users": [{"name": user, "user": {"token": user}}],
        });
        write(&format!("{user}.kubeconfig"), &kubeconfig.to_string());
    }
}
