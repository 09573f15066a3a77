//! A simulated cloud whose spot machines are available only when the trace says so.

use std::time::Duration;

use schedhost_core::{
    CloudRequest, CloudRules, Enforcer, LABEL_PREFIX, Offer, Scheduler, Timestamp, WHOLE,
};

use super::scenario::{CLOUD, Scenario};
use crate::{World, provider::Provider};

pub(super) struct SpotCloud<'a> {
    scenario: &'a Scenario<'a>,
    /// The provider has no boot delay, because the changeover is spent on preparing the member.
    provider: Provider,
}

impl<'a> SpotCloud<'a> {
    pub fn open(scenario: &'a Scenario, scheduler: &mut Scheduler) -> Self {
        // The host searches at most once in three polls, so this interval allows a search per tick.
        let poll = scenario.tick / 3;
        // The expiry is beyond the end of the simulation, so that no rental expires.
        let expiry = scenario.tick * scenario.horizon() * 2 + Duration::from_hours(1);
        scheduler.allow_unlimited_searches();
        scheduler.label_rentals(LABEL_PREFIX.into());
        scheduler.open_cloud(CLOUD, CloudRules { poll, expiry, ..CloudRules::default() });
        Self { scenario, provider: Provider::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.provider.running().next().is_none()
    }

    pub fn answer(&mut self, request: CloudRequest, world: &mut World) {
        let available = self.offers(world.now());
        self.provider.answer(request, &available, world);
    }

    /// Revokes the spot machines if the trace has no spot now, and returns their names.
    pub fn revoke(&mut self, now: Timestamp) -> Vec<String> {
        if self.scenario.has_spot(now) { Vec::new() } else { self.provider.revoke(now) }
    }

    /// Returns the ticks billed for spot or for on-demand machines. Machines that still run are
    /// billed until `end`.
    pub fn ticks_held(&self, spot: bool, end: Timestamp) -> u64 {
        let sales = self.provider.sales().filter(|(sale, _)| sale.offer.spot == spot);
        sales.map(|(sale, ended)| self.ticks(sale.since, ended.unwrap_or(end))).sum()
    }

    fn ticks(&self, from: Timestamp, until: Timestamp) -> u64 {
        let tick = self.scenario.start_of(1).0;
        if from < until { until.0.div_ceil(tick) - from.0 / tick } else { 0 }
    }

    fn offers(&self, now: Timestamp) -> Vec<Offer> {
        let offer = |id: &str, spot, price| Offer {
            id: id.into(),
            cpus: 8 * WHOLE,
            memory_mib: 61 << 10,
            gpus: 1,
            gpu_model: "V100".into(),
            vram_mib: 16 << 10,
            spot,
            price,
            enforcer: Enforcer::Provider,
            ..Offer::default()
        };
        let spot =
            self.scenario.has_spot(now).then(|| offer("spot", true, self.scenario.spot_price));
        [offer("on-demand", false, self.scenario.on_demand_price)].into_iter().chain(spot).collect()
    }
}
