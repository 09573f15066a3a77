//! Acquisition policies: what to rent for which slot, and when to release it.
//!
//! The host sends only changes. [`Marketplace`] applies them to a copy of the host's state, so a
//! policy sees whole jobs, offer lists and rentals. Under `cargo test`, [`bench`](mod@bench)
//! simulates the host. In this API a [`Buyer`] is an acquisition policy, a [`Lot`] is a cloud
//! offer, a [`Stock`] is a market's offer list, and a [`Tenant`] is a slot that is assigned to a
//! rental.

#[cfg(not(target_family = "wasm"))]
pub mod bench;
mod gangs;
mod job;
mod lines;
mod marketplace;
mod moves;
mod owned;
mod units;

use serde::de::DeserializeOwned;

pub use self::{
    lines::Turn,
    marketplace::Marketplace,
    moves::Order,
    units::{HOUR, MINUTE, SECOND, Span, brief, dollars, hours},
};
pub use crate::glue::acquisition::api::{
    Allowance, Assign, Budget, Cause, Change, Decision, Job, Lot, MarketId, Outcome, Rent, Rental,
    RentalId, Stage, Stock, Tenant,
};

/// An acquisition policy, which decides what to rent and release. Export it with
/// [`export_acquisition!`](crate::export_acquisition).
pub trait Buyer: DeserializeOwned {
    /// Makes the policy's decisions. The host calls this whenever something has changed, including
    /// as a result of earlier decisions.
    fn acquire(&mut self, market: &mut Marketplace);
}

/// Exports a [`Buyer`] as the crate's plugin.
#[macro_export]
macro_rules! export_acquisition {
    ($buyer:ty) => {
        #[cfg_attr(not(target_family = "wasm"), allow(dead_code))]
        const _: () = {
            use $crate::acquisition::{Budget, Change, Decision, Marketplace};

            $crate::export_plugin!(($buyer, Marketplace), |buyer| (buyer, Marketplace::default()));

            impl $crate::glue::acquisition::api::Guest for Exported {
                fn decide(
                    now: $crate::Timestamp,
                    budget: Budget,
                    changes: Vec<Change>,
                ) -> Vec<Decision> {
                    STATE.with_borrow_mut(|state| {
                        let (buyer, market) = state.as_mut().expect("the host configures first");
                        market.decide(buyer, now, budget, changes)
                    })
                }
            }

            #[cfg(target_family = "wasm")]
            $crate::glue::acquisition::export_acquisition_half!(Exported);
        };
    };
}
