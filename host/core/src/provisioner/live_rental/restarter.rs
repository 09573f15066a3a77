//! Starts a machine that stopped itself, so that its results can be downloaded. If there is no
//! money for that, the machine is parked: it stays stopped for as long as its disk is paid for.

use std::time::Duration;

use super::{
    lease_planner::{LeasePlanner, Supervision},
    lifecycle::Lifecycle,
};
use crate::{
    Lease, Level, RentalStage, Timestamp, dollars, format_duration,
    provisioner::budget::{Budget, BudgetState, Funds},
};

#[derive(Default)]
pub struct Restarter {
    /// Since when the machine's members have worked without a download of their results.
    unsaved_since: Option<Timestamp>,
    /// When the machine was last found parked. A long gap shows that the host was away, and the
    /// machine is then not destroyed just because its lease has run out.
    last_seen_parked: Option<Timestamp>,
}

pub enum Restart {
    /// The provider is to be asked to start the machine.
    Requested,
    /// The machine stays stopped. The text tells the user what to do.
    Parked(String),
    /// Not even the machine's disk is paid for, so the machine is destroyed.
    Abandoned,
}

impl Restarter {
    pub fn set_unsaved_since(&mut self, since: Option<Timestamp>) {
        self.unsaved_since = since;
    }

    pub fn last_seen_parked(&self) -> Option<Timestamp> {
        self.last_seen_parked
    }

    /// Returns how long to wait for a stopped machine whose GPUs are taken. If its unsaved work can
    /// be redone, waiting for longer than that work took would cost more time than redoing it.
    pub fn start_timeout(&self, lifecycle: &Lifecycle) -> Duration {
        let rental = lifecycle.rental();
        let Some(pause) = rental.pauses.last() else { return Duration::ZERO };
        let unsaved = pause.from.since(self.unsaved_since.unwrap_or(pause.from));
        let cannot_be_redone = |lease: &Lease| {
            let paid_for = lease.wind_down.since(pause.until.unwrap_or(pause.from));
            rental.is_for_download() || (lease.cut_by_budget && paid_for < unsaved)
        };
        match rental.lease.filter(cannot_be_redone) {
            Some(lease) => lease.end().since(lifecycle.stage_began()),
            None => unsaved,
        }
    }

    pub fn restart(&mut self, lifecycle: &mut Lifecycle, funds: &dyn Funds) -> Restart {
        let now = lifecycle.now();
        let stage = lifecycle.stage();
        let rental = lifecycle.rental();
        let was_parked = rental.awaits_restart_money();
        // The limit is taken before the pause is recorded, while the whole lease is still reserved.
        let spending_limit = funds.balance(rental).spending_limit(rental);
        if !was_parked {
            lifecycle.record_mut().begin_pause(now);
        }
        if let Some(old) = lifecycle.rental().lease {
            let balance = funds.balance(lifecycle.rental());
            let supervision = self.supervision(lifecycle);
            let planner = LeasePlanner::new(lifecycle);
            match planner.restart_lease(spending_limit, &balance, supervision) {
                Some(lease) => lifecycle.set_lease(lease),
                None if old.end() <= now + lifecycle.rules().stopped_poll() => {
                    abandon(lifecycle, funds.budget());
                    return Restart::Abandoned;
                }
                None => {
                    let text = parking_text(old.end().since(now), funds.budget());
                    if !was_parked {
                        lifecycle.mark_stopped(now);
                        lifecycle.note(Level::Warning, text.clone());
                    }
                    self.stay_parked(lifecycle);
                    return Restart::Parked(text);
                }
            }
        }
        lifecycle.record_mut().end_pause(now);
        // The boot timeout keeps running, however often the machine has to be told to start.
        let since = if stage == RentalStage::Starting { lifecycle.stage_began() } else { now };
        lifecycle.mark_stopped(since);
        if was_parked || matches!(stage, RentalStage::Ready | RentalStage::Draining) {
            let text = "stopped itself, and is being started again for its results";
            lifecycle.note(Level::Info, text.into());
        }
        Restart::Requested
    }

    fn stay_parked(&mut self, lifecycle: &mut Lifecycle) {
        self.last_seen_parked = Some(lifecycle.now());
        let next_poll = lifecycle.now() + lifecycle.rules().stopped_poll();
        lifecycle.calls_mut().call_at(next_poll);
    }

    fn supervision(&self, lifecycle: &Lifecycle) -> Supervision {
        let is_recent = |seen| lifecycle.now().since(seen) <= lifecycle.rules().stopped_poll() * 2;
        if lifecycle.rental().awaits_restart_money() && self.last_seen_parked.is_some_and(is_recent)
        {
            Supervision::Parked
        } else {
            Supervision::Unwatched
        }
    }
}

fn abandon(lifecycle: &mut Lifecycle, budget: Budget) {
    let text = format!(
        "is destroyed with results that were not downloaded, as the budget of {} pays neither to \
         start it nor to keep its disk",
        dollars(budget.limit())
    );
    lifecycle.note(Level::Warning, text);
    let (cause, reason) = LeasePlanner::new(lifecycle).expiry_end(BudgetState::NearlySpent, budget);
    lifecycle.lose(cause, reason);
}

fn parking_text(time_left: Duration, budget: Budget) -> String {
    format!(
        "is stopped with results on its disk, and the budget of {} cannot pay to start it; raise \
         `total` in [budget] and run `schedhost wait` within {}, or discard the results with \
         `schedhost down`",
        dollars(budget.limit()),
        format_duration(time_left)
    )
}
