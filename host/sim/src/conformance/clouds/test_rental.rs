//! The provider's side of `doctor --rent`: one machine, from the search to its destruction.
//!
//! The caller decides which steps to take, since it also logs in to the machine. A replay takes
//! the steps that the recording has, and judges the adapter by the lifecycle test's rules.

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::{
    CloudCall, CloudReply, Fault, Instance, InstanceStatus, Offer, Query, Timestamp,
};

use super::{
    Live, Provider, Recording,
    lifecycle::{LifecycleTest, MAX_ORDERS, listed},
    recording::RentalPlan,
    rules::{CREATE, DESTROY, LIST, OFFERS, POLL, RULES},
    session::{Abort, Session},
};
use crate::conformance::{Report, Subject};

const FIRST_ORDER: &str = "create 1";
const POLL_AGAIN: &str = "poll again";
const START: &str = "start";
/// Each listing may reveal another duplicate of an order, so the clean-up repeats up to this limit.
const MAX_SWEEPS: usize = 3;

pub struct TestRental<'a> {
    lifecycle: LifecycleTest<'a>,
    /// The offers that meet the query.
    offers: Vec<Offer>,
    has_ordered: bool,
}

/// Why a step did not succeed.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error("it was interrupted")]
    Interrupted,
    #[error("{0}")]
    Failed(String),
}

impl<'a> TestRental<'a> {
    /// Prepares a rental whose labels begin with `prefix`, without calling the provider yet.
    pub fn new(
        subject: &'a Subject,
        live: Live,
        prefix: String,
        query: Query,
        public_key: String,
    ) -> Self {
        let mut session = Session::new(subject, Provider::Live(live), Report::new(&RULES));
        session.recording.rental =
            Some(RentalPlan { prefix, query, public_key, ..RentalPlan::default() });
        Self::from_lifecycle(LifecycleTest::new(session))
    }

    fn from_lifecycle(lifecycle: LifecycleTest<'a>) -> Self {
        Self { lifecycle, offers: Vec::new(), has_ordered: false }
    }

    /// Returns the offers that meet the query. A cloud that has no GPUs is searched without them.
    pub fn search(&mut self) -> Result<Vec<Offer>, StepError> {
        self.step(Self::find_offers)?;
        Ok(self.offers.clone())
    }

    /// Rents the first available one of `offers` for `life` from `now`, and waits until it runs.
    pub fn rent(
        &mut self,
        offers: &[Offer],
        now: Timestamp,
        life: Duration,
    ) -> Result<(Offer, Instance), StepError> {
        let recording = &mut self.lifecycle.session.recording;
        recording.now = now;
        if let Some(plan) = &mut recording.rental {
            plan.offers = offers.iter().take(MAX_ORDERS).map(|offer| offer.id.clone()).collect();
            plan.life = life;
        }
        self.step(Self::order)
    }

    /// Asks the provider about the machine.
    pub fn poll(&mut self) -> Result<Instance, StepError> {
        self.step(Self::poll_again)
    }

    /// Asks the provider to start the stopped machine, with the expiry that it had.
    pub fn start(&mut self) -> Result<(), StepError> {
        self.step(Self::start_again)
    }

    pub fn has_ordered(&self) -> bool {
        self.has_ordered
    }

    /// Destroys every machine that the orders created, whatever signals arrive. It searches for up
    /// to `settle` for an unanswered order's machine, and returns the gaps in the provider's list.
    pub fn release(&mut self, settle: Duration) -> Result<Vec<String>, StepError> {
        self.step(|rental| rental.destroy_all(settle))
    }

    /// Returns the recording, with `findings` stored in it for whoever reads the bug report.
    pub fn into_recording(self, findings: Vec<String>) -> Recording {
        let mut recording = self.lifecycle.session.recording;
        if let Some(plan) = &mut recording.rental {
            plan.findings = findings;
        }
        recording
    }

    /// Replays the recorded steps, and adds the provider's failures to the report.
    pub(super) fn replay(lifecycle: LifecycleTest<'a>) -> LifecycleTest<'a> {
        let mut rental = Self::from_lifecycle(lifecycle);
        let mut outcome = rental.find_offers();
        while outcome.is_ok() {
            outcome = match rental.lifecycle.session.next_step() {
                Some(FIRST_ORDER) => rental.order().map(drop),
                Some(POLL_AGAIN) => rental.poll_again().map(drop),
                Some(START) => rental.start_again(),
                _ => break,
            };
        }
        let released =
            if rental.has_ordered { Some(rental.destroy_all(Duration::ZERO)) } else { None };
        for abort in [outcome.err(), released.and_then(Result::err)] {
            if let Some(Abort::Blocked(why)) = abort {
                rental.lifecycle.session.report.blockers.push(why);
            }
        }
        rental.lifecycle
    }

    fn step<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Abort>,
    ) -> Result<T, StepError> {
        // A report keeps only a rule's first violation, so each step needs a fresh report.
        self.lifecycle.session.report = Report::new(&RULES);
        step(self).map_err(|abort| match abort {
            Abort::Interrupted => StepError::Interrupted,
            Abort::Blocked(why) => StepError::Failed(why),
            Abort::Broken(rule) => {
                let mut findings = self.lifecycle.session.report.findings.iter();
                let failure = findings.find(|it| it.rule == rule).and_then(|it| it.failure.clone());
                StepError::Failed(failure.map(|failure| failure.what).unwrap_or_default())
            }
        })
    }

    fn plan(&self) -> RentalPlan {
        self.lifecycle.session.recording.rental.clone().unwrap_or_default()
    }

