//! The agent's own memory does not follow the flows, and its maps fit under its memory limit.

mod cgroup;
mod flat;
mod limit;
mod support;
