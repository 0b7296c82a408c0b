use std::net::SocketAddr;

use weir_abi::rendezvous::{Contest, Field, Rank, hash_of_source, hash_of_tuple};
use weir_abi::{FlowKey, family, protocol};

use super::*;

fn backend(at: SocketAddr) -> Backend {
    Backend { address: at.ip().into(), port: at.port(), ..Backend::default() }
}

fn pods(numbers: std::ops::Range<u16>) -> Vec<Backend> {
    let at = |[high, low]: [u8; 2]| SocketAddr::from(([10, 244, high, low], 8080));
    numbers.map(|number| backend(at(number.to_be_bytes()))).collect()
}

fn flow(client: SocketAddr, frontend: SocketAddr, protocol: u8) -> FlowKey {
    FlowKey {
        source: client.ip().into(),
        destination: frontend.ip().into(),
        source_port: client.port(),
        destination_port: frontend.port(),
        protocol,
        family: family::of(client.ip()),
        ..FlowKey::default()
    }
}

/// From neighbouring ports of neighbouring clients.
fn hashes(count: u16) -> impl Iterator<Item = u64> {
    (0..count).map(|number| {
        let [host, port] = number.to_be_bytes();
        let client = SocketAddr::from(([198, 51, 100, host], 40_000 + u16::from(port)));
        hash_of_tuple(&flow(client, ([203, 0, 113, 1], 80).into(), protocol::TCP))
    })
}

fn best(runs: &[Seeds], hash: u64, field: Field, floor: u32) -> Rank {
    let mut contest = Contest::new(hash, field, floor, 0);
    for run in runs {
        contest.enter(run);
    }
    contest.best
}

fn choices(groups: &[(&[Backend], u32)], flows: u16) -> Vec<Backend> {
    let (runs, all): (_, Vec<_>) = (runs(groups), groups.iter().flat_map(|it| it.0).collect());
    hashes(flows).map(|hash| *all[best(&runs, hash, Field::Weighted, 0).slot() as usize]).collect()
}

/// Within four standard deviations of what chance would give.
#[track_caller]
fn assert_share(found: usize, of: u16, share: f64) {
    let (found, expected) = (f64::from(u32::try_from(found).unwrap()), f64::from(of) * share);
    assert!((found - expected).abs() < 4.0 * expected.sqrt(), "{found}, and not {expected}");
}

/// Nodes of different releases choose alike only while these hold. They must never be updated.
#[test]
fn the_vectors_hold() {
    let mut lines = Vec::new();
    for (client, frontend, pod) in [
        ("198.51.100.{}", "203.0.113.1:80", "10.244.0.{}:8080"),
        ("[2001:db8::{}]", "[2001:db8:1b::1]:443", "[fd00:244::{}]:8443"),
    ] {
        let at = |pattern: &str, number: u16| pattern.replace("{}", &number.to_string());
        let set: Vec<_> = (1..=100).map(|it| backend(at(pod, it).parse().unwrap())).collect();
        let few = runs(&[(&set[..3], USUAL_WEIGHT)]);
        let many = runs(&[(&set, USUAL_WEIGHT)]);
        let weighted =
            runs(&[(&set[..1], 500), (&set[1..3], 100), (&set[3..50], 7), (&set[50..], 0)]);
        lines.push(format!("{pod} for 1 to 3: seeds {:08x?}", &few[0].seeds[..3]));
        for number in 1..=12 {
            let client = format!("{}:{}", at(client, number), 40_000 + number).parse().unwrap();
            let protocol = [protocol::TCP, protocol::UDP, protocol::SCTP][usize::from(number % 3)];
            let flow = flow(client, frontend.parse().unwrap(), protocol);
            let [tuple, source] = [hash_of_tuple(&flow), hash_of_source(&flow)].map(|hash| {
                let slots =
                    [&few, &many, &weighted].map(|it| best(it, hash, Field::Weighted, 0).slot());
                format!("{hash:016x} {slots:?}")
            });
            lines.push(format!("{client} > {frontend}/{protocol}: tuple {tuple}, source {source}"));
        }
    }
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn each_backend_gets_its_share() {
    for count in [2, 3, 10, 50] {
        let set = pods(0..count);
        let chosen = choices(&[(&set, USUAL_WEIGHT)], 20_000);
        for backend in &set {
            let found = chosen.iter().filter(|it| *it == backend).count();
            assert_share(found, 20_000, 1.0 / f64::from(count));
        }
    }
}

#[test]
fn weights_set_the_shares_and_spare_backends_get_none() {
    let groups = [(pods(0..1), 50), (pods(1..3), 250), (pods(3..48), 10), (pods(48..50), 0)];
    let chosen = choices(&groups.each_ref().map(|(set, weight)| (&set[..], *weight)), 20_000);
    let found = groups.map(|(set, _)| chosen.iter().filter(|it| set.contains(it)).count());
    for (found, share) in found.into_iter().zip([0.05, 0.5, 0.45]) {
        assert_share(found, 20_000, share);
    }
    assert_eq!(found[3], 0);
}

#[test]
fn a_backend_that_leaves_moves_only_its_own_flows() {
    let (mut random, heavy) = (fastrand::Rng::with_seed(1), pods(1000..1002));
    // Some of these lose a whole run.
    for count in [2, 7, 40, 41, 81, 200] {
        let mut set = pods(0..count);
        let before = choices(&[(&set, 100), (&heavy, 300)], 2000);
        let gone = set.remove(random.usize(..set.len()));
        random.shuffle(&mut set);
        let after = choices(&[(&heavy, 300), (&set, 100)], 2000);
        assert!(before.iter().zip(after).all(|(old, new)| *old == new || *old == gone), "{count}");
    }
}

#[test]
fn raising_the_floor_visits_each_backend_once_and_the_winner_first() {
    let (active, spare) = (pods(0..45), pods(45..50));
    let runs = runs(&[(&active, USUAL_WEIGHT), (&spare, 0)]);
    for hash in hashes(50) {
        let order = |field| {
            let found =
                |floor| Some(best(&runs, hash, field, floor)).filter(|it| *it != Rank::NONE);
            let ranks = std::iter::successors(found(0), |last| found(last.score() + 1));
            ranks.map(Rank::slot).collect::<Vec<_>>()
        };
        let mut all = order(Field::All);
        let active: Vec<_> = all.iter().copied().filter(|slot| *slot < 45).collect();
        assert_eq!(active, order(Field::Active));
        assert_eq!(active[0], best(&runs, hash, Field::Weighted, 0).slot());
        all.sort_unstable();
        assert!(all.into_iter().eq(0..50));
    }
}
