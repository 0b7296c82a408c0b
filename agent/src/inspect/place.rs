//! An address, a network or a port to filter by.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Place {
    pub(crate) network: Option<IpNet>,
    pub(crate) port: Option<u16>,
}

impl Place {
    pub fn holds(&self, end: SocketAddr) -> bool {
        self.network.is_none_or(|network| network.contains(&end.ip()))
            && self.port.is_none_or(|port| port == end.port())
    }
}

impl FromStr for Place {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (network, port) = if let Ok(ip) = text.parse::<IpAddr>() {
            (Some(ip.to_canonical().into()), None)
        } else if let Ok(end) = text.parse::<SocketAddr>() {
            (Some(end.ip().to_canonical().into()), Some(end.port()))
        } else if let Some(Ok(port)) = text.strip_prefix(':').map(str::parse) {
            (None, Some(port))
        } else {
            (
                Some(text.parse().map_err(|_| "expected IP, IP:PORT, [IPv6]:PORT, CIDR or :PORT")?),
                None,
            )
        };
        Ok(Self { network, port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_holds_what_it_names() {
        let ends = ["10.0.0.1:80", "10.0.0.2:81", "[::80]:80"];
        for (place, held) in [
            ("10.0.0.1", [true, false, false]),
            ("::ffff:10.0.0.1", [true, false, false]),
            ("10.0.0.1:81", [false, false, false]),
            ("10.0.0.9/24", [true, true, false]),
            (":80", [true, false, true]),
            ("::80", [false, false, true]),
            ("[::80]:80", [false, false, true]),
        ] {
            let parsed: Place = place.parse().unwrap();
            assert_eq!(ends.map(|end| parsed.holds(end.parse().unwrap())), held, "{place}");
        }
        for bad in ["", ":", "web", "10.0.0.1:65536", "10.0.0.0/33"] {
            assert!(bad.parse::<Place>().is_err(), "{bad}");
        }
    }
}
