//! The `kube::Client` for one reading of the kubeconfig.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result};
use http::{HeaderValue, Uri};
use kube::client::ClientBuilder;

use super::{credentials, proxy};
use crate::config::ApiSettings;
use crate::text;

/// Made at its first use, since that takes a Tokio runtime.
pub(super) type KubeClient = Arc<LazyLock<kube::Client, Box<dyn FnOnce() -> kube::Client + Send>>>;

#[derive(Clone)]
pub(super) struct Transport {
    pub client: KubeClient,
    /// Goes past the proxy, if `client` has one from the environment.
    pub direct: Option<KubeClient>,
    pub host: String,
    token_file: Option<PathBuf>,
    /// The file's last content, for when it cannot be read.
    pub token: Option<HeaderValue>,
}

impl Transport {
    pub fn new(settings: &ApiSettings) -> Result<Self> {
        let mut config = credentials::load(settings)?;
        // kube would send the file's final newline, and notice a new token only after a minute.
        let token_file = config.auth_info.token_file.take().map(PathBuf::from);
        let token = match token_file.as_deref().map(read_token) {
            Some(Err(_)) if config.auth_info.token.is_some() => None,
            Some(token) => {
                config.auth_info.token = None;
                Some(token?)
            }
            None => None,
        };
        config.connect_timeout = Some(Duration::from_secs(10));
        // The callers retry, with pauses that keep a cluster's nodes apart.
        config.default_retry = false;

        let mut direct = None;
        if config.proxy_url.is_none()
            && let Some(proxy) = proxy::from_environment(&config.cluster_url)
        {
            direct = Some(client(config.clone())?);
            config.proxy_url = Some(proxy);
        }
        let host = host_and_port(&config.cluster_url).to_owned();
        Ok(Self { client: client(config)?, direct, host, token_file, token })
    }

    /// This lasts until the next reading, which a failure of the direct way brings about.
    pub fn bypass_proxy(&mut self) {
        if let Some(direct) = self.direct.take() {
            self.client = direct;
        }
    }

    pub fn refresh_token(&mut self) {
        if let Some(Ok(token)) = self.token_file.as_deref().map(read_token) {
            self.token = Some(token);
        }
    }
}

fn client(config: kube::Config) -> Result<KubeClient> {
    let builder =
        ClientBuilder::try_from(config).context("cannot use the credentials for the API server")?;
    Ok(Arc::new(LazyLock::new(Box::new(|| builder.build()))))
}

fn host_and_port(url: &Uri) -> &str {
    url.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default()
}

fn read_token(path: &Path) -> Result<HeaderValue> {
    let text = text::read(path, text::SETTINGS_LIMIT).context("cannot read the API token")?;
    let header = HeaderValue::try_from(format!("Bearer {}", text.trim())).ok();
    let header = header.filter(|_| !text.trim().is_empty());
    let mut header = header.with_context(|| format!("{} holds no token", path.display()))?;
    header.set_sensitive(true);
    Ok(header)
}
