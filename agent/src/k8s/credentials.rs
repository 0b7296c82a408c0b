//! Where the API server is, and how to prove who we are.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use kube::config::{AuthInfo, Cluster, Config, Kubeconfig};

use super::error::printable;
use super::proxy;
use crate::config::ApiSettings;
use crate::text;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub(super) fn load(settings: &ApiSettings) -> Result<Config> {
    let master = settings.master.as_deref().map(server_url).transpose().context("--master")?;
    let mut config = match (&settings.kubeconfig, master) {
        (Some(path), master) => {
            let text =
                text::read(path, text::SETTINGS_LIMIT).context("cannot read the kubeconfig")?;
            from_kubeconfig(&text, path.parent().unwrap_or(path), master.as_ref())
                .with_context(|| format!("kubeconfig {}", path.display()))?
        }
        (None, Some(master)) => with_service_account(master),
        (None, None) => Config::incluster().ok().context(
            "no API server is known: give --kubeconfig or --master, run in a pod with a service \
             account, or serve files with --manifests",
        )?,
    };
    if config.cluster_url.scheme_str() == Some("http") {
        // Otherwise the system's roots are loaded, and an image may have none.
        config.root_cert = Some(Vec::new());
    }
    Ok(config)
}

fn server_url(text: &str) -> Result<Uri> {
    let text = text.trim();
    let full = if text.contains("://") { text.into() } else { format!("https://{text}") };
    let url = full.parse().ok().filter(|url: &Uri| {
        matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some()
    });
    url.with_context(|| format!("{text:?} is not a server address such as https://192.0.2.1:6443"))
}

/// In a pod, `--master` alone replaces the `kubernetes` ClusterIP, which needs weir to work.
fn with_service_account(master: Uri) -> Config {
    let mut config = Config::new(master);
    let (token, authority) =
        (format!("{SERVICE_ACCOUNT}/token"), format!("{SERVICE_ACCOUNT}/ca.crt"));
    if config.cluster_url.scheme_str() == Some("https") && Path::new(&token).exists() {
        config.auth_info.token_file = Some(token);
        config.root_cert_file = Some(authority.into());
    }
    config
}

fn from_kubeconfig(text: &str, folder: &Path, master: Option<&Uri>) -> Result<Config> {
    let mut file = parse(text)?;
    ensure!(
        !file.contexts.is_empty(),
        "it has no context; a kubeconfig has clusters, users, contexts and a current-context"
    );
    if file.current_context.as_deref().is_none_or(str::is_empty) {
        let [only] = &file.contexts[..] else {
            bail!("it has several contexts and no current-context");
        };
        file.current_context = Some(only.name.clone());
    }
    let current = file.contexts.iter().find(|one| Some(&one.name) == file.current_context.as_ref());
    let context = current.and_then(|named| named.context.clone()).with_context(|| {
        let name = file.current_context.as_deref().unwrap_or_default();
        format!("its current-context {name:?} is not among its contexts")
    })?;
    let user = match context.user.filter(|user| !user.is_empty()) {
        Some(user) => {
            let found = file.auth_infos.into_iter().find(|named| named.name == user);
            let missing =
                || format!("its context names the user {user:?}, who is not among its users");
            found.with_context(missing)?.auth_info
        }
        None => None,
    };
    let name = &context.cluster;
    let cluster = file.clusters.into_iter().find(|named| named.name == *name);
    let cluster = cluster.and_then(|named| named.cluster).with_context(|| {
        format!("its context names the cluster {name:?}, which is not among its clusters")
    })?;
    config(cluster, user.unwrap_or_default(), folder, master)
}

/// kube's own conversion reads `HTTPS_PROXY` and `NO_PROXY`, and fails on values that client-go
/// takes, such as a list that ends in a comma.
fn config(
    mut cluster: Cluster,
    mut user: AuthInfo,
    folder: &Path,
    master: Option<&Uri>,
) -> Result<Config> {
    let server = match master {
        Some(master) => master.clone(),
        None => server_url(cluster.server.as_deref().context("its cluster has no server")?)?,
    };
    cluster.server = Some(server.to_string());
    resolve(&mut cluster.certificate_authority, folder);
    unwrap_base64(&mut cluster.certificate_authority_data);
    resolve(&mut user.client_certificate, folder);
    resolve(&mut user.client_key, folder);
    resolve(&mut user.token_file, folder);
    unwrap_base64(&mut user.client_certificate_data);
    if let Some(exec) = &mut user.exec {
        if exec.command.as_ref().is_some_and(|command| command.contains('/')) {
            resolve(&mut exec.command, folder);
        }
        exec.cluster = exec.provide_cluster_info.then(|| (&cluster).try_into()).transpose()?;
    }

    let mut config = Config::new(server);
    config.root_cert = authorities(&cluster)?;
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    config.tls_server_name = cluster.tls_server_name;
    config.disable_compression = cluster.disable_compression.unwrap_or_default();
    let proxy_url = cluster.proxy_url.as_deref().filter(|url| !url.is_empty());
    config.proxy_url = proxy_url.map(proxy::parse).transpose().context("proxy-url")?;
    config.auth_info = user;
    Ok(config)
}

/// `None` stands for the system's.
fn authorities(cluster: &Cluster) -> Result<Option<Vec<Vec<u8>>>> {
    let bundle = match (&cluster.certificate_authority_data, &cluster.certificate_authority) {
        (Some(data), _) => BASE64_STANDARD.decode(data).context("certificate-authority-data")?,
        (None, Some(path)) => fs::read(path).with_context(|| format!("cannot read {path:?}"))?,
        (None, None) => return Ok(None),
    };
    let blocks = pem::parse_many(bundle).context("the certificate authority is not PEM")?;
    let certificates = blocks.into_iter().filter(|block| block.tag() == "CERTIFICATE");
    Ok(Some(certificates.map(pem::Pem::into_contents).collect()))
}

fn parse(text: &str) -> Result<Kubeconfig> {
    // No snippet in errors: it could show a token or key.
    let options = serde_saphyr::options! {
        with_snippet: false,
        duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
    };
    if let Ok(json) = serde_json::from_str(text) {
        return Ok(json);
    }
    let documents: Vec<Kubeconfig> = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| {
            anyhow::Error::msg(printable(
                &error.render_with_formatter(&serde_saphyr::UserMessageFormatter),
            ))
        })?;
    Ok(documents.into_iter().try_fold(Kubeconfig::default(), Kubeconfig::merge)?)
}

/// Paths count from the kubeconfig's folder, and an empty one is none.
fn resolve(path: &mut Option<String>, folder: &Path) {
    let given = path.take().filter(|path| !path.is_empty());
    *path = given.map(|path| folder.join(path).to_string_lossy().into_owned());
}

/// `base64` breaks its output into lines.
fn unwrap_base64(data: &mut Option<String>) {
    let joined = data.take().map(|data| data.split_whitespace().collect::<String>());
    *data = joined.filter(|data| !data.is_empty());
}
