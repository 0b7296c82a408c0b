//! What each port answers. The bodies and headers are kube-proxy's, byte for byte.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use http_body_util::Full;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::state::{Readiness, Shared};
use crate::metrics;

const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";
/// Go's zero time.
const NEVER: &str = "0001-01-01T00:00:00Z";

type Response = http::Response<Full<Bytes>>;

/// What a listening socket is for.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Port {
    Health,
    Metrics,
    Probe,
    Check { port: u16, ipv6: bool },
}

pub(super) async fn answer(shared: Arc<Shared>, port: Port, path: &str) -> Response {
    match (port, path) {
        (Port::Check { port, ipv6 }, _) => service_health(&shared, port, ipv6),
        (Port::Health, "/healthz") => proxy_health(&shared, false),
        (Port::Health, "/livez") => proxy_health(&shared, true),
        (Port::Metrics, "/metrics") => scrape(shared).await,
        (Port::Metrics, "/healthz") => respond(StatusCode::OK, TEXT, "ok"),
        (Port::Metrics, "/proxyMode") => respond(StatusCode::OK, TEXT, shared.mode.name()),
        (Port::Metrics, "/configz") => {
            respond(StatusCode::OK, JSON, shared.settings.configz.clone())
        }
        (Port::Probe, "/readyz") => match shared.state().readiness {
            Readiness::Starting => verdict(false, "still loading its programs or listing Services"),
            Readiness::Ready => verdict(true, ""),
            Readiness::Retired => verdict(
                false,
                "`weir cleanup` has released its programs; restart it to serve again",
            ),
        },
        (Port::Probe, "/livez") => {
            verdict(shared.state().healthy(), "a change has waited for twice the sync period")
        }
        _ => not_found(),
    }
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

fn not_found() -> Response {
    respond(StatusCode::NOT_FOUND, TEXT, "404 page not found\n")
}

fn status(ok: bool) -> StatusCode {
    if ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

fn verdict(ok: bool, why_not: &'static str) -> Response {
    respond(status(ok), TEXT, if ok { "ok" } else { why_not })
}

async fn scrape(shared: Arc<Shared>) -> Response {
    // Scrapes take turns here, where one whose client has gone leaves the queue.
    let turn = shared.scrape_turn.clone().lock_owned().await;
    let rendering = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        shared.metrics.render()
    });
    match rendering.await {
        Ok(text) => respond(StatusCode::OK, metrics::CONTENT_TYPE, text),
        Err(error) => respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ProxyHealth<'a> {
    last_updated: &'a str,
    current_time: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_eligible: Option<bool>,
    healthy: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    status: BTreeMap<&'static str, FamilyHealth<'a>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FamilyHealth<'a> {
    last_updated: &'a str,
    healthy: bool,
}

fn proxy_health(shared: &Shared, livez: bool) -> Response {
    let state = shared.state();
    let (healthy, now) = (state.healthy(), Timestamp::now().to_string());
    let ok = healthy && (livez || state.node_eligible);
    let last_sync = state.last_sync.map_or_else(|| NEVER.to_owned(), |time| time.to_string());
    let body = ProxyHealth {
        last_updated: if ok { &now } else { &last_sync },
        current_time: &now,
        node_eligible: (!livez).then_some(state.node_eligible),
        healthy,
        status: (["IPv4", "IPv6"].into_iter().zip(state.families))
            .filter(|&(_, running)| running && state.last_sync.is_some())
            .map(|(family, _)| (family, FamilyHealth { last_updated: &last_sync, healthy }))
            .collect(),
    };
    drop(state);
    shared.metrics.health_answered(livez, ok);
    respond(status(ok), JSON, serde_json::to_vec(&body).expect("its keys are strings"))
}

fn service_health(shared: &Shared, port: u16, ipv6: bool) -> Response {
    let state = shared.state();
    let Some((_, check)) = state.check(port, ipv6) else { return not_found() };
    let endpoints = check.local_endpoints[usize::from(ipv6)].unwrap_or(0);
    let (namespace, name, healthy) = (json!(check.namespace), json!(check.name), state.healthy());
    let body = format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\
         \t\"localEndpoints\": {endpoints},\n\t\"serviceProxyHealthy\": {healthy}\n}}"
    );
    let mut response = respond(status(endpoints > 0 && healthy), JSON, body);
    response.headers_mut().insert("x-load-balancing-endpoint-weight", endpoints.into());
    response
}
