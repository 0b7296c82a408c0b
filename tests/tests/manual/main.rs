//! The manual: its commands run, and its links lead somewhere.

mod commands;
mod kinds;
mod links;
mod page;
mod stage;
