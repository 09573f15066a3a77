//! Hides the offers and machines that have failed lately.

use std::{collections::BTreeMap, time::Duration};

use crate::{Cause, CloudOffer, Offer, Timestamp};

/// What has failed on each cloud, and until when it is hidden.
#[derive(Default)]
pub(super) struct CoolDowns(BTreeMap<(String, Failed), Timestamp>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Failed {
    /// The offer with this id.
    Offer(String),
    /// The physical machine with this name, which may be offered both as spot and on demand.
    Unit(String),
}

impl CoolDowns {
    /// Hides an offer for `span`, and extends the cool-down of the cloud's other hidden offers to
    /// match. Otherwise a long run of failures would return to the first offers, and never try the
    /// rest.
    ///
    /// A machine that failed is hidden under all of its offers. One that was only unavailable is
    /// not, because it may still be rented on demand when a bid for it loses.
    pub fn start(
        &mut self,
        cloud_offer: &CloudOffer,
        cause: Cause,
        now: Timestamp,
        span: Duration,
    ) {
        let failed = match &cloud_offer.offer.unit {
            Some(unit) if cause == Cause::Failed => Failed::Unit(unit.clone()),
            _ => Failed::Offer(cloud_offer.offer.id.clone()),
        };
        self.remove_ended(now);
        self.0.insert((cloud_offer.cloud.clone(), failed), now);
        for ((cloud, _), until) in &mut self.0 {
            if *cloud == cloud_offer.cloud {
                *until = now + span;
            }
        }
    }

    pub fn hides(&self, cloud: &str, offer: &Offer, now: Timestamp) -> bool {
        let is_hidden =
            |failed| self.0.get(&(cloud.to_owned(), failed)).is_some_and(|until| *until > now);
        is_hidden(Failed::Offer(offer.id.clone()))
            || offer.unit.clone().map(Failed::Unit).is_some_and(is_hidden)
    }

    pub fn next_end(&self) -> Option<Timestamp> {
        self.0.values().copied().min()
    }

    /// Removes the cool-downs that have ended, and returns the cloud of each.
    pub fn remove_ended(&mut self, now: Timestamp) -> Vec<String> {
        self.0.extract_if(.., |_, until| *until <= now).map(|((cloud, _), _)| cloud).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failed_offers_stay_hidden_while_their_cloud_goes_on_failing() {
        let at = |seconds| Timestamp(0) + Duration::from_secs(seconds);
        let cloud_offer = |cloud: &str, id: &str| CloudOffer {
            cloud: cloud.into(),
            offer: Offer { id: id.into(), ..Offer::default() },
        };
        let cloud_offers = [
            cloud_offer("other", "a"),
            cloud_offer("sky", "a"),
            cloud_offer("sky", "b"),
            cloud_offer("sky", "c"),
        ];
        let hidden = |cool_downs: &CoolDowns, seconds| {
            cloud_offers.each_ref().map(|cloud_offer| {
                cool_downs.hides(&cloud_offer.cloud, &cloud_offer.offer, at(seconds))
            })
        };

        let mut cool_downs = CoolDowns::default();
        let span = Duration::from_secs(10);
        for (cloud_offer, seconds) in cloud_offers.iter().zip([0, 0, 8, 16]) {
            cool_downs.start(cloud_offer, Cause::Failed, at(seconds), span);
        }
        assert_eq!(hidden(&cool_downs, 25), [false, true, true, true]);
        assert_eq!(hidden(&cool_downs, 26), [false; 4]);

        cool_downs.start(&cloud_offers[3], Cause::Failed, at(30), span);
        assert_eq!(hidden(&cool_downs, 30), [false, false, false, true]);
    }

    #[test]
    fn a_machine_that_failed_as_spot_is_not_rented_again_on_demand() {
        let offer = |id: &str, unit: &str| Offer {
            id: id.into(),
            unit: Some(unit.into()),
            ..Offer::default()
        };
        let offers = [offer("7-spot", "7"), offer("7", "7"), offer("8", "8")];
        let hidden_after = |cause| {
            let mut cool_downs = CoolDowns::default();
            let cloud_offer = CloudOffer { cloud: "sky".into(), offer: offers[0].clone() };
            cool_downs.start(&cloud_offer, cause, Timestamp(0), Duration::from_secs(10));
            offers.each_ref().map(|offer| cool_downs.hides("sky", offer, Timestamp(1)))
        };
        assert_eq!(hidden_after(Cause::Failed), [true, true, false]);
        assert_eq!(hidden_after(Cause::Unavailable), [true, false, false]);
    }
}
