//! Chooses a test rental's machine, works out what it may cost, and asks for the user's consent.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use dialoguer::Confirm;
use itertools::Itertools;
use schedhost_api::{Scope, Selection, views::RentalView};
use schedhost_core::{Budget, CloudRules, Enforcer, Offer, RentalStage, dollars, format_duration};
use schedhost_daemon::Address;
use schedhost_sim::conformance::clouds::MAX_ORDERS;

use crate::{
    output::terminal::{self, sanitize, say},
    reading,
};

/// The machine's expiry, which ends it if this command is killed. It allows for a slow image pull.
const LIFETIME: Duration = Duration::from_mins(30);
/// The extra time that is budgeted for, because a machine never expires quite on time.
const OVERRUN: Duration = Duration::from_mins(5);
/// If the cheapest offer is gone, another may cost this many times as much.
const MAX_PRICE_FACTOR: f64 = 1.5;

/// The part of the project's budget that is left after its state folder's rentals.
pub struct RemainingBudget {
    total: f64,
    per_hour: f64,
    allows_another_machine: bool,
}

impl RemainingBudget {
    pub async fn read(budget: Budget, address: &Address) -> Result<Self> {
        let everything = Selection { scope: Scope::All, ..Selection::default() };
        let rentals = if budget == Budget::default() {
            Vec::new()
        } else {
            reading::rentals(address, &everything).await?
        };
        let committed = |rental: &RentalView| match rental.stage {
            RentalStage::Ended => rental.cost,
            _ => rental.reservation,
        };
        let live = rentals.iter().filter(|rental| rental.stage != RentalStage::Ended).collect_vec();
        let rate: f64 = live.iter().map(|rental| rental.price_per_hour).sum();
        Ok(Self {
            total: budget.total.unwrap_or(f64::INFINITY)
                - rentals.iter().map(committed).sum::<f64>(),
            per_hour: budget.per_hour.unwrap_or(f64::INFINITY) - rate,
            allows_another_machine: budget.machines.is_none_or(|limit| live.len() < limit as usize),
        })
    }

    /// Returns why the budget does not allow this offer, or `None` if it does.
    fn objection(&self, offer: &Offer, lifetime: Duration) -> Option<String> {
        let most = worst_cost(offer, lifetime);
        if !self.allows_another_machine {
            Some("as many machines are rented as `machines` in [budget] allows".into())
        } else if offer.price > self.per_hour.max(0.0) {
            let price = dollars(offer.price);
            let left = dollars(self.per_hour.max(0.0));
            Some(format!(
                "the machine costs {price} an hour, and `per_hour` in [budget] leaves {left}"
            ))
        } else if most > self.total.max(0.0) {
            let most = dollars(most);
            let left = dollars(self.total.max(0.0));
            Some(format!("the check may cost {most}, and `total` in [budget] leaves {left}"))
        } else {
            None
        }
    }
}

pub struct Plan {
    /// The cheapest offer, and then those that may replace it. The list is never empty.
    pub offers: Vec<Offer>,
    pub lifetime: Duration,
}

impl Plan {
    pub fn new(
        offers: Vec<Offer>,
        rules: &CloudRules,
        remaining_budget: &RemainingBudget,
    ) -> Result<Self> {
        let lifetime = LIFETIME.min(rules.expiry);
        let cost = |offer: &Offer| worst_cost(offer, lifetime);
        let offers = offers.into_iter().sorted_by(|one, other| cost(one).total_cmp(&cost(other)));
        let (allowed, refused): (Vec<_>, Vec<_>) =
            offers.partition(|offer| remaining_budget.objection(offer, lifetime).is_none());
        let Some(cheapest) = allowed.first().cloned() else {
            let why = refused.first().and_then(|offer| remaining_budget.objection(offer, lifetime));
            bail!("nothing was rented: {}", why.unwrap_or("there is no offer".into()));
        };
        let is_close = |offer: &Offer| {
            offer.price <= cheapest.price * MAX_PRICE_FACTOR
                && cost(offer) <= cost(&cheapest) * MAX_PRICE_FACTOR
        };
        let offers = allowed.into_iter().filter(is_close).take(MAX_ORDERS).collect();
        let mut plan = Self { offers, lifetime };
        while plan.offers.len() > 1 && plan.worst_cost() > remaining_budget.total {
            plan.offers.pop();
        }
        Ok(plan)
    }

    /// Returns the cost if one machine runs until its expiry, after each of the others has failed
    /// to load its image.
    fn worst_cost(&self) -> f64 {
        let running =
            self.offers.iter().map(|offer| worst_cost(offer, self.lifetime) - offer.image_cost());
        running.fold(0.0, f64::max) + self.offers.iter().map(Offer::image_cost).sum::<f64>()
    }

    pub fn summary(&self) -> String {
        format!("the cheapest is {} at {} an hour", self.offers[0], dollars(self.offers[0].price))
    }

    /// Shows the price, and fails unless the user agrees or has agreed.
    pub fn confirm(&self, cloud: &str, is_agreed: bool) -> Result<()> {
        let offer = &self.offers[0];
        say(sanitize(&format!(
            "This rents {offer} from {cloud} for a few minutes, at {} an hour. If that is gone, it \
             takes another at up to {MAX_PRICE_FACTOR} times the price.",
            dollars(offer.price)
        )));
        say(match offer.enforcer {
            _ if offer.price == 0.0 => {
                "`schedhost down --all` removes it if this command is killed.".into()
            }
            Enforcer::Nobody => format!(
                "If this command is killed, it is billed until `schedhost down --all --cloud {cloud}`."
            ),
            _ => format!(
                "If this command is killed, it expires after {}, and costs about {} at most. If it is stopped just then, \
                 its disk is billed until `schedhost down --all --cloud {cloud}`.",
                format_duration(self.lifetime),
                dollars(self.worst_cost())
            ),
        });
        if is_agreed {
            return Ok(());
        }
        ensure!(terminal::is_interactive(), "nothing was rented; add --yes to agree to this");
        let is_confirmed = Confirm::new().with_prompt("Rent it?").default(false).interact()?;
        ensure!(is_confirmed, "nothing was rented");
        Ok(())
    }
}

fn worst_cost(offer: &Offer, lifetime: Duration) -> f64 {
    let billed = (lifetime + OVERRUN).max(offer.minimum);
    offer.price * billed.as_secs_f64() / 3600.0 + offer.image_cost()
}
