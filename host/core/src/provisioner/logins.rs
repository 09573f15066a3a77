//! Handles what the host itself learns about a rented machine over SSH.

use std::time::Duration;

use super::{Provisioner, RentalEntry, RentalEvent};
use crate::{
    Cause, Contact, Defect, Level, Rental, RentalId, RentalStage, Timestamp, Traffic,
    format_duration,
};

impl Provisioner {
    pub fn logged_in(&mut self, id: RentalId) {
        let now = self.now;
        let Some(entry) = self.edit(id) else { return };
        entry.logged_in = true;
        entry.login_failure = None;
        entry.provider_error = None;
        entry.start_refused = false;
        entry.extra_boot = Duration::ZERO;
        let Rental { times, stage, pauses, end, .. } = &mut entry.rental;
        times.last_contact.get_or_insert(now);
        // Somebody else may have started a stopped machine, at an unknown time. The earliest possible
        // time is assumed, so that the cost is never too low.
        if let Some(pause) = pauses.last_mut() {
            pause.until.get_or_insert(entry.last_seen_stopped.unwrap_or(pause.from));
        }
        if matches!(stage, RentalStage::Starting | RentalStage::Stopped) {
            let text = match times.ready {
                Some(_) => "runs again".into(),
                None => format!("is ready after {}", format_duration(now.since(times.ordered))),
            };
            times.ready.get_or_insert(now);
            let next = if end.is_some() { RentalStage::Draining } else { RentalStage::Ready };
            self.set_stage(id, next);
            self.note(id, Level::Info, text);
            self.events.push((id, RentalEvent::Ready));
        }
    }

    pub fn logged_out(&mut self, id: RentalId, why: String) {
        let Some(entry) = self.live.get_mut(&id) else { return };
        let since = entry.login_failure.take().map_or(self.now, |(since, _)| since);
        entry.login_failure = Some((since, why));
        if entry.logged_in {
            entry.logged_in = false;
            entry.tries = 0;
            self.poll_now(id);
        }
    }

    /// Destroys the machine, hides its offer and counts a failed start.
    pub fn reject(&mut self, id: RentalId, defect: &Defect) {
        self.fail_to_start(id, Cause::Failed, format!("failed its check: {defect}"));
    }

    /// Updates the offer of a machine that passed its check with what the check found, so that no
    /// later job gets GPUs that do not work, or an older driver than it asks for.
    pub fn correct_offer(&mut self, id: RentalId, cuda: Option<f64>, gpu_defect: Option<Defect>) {
        let Some(entry) = self.edit(id) else { return };
        let offer = &mut entry.rental.cloud_offer.offer;
        offer.cuda = cuda.or(offer.cuda);
        if let Some(defect) = gpu_defect {
            offer.gpus = 0;
            self.note(id, Level::Info, format!("is used only for jobs without GPUs: {defect}"));
        }
    }

    /// Records a lease renewal over SSH, with the traffic and the link speed that it measured.
    pub fn record_contact(&mut self, id: RentalId, contact: Contact) {
        let now = self.now;
        let Some(RentalEntry { rental, .. }) = self.edit(id) else { return };
        let last_contact = rental.times.last_contact;
        rental.times.last_contact = last_contact.max(Some(contact.at.min(now)));
        let traffic = Traffic { inbound: contact.received, outbound: contact.sent };
        rental.traffic_cost += rental.cloud_offer.offer.transfer_cost(traffic);
        rental.latency = Some(rental.latency.unwrap_or(Duration::MAX).min(contact.latency));
        let rates = [rental.bandwidth, contact.bandwidth].into_iter().flatten();
        rental.bandwidth = rates.filter(|rate| rate.is_finite()).reduce(f64::max);
        if let Some(stopped_at) = contact.stopped_at {
            self.correct_pause(id, stopped_at.max(last_contact.unwrap_or_default()));
        }
    }

    /// Polls the provider about the rental now, or as soon as the call under way is answered.
    pub fn poll_now(&mut self, id: RentalId) {
        match self.live.get_mut(&id) {
            Some(entry) if entry.call_started.is_some() => entry.poll_again = true,
            Some(entry) => entry.due = Some(self.now),
            None => {}
        }
    }

    /// Returns whether the provider's latest status of a rental is too old to rely on. For a ready
    /// rental that means older than `time`, and for a draining one, older than the start of draining.
    pub fn has_stale_status(&self, id: RentalId, time: Timestamp) -> bool {
        self.live.get(&id).is_some_and(|entry| match entry.rental.stage {
            RentalStage::Ready => entry.observed < Some(time),
            RentalStage::Draining => entry.observed < Some(entry.since),
            _ => false,
        })
    }
}
