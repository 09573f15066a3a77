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
mod job_queues;
mod marketplace;
mod offer_lists;
mod order;
mod owned;
mod rentals;
mod reply;
mod units;

pub use self::{
    job_queues::Turn,
    marketplace::{Buyer, Marketplace},
    order::Order,
    units::{HOUR, MINUTE, SECOND, Span, brief, dollars, hours},
};
pub use crate::glue::acquisition::api::{
    Allowance, Assign, Budget, Cause, Change, Decision, Job, Lot, MarketId, Outcome, Rent, Rental,
    RentalId, Stage, Stock, Tenant,
};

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
