//! What is in deploy/, against a real API server.

mod install;
mod metrics;
mod pod_security;
mod support;
mod values;
