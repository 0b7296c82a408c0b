//! Takes kube-proxy's leftovers off a node that weir serves.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use weir_abi::{FlowKey, family, state};

use super::flow_filter::FlowFilter;
use super::frontends::Frontends;
use super::kube_proxy;
use super::leftovers::{Pass, Stage};
use super::progress::{count_of, say, wait};
use super::stale::each_udp_flow;
use crate::conntrack::kernel as conntrack;
use crate::dataplane::{Access, Maps};

/// Kubernetes's default, by which the NodePort of a Service that has since gone is recognised.
const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;
const NO_CONNTRACK: &str = "cannot reach conntrack, which takes CAP_NET_ADMIN";

pub struct Migration<'a> {
    pub pin_dir: &'a Path,
    /// Where kube-proxy would answer.
    pub metrics_address: Option<SocketAddr>,
    pub dry_run: bool,
    pub timeout: Duration,
    /// Whether to cut the flows that outlast the timeout.
    pub force: bool,
}

impl Migration<'_> {
    pub fn run(&self) -> Result<()> {
        let deadline = Instant::now() + self.timeout;
        if self.dry_run {
            return self.list_steps();
        }
        let maps = self.serving_maps()?;
        let running = || {
            Ok(kube_proxy::is_running(self.metrics_address).then(|| "kube-proxy to stop".into()))
        };
        if wait(deadline, running)?.is_some() {
            bail!("kube-proxy is still running, and would write its rules again: stop it first");
        }
        if !self.pass(Stage::Disable, Some(&maps))? {
            say("There is nothing of kube-proxy's to remove.");
            return Ok(());
        }
        // The node's own datagrams meet netfilter first, so its rules may have led them astray.
        each_udp_flow(&maps, |flow, stale| if stale { flow.deletion().execute() } else { Ok(()) })
            .context(NO_CONNTRACK)?;

        // Whatever is translated from here on is some other program's.
        let mut open = translated_flows(None)?;
        let outlasting = wait(deadline, || {
            open = translated_flows(Some(&open))?;
            let left = open.added();
            Ok((left != 0).then(|| format!("{} in conntrack", count_of(left, "flow"))))
        })?;
        if let Some(flows) = outlasting.filter(|_| !self.force) {
            say(&format!(
                "The chains stay, for {flows}; they take no new ones. Run this again later, or \
                 with --force to cut those flows."
            ));
            return Ok(());
        }
        // The node may have been given back in the meantime.
        let maps = self.serving_maps()?;
        ensure!(!kube_proxy::is_running(self.metrics_address), "kube-proxy is running again");
        self.pass(Stage::Remove, Some(&maps))?;
        say("Removed what kube-proxy had left.");
        Ok(())
    }

    fn list_steps(&self) -> Result<()> {
        say("A dry run, which changes nothing. The steps would be:");
        let maps = self.serving_maps().inspect_err(|error| say(&format!("  refuse: {error}"))).ok();
        if kube_proxy::is_running(self.metrics_address) {
            say("  wait for kube-proxy to stop");
        }
        if self.pass(Stage::Disable, maps.as_ref())? {
            let flows = count_of(translated_flows(None)?.added(), "flow");
            say(&format!("  wait for {flows} in conntrack"));
            self.pass(Stage::Remove, maps.as_ref())?;
        } else {
            say("  none: there is nothing of kube-proxy's to remove");
        }
        Ok(())
    }

    fn serving_maps(&self) -> Result<Maps> {
        let maps = Maps::open(self.pin_dir, Access::ReadOnly)?;
        let runtime = maps.runtime.only()?;
        ensure!(runtime.synced != 0, "weir does not serve this node yet: wait until it is ready");
        ensure!(
            runtime.draining | runtime.ports_released == 0,
            "weir is giving this node back to kube-proxy: see `weir cleanup --cancel-drain`"
        );
        Ok(maps)
    }

    fn pass(&self, stage: Stage, maps: Option<&Maps>) -> Result<bool> {
        let frontends = maps.map(Frontends::new).transpose()?;
        let is_node_port = |address: IpAddr, destination_port, protocol| {
            let (destination, family) = (address.into(), family::of(address));
            let key =
                FlowKey { destination, destination_port, protocol, family, ..FlowKey::default() };
            NODE_PORTS.contains(&destination_port)
                || frontends.as_ref().is_some_and(|frontends| frontends.of(&key).is_some())
        };
        let report = &mut |step: &str| say(&format!("  {step}"));
        Pass { stage, dry_run: self.dry_run, report }.run(&is_node_port)
    }
}

/// The open flows that need the kernel's NAT, those of Services that have since gone among them.
/// One that `among` claims in error is only waited for until the next look.
fn translated_flows(among: Option<&FlowFilter>) -> Result<FlowFilter> {
    let mut flows = FlowFilter::new();
    conntrack::each_flow(None, |flow| {
        let known = among.is_none_or(|among| among.may_hold(&flow.original));
        if known && flow.has_new_destination() && flow.state != state::CLOSED {
            flows.add(&flow.original);
        }
    })
    .context(NO_CONNTRACK)?;
    Ok(flows)
}
