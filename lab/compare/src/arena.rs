//! Runs a batch of cases: one API server, and a fresh lab for each proxy.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Context;
use futures_util::{StreamExt, stream};
use weir_lab::matrix::in_parallel;
use weir_lab::{
    Builder, Family, Lab, Protocol, Proxy, Relay, Service, addresses, eventually_within,
};

use super::case::{Case, Flag, SERVICES, STEPS};
use super::objects::{self, Place};
use super::prober::Prober;
use super::question::Question;
use super::setup::{NO_CLUSTER_CIDR, Setup};
use super::trial::{Judge, Trial, Verdict};

/// How many questions are open at once.
const ASKERS: usize = 128;
const WRITERS: usize = 4;
/// How many turns a probe waits in each round. Only what differs in every round is a difference:
/// a late Node label, or a port that an earlier flow used, can spoil one.
const PATIENCE: [u32; 4] = [8, 12, 24, 64];

/// These take less time to make.
const SMALL_MAPS: [&str; 3] = ["--max-flows=65536", "--max-frontends=4096", "--max-backends=4096"];

#[derive(Clone)]
pub struct Difference {
    /// The index in the batch.
    pub case: usize,
    pub question: Question,
    pub verdict: Verdict,
}

#[derive(Default)]
pub struct Findings {
    pub questions: usize,
    pub known: BTreeMap<&'static str, usize>,
    pub differences: Vec<Difference>,
}

pub struct Arena<'a> {
    /// Runs no proxy, and holds the API server.
    control: Lab,
    weir_flags: &'a [String],
    syncs: Cell<u16>,
}

struct Side {
    lab: Lab,
    _relay: Relay,
}

impl<'a> Arena<'a> {
    pub fn new(weir_flags: &'a [String]) -> Self {
        Self { control: Builder::default().api_server().build(), weir_flags, syncs: Cell::new(0) }
    }

    /// Plays the cases side by side. With `only`, that is the one question asked of each.
    pub fn play(&self, setup: &Setup, cases: &[Case], only: Option<Question>) -> Findings {
        let (mut findings, mut applied) = (Findings::default(), HashMap::new());
        let mut publish = |step| {
            self.control.cluster.set("n1", &[objects::node(&self.control, setup.zones[step])]);
            self.write(&mut applied, self.services(cases, step));
            self.mark()
        };
        let mut marker = publish(0);
        let sides = [setup.mode, Proxy::Weir].map(|proxy| self.start(setup, proxy));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.expect("a runtime starts");
        let probers = runtime.block_on(async { sides.each_ref().map(|it| Prober::new(&it.lab)) });
        for step in 0..only.map_or(STEPS, |question| question.step + 1) {
            if step > 0 {
                marker = publish(step);
            }
            for side in &sides {
                wait_for(&side.lab, &marker);
            }
            let mut trials = trials(cases, step);
            trials.retain(|trial| only.is_none_or(|question| question == trial.question));
            runtime.block_on(examine(setup, &probers, trials, &mut findings));
        }
        drop((probers, runtime));
        drop(sides);
        self.write(&mut applied, HashMap::new());
        findings
    }

    fn services(&self, cases: &[Case], step: usize) -> HashMap<Place, Service> {
        let mut services = HashMap::new();
        for place in places(cases) {
            let Some(spec) = cases[place.case].spec(place.service, step) else { continue };
            for place in [place, place.twin()] {
                services.extend(place.service(&spec, &self.control).map(|it| (place, it)));
            }
        }
        services
    }

    fn write(&self, applied: &mut HashMap<Place, Service>, wanted: HashMap<Place, Service>) {
        let control = &self.control;
        // The API server lets no Service change its primary family.
        let gone: Vec<_> = applied
            .iter()
            .filter(|(place, old)| wanted.get(place).is_none_or(|new| new.families != old.families))
            .collect();
        write_each(&gone, |(_, service)| control.delete(service));
        let services: Vec<_> = wanted.values().collect();
        write_each(&services, |service| control.apply(service));
        *applied = wanted;
    }

    /// Moves a Service and its slices to a new port. Watches keep their order, so a proxy that
    /// serves that port has seen all earlier changes.
    fn mark(&self) -> Service {
        self.syncs.set(self.syncs.get() % 30_000 + 1);
        let mut marker = Service::numbered(0)
            .protocols(&[Protocol::Tcp])
            .on_port(self.syncs.get())
            .backends(&[&self.control.a2, &self.control.b2])
            .with("internalTrafficPolicy", "Local");
        marker.ports[0].name = format!("sync-{}", self.syncs.get());
        self.control.apply(&marker);
        marker
    }

