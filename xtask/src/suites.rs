//! The test programs, and which of them need root.

use anyhow::Result;

use crate::{
    cargo::{self, Built, Executable, Kind, Profile},
    paths,
    process::announce,
    setup::Need,
};

/// Part of the names of a few root tests that load every program and pass traffic.
pub const SMOKE: &str = "smoke";

/// What the root tests run, on any kernel.
pub const ROOT_NEEDS: [Need; 6] = [
    Need::Compiler,
    Need::Lab,
    Need::Kubernetes,
    Need::OldestApiServer,
    Need::Neighbours,
    Need::Released,
];

pub fn build() -> Result<Built> {
    announce("building the tests");
    cargo::build(Profile::Debug, &["--all-targets"])
}

pub fn needs_root(tests: &Executable) -> bool {
    tests.kind == Kind::IntegrationTests && tests.package == paths::workspace().join("tests")
}

pub fn root(built: &Built) -> impl Iterator<Item = &Executable> {
    built.0.iter().filter(|suite| needs_root(suite))
}
