//! The changes that are made to a live rental's stored record.

use std::time::Duration;

use crate::{
    CloudRules, Contact, End, ExpectedTraffic, Instance, InstanceStatus, JobId, Lease, Pause,
    Purpose, Rental, RentalStage, SlotAssignment, Timestamp, Traffic,
};

/// A rental's record, which knows whether it has to be stored and sent to the policy.
pub struct Record {
    rental: Rental,
    has_changed: bool,
}

impl Record {
    pub fn new(rental: Rental) -> Self {
        Self { rental, has_changed: false }
    }

    pub fn rental(&self) -> &Rental {
        &self.rental
    }

    pub fn mark_changed(&mut self) {
        self.has_changed = true;
    }

    /// Returns whether the record has changed since the last call.
    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    fn edit(&mut self) -> &mut Rental {
        self.mark_changed();
        &mut self.rental
    }

    pub fn set_stage(&mut self, stage: RentalStage, now: Timestamp) {
        let rental = self.edit();
        rental.stage = stage;
        if stage == RentalStage::Ended {
            rental.times.gone = Some(now);
        }
    }

    /// Records why the rental ends, unless it has a reason already.
    pub fn set_end(&mut self, end: End) {
        self.edit().end.get_or_insert(end);
    }

    pub fn assign(&mut self, job: JobId, slots: &[u32], now: Timestamp) {
        let assignment = |&slot| SlotAssignment { job, slot, from: now, until: None };
        self.edit().assignments.extend(slots.iter().map(assignment));
    }

    pub fn unassign(&mut self, leaves: impl Fn(&SlotAssignment) -> bool, now: Timestamp) {
        self.edit().end_assignments(leaves, now);
    }

    pub fn keep_for_results(&mut self, until: Timestamp) {
        self.edit().kept_for_results_until = Some(until);
    }

    pub fn seek_order_until(&mut self, until: Timestamp) {
        self.edit().unanswered_until = Some(until);
    }

    /// Records that an unanswered order is in neither the listing asked for at `asked` nor the one
    /// at `previous`. If those are far apart, a machine may have run and been revoked or expired in
    /// between, so its cost is counted.
    pub fn record_missing_order(
        &mut self,
        previous: Timestamp,
        asked: Timestamp,
        settle: Duration,
    ) {
        let rental = self.edit();
        let could_have_ended =
            rental.cloud_offer.offer.spot || rental.lease.is_some_and(|it| it.expiry <= asked);
        rental.may_have_run |= could_have_ended && asked.since(previous) > settle;
    }

    /// Records the provider's description of the instance, as it was at `observed_at`. A poll that
    /// brings the same description again does not cause the record to be stored.
    pub fn set_instance(&mut self, mut instance: Instance, observed_at: Timestamp, now: Timestamp) {
        let rental = &mut self.rental;
        if let Some(known) = rental.instance.as_ref().filter(|_| instance.routes.is_empty()) {
            instance.routes.clone_from(&known.routes);
        }
        rental.times.accepted.get_or_insert(now);
        if instance.status == InstanceStatus::Running {
            rental.times.booted.get_or_insert(now);
            // A machine that runs past its lease shows that nothing has enforced the expiry.
            if let Some(lease) = &mut rental.lease {
                lease.reserved_until = lease.reserved_until.max(observed_at);
            }
        }
        if rental.instance.as_ref() != Some(&instance) {
            self.edit().instance = Some(instance);
        }
    }

    pub fn set_price(&mut self, price: f64) {
        self.edit().price = price;
    }

    /// Replaces the CUDA version that was offered, if the machine's own is known.
    pub fn correct_cuda(&mut self, cuda: Option<f64>) {
        let offer = &mut self.edit().cloud_offer.offer;
        offer.cuda = cuda.or(offer.cuda);
    }

    pub fn remove_gpus(&mut self) {
        self.edit().cloud_offer.offer.gpus = 0;
    }

    /// Records a login. `last_seen_parked` is when the machine was last known to be parked.
    pub fn record_login(&mut self, last_seen_parked: Option<Timestamp>, now: Timestamp) {
        let rental = self.edit();
        rental.times.last_contact.get_or_insert(now);
        // Somebody else may have started a stopped machine, at an unknown time. The earliest
        // possible time is assumed, so that the cost is never too low.
        if let Some(pause) = rental.pauses.last_mut() {
            pause.until.get_or_insert(last_seen_parked.unwrap_or(pause.from));
        }
    }

    pub fn record_ready(&mut self, now: Timestamp) {
        self.edit().times.ready.get_or_insert(now);
    }

