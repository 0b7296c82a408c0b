//! `kubectl weir`, through the real kubectl and API server, against real agents.

mod explain;
mod flags;
mod kubelet;
mod manual;
mod report;
mod status;
mod support;
mod trace;