    fn start(&self, setup: &Setup, proxy: Proxy) -> Side {
        let mut flags = setup.flags(proxy);
        if proxy == Proxy::Weir {
            flags.extend(SMALL_MAPS);
            flags.extend(self.weir_flags.iter().map(String::as_str));
        }
        let builder =
            Builder::default().cni(setup.cni).beside(&setup.parts).proxy(proxy).flags(&flags);
        let (lab, relay) = builder.build_beside(&self.control);
        // As where a cluster announces its Service range, outsiders can reach a ClusterIP.
        let routes = addresses::SERVICE_CIDRS.split(',').zip(lab.n1.addresses.both());
        let routes = routes.map(|(range, node)| format!("route add {range} via {node}"));
        lab.router.ip(&routes.collect::<Vec<_>>().join("\n"));
        for node in lab.nodes() {
            let mut command = node.proxy_command(proxy);
            command.args(flags.iter().filter(|&&flag| flag != NO_CLUSTER_CIDR));
            node.launch_command(command);
        }
        Side { lab, _relay: relay }
    }
}

fn wait_for(lab: &Lab, marker: &Service) {
    for node in lab.nodes() {
        for family in Family::ALL {
            let mut patience = Duration::from_millis(20);
            eventually_within(Duration::from_mins(2), || {
                node.assert_running();
                patience = (patience * 5 / 4).min(Duration::from_secs(1));
                let probe = node.tcp(marker.cluster_ip(family)).timeout(patience);
                probe.ask().with_context(|| format!("{:?} has not synced: {probe}", lab.proxy))
            });
        }
    }
}

fn places(cases: &[Case]) -> impl Iterator<Item = Place> {
    (0..cases.len())
        .flat_map(|case| (0..SERVICES).map(move |service| Place { case, service, is_twin: false }))
}

fn trials(cases: &[Case], step: usize) -> Vec<Trial> {
    let mut trials = Vec::new();
    for place in places(cases) {
        let case = &cases[place.case];
        let Some(spec) = case.spec(place.service, step) else { continue };
        trials.extend(Question::all(case, place.service, step).into_iter().map(|question| Trial {
            place,
            question,
            is_sticky: spec.has(Flag::Affinity),
            has_family: spec.family.is_none_or(|only| only == question.family),
        }));
    }
    trials
}

async fn examine(
    setup: &Setup,
    [kube_proxy, weir]: &[Prober<'_>; 2],
    mut trials: Vec<Trial>,
    into: &mut Findings,
) {
    into.questions += trials.len();
    let mut differences = Vec::new();
    for (round, patience) in PATIENCE.into_iter().enumerate() {
        // A rare outcome that showed once must get its chance to show again.
        let least_samples = if round == 0 { 2 } else { 32 };
        let judge = Judge { setup, kube_proxy, weir, patience, least_samples };
        // A Service's frontends share what affinity remembers of a client, so they must take turns.
        let turns: HashMap<_, _> = trials
            .iter()
            .map(|it| ((it.place, it.question.client), tokio::sync::Mutex::new(())))
            .collect();
        let hear = async |trial: Trial| {
            let turn = &turns[&(trial.place, trial.question.client)];
            let _turn = if trial.is_sticky && round > 0 { Some(turn.lock().await) } else { None };
            (trial, judge.judge(trial).await)
        };
        let hearings = stream::iter(trials.iter().copied()).map(&hear);
        let verdicts: Vec<_> = hearings.buffer_unordered(ASKERS).collect().await;
        trials.clear();
        differences.clear();
        for (trial, verdict) in verdicts {
            if verdict.agrees {
                verdict.known.iter().for_each(|name| *into.known.entry(name).or_default() += 1);
            } else {
                trials.push(trial);
                let (case, question) = (trial.place.case, trial.question);
                differences.push(Difference { case, question, verdict });
            }
        }
    }
    differences.sort_by_key(|difference| (difference.case, difference.question));
    into.differences.extend(differences);
}

fn write_each<T: Sync>(items: &[T], write: impl Fn(&T) + Sync) {
    let share = items.len().div_ceil(WRITERS).max(1);
    in_parallel(items.chunks(share), |items| items.iter().for_each(&write));
}
