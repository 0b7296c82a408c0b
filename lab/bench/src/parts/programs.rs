//! The XDP program alone, under `BPF_PROG_TEST_RUN`.

use std::time::Duration;

use weir_abi::Counter;
use weir_abi::protocol::TCP;
use weir_lab::Family;
use weir_rig::packet::{ACK, Packet};
use weir_rig::{Dissected, Hook, Link, Rig, Sites};

use crate::contender::Contender::{Nothing, WeirXdp};
use crate::measure::{XDP_V4, XDP_V6};
use crate::results::real;
use crate::{Run, bare, cores};

pub fn measure(run: &mut Run) {
    let (count, empty) = (run.effort.packets / 4, bare::empty());
    cores::on_first(|| {
        let rig = Rig::new();
        let packets = Family::ALL.map(|family| (family, establish(&rig, &Sites::of(family))));
        // tc brings each flow up to date with the frontends that came after it.
        for (_, packet) in &packets {
            rig.run(Hook::Ingress, Link::Uplink, packet);
        }
        // XDP leaves a flow to tc once a second, for its time stamp.
        rig.age_flows(-100_000);
        run.interleave(&packets, |results, (family, packet)| {
            let forwarded = || rig.maps().counter(Counter::Xdp).expect("the counter reads");
            let before = forwarded();
            // The kernel's own loop would run on the rewritten packet, so each run is a call.
            let ours = typical(count, || rig.time(Hook::Xdp, Link::Uplink, packet));
            let least = typical(count, || Rig::time_other(&empty, packet));
            assert_eq!(forwarded() - before, count as u64, "XDP did not forward every packet");
            results.add(family.pick(XDP_V4, XDP_V6), WeirXdp, None, ours);
            results.add(family.pick(XDP_V4, XDP_V6), Nothing, None, least);
        });
    });
}

/// Opens a connection from outside to a remote pod, and gives one of its later packets.
fn establish(rig: &Rig, sites: &Sites) -> Vec<u8> {
    rig.serve(TCP, sites.frontend, &[sites.remote_pod], |_| {});
    let arrive = |packet: &Packet| rig.run(Hook::Ingress, Link::Uplink, &packet.bytes());
    let first = Packet::first(TCP, sites.client, sites.frontend);
    let sent_on = arrive(&first).bytes;
    let (source, _) = Dissected::new(&sent_on).and_then(|it| it.ends()).expect("it has ports");
    arrive(&Packet::first(TCP, source, sites.remote_pod).answer());
    let later = first.then(ACK);
    arrive(&later);
    later.bytes()
}

/// The mean in nanoseconds, without the slowest tenth, which met an interrupt.
fn typical(count: usize, run: impl Fn() -> Duration) -> f64 {
    let mut times: Vec<_> = (0..count).map(|_| run()).collect();
    times.sort();
    times.truncate(count - count / 10);
    times.iter().sum::<Duration>().as_secs_f64() * 1e9 / real(times.len())
}
