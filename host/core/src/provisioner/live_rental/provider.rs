//! The calls to a rental's provider: which one is made next, and what each answer means.

use std::time::Duration;

use super::{call_schedule::AnsweredCall, lifecycle::Lifecycle};
use crate::{
    Cause, CloudCall, CloudReply, Enforcer, Fault, Instance, Level, Purchase, Rental, RentalStage,
    Timestamp, format_duration,
    provisioner::outputs::{Output, RentalEvent},
};

/// A provider that is busy is reported to the user only from this try on.
const BUSY_TRIES: u32 = 5;

#[derive(Default)]
pub struct ProviderCalls {
    last_call: LastCall,
    problem: Option<Problem>,
}

/// What the last call has left open.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum LastCall {
    #[default]
    Settled,
    /// The provider may have received the order, though no answer came. An order is not safe to
    /// repeat, so no call is made until a listing resolves it.
    UnansweredOrder {
        /// When the last complete listing that lacked the order was asked for.
        last_missing_at: Option<Timestamp>,
    },
    /// The call to start the machine is known to have done nothing.
    RefusedStart,
    /// The provider has agreed to destroy the machine, and a poll has to confirm that it is gone.
    AcceptedDestroy,
}

/// Why the rental makes no progress at its provider.
enum Problem {
    Fault(Fault),
    /// The machine is not started, for lack of money. The text tells the user what to do.
    Parked(String),
}

/// The answer to the call that was under way.
pub struct Answer {
    pub call: AnsweredCall,
    /// The instance, if the provider described one.
    pub result: Result<Option<Instance>, Fault>,
}

impl ProviderCalls {
    pub fn is_order_unanswered(&self) -> bool {
        matches!(self.last_call, LastCall::UnansweredOrder { .. })
    }

