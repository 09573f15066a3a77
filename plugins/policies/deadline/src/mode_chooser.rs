//! Chooses a job's mode by adjusting the rule's answer for unsaved work, slow starts and budget.

use schedhost_sdk::{
    Timestamp,
    acquisition::{Allowance, Job, Marketplace, Span, brief, dollars, hours},
};

use crate::{
    gang::Gang,
    history::History,
    quotes::Quotes,
    rule::{JobState, Mode},
    settings::Settings,
    timings::{Timings, unsaved, work_left},
};

/// What is known about a job at the moment of a choice.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub job: &'a Job,
    pub gang: &'a Gang,
    pub quotes: &'a Quotes,
    pub history: &'a History,
    pub timings: &'a Timings,
}

#[derive(Default)]
pub struct ModeChooser {
    settings: Settings,
    /// The gang's price in dollars an hour, when spot was last on offer.
    spot_price: Option<f64>,
    /// Whether the money that is left is kept for spot machines.
    saves_for_spot: bool,
}

impl ModeChooser {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Chooses the job's mode, and tells the user if the job waits or is at risk.
    pub fn choose(&mut self, market: &mut Marketplace, situation: Situation) -> Mode {
        let Situation { job, gang, quotes, .. } = situation;
        self.spot_price = quotes.price(Mode::Spot).or(self.spot_price);
        match (job.progress.deadline, work_left(job, market.now())) {
            (Some(deadline), Some(left)) => {
                self.choose_for_deadline(market, situation, deadline, left)
            }
            _ => choose_default_mode(market, job, gang, quotes),
        }
    }

    fn choose_for_deadline(
        &mut self,
        market: &mut Marketplace,
        situation: Situation,
        deadline: Timestamp,
        left: u64,
    ) -> Mode {
        let Situation { job, gang, quotes, history, timings } = situation;
        let now = market.now();
        let work = job.progress.estimate.unwrap_or(left);
        let stated = |setting: Option<Span>| setting.map(|span| span.0);
        let margin = stated(self.settings.margin).unwrap_or(work / 50);
        let changeover =
            timings.changeover(stated(self.settings.changeover), quotes.upload_time(job));
        let unsaved = unsaved(job, now);
        let is_running = job.progress.running_since.is_some();
        let on_demand_price = match gang.mode {
            Mode::OnDemand if gang.missing.is_empty() => Some(gang.price),
            _ => quotes.price(Mode::OnDemand),
        };
        let discount = match (self.spot_price, on_demand_price) {
            _ if quotes.spot_costs_more => 1.0,
            (_, Some(0.0)) => 1.0,
            (Some(spot), Some(on_demand)) => spot / on_demand,
            _ => 0.0,
        };
        let state = JobState {
            mode: gang.mode,
            elapsed: now.saturating_sub(job.submitted) as f64,
            allowed: deadline.saturating_sub(job.submitted).saturating_sub(margin) as f64,
            work: work as f64,
            left: (left + unsaved) as f64,
            changeover: changeover as f64,
            tick: self.settings.tick() as f64,
            exposure: timings.exposure(job, stated(self.settings.checkpoint_gap), left + unsaved)
                as f64,
            discount,
            history,
        };
        let moved_for = timings.moving_since().filter(|_| gang.mode != Mode::Idle);
        let moved_for = moved_for.map_or(0, |since| now.saturating_sub(since));
        let wanted = if !gang.all.iter().any(|&slot| job.allows_spot(slot)) {
            Mode::OnDemand
        } else if gang.mode == Mode::Spot {
            // The job leaves spot while there is still time, if a revocation would make it late
            // because of unsaved work or a slow start.
            let is_exposed = if is_running { unsaved > 0 } else { moved_for > changeover };
            let is_last_chance = state.slack() < state.changeover + state.tick;
            let saved = if job.saves_work() { unsaved } else { 0 };
            let would_help = now + changeover + left + unsaved - saved <= deadline || !is_running;
            let leaves = is_exposed && is_last_chance && would_help && quotes.on_demand.is_some();
            if leaves { Mode::OnDemand } else { Mode::Spot }
        } else if gang.mode == Mode::OnDemand && !job.saves_work() {
            Mode::OnDemand
        } else {
            self.settings.rule.unwrap_or_default().decide(&state)
        };

        let start_up = if is_running { 0 } else { changeover.saturating_sub(moved_for) };
        if let Some(late) = (now + start_up + left).checked_sub(deadline).filter(|&late| late > 0) {
            let left = brief(left);
            let late = brief(late);
            let text = format!("its deadline is at risk: with {left} to run, it ends {late} late");
            market.warn(job.id, "late", text);
        }
        if wanted == Mode::Idle {
            // The slack is rounded to hours, so that the message does not change at each check.
            let slack = (hours(state.slack() as u64) as u64) + 1;
            market
                .explain(job.id, format!("waits for spot machines, with under {slack}h to spare"));
        }
        match wanted {
            Mode::OnDemand => {
                self.on_demand_or_fallback(market, situation, on_demand_price, left + changeover)
            }
            _ => wanted,
        }
    }

