//! Which machine a test rental takes, what it may cost, and the user's consent.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use dialoguer::Confirm;
use itertools::Itertools;
use schedhost_core::{Budget, CloudRules, Enforcer, Offer, Rental, RentalStage, brief, dollars};
use schedhost_runtime::{
    StateFolder, now,
    protocol::{Scope, Selection},
};
use schedhost_sim::conformance::clouds::MOST_ORDERS;

use crate::{
    output::terminal::{self, inert, say},
    reading,
};

/// The machine's expiry, which ends it if this command is killed. It allows for a slow image pull.
const LIFE: Duration = Duration::from_mins(30);
/// An expiry is never quite punctual.
const OVERRUN: Duration = Duration::from_mins(5);
/// If the cheapest offer is gone, another may cost this many times as much.
const LEEWAY: f64 = 1.5;

/// What the project's budget leaves, after what its state folder has rented.
pub struct Funds {
    total: f64,
    per_hour: f64,
    has_room: bool,
}

impl Funds {
    pub async fn read(budget: Budget, state: &StateFolder) -> Result<Self> {
        let everything = Selection { scope: Scope::All, ..Selection::default() };
        let rentals = match budget == Budget::default() {
            true => Vec::new(),
            false => reading::rentals(state, &everything).await?,
        };
        let committed = |rental: &Rental| match rental.stage {
            RentalStage::Ended => rental.cost(now()),
            _ => rental.reservation(now()),
        };
        let live = rentals.iter().filter(|it| it.stage != RentalStage::Ended).collect_vec();
        let rate: f64 = live.iter().map(|rental| rental.price).sum();
        Ok(Self {
            total: budget.total.unwrap_or(f64::INFINITY)
                - rentals.iter().map(committed).sum::<f64>(),
            per_hour: budget.per_hour.unwrap_or(f64::INFINITY) - rate,
            has_room: budget.machines.is_none_or(|limit| live.len() < limit as usize),
        })
    }

    /// Why the budget does not allow this offer, if it does not.
    fn objection(&self, offer: &Offer, life: Duration) -> Option<String> {
        let most = worst_cost(offer, life);
        if !self.has_room {
            Some("as many machines are rented as `machines` in [budget] allows".into())
        } else if offer.price > self.per_hour.max(0.0) {
            let (price, left) = (dollars(offer.price), dollars(self.per_hour.max(0.0)));
            Some(format!(
                "the machine costs {price} an hour, and `per_hour` in [budget] leaves {left}"
            ))
        } else if most > self.total.max(0.0) {
            let (most, left) = (dollars(most), dollars(self.total.max(0.0)));
            Some(format!("the check may cost {most}, and `total` in [budget] leaves {left}"))
        } else {
            None
        }
    }
}

pub struct Plan {
    /// The cheapest offer, and then those that may take its place. It is never empty.
    pub offers: Vec<Offer>,
    pub life: Duration,
}

impl Plan {
    pub fn new(offers: Vec<Offer>, rules: &CloudRules, funds: &Funds) -> Result<Self> {
        let life = LIFE.min(rules.expiry);
        let cost = |offer: &Offer| worst_cost(offer, life);
        let offers = offers.into_iter().sorted_by(|one, other| cost(one).total_cmp(&cost(other)));
        let (allowed, refused): (Vec<_>, Vec<_>) =
            offers.partition(|offer| funds.objection(offer, life).is_none());
        let Some(cheapest) = allowed.first().cloned() else {
            let why = refused.first().and_then(|offer| funds.objection(offer, life));
            bail!("nothing was rented: {}", why.unwrap_or("there is no offer".into()));
        };
        let is_close = |offer: &Offer| {
            offer.price <= cheapest.price * LEEWAY && cost(offer) <= cost(&cheapest) * LEEWAY
        };
        let offers = allowed.into_iter().filter(is_close).take(MOST_ORDERS).collect();
        let mut plan = Self { offers, life };
        while plan.offers.len() > 1 && plan.worst_cost() > funds.total {
            plan.offers.pop();
        }
        Ok(plan)
    }

    /// One machine runs until its expiry, after each of the others has failed to load its image.
    fn worst_cost(&self) -> f64 {
        let running = self.offers.iter().map(|it| worst_cost(it, self.life) - it.image_cost());
        running.fold(0.0, f64::max) + self.offers.iter().map(Offer::image_cost).sum::<f64>()
    }

    pub fn summary(&self) -> String {
        format!("the cheapest is {} at {} an hour", self.offers[0], dollars(self.offers[0].price))
    }

    /// Shows the price, and fails unless the user agrees or has agreed.
    pub fn confirm(&self, cloud: &str, is_agreed: bool) -> Result<()> {
        let offer = &self.offers[0];
        say(inert(&format!(
            "This rents {offer} from {cloud} for a few minutes, at {} an hour. If that is gone, it \
             takes another at up to {LEEWAY} times the price.",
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
                brief(self.life),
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

fn worst_cost(offer: &Offer, life: Duration) -> f64 {
    let billed = (life + OVERRUN).max(offer.minimum);
    offer.price * billed.as_secs_f64() / 3600.0 + offer.image_cost()
}
