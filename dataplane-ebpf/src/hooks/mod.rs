//! The entry points. Each calls the stages in turn, and only they know more than one stage.
#![expect(clippy::needless_pass_by_value, reason = "aya's macros fix the signatures")]

mod entering;
mod socket;
mod tc;
mod xdp;
