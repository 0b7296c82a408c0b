//! The running agent. One task owns the model and the Service maps; threads of their own follow
//! the host, collect expired flows and answer HTTP.

mod agent;
mod cluster;
mod faults;
mod node;
mod notices;
mod opening;
mod remembered;
mod telemetry;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

pub use crate::compat::run::*;

use self::agent::Agent;
use self::cluster::Cluster;
use self::opening::{Opening, Stage};
use crate::config::{Additions, Settings};
use crate::dataplane::{PinDir, explain_lack_of_memory};
use crate::http::Servers;
use crate::metrics::{Metrics, Reading};

/// Serves until SIGTERM or SIGINT. However it ends, the programs go on serving what they have.
pub fn run(settings: Settings) -> anyhow::Result<()> {
    run_with(settings, Additions::default())
}

pub(crate) fn run_with(settings: Settings, additions: Additions) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the runtime")?;
    let outcome = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::select! {
            outcome = Box::pin(serve(settings, additions)) => return outcome,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        info!("stopping; Services keep working as they are until the next agent starts");
        Ok(())
    });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome.map_err(explain_lack_of_memory)
}

async fn serve(settings: Settings, additions: Additions) -> anyhow::Result<()> {
    let pins = PinDir::prepare(&settings.pin_dir)?;
    let metrics = Metrics::new();
    let http = Servers::start(&settings, metrics.clone())?;
    let mut cluster = Cluster::connect(&settings, &additions, metrics.clone())?;
    http.set_families(cluster.model.policy().families);

    // The verifier and the first lists take about as long as each other.
    let mut opening = Opening::start(pins, &settings)?;
    let (mut standing_by, mut remembered) = (false, None);
    let dataplane = loop {
        tokio::select! {
            stage = opening.next() => match stage? {
                Stage::StandingBy => standing_by = true,
                Stage::Remembered(found) => {
                    found.answer_health_checks(&settings, &http)?;
                    remembered = Some(found);
                }
                Stage::Open(dataplane) => break dataplane,
            },
            () = cluster.follow() => {}
        }
        // In a surge, the old agent is stopped only once this one is ready.
        if standing_by && cluster.model.is_complete() {
            http.set_ready();
        }
    };
    Agent::adopt(
        settings,
        additions,
        cluster,
        dataplane,
        remembered,
        http.clone(),
        metrics.clone(),
    )?
    .serve()
    .await?;

    http.set_retired();
    metrics.set_draining(true);
    // The reader holds the dataplane, and with it the lock that `weir cleanup` waits for.
    metrics.read_with(|| Ok(Reading::default()));
    http.synced(None);
    // An agent that exited would be restarted, and would take the node again.
    info!("the node is drained and left to kube-proxy; idling until stopped");
    std::future::pending().await
}
