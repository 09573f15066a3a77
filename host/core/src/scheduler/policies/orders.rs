//! Decides which of the machines in a policy's answer the budget can pay to set up, and with what
//! lease each is ordered.

use std::{collections::BTreeMap, time::Duration};

use itertools::Itertools;

use crate::{
    CloudOffer, CloudRules, ExpectedTraffic, Job, JobId, Lease, Rental, Timestamp,
    lease::{Costs, Funding, term::term},
};

/// This tolerance allows for rounding in a policy's own sums.
pub(super) const EPSILON: f64 = 1e-9;

/// A machine that a policy wants to rent.
pub(super) struct Order {
    pub rental: Rental,
    pub job: JobId,
    pub costs: Costs,
    /// Whether the job cannot start without this machine.
    pub is_required: bool,
    rules: CloudRules,
}

impl Order {
    pub fn new(
        job: &Job,
        slots: &[u32],
        cloud_offer: CloudOffer,
        price: f64,
        rules: CloudRules,
    ) -> Self {
        let spec = &job.spec;
        let offer = &cloud_offer.offer;
        let role = slots.first().and_then(|&slot| spec.role_of(slot));
        let rental = Rental {
            image: role.and_then(|role| role.requirements.image.clone()),
            term: Some(term(spec, offer, &rules, job.attempts.len())),
            image_cost: offer.image_cost(),
            expected_traffic: ExpectedTraffic::new(spec, slots.len(), offer, false),
            price,
            cloud_offer: cloud_offer.clone(),
            ..Rental::default()
        };
        let costs = Costs::of_order(&rental, &rules);
        let is_required = spec.requires_any(slots);
        Self { rental, job: job.id, costs, is_required, rules }
    }
}

/// The orders in one answer of the policy, by the index of their decision.
pub(super) struct Orders {
    affordable: BTreeMap<usize, Order>,
    /// Each group is one optional machine, or all the machines that one job cannot start without.
    pub unaffordable: Vec<Vec<Order>>,
    funding: Funding,
}

impl Orders {
    /// Accepts orders in turn while `dollars` can set them up and then run them for `shortest`. The
    /// accepted orders share the money, so that they expire together.
    pub fn fund(orders: Vec<(usize, Order)>, dollars: f64, shortest: Duration) -> Self {
        let group_of = |(index, order): &(usize, Order)| {
            if order.is_required { (order.job, None) } else { (order.job, Some(*index)) }
        };
        let groups = orders.into_iter().into_group_map_by(group_of).into_values();
        let groups = groups.sorted_by_key(|group| (!group[0].1.is_required, group[0].0));

        let mut affordable: BTreeMap<usize, Order> = BTreeMap::new();
        let mut unaffordable = Vec::new();
        for group in groups {
            let with_group = affordable.values().chain(group.iter().map(|(_, order)| order));
            let costs: Costs = with_group.map(|order| order.costs).sum();
            if costs.least(shortest) <= dollars + EPSILON {
                affordable.extend(group);
            } else {
                unaffordable.push(group.into_iter().map(|(_, order)| order).collect());
            }
        }
        let funding = Funding::divide(dollars, affordable.values().map(|order| order.costs).sum());
        Self { affordable, unaffordable, funding }
    }

    /// Returns the lease of the order at `index`. The result is `None` if the order is
    /// unaffordable, and `Some(None)` for a free machine, which needs no lease.
    pub fn lease(&self, index: usize, now: Timestamp) -> Option<Option<Lease>> {
        let Order { rental, costs, rules, .. } = self.affordable.get(&index)?;
        let is_free = rental.cloud_offer.offer.price == 0.0;
        Some((!is_free).then(|| self.funding.lease(rental, rules, *costs, now)))
    }
}
