//! A rental's stages, and the ways in which it ends. Every change of stage is made here, together
//! with the events that go with it.

use std::time::Duration;

use super::{call_schedule::CallSchedule, record::Record};
use crate::{
    Cause, CloudRules, End, Fault, Instance, InstanceStatus, Lease, Level, Rental, RentalStage,
    Timestamp, format_duration,
    provisioner::outputs::{Output, RentalEvent},
};

/// How long the offer of a machine that failed to start is hidden, in the cloud's `poll` intervals.
const COOL_DOWN: u32 = 30;

pub struct Lifecycle {
    record: Record,
    rules: CloudRules,
    now: Timestamp,
    /// When the stage began, or when this host started if that was later. Time that is not the
    /// machine's fault moves it forward.
    stage_began: Timestamp,
    /// The time that the machine gets to start beyond the cloud's `boot`, while it loads its image
    /// or waits for its GPUs.
    extra_boot: Duration,
    calls: CallSchedule,
    outputs: Vec<Output>,
}

impl Lifecycle {
    pub fn new(rental: Rental, rules: CloudRules, now: Timestamp) -> Self {
        Self {
            record: Record::new(rental),
            rules,
            now,
            stage_began: now,
            extra_boot: Duration::ZERO,
            calls: CallSchedule::new(now),
            outputs: Vec::new(),
        }
    }

    pub fn rental(&self) -> &Rental {
        self.record.rental()
    }

    pub fn record_mut(&mut self) -> &mut Record {
        &mut self.record
    }

    pub fn stage(&self) -> RentalStage {
        self.rental().stage
    }

    pub fn stage_began(&self) -> Timestamp {
        self.stage_began
    }

    pub fn rules(&self) -> &CloudRules {
        &self.rules
    }

