//! An acquisition policy that rents the cheapest machines that meet each job's needs, and releases
//! those that are no longer needed. It keeps no state but its settings.

mod pass;
mod plan;
mod settings;
#[cfg(test)]
mod tests;

use schedhost_sdk::acquisition::{Buyer, Marketplace};

use crate::{pass::Pass, settings::Cheapest};

impl Buyer for Cheapest {
    fn acquire(&mut self, market: &mut Marketplace) {
        Pass::new(self).run(market);
    }
}

schedhost_sdk::export_acquisition!(Cheapest);