    /// Returns `OnDemand` if such machines are on offer and the budget allows them. Otherwise it
    /// warns, and returns `Spot` if spot is available and `Idle` if not.
    fn on_demand_or_fallback(
        &mut self,
        market: &mut Marketplace,
        situation: Situation,
        price: Option<f64>,
        time: u64,
    ) -> Mode {
        let Situation { job, gang, history, .. } = situation;
        let Allowance { per_hour, machines } = market.budget().at_best;
        let objection = match price {
            None => Some("no on-demand machine is on offer".to_owned()),
            Some(price) if price > per_hour + 1e-12 || gang.all.len() > machines as usize => {
                Some(format!("the budget does not allow {} an hour on demand", dollars(price)))
            }
            Some(price) if price * hours(time) > gang.money => {
                let cost = dollars(price * hours(time));
                let money = dollars(gang.money);
                let problem =
                    format!("the rest costs {cost} on demand, and the budget has {money}");
                market.warn(job.id, "money", format!("its deadline is at risk: {problem}"));
                // Running out of money would fail the job, which is worse than being late.
                let floor = self.spot_price.map_or(0.0, |spot| 1.25 * spot * hours(time));
                let may_be_spot = gang.all.iter().any(|&slot| job.allows_spot(slot));
                self.saves_for_spot |= may_be_spot && gang.money < floor;
                self.saves_for_spot
                    .then(|| "what is left of the budget is kept for spot".to_owned())
            }
            Some(_) => {
                self.saves_for_spot = false;
                None
            }
        };
        let Some(objection) = objection else { return Mode::OnDemand };
        market.warn(job.id, "on demand", format!("its deadline is at risk: {objection}"));
        if history.is_up() {
            return Mode::Spot;
        }
        market.explain(job.id, format!("waits for spot machines, since {objection}"));
        Mode::Idle
    }
}

/// Chooses the mode of a job that lacks a deadline or an estimate. With no deadline, the job takes
/// the cheapest machines at once. With no estimate, the risk is unknown, so it prefers on-demand.
fn choose_default_mode(market: &mut Marketplace, job: &Job, gang: &Gang, quotes: &Quotes) -> Mode {
    let is_urgent = job.progress.deadline.is_some();
    let text = if is_urgent {
        "it has a `deadline` but no `estimate`, so it runs on demand; give one to use spot machines"
    } else {
        "it has no `deadline`, so it takes the cheapest machines available now; give one, and an \
         `estimate`, to let it wait for spot machines"
    };
    market.warn(job.id, "terms", text);
    match (quotes.price(Mode::Spot), quotes.price(Mode::OnDemand)) {
        _ if gang.mode != Mode::Idle => gang.mode,
        (Some(_), Some(_)) if quotes.spot_costs_more => Mode::OnDemand,
        (Some(spot), Some(on_demand)) if !is_urgent && spot < on_demand => Mode::Spot,
        (Some(_), None) => Mode::Spot,
        _ => Mode::OnDemand,
    }
}