    pub fn set_rules(&mut self, rules: CloudRules) {
        self.rules = rules;
        // The change may have brought a new credential, so a pending call is made at once.
        if self.calls.due().is_some() {
            self.calls.call_at(self.now);
        }
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn set_time(&mut self, now: Timestamp) {
        self.now = now;
    }

    pub fn calls(&self) -> &CallSchedule {
        &self.calls
    }

    pub fn calls_mut(&mut self) -> &mut CallSchedule {
        &mut self.calls
    }

    pub fn output(&mut self, output: Output) {
        self.outputs.push(output);
    }

    pub fn emit(&mut self, event: RentalEvent) {
        self.output(Output::Event(event));
    }

    /// Sends a note to the rental's jobs. `text` follows the machine's name.
    pub fn note(&mut self, level: Level, text: String) {
        self.emit(RentalEvent::Note(level, text));
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    /// Returns how long the machine may take to accept a login, from the beginning of the stage.
    pub fn boot_timeout(&self) -> Duration {
        self.rules.boot + self.extra_boot
    }

    /// Keeps `span` from counting towards the stage's time limits.
    pub fn extend_timeouts(&mut self, span: Duration) {
        self.stage_began = self.stage_began + span;
    }

    /// Counts the stage's time limits from now.
    pub fn restart_stage_timer(&mut self) {
        self.stage_began = self.now;
    }

    /// Gives a machine that is running a new lease. It obeys the old one until it is sent this.
    pub fn replace_running_lease(&mut self, lease: Lease) {
        let former_expiry = self.rental().lease.map(|old| old.expiry.max(self.now));
        self.set_lease(Lease { former_expiry, ..lease });
    }

    pub fn set_lease(&mut self, lease: Lease) {
        self.record.set_lease(lease, &self.rules);
    }

    /// Records the provider's description of the instance, with which an order becomes a machine.
    /// `start_timeout` is how long a stopped machine may wait for its GPUs.
    pub fn accept_instance(&mut self, instance: Instance, start_timeout: Duration) {
        let rental = self.rental();
        let waited = self.now.since(self.stage_began);
        if instance.loading().is_some() && rental.times.booted.is_none() {
            // A large image takes long on a slow link. The limit is 40 minutes in all, by default.
            self.extra_boot = waited.min(self.rules.boot * 5 / 3);
        } else if rental.has_stopped_since_login() && instance.status == InstanceStatus::Starting {
            // A provider may accept a start, and then wait for the machine's GPUs to be free.
            self.extra_boot = waited.min(start_timeout);
        }
        let observed_at = self.calls.observed_at().unwrap_or(self.now);
        self.record.set_instance(instance, observed_at, self.now);
        if self.stage() == RentalStage::Ordering {
            match self.rental().end {
                Some(_) => self.destroy(),
                None => self.await_login(self.now),
            }
        }
    }

    /// Waits for the machine to accept a login. The boot timeout is counted from `since`.
    pub fn await_login(&mut self, since: Timestamp) {
        self.set_stage(RentalStage::Starting);
        self.stage_began = since;
    }

    /// Notes that the machine has stopped itself. The boot timeout is counted from `since`.
    pub fn mark_stopped(&mut self, since: Timestamp) {
        self.set_stage(RentalStage::Stopped);
        self.stage_began = since;
    }

    /// Makes a machine ready, or lets it drain, if the host was waiting for it to accept a login.
    pub fn accept_login(&mut self) {
        self.extra_boot = Duration::ZERO;
        if !matches!(self.stage(), RentalStage::Starting | RentalStage::Stopped) {
            return;
        }
        let Rental { times, end, .. } = self.rental();
        let text = match times.ready {
            Some(_) => "runs again".into(),
            None => format!("is ready after {}", format_duration(self.now.since(times.ordered))),
        };
        let next = if end.is_some() { RentalStage::Draining } else { RentalStage::Ready };
        self.record.record_ready(self.now);
        self.set_stage(next);
        self.note(Level::Info, text);
        self.emit(RentalEvent::Ready);
    }

    /// Releases the rental gracefully. If it is ending already, the first reason is kept.
    pub fn release(&mut self, cause: Cause, reason: String) {
        let was_ending = self.rental().end.is_some();
        self.set_end(cause, reason);
        if was_ending {
            return;
        }
        // A machine that is being restarted for its results drains once it accepts the login.
        if self.stage() != RentalStage::Ordering && !self.rental().has_stopped_since_login() {
            self.set_stage(RentalStage::Draining);
        }
        self.emit(RentalEvent::Draining);
    }

    /// Handles a provider's refusal to run the rental.
    pub fn handle_refusal(&mut self, fault: Fault) {
        let rental = self.rental();
        if rental.end.is_some() {
            return self.destroy();
        }
        // An order for any machine of a kind may be accepted, and still be out of stock. One for a
        // particular machine, or one whose image is billed, has failed if it was seen to begin.
        let may_be_out_of_stock =
            rental.cloud_offer.offer.unit.is_none() && rental.image_cost == 0.0;
        let has_begun = rental.times.accepted.is_some_and(|accepted| accepted < self.now);
        let never_began = rental.times.booted.is_none() && (may_be_out_of_stock || !has_begun);
        match &fault {
            Fault::Denied(why) => self.output(Output::HaltCloud(why.clone())),
            Fault::Invalid(_) => self.emit(RentalEvent::FailedToStart { is_permanent: true }),
            _ => {}
        }
        let is_free = never_began && !matches!(fault, Fault::Unknown(_));
        let cause = if is_free { Cause::Unavailable } else { Cause::Failed };
        self.fail_to_start(cause, format!("could not be started: {fault}"));
    }

    /// Gives up a rental that failed to start, and hides its offer for a cool-down period.
    pub fn fail_to_start(&mut self, cause: Cause, reason: String) {
        if self.rental().end.is_none() {
            self.output(Output::HideOffer { cause, span: self.rules.poll * COOL_DOWN });
            if cause == Cause::Failed {
                self.emit(RentalEvent::FailedToStart { is_permanent: false });
            }
        }
        self.lose(cause, reason);
    }

    /// Gives the rental up with whatever is on it, and destroys the machine.
    pub fn lose(&mut self, cause: Cause, reason: String) {
        self.set_end(cause, reason);
        self.record.count_unread_traffic();
        self.destroy();
    }

    /// Destroys the machine of a rental whose end has a reason already.
    pub fn destroy(&mut self) {
        if self.stage() != RentalStage::Releasing {
            self.set_stage(RentalStage::Releasing);
            self.emit(RentalEvent::Lost);
        }
    }

    /// Ends a rental whose machine does not exist, and whose end has a reason already.
    pub fn finish(&mut self) {
        self.destroy();
        self.set_stage(RentalStage::Ended);
        self.emit(RentalEvent::Ended);
    }

    /// Records and announces why the rental ends, unless it has a reason already.
    pub fn set_end(&mut self, cause: Cause, reason: String) {
        if self.rental().end.is_none() {
            let is_routine = matches!(cause, Cause::Released | Cause::Unavailable);
            self.note(if is_routine { Level::Info } else { Level::Warning }, reason.clone());
        }
        self.record.set_end(End { cause, reason, at: self.now });
    }

    fn set_stage(&mut self, stage: RentalStage) {
        self.record.set_stage(stage, self.now);
        self.restart_stage_timer();
        self.calls.reset_backoff();
        // A ready machine is watched over SSH, so the provider is not polled.
        if stage == RentalStage::Ready {
            self.calls.cancel();
        } else {
            self.calls.call_at(self.now);
        }
    }
}
