//! The agent and its commands against a real API server and real maps.

mod api_server;
mod commands;
mod proxies;
