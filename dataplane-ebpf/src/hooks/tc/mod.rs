//! The tc programs. A packet takes the fast path if it can, and the slow path's steps otherwise.
//!
//! Each step is a global function, which the verifier checks once. It would check a static one
//! again for each way of reaching it, and a start would take seconds.

mod fast_path;
mod open;
mod scratch;
mod slow_path;
mod step;
mod tracked;
mod translated_socket;
mod untracked;

use aya_ebpf::{
    bindings::{__sk_buff, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use weir_abi::side::{EGRESS, INGRESS};

use self::{scratch::Scratch, step::Step};
use crate::{
    context::{Hook, Skb},
    packet::ETHERNET_LENGTH,
};

/// A step may skip later steps, but never goes back.
macro_rules! program {
    ($name:ident, $side:expr, $network:expr) => {
        program! {
            $name, $side, $network,
            Parse => slow_path::parse,
            Track => tracked::find,
            Classify => untracked::classify,
            Balance => open::balance,
            Store => open::store,
            Forward => slow_path::translate_and_send,
            Conclude => slow_path::conclude,
        }
    };
    ($name:ident, $side:expr, $network:expr, $($step:ident => $module:ident::$function:ident,)*) => {
        #[classifier]
        fn $name(context: TcContext) -> i32 {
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

            let skb = context.skb.skb;
            let mut next = fast_path(skb);
            if next < Step::Parse as i32 {
                return next;
            }
            $(if next == Step::$step as i32 {
                next = $function(skb);
            })*
            if next < Step::Parse as i32 { next } else { TC_ACT_UNSPEC }
        }
    };
}

program!(weir_ingress, INGRESS, ETHERNET_LENGTH);
program!(weir_egress, EGRESS, ETHERNET_LENGTH);
program!(weir_ingress_l3, INGRESS, 0);
program!(weir_egress_l3, EGRESS, 0);
