//! The order of a packet's steps, for each side and kind of device.
//!
//! Each step is a global function, which the verifier checks once. It would check a static one
//! again for each way of reaching it, and a start would take seconds.

use aya_ebpf::bindings::{__sk_buff, TC_ACT_UNSPEC};
use weir_abi::side::{EGRESS, INGRESS};

use super::{
    failover, fast_path, open, probe,
    scratch::Scratch,
    slow_path,
    step::Step,
    tracked,
    tunnel::{backend, entry, mouth},
    untracked,
};
use crate::{
    context::{Hook, Skb},
    packet::ETHERNET_LENGTH,
};

/// A step may skip later steps. A step that leads back is listed again.
macro_rules! chain {
    ($name:ident, INGRESS, $network:expr) => {
        chain! {
            $name, INGRESS, $network,
            [
                slow_path::parse, mouth::unwrap, entry::send_back, tracked::find, failover::observe, entry::follow,
                entry::enter, entry::seek, backend::accept, untracked::classify, open::balance,
                entry::dispatch, open::draft, open::take_port, open::store, open::evict,
                slow_path::translate_and_send, backend::attend, backend::deliver, mouth::wrap,
                mouth::split, slow_path::conclude, probe::send
            ],
            Parse => parse,
            Receive => unwrap, Parse => parse,
            Return => send_back,
            Track => find,
            Observe => observe,
            Follow => follow,
            Enter => enter,
            Seek => seek,
            Accept => accept,
            Classify => classify,
            Balance => balance,
            Dispatch => dispatch,
            Draft => draft,
            TakePort => take_port, Store => store,
            Evict => evict, TakePort => take_port, Store => store,
            Evict => evict, TakePort => take_port, Store => store,
            Forward => translate_and_send,
            Attend => attend, Forward => translate_and_send,
            Deliver => deliver,
            Wrap => wrap,
            Split => split,
            Conclude => conclude,
            Probe => send,
        }
    };
    ($name:ident, EGRESS, $network:expr) => {
        chain! {
            $name, EGRESS, $network,
            [
                probe::receive, slow_path::parse, tracked::find, failover::observe, untracked::classify, open::balance,
                open::draft, open::take_port, open::store, open::evict,
                slow_path::translate_and_send, backend::attend, backend::deliver, mouth::wrap,
                mouth::split, slow_path::conclude
            ],
            Learn => receive,
            Parse => parse,
            Track => find,
            Observe => observe,
            Classify => classify,
            Balance => balance,
            Draft => draft,
            TakePort => take_port, Store => store,
            Evict => evict, TakePort => take_port, Store => store,
            Evict => evict, TakePort => take_port, Store => store,
            Forward => translate_and_send,
            Attend => attend, Forward => translate_and_send,
            Deliver => deliver,
            Wrap => wrap,
            Split => split,
            Conclude => conclude,
        }
    };
    (
        $name:ident, $side:expr, $network:expr,
        [$($module:ident::$function:ident),*], $($step:ident => $call:ident,)*
    ) => {
        #[inline(always)]
        pub fn $name(skb: Skb) -> i32 {
            #[unsafe(export_name = concat!(stringify!($name), "_fast_path"))]
            #[inline(never)]
            extern "C" fn fast_path(skb: *mut __sk_buff) -> i32 {
                // SAFETY: the caller below passes the program's context.
                fast_path::run(unsafe { Skb::from_raw(skb) }, $side, $network) as i32
            }
            $(
                #[unsafe(export_name = concat!(stringify!($name), "_", stringify!($function)))]
                #[inline(never)]
                extern "C" fn $function(skb: *mut __sk_buff) -> i32 {
                    // SAFETY: as above.
                    let hook = Hook::new(unsafe { Skb::from_raw(skb) }, $side, $network);
                    // The compiler would not pass a context that a step happens not to use.
                    hook.skb.length();
                    Scratch::of_this_cpu()
                        .map_or(Step::Pass, |scratch| $module::$function(&hook, scratch)) as i32
                }
            )*

            let mut next = fast_path(skb.raw());
            if next < Step::Learn as i32 {
                return next;
            }
            $(if next == Step::$step as i32 {
                next = $call(skb.raw());
            })*
            if next < Step::Learn as i32 { next } else { TC_ACT_UNSPEC }
        }
    };
}

chain!(ingress, INGRESS, ETHERNET_LENGTH);
chain!(egress, EGRESS, ETHERNET_LENGTH);
chain!(ingress_l3, INGRESS, 0);
chain!(egress_l3, EGRESS, 0);
