//! The operator's commands, on real nodes and with only the capabilities of weir's pod.

mod canary;
mod drops;
mod flows;
mod monitoring;
mod outages;
mod plain;
mod preflight;
mod questions;
mod report;
mod services;
mod socket_lb;
mod status;
mod support;
mod trace;