    /// Returns the provider's last error, or the reason why the machine is parked.
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_ref().map(|problem| match problem {
            Problem::Fault(fault) => fault.message(),
            Problem::Parked(text) => text,
        })
    }

    pub fn record_parking(&mut self, text: String) {
        self.problem = Some(Problem::Parked(text));
    }

    /// Clears the last problem and any refused start, because a login shows that the machine runs.
    pub fn record_login(&mut self) {
        self.problem = None;
        if self.last_call == LastCall::RefusedStart {
            self.last_call = LastCall::Settled;
        }
    }

    /// Notes that the provider has described the instance, which settles the last call.
    pub fn record_description(&mut self) {
        self.last_call = LastCall::Settled;
    }

    pub fn make_due_call(&mut self, lifecycle: &mut Lifecycle) {
        let now = lifecycle.now();
        if lifecycle.calls().due().is_none_or(|due| due > now) {
            return;
        }
        match self.last_call {
            LastCall::UnansweredOrder { .. } => return lifecycle.calls_mut().cancel(),
            LastCall::RefusedStart => {
                self.last_call = LastCall::Settled;
                lifecycle.record_mut().postpone_start(now);
            }
            LastCall::Settled | LastCall::AcceptedDestroy => {}
        }
        let rental = lifecycle.rental();
        if rental.instance.is_none() && rental.end.is_some() {
            // The provider has accepted no order, so there is nothing to destroy.
            return lifecycle.finish();
        }
        let call = self.next_call(lifecycle);
        lifecycle.calls_mut().start_call(now);
        lifecycle.output(Output::Call(call));
    }

    fn next_call(&self, lifecycle: &Lifecycle) -> CloudCall {
        let rental = lifecycle.rental();
        let rules = lifecycle.rules();
        let now = lifecycle.now();
        let enforcer = rental.cloud_offer.offer.enforcer;
        let expiry = rental.lease.map(|lease| match enforcer {
            Enforcer::Provider => lease.cutoff(),
            Enforcer::Watchdog | Enforcer::Nobody => lease.expiry,
        });
        let Some(instance) = &rental.instance else {
            return CloudCall::Create(Box::new(Purchase {
                offer: rental.cloud_offer.offer.clone(),
                label: rental.label.clone(),
                price: rental.price,
                image: rental.image.clone(),
                expiry,
                unattended: rules.unattended,
            }));
        };
        let handle = instance.handle.clone();
        if should_start(rental, now) {
            // A provider must not delete the machine while its watchdog waits for the host.
            let soonest = now + (rules.boot / 3 + rules.boot_grace());
            let expiry = expiry.map(|expiry| match enforcer {
                Enforcer::Provider => expiry.max(soonest),
                Enforcer::Watchdog | Enforcer::Nobody => expiry,
            });
            CloudCall::Start { handle, expiry }
        } else if rental.stage == RentalStage::Releasing
            && self.last_call != LastCall::AcceptedDestroy
        {
            CloudCall::Destroy { handle }
        } else {
            CloudCall::Poll { handle }
        }
    }

    /// Ends the call that is under way, if there is one, and returns its answer.
    pub fn end_call(
        &mut self,
        lifecycle: &mut Lifecycle,
        reply: Result<CloudReply, Fault>,
    ) -> Option<Answer> {
        let now = lifecycle.now();
        let poll = lifecycle.rules().poll;
        let stage = lifecycle.stage();
        let was_poll = matches!(stage, RentalStage::Ready | RentalStage::Draining);
        let result = reply.and_then(|reply| match reply {
            CloudReply::Instance(instance) => Ok(Some(*instance)),
            _ if was_poll => Err(Fault::wrong_reply()),
            _ => Ok(None),
        });
        let call = lifecycle.calls_mut().end_call(result.as_ref().err(), poll, now)?;
        let rental = lifecycle.rental();
        match result {
            Ok(Some(_)) if !rental.awaits_restart_money() => self.problem = None,
            Err(_) if stage == RentalStage::Starting && rental.has_stopped_since_login() => {
                // The start cannot be repeated while the provider fails, so that time does not count.
                lifecycle.extend_timeouts(now.since(call.asked) + lifecycle.calls().delay(poll));
            }
            _ => {}
        }
        Some(Answer { call, result })
    }

    /// Handles a call that succeeded without describing the instance.
    pub fn handle_success(&mut self, lifecycle: &mut Lifecycle, call: AnsweredCall) {
        let now = lifecycle.now();
        match lifecycle.stage() {
            RentalStage::Ordering => {
                let fault = Fault::Unknown("the reply did not describe a machine".into());
                self.handle_failed_order(lifecycle, fault);
            }
            _ if call.is_stale => {}
            RentalStage::Stopped => {
                // The boot timeout keeps running, unless the provider had refused the start.
                let since = if self.problem.is_some() { now } else { lifecycle.stage_began() };
                self.problem = None;
                lifecycle.await_login(since);
            }
            RentalStage::Releasing => {
                self.last_call = LastCall::AcceptedDestroy;
                lifecycle.calls_mut().call_at(now);
            }
            _ => {}
        }
    }

    /// Handles a call that failed. `start_timeout` is how long a stopped machine is waited for.
    pub fn handle_fault(
        &mut self,
        lifecycle: &mut Lifecycle,
        call: AnsweredCall,
        fault: Fault,
        start_timeout: Duration,
    ) {
        match (lifecycle.stage(), &fault) {
            (RentalStage::Ordering, _) => self.handle_failed_order(lifecycle, fault),
            _ if call.is_stale => {}
            (RentalStage::Stopped, Fault::Unavailable(_))
                if may_wait_to_start(lifecycle, start_timeout) =>
            {
                self.retry_start(lifecycle, fault, start_timeout);
            }
            (RentalStage::Stopped, Fault::Unavailable(why) | Fault::Invalid(why)) => {
                lifecycle.lose(Cause::Revoked, format!("cannot be started again: {why}"));
            }
            _ => self.report_fault(lifecycle, call, fault),
        }
    }

    /// Tries again later to start a machine whose GPUs somebody else has.
    fn retry_start(&mut self, lifecycle: &mut Lifecycle, fault: Fault, timeout: Duration) {
        self.last_call = LastCall::RefusedStart;
        let next_try = lifecycle.now() + lifecycle.rules().stopped_poll();
        lifecycle.calls_mut().call_at(next_try);
        if self.problem.is_none() {
            let text = format!(
                "cannot be started for now, and has results on its disk: {fault}; it is tried for \
                 up to {}, unless `schedhost down` discards the results",
                format_duration(timeout)
            );
            lifecycle.note(Level::Warning, text);
        }
        self.problem = Some(Problem::Fault(fault));
    }

    /// Records the fault of a call that will be repeated, and warns of the first in a row.
    fn report_fault(&mut self, lifecycle: &mut Lifecycle, call: AnsweredCall, fault: Fault) {
        let rental = lifecycle.rental();
        let did_nothing = matches!(fault, Fault::Denied(_) | Fault::Busy(_));
        if did_nothing && should_start(rental, call.asked) {
            self.last_call = LastCall::RefusedStart;
        }
        if matches!(fault, Fault::Busy(_)) && lifecycle.calls().tries() < BUSY_TRIES {
            return;
        }
        if self.problem.is_none() {
            let what = if rental.stage == RentalStage::Releasing { "destroyed" } else { "checked" };
            let cost = if rental.price > 0.0 { ", and still costs money" } else { "" };
            lifecycle.note(Level::Warning, format!("cannot be {what} for now{cost}: {fault}"));
            lifecycle.record_mut().mark_changed();
        }
        self.problem = Some(Problem::Fault(fault));
    }

    fn handle_failed_order(&mut self, lifecycle: &mut Lifecycle, fault: Fault) {
        match fault {
            Fault::Busy(_) => self.problem = Some(Problem::Fault(fault)),
            Fault::Unknown(_) => {
                self.seek_order(lifecycle);
                let text = format!("may or may not exist, and is being looked for: {fault}");
                lifecycle.note(Level::Warning, text);
                self.problem = Some(Problem::Fault(fault));
            }
            Fault::Unavailable(_) | Fault::Denied(_) | Fault::Invalid(_) => {
                lifecycle.handle_refusal(fault);
                lifecycle.finish();
            }
        }
    }

    /// Begins to look in the cloud's listings for an order that got no answer.
    pub fn seek_order(&mut self, lifecycle: &mut Lifecycle) {
        self.last_call = LastCall::UnansweredOrder { last_missing_at: None };
        lifecycle.restart_stage_timer();
        lifecycle.output(Output::ListNow);
        keep_listing(lifecycle);
    }

    /// Handles a complete listing, asked for at `asked`, that lacks the unanswered order.
    pub fn handle_missing_order(&mut self, lifecycle: &mut Lifecycle, asked: Timestamp) {
        let LastCall::UnansweredOrder { last_missing_at } = &mut self.last_call else { return };
        let previous = last_missing_at.unwrap_or(lifecycle.rental().times.ordered);
        *last_missing_at = Some(asked);
        let settle = lifecycle.rules().settle;
        lifecycle.record_mut().record_missing_order(previous, asked, settle);
        if asked < lifecycle.stage_began() + settle {
            return;
        }
        let rental = lifecycle.rental();
        let (cause, reason) = if rental.may_have_run && rental.price > 0.0 {
            (Cause::Failed, "was not found, but may have run unmonitored, so its cost counts")
        } else {
            (Cause::Unavailable, "was never created")
        };
        lifecycle.emit(RentalEvent::FailedToStart { is_permanent: false });
        lifecycle.set_end(cause, reason.into());
        keep_listing(lifecycle);
        lifecycle.finish();
    }
}

/// Keeps the host listing the cloud for `settle`, in case an unanswered order made a machine.
fn keep_listing(lifecycle: &mut Lifecycle) {
    let until = lifecycle.now() + lifecycle.rules().settle;
    lifecycle.record_mut().seek_order_until(until);
    lifecycle.output(Output::RequireListing(until));
}

/// Returns whether a call at `time` is one to start the machine. A lease that ran out while the
/// provider gave no answer is renewed after a poll instead.
fn should_start(rental: &Rental, time: Timestamp) -> bool {
    rental.stage == RentalStage::Stopped
        && !rental.awaits_restart_money()
        && rental.lease.is_none_or(|lease| lease.wind_down > time)
}

fn may_wait_to_start(lifecycle: &Lifecycle, timeout: Duration) -> bool {
    let lease = lifecycle.rental().lease;
    let is_paid_for = lease.is_none_or(|lease| lease.reserved_until <= lease.disk_until);
    is_paid_for && lifecycle.now() < lifecycle.stage_began() + timeout
}
