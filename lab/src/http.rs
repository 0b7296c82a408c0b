//! Just enough HTTP for health checks and metrics.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::SocketAddr;

use crate::{Failure, Host, Probe};

#[derive(Clone, Debug)]
pub struct Response {
    pub status: u16,
    /// By their names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

impl Host {
    pub fn get(&self, server: SocketAddr, path: &str) -> Result<Response, Failure> {
        self.tcp(server).get(path)
    }
}

impl Probe {
    pub fn get(&self, path: &str) -> Result<Response, Failure> {
        let mut socket = self.connect()?.socket;
        // Version 1.0 gets a body that is not chunked, and ends with the connection.
        socket.write_all(
            format!("GET {path} HTTP/1.0\r\nHost: {}\r\n\r\n", self.target).as_bytes(),
        )?;
        let mut text = String::new();
        socket.read_to_string(&mut text)?;
        parse(&text).ok_or(if text.is_empty() { Failure::Reset } else { Failure::Corrupt })
    }
}

fn parse(text: &str) -> Option<Response> {
    let (head, body) = text.split_once("\r\n\r\n")?;
    let mut lines = head.lines();
    let status = lines.next()?.split(' ').nth(1)?.parse().ok()?;
    let headers = lines
        .filter_map(|line| line.split_once(':'))
        .map(|(name, value)| (name.to_lowercase(), value.trim().to_owned()))
        .collect();
    Some(Response { status, headers, body: body.to_owned() })
}