    /// Records a lease renewal over SSH, with the traffic and the link speed that it measured.
    pub fn record_contact(&mut self, contact: Contact, now: Timestamp) {
        let rental = self.edit();
        rental.times.last_contact = rental.times.last_contact.max(Some(contact.at.min(now)));
        let traffic = Traffic { inbound: contact.received, outbound: contact.sent };
        rental.traffic_cost += rental.cloud_offer.offer.transfer_cost(traffic);
        rental.latency = Some(rental.latency.unwrap_or(Duration::MAX).min(contact.latency));
        let rates = [rental.bandwidth, contact.bandwidth].into_iter().flatten();
        rental.bandwidth = rates.filter(|rate| rate.is_finite()).reduce(f64::max);
    }

    /// Reserves money for the traffic of another job. The setup is reserved in full, and the rest
    /// gets at most a quarter of the `unreserved` dollars.
    pub fn expect_traffic(&mut self, more: ExpectedTraffic, unreserved: f64) {
        let available = (unreserved - more.setup).max(0.0) / 4.0;
        let rental = self.edit();
        let counted = rental.traffic_cost;
        let expected = &mut rental.expected_traffic;
        if more.setup > 0.0 {
            expected.setup = expected.setup.max(counted) + more.setup;
        }
        expected.before_results =
            expected.before_results.max(counted + more.before_results).max(expected.setup);
        expected.results = expected.results.max(more.results);
        expected.snapshot = more.snapshot;
        if let Some(lease) = &mut rental.lease {
            let reserved = lease.traffic.max(counted) + more.setup;
            lease.traffic = expected.before_results.min(reserved + available).max(reserved);
        }
    }

    /// Charges a lost machine at least the expected traffic of its setup. Its counters cannot be
    /// read again, and the setup may have happened since they were last read.
    pub fn count_unread_traffic(&mut self) {
        let rental = self.edit();
        if rental.times.ready.is_some() && rental.stage != RentalStage::Releasing {
            rental.traffic_cost = rental.traffic_cost.max(rental.expected_traffic.setup);
        }
    }

    /// Notes that the machine has stopped, at the latest time that it could have.
    pub fn begin_pause(&mut self, now: Timestamp) {
        let rental = self.edit();
        let last_running =
            rental.times.last_contact.max(rental.pauses.last().and_then(|pause| pause.until));
        let earliest = last_running.unwrap_or(rental.times.ordered);
        let latest = rental.lease.map_or(now, |lease| lease.cutoff().min(now)).max(earliest);
        let reported = rental.instance.as_ref().and_then(|instance| instance.stopped_at);
        let from = reported.map_or(latest, |time| time.clamp(earliest, latest));
        rental.pauses.push(Pause { from, until: None });
    }

    pub fn end_pause(&mut self, now: Timestamp) {
        if let Some(pause) = self.edit().pauses.last_mut() {
            pause.until = Some(now);
        }
    }

    /// Moves the lease of a machine whose last start was refused, since it has not run meanwhile.
    pub fn postpone_start(&mut self, now: Timestamp) {
        let rental = self.edit();
        let Some(until) = rental.pauses.last_mut().and_then(|pause| pause.until.as_mut()) else {
            return;
        };
        let waited = now.since(*until);
        *until = now;
        rental.lease = rental.lease.map(|lease| lease.postponed(waited));
    }

    /// Corrects the last pause with the stop time that the machine reports. Returns false if that
    /// time is not before the end of the pause, and so is of no use.
    pub fn try_correct_pause(&mut self, stopped_at: Timestamp) -> bool {
        let rental = self.edit();
        let until = rental.pauses.last().and_then(|pause| pause.until);
        if until.is_none_or(|until| until <= stopped_at) {
            return false;
        }
        // The host may have tried to start the machine several times, and noted a pause for each.
        rental.pauses.retain(|pause| pause.until < Some(stopped_at));
        rental.pauses.push(Pause { from: stopped_at, until });
        true
    }

    pub fn set_term(&mut self, term: Duration) {
        self.edit().term = Some(term);
    }

    pub fn mark_lease_cut_by_budget(&mut self) {
        if let Some(lease) = &mut self.edit().lease {
            lease.cut_by_budget = true;
        }
    }

    /// Ends the lease `cut` sooner, but lets it begin to wind down no sooner than `now`.
    pub fn shorten_lease(&mut self, cut: Duration, now: Timestamp) {
        if let Some(lease) = &mut self.edit().lease {
            *lease = lease.shortened(cut.min(lease.wind_down.since(now)));
        }
    }

    pub fn set_lease(&mut self, mut lease: Lease, rules: &CloudRules) {
        let rental = self.edit();
        // A download's lease does not change why the work had to end.
        if lease.purpose != Purpose::Work {
            let has_run_its_term = rental.running_time(lease.expiry) >= rental.term_under(rules);
            let was_cut = rental.lease.is_some_and(|old| old.cut_by_budget);
            lease.cut_by_budget = was_cut || !has_run_its_term;
        }
        rental.lease = Some(lease);
    }
}
