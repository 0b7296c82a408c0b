//! Requests to the API server: rate-limited, observed, and with credentials that may rotate.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use tokio::time::{Instant, sleep_until, timeout};

use super::error::Error;
use super::framing::Encoding;
use super::transport::Transport;
use super::{keepalive, wire};
use crate::config::ApiSettings;

const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const AGENT: &str = concat!("weir/", env!("CARGO_PKG_VERSION"));

/// Sees every request, for the `rest_client_*` metrics.
pub trait Observer: Send + Sync {
    /// `code` is `None` if no answer came. `latency` runs to the answer's headers.
    fn request(&self, method: &str, host: &str, code: Option<u16>, latency: Duration);
}

#[derive(Clone)]
pub struct Client(Arc<Shared>);

struct Shared {
    settings: ApiSettings,
    observer: Option<Arc<dyn Observer>>,
    transport: Mutex<Transport>,
    /// When the requests made so far will have been paid for at the allowed rate.
    paid_until: Mutex<Instant>,
}

/// A successful answer whose body is still to come.
pub(super) struct Response {
    pub encoding: Encoding,
    body: Body,
    patience: Duration,
}

impl Client {
    /// Reads the kubeconfig and the files that it names; connects only when first used.
    pub fn new(
        settings: &ApiSettings,
        observer: Option<Arc<dyn Observer>>,
    ) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(Shared {
            settings: settings.clone(),
            observer,
            transport: Mutex::new(Transport::new(settings)?),
            paid_until: Mutex::new(Instant::now()),
        })))
    }

    /// The API server's host and port.
    pub fn host(&self) -> String {
        lock(&self.0.transport).host.clone()
    }

    /// `patience` bounds the wait for the answer, and then for each part of its body.
    pub(super) async fn get(&self, path: &str, patience: Duration) -> Result<Response, Error> {
        self.send(Method::GET, path, Bytes::new(), patience).await
    }

    pub(super) async fn post(
        &self,
        path: &str,
        json: Bytes,
        patience: Duration,
    ) -> Result<(), Error> {
        let mut response = self.send(Method::POST, path, json, patience).await?;
        // Only a connection whose answer was read can be used again.
        while response.chunk().await?.is_some() {}
        Ok(())
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
        patience: Duration,
    ) -> Result<Response, Error> {
        self.wait_for_turn().await;
        let Transport { client, direct, host, token, .. } = self.transport();
        let accept = if self.0.settings.protobuf {
            "application/vnd.kubernetes.protobuf, application/json"
        } else {
            "application/json"
        };
        let mut request = Request::builder().method(&method).uri(path);
        request = request.header(ACCEPT, accept).header(USER_AGENT, AGENT);
        if !body.is_empty() {
            request = request.header(CONTENT_TYPE, "application/json");
        }
        if let Some(token) = token {
            request = request.header(AUTHORIZATION, token);
        }
        let request = request.body(body).map_err(Error::transport)?;

        let started = Instant::now();
        let answer = match (exchange(&client, request.clone(), patience).await, direct) {
            (Err(error), Some(direct)) => {
                tracing::warn!("cannot reach {host} through HTTPS_PROXY; trying directly: {error}");
                lock(&self.0.transport).bypass_proxy();
                exchange(&direct, request, patience).await
            }
            (answer, _) => answer,
        };
        let code = answer.as_ref().ok().map(http::Response::status);
        if let Some(observer) = &self.0.observer {
            let code = code.map(|code| code.as_u16());
            observer.request(method.as_str(), &host, code, started.elapsed());
        }
        if matches!(code, None | Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) {
            self.reload().await;
        }
        Response::accept(answer?, patience).await
    }

    async fn wait_for_turn(&self) {
        let ApiSettings { qps, burst, .. } = self.0.settings;
        // As in client-go, a rate below zero means no limit.
        if qps <= 0.0 {
            return;
        }
        let cost = Duration::from_secs_f64(qps.recip().min(3600.0));
        let now = Instant::now();
        let owed = {
            let mut paid_until = lock(&self.0.paid_until);
            *paid_until = (*paid_until).max(now) + cost;
            *paid_until - now
        };
        if let Some(wait) = owed.checked_sub(cost * burst.max(1)) {
            sleep_until(now + wait).await;
        }
    }

    fn transport(&self) -> Transport {
        let mut transport = lock(&self.0.transport);
        transport.refresh_token();
        transport.clone()
    }

    /// Takes up a new certificate, authority, token or server, and drops idle connections, which
    /// may be as dead as the one that failed.
    async fn reload(&self) {
        let settings = self.0.settings.clone();
        // A credential plugin may take its time.
        match tokio::task::spawn_blocking(move || Transport::new(&settings)).await {
            Ok(Ok(transport)) => *lock(&self.0.transport) = transport,
            Ok(Err(error)) => tracing::warn!("keeping the API credentials in use: {error:#}"),
            Err(_) => {}
        }
    }
}

async fn exchange(
    client: &kube::Client,
    request: Request<Bytes>,
    patience: Duration,
) -> Result<http::Response<Body>, Error> {
    let answer = timeout(patience, client.send(request.map(Body::from))).await;
    let answer = answer.map_err(|_| Error::Silent(patience))?.map_err(Error::of_client)?;
    if let Some(Err(error)) = answer.extensions().get().map(keepalive::enable) {
        tracing::warn!("cannot turn TCP keepalive on for the API server: {error}");
    }
    Ok(answer)
}

impl Response {
    async fn accept(answer: http::Response<Body>, patience: Duration) -> Result<Self, Error> {
        let (head, body) = answer.into_parts();
        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let protobuf = header(CONTENT_TYPE).is_some_and(|kind| kind.starts_with(PROTOBUF));
        let encoding = if protobuf { Encoding::Protobuf } else { Encoding::Json };
        if head.status.is_success() {
            return Ok(Self { encoding, body, patience });
        }
        let body = timeout(patience, Limited::new(body, 1 << 20).collect()).await;
        let body = body.ok().and_then(Result::ok).unwrap_or_default().to_bytes();
        let status = encoding.unwrap(body.clone()).and_then(|raw| encoding.decode(raw));
        Err(Error::Refused {
            code: head.status,
            message: status.map_or_else(
                |_| String::from_utf8_lossy(&body).into_owned(),
                |status: wire::Status| status.message,
            ),
            retry_after: header(RETRY_AFTER)
                .and_then(|seconds| seconds.parse().ok())
                .map(Duration::from_secs),
        })
    }

    /// `None` at the end of the body.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let frame = timeout(self.patience, self.body.frame()).await;
        let frame = frame.map_err(|_| Error::Silent(self.patience))?;
        let frame = frame.transpose().map_err(Error::of_client)?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
