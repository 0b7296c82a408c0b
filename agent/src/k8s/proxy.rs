//! Which HTTP or SOCKS proxy stands before the API server. The rules are client-go's.

use std::env;

use anyhow::{Context, Result};
use http::Uri;
use http::uri::Authority;
use hyper_util::client::proxy::matcher::Matcher;

const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

/// The error does not quote `text`, which may hold a password.
pub(super) fn parse(text: &str) -> Result<Uri> {
    let text = text.trim();
    let full = if text.contains("://") { text.into() } else { format!("http://{text}") };
    let url = full.parse().ok().filter(|url: &Uri| {
        matches!(url.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"))
    });
    url.context("it is not an http, https or socks5 URL such as http://192.0.2.1:3128")
}

pub(super) fn from_environment(server: &Uri) -> Option<Uri> {
    let variable = |name: &str| {
        let spellings = [name.to_owned(), name.to_lowercase()].into_iter();
        spellings.filter_map(|name| env::var(name).ok()).find(|value| !value.is_empty())
    };
    let proxy = parse(&variable("HTTPS_PROXY")?)
        .inspect_err(|error| tracing::warn!("ignoring HTTPS_PROXY: {error}"))
        .ok()?;
    applies(&proxy, server, &variable("NO_PROXY").unwrap_or_default()).then_some(proxy)
}

fn applies(proxy: &Uri, server: &Uri, no_proxy: &str) -> bool {
    // The matcher knows no ports, and its `*` stands for names only.
    let address = server.authority().map_or("", Authority::as_str);
    let is_listed = no_proxy.split(',').any(|entry| ["*", address].contains(&entry.trim()));
    let matcher = Matcher::builder().https(proxy.to_string()).no(format!("{no_proxy},{LOOPBACK}"));
    !is_listed && matcher.build().intercept(server).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_and_loopback_are_reached_directly() {
        let proxy = parse("user:secret@192.0.2.9:3128").unwrap();
        for (server, no_proxy, proxied) in [
            ("https://192.0.2.1:6443", "", true),
            ("https://192.0.2.1:6443", "10.0.0.0/8, .example.org,", true),
            ("https://192.0.2.1:6443", "192.0.2.1:443", true),
            ("https://192.0.2.1:6443", "192.0.2.1:6443", false),
            ("https://192.0.2.1:6443", "a,, 192.0.2.0/24,", false),
            ("https://192.0.2.1:6443", "*", false),
            ("https://[2001:db8::1]:6443", "2001:db8::/32", false),
            ("https://api.example.org", ".example.org", false),
            ("https://127.0.0.1:7445", "", false),
            ("https://localhost:7445", "", false),
            ("http://192.0.2.1:8080", "", false),
        ] {
            let found = applies(&proxy, &server.parse().unwrap(), no_proxy);
            assert_eq!(found, proxied, "{server} with NO_PROXY={no_proxy}");
        }
    }
}
