//! A backend's failure, in the words that Events and the commands share.

use std::net::{IpAddr, SocketAddr};

use weir_abi::BackendId;
use weir_abi::health::{Failure, Health};

use super::Protocol;

/// Where it last failed, as `10.244.1.5:8080/TCP`.
pub(crate) fn describe_backend(subject: &BackendId, record: &Health) -> String {
    let protocol = Protocol::from_number(record.protocol).unwrap_or(Protocol::Tcp);
    format!("{}/{protocol}", SocketAddr::new(IpAddr::from(subject.address), record.port))
}

/// Completes "it ...".
pub(crate) const fn symptom(failure: Failure) -> &'static str {
    match failure {
        Failure::Refuses => "refuses",
        Failure::Silent => "is silent",
        Failure::Unreachable => "is unreachable",
    }
}

pub(crate) const fn likely_cause(failure: Failure) -> &'static str {
    match failure {
        Failure::Refuses => {
            "Nothing listens on that port: compare the Service's targetPort with the pod's, and see \
             whether the pod has crashed or listens only on localhost."
        }
        Failure::Silent => {
            "Its pod or its node may be down, or a firewall or NetworkPolicy drops the traffic."
        }
        Failure::Unreachable => {
            "There is no route to it: its pod or its node may be gone, the CNI may lack a route, or a \
             firewall rejects the traffic."
        }
    }
}
