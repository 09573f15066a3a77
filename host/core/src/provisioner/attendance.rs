//! What the host itself sees of a rented machine, over SSH.

use std::time::Duration;

use super::{Provisioner, RentalEvent, Tracked};
use crate::{
    Cause, Contact, Defect, Level, Rental, RentalId, RentalStage, Timestamp, Traffic, brief,
};

impl Provisioner {
    pub fn logged_in(&mut self, id: RentalId) {
        let now = self.now;
        let Some(tracked) = self.edit(id) else { return };
        (tracked.logged_in, tracked.silence, tracked.complaint) = (true, None, None);
        tracked.start_refused = false;
        tracked.extra_boot = Duration::ZERO;
        let Rental { times, stage, pauses, end, .. } = &mut tracked.rental;
        times.attended.get_or_insert(now);
        // Somebody else may have started a machine that was parked.
        if let Some(pause) = pauses.last_mut() {
            pause.until.get_or_insert(tracked.parked_seen.unwrap_or(pause.from));
        }
        if matches!(stage, RentalStage::Starting | RentalStage::Stopped) {
            let text = match times.ready {
                Some(_) => "runs again".into(),
                None => format!("is ready after {}", brief(now.since(times.ordered))),
            };
            times.ready.get_or_insert(now);
            let next = if end.is_some() { RentalStage::Draining } else { RentalStage::Ready };
            self.enter(id, next);
            self.say(id, Level::Info, text);
            self.notices.push((id, RentalEvent::Ready));
        }
    }

    pub fn logged_out(&mut self, id: RentalId, why: String) {
        let Some(tracked) = self.live.get_mut(&id) else { return };
        let since = tracked.silence.take().map_or(self.now, |(since, _)| since);
        tracked.silence = Some((since, why));
        if std::mem::take(&mut tracked.logged_in) {
            tracked.tries = 0;
            self.look_at(id);
        }
    }

    /// Destroys the machine, hides its offer and counts a false start.
    pub fn reject(&mut self, id: RentalId, defect: &Defect) {
        self.fail_to_start(id, Cause::Failed, format!("failed its check: {defect}"));
    }

    /// Records what was found on a machine that is kept. Later jobs are matched against its offer,
    /// so none of them gets GPUs that do not work, or an older driver than it asks for.
    pub fn correct_offer(&mut self, id: RentalId, cuda: Option<f64>, gpu_defect: Option<Defect>) {
        let Some(tracked) = self.edit(id) else { return };
        let offer = &mut tracked.rental.cloud_offer.offer;
        offer.cuda = cuda.or(offer.cuda);
        if let Some(defect) = gpu_defect {
            offer.gpus = 0;
            self.say(id, Level::Info, format!("is used only for jobs without GPUs: {defect}"));
        }
    }

    pub fn contact(&mut self, id: RentalId, contact: Contact) {
        let now = self.now;
        let Some(Tracked { rental, .. }) = self.edit(id) else { return };
        let attended = rental.times.attended;
        rental.times.attended = attended.max(Some(contact.at.min(now)));
        let traffic = Traffic { inbound: contact.received, outbound: contact.sent };
        rental.traffic_cost += rental.cloud_offer.offer.transfer_cost(traffic);
        rental.latency = Some(rental.latency.unwrap_or(Duration::MAX).min(contact.latency));
        let rates = [rental.bandwidth, contact.bandwidth].into_iter().flatten();
        rental.bandwidth = rates.filter(|rate| rate.is_finite()).reduce(f64::max);
        if let Some(stopped_at) = contact.stopped_at {
            self.correct_pause(id, stopped_at.max(attended.unwrap_or_default()));
        }
    }

    /// Asks the provider about it now.
    pub fn look_at(&mut self, id: RentalId) {
        match self.live.get_mut(&id) {
            Some(tracked) if tracked.calling.is_some() => tracked.look_again = true,
            Some(tracked) => tracked.due = Some(self.now),
            None => {}
        }
    }

    /// Whether its provider has not been asked about it since `time`, or since it began to drain.
    pub fn is_unobserved(&self, id: RentalId, time: Timestamp) -> bool {
        self.live.get(&id).is_some_and(|tracked| match tracked.rental.stage {
            RentalStage::Ready => tracked.observed < Some(time),
            RentalStage::Draining => tracked.observed < Some(tracked.since),
            _ => false,
        })
    }
}