    fn find_offers(&mut self) -> Result<(), Abort> {
        let mut query = self.plan().query;
        let (mut offers, _) = self.lifecycle.search("offers", &query)?;
        if offers.iter().all(|offer| offer.gpus == 0) {
            query.needs.gpus = 0;
            (offers, _) = self.lifecycle.search("offers without a GPU", &query)?;
        }
        self.offers = offers.iter().filter(|it| query.objection(it).is_none()).cloned().collect();
        if self.offers.is_empty() {
            self.lifecycle.session.report.skip(OFFERS, "no offer was suitable");
            return Err(Abort::Blocked(format!(
                "no offer is suitable: {}",
                query.explain(&offers)
            )));
        }
        Ok(())
    }

    fn order(&mut self) -> Result<(Offer, Instance), Abort> {
        let mut refusal = "none is on offer".to_owned();
        for (id, number) in self.plan().offers.iter().zip(1..) {
            let Some(offer) = self.offers.iter().find(|offer| offer.id == *id).cloned() else {
                continue;
            };
            self.has_ordered = true;
            let record = self.lifecycle.order(number, &offer)?;
            if let Err(Fault::Unavailable(why)) = record.answer {
                refusal = why;
                continue;
            }
            self.lifecycle.session.expect(CREATE, &record)?;
            let machine = self.machine()?;
            let started = match &machine.status {
                InstanceStatus::Failed(why) => {
                    Err(Abort::Blocked(format!("it cannot start: {why}")))
                }
                _ => self.lifecycle.await_running(
                    &format!("poll {number}"),
                    0,
                    machine.handle.clone(),
                ),
            };
            // A provider may take an order, and only then find that it has no such machine.
            let latest = self.lifecycle.session.history.last().and_then(|record| record.instance());
            match latest.map(|instance| instance.status.clone()) {
                Some(InstanceStatus::Failed(Fault::Unavailable(why))) => refusal = why,
                _ => return started.and_then(|()| Ok((offer, self.machine()?))),
            }
            self.lifecycle.release(&format!("{number}, which did not start"), &machine)?;
        }
        Err(Abort::Blocked(format!("no offer could be rented: {refusal}")))
    }

    fn machine(&self) -> Result<Instance, Abort> {
        let machine = self.lifecycle.machines.first().cloned();
        machine.ok_or_else(|| Abort::Blocked("the order returned no machine".into()))
    }

    fn poll_again(&mut self) -> Result<Instance, Abort> {
        let call = CloudCall::Poll { handle: self.machine()?.handle };
        let record = self.lifecycle.session.repeat(POLL_AGAIN, call, |_| true)?;
        if let CloudReply::Instance(instance) = self.lifecycle.session.expect(POLL, &record)? {
            self.lifecycle.machines[0] = *instance;
        }
        self.machine()
    }

    fn start_again(&mut self) -> Result<(), Abort> {
        let handle = self.machine()?.handle;
        let session = &mut self.lifecycle.session;
        let expiry = Some(session.now() + session.life());
        let record = session.repeat(START, CloudCall::Start { handle, expiry }, |_| true)?;
        let refused = |fault| Abort::Blocked(format!("the provider would not start it: {fault}"));
        record.answer.map(drop).map_err(refused)
    }

    fn destroy_all(&mut self, settle: Duration) -> Result<Vec<String>, Abort> {
        self.lifecycle.session.ignore_interruptions();
        let timeout = self.lifecycle.session.replace_timeout(settle);
        self.lifecycle.find_unanswered();
        self.lifecycle.session.replace_timeout(timeout);

        let mut destroyed = Vec::new();
        for _ in 0..MAX_SWEEPS {
            let machines = self.lifecycle.machines.clone();
            // Every machine is tried before any error is returned, so that one failure does not
            // leave the others running.
            let mut outcomes = Vec::new();
            for machine in &machines {
                outcomes.push(self.lifecycle.release("1", machine));
            }
            for outcome in outcomes {
                outcome?;
                self.lifecycle.session.report.pass(DESTROY);
            }
            destroyed.extend(machines.into_iter().map(|machine| machine.id));
            let gaps = self.list_leftovers(&destroyed)?;
            if !self.lifecycle.machines.is_empty() {
                continue;
            }
            return match self.lifecycle.unanswered.first() {
                Some(label) => Err(Abort::Blocked(format!(
                    "the order for {label} had no answer, and its machine may yet appear"
                ))),
                None => Ok(gaps),
            };
        }
        Err(Abort::Blocked("more and more machines appear under its label".into()))
    }

    /// Waits until the `destroyed` ids have left the list, and takes over whatever else has one of
    /// our labels. Returns the gaps in the list.
    fn list_leftovers(&mut self, destroyed: &[String]) -> Result<Vec<String>, Abort> {
        let prefix = self.lifecycle.session.prefix();
        let session = &mut self.lifecycle.session;
        let ours = |reply: &CloudReply| {
            listed(reply).filter(|it| it.label.starts_with(&prefix)).cloned().collect_vec()
        };
        let has_dropped =
            |reply: &CloudReply| !ours(reply).iter().any(|it| destroyed.contains(&it.id));
        let record = session.repeat("list at the end", CloudCall::List, has_dropped)?;
        let reply = session.expect(LIST, &record)?;
        if !has_dropped(&reply) {
            return Err(session.fail(DESTROY, &record, "a machine is gone, and still listed"));
        }
        let left = ours(&reply);
        self.lifecycle.unanswered.retain(|label| left.iter().all(|it| it.label != *label));
        self.lifecycle.machines = left;
        Ok(if let CloudReply::Listing(listing) = reply { listing.gaps } else { Vec::new() })
    }
}
