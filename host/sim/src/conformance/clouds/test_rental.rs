//! The provider's side of `doctor --rent`: one machine, from the search to its destruction.
//!
//! The caller decides which steps to take, since it also logs in to the machine. A replay takes
//! the steps that the recording has, and judges the adapter by the same rules as the tour.

use std::time::Duration;

use itertools::Itertools;
use schedhost_core::{
    CloudCall, CloudReply, Fault, Instance, InstanceStatus, Offer, Query, Timestamp,
};

use super::{
    CREATE, DESTROY, LIST, Live, OFFERS, POLL, Provider, RULES, Recording,
    recording::RentalPlan,
    session::{Halt, Session},
    tour::{MOST_ORDERS, Tour, listed},
};
use crate::conformance::{Report, Subject};

const FIRST_ORDER: &str = "create 1";
const POLL_AGAIN: &str = "poll again";
const START: &str = "start";
/// Each listing may show another duplicate of an order, but not without end.
const MOST_SWEEPS: usize = 3;

pub struct TestRental<'a> {
    tour: Tour<'a>,
    /// Those that meet the query.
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
    /// The labels of its orders begin with `prefix`. It calls nobody yet.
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
        Self::on(Tour::new(session))
    }

    fn on(tour: Tour<'a>) -> Self {
        Self { tour, offers: Vec::new(), has_ordered: false }
    }

    /// Gives the offers that meet the query. A cloud that has no GPUs is searched without them.
    pub fn search(&mut self) -> Result<Vec<Offer>, StepError> {
        self.step(Self::find_offers)?;
        Ok(self.offers.clone())
    }

    /// Rents the first of `offers` that is available, for `life` from `now`, and waits until it runs.
    pub fn rent(
        &mut self,
        offers: &[Offer],
        now: Timestamp,
        life: Duration,
    ) -> Result<(Offer, Instance), StepError> {
        let recording = &mut self.tour.session.recording;
        recording.now = now;
        if let Some(plan) = &mut recording.rental {
            plan.offers = offers.iter().take(MOST_ORDERS).map(|offer| offer.id.clone()).collect();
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

    /// Destroys all that the orders made, whatever signals arrive. An order that had no answer is
    /// looked for during `settle`. It gives the places that the provider could not list.
    pub fn release(&mut self, settle: Duration) -> Result<Vec<String>, StepError> {
        self.step(|rental| rental.destroy_all(settle))
    }

    /// `findings` are stored in it for whoever reads the bug report.
    pub fn into_recording(self, findings: Vec<String>) -> Recording {
        let mut recording = self.tour.session.recording;
        if let Some(plan) = &mut recording.rental {
            plan.findings = findings;
        }
        recording
    }

    /// Takes the recorded steps again. What went wrong at the provider is put in the report.
    pub(super) fn replay(tour: Tour<'a>) -> Tour<'a> {
        let mut rental = Self::on(tour);
        let mut outcome = rental.find_offers();
        while outcome.is_ok() {
            outcome = match rental.tour.session.next_step() {
                Some(FIRST_ORDER) => rental.order().map(drop),
                Some(POLL_AGAIN) => rental.poll_again().map(drop),
                Some(START) => rental.start_again(),
                _ => break,
            };
        }
        let released = rental.has_ordered.then(|| rental.destroy_all(Duration::ZERO));
        for halt in [outcome.err(), released.and_then(Result::err)] {
            if let Some(Halt::Trouble(why)) = halt {
                rental.tour.session.report.troubles.push(why);
            }
        }
        rental.tour
    }

    fn step<T>(&mut self, step: impl FnOnce(&mut Self) -> Result<T, Halt>) -> Result<T, StepError> {
        // A report keeps only a rule's first breach, and this step's is wanted.
        self.tour.session.report = Report::new(&RULES);
        step(self).map_err(|halt| match halt {
            Halt::Interrupted => StepError::Interrupted,
            Halt::Trouble(why) => StepError::Failed(why),
            Halt::Broken(rule) => {
                let mut findings = self.tour.session.report.findings.iter();
                let failure = findings.find(|it| it.rule == rule).and_then(|it| it.failure.clone());
                StepError::Failed(failure.map(|failure| failure.what).unwrap_or_default())
            }
        })
    }

    fn plan(&self) -> RentalPlan {
        self.tour.session.recording.rental.clone().unwrap_or_default()
    }

    fn find_offers(&mut self) -> Result<(), Halt> {
        let mut query = self.plan().query;
        let (mut offers, _) = self.tour.search("offers", &query)?;
        if offers.iter().all(|offer| offer.gpus == 0) {
            query.needs.gpus = 0;
            (offers, _) = self.tour.search("offers without a GPU", &query)?;
        }
        self.offers = offers.iter().filter(|it| query.objection(it).is_none()).cloned().collect();
        if self.offers.is_empty() {
            self.tour.session.report.skip(OFFERS, "no offer would do");
            return Err(Halt::Trouble(format!("no offer will do: {}", query.explain(&offers))));
        }
        Ok(())
    }

    fn order(&mut self) -> Result<(Offer, Instance), Halt> {
        let mut refusal = "none is on offer".to_owned();
        for (id, number) in self.plan().offers.iter().zip(1..) {
            let Some(offer) = self.offers.iter().find(|offer| offer.id == *id).cloned() else {
                continue;
            };
            self.has_ordered = true;
            let heard = self.tour.order(number, &offer)?;
            if let Err(Fault::Unavailable(why)) = heard.answer {
                refusal = why;
                continue;
            }
            self.tour.session.expect(CREATE, &heard)?;
            let machine = self.machine()?;
            let started = match &machine.status {
                InstanceStatus::Failed(why) => {
                    Err(Halt::Trouble(format!("it cannot start: {why}")))
                }
                _ => self.tour.await_running(&format!("poll {number}"), 0, machine.handle.clone()),
            };
            // A provider may take an order, and only then find that it has no such machine.
            let latest = self.tour.session.history.last().and_then(|heard| heard.instance());
            match latest.map(|instance| instance.status.clone()) {
                Some(InstanceStatus::Failed(Fault::Unavailable(why))) => refusal = why,
                _ => return started.and_then(|()| Ok((offer, self.machine()?))),
            }
            self.tour.release(&format!("{number}, which did not start"), &machine)?;
        }
        Err(Halt::Trouble(format!("no offer could be rented: {refusal}")))
    }

    fn machine(&self) -> Result<Instance, Halt> {
        let machine = self.tour.machines.first().cloned();
        machine.ok_or_else(|| Halt::Trouble("the order gave no machine".into()))
    }

    fn poll_again(&mut self) -> Result<Instance, Halt> {
        let call = CloudCall::Poll { handle: self.machine()?.handle };
        let heard = self.tour.session.repeat(POLL_AGAIN, call, |_| true)?;
        if let CloudReply::Instance(instance) = self.tour.session.expect(POLL, &heard)? {
            self.tour.machines[0] = *instance;
        }
        self.machine()
    }

    fn start_again(&mut self) -> Result<(), Halt> {
        let (handle, session) = (self.machine()?.handle, &mut self.tour.session);
        let expiry = Some(session.now() + session.life());
        let heard = session.repeat(START, CloudCall::Start { handle, expiry }, |_| true)?;
        let refused = |fault| Halt::Trouble(format!("the provider would not start it: {fault}"));
        heard.answer.map(drop).map_err(refused)
    }

    fn destroy_all(&mut self, settle: Duration) -> Result<Vec<String>, Halt> {
        self.tour.session.ignore_interruptions();
        let timeout = self.tour.session.replace_timeout(settle);
        self.tour.find_unanswered();
        self.tour.session.replace_timeout(timeout);

        let mut destroyed = Vec::new();
        for _ in 0..MOST_SWEEPS {
            let machines = self.tour.machines.clone();
            // One that resists must not save the others.
            let outcomes = machines.iter().map(|it| self.tour.release("1", it)).collect_vec();
            for outcome in outcomes {
                outcome?;
                self.tour.session.report.pass(DESTROY);
            }
            destroyed.extend(machines.into_iter().map(|machine| machine.id));
            let gaps = self.list_leftovers(&destroyed)?;
            if !self.tour.machines.is_empty() {
                continue;
            }
            return match self.tour.unanswered.first() {
                Some(label) => Err(Halt::Trouble(format!(
                    "the order for {label} had no answer, and its machine may yet appear"
                ))),
                None => Ok(gaps),
            };
        }
        Err(Halt::Trouble("more and more machines appear under its label".into()))
    }

    /// Waits until the `destroyed` ids have left the list, and takes over whatever else has one of
    /// our labels. It gives the list's gaps.
    fn list_leftovers(&mut self, destroyed: &[String]) -> Result<Vec<String>, Halt> {
        let (prefix, session) = (self.tour.session.prefix(), &mut self.tour.session);
        let ours = |reply: &CloudReply| {
            listed(reply).filter(|it| it.label.starts_with(&prefix)).cloned().collect_vec()
        };
        let has_dropped =
            |reply: &CloudReply| !ours(reply).iter().any(|it| destroyed.contains(&it.id));
        let heard = session.repeat("list at the end", CloudCall::List, has_dropped)?;
        let reply = session.expect(LIST, &heard)?;
        if !has_dropped(&reply) {
            return Err(session.fail(DESTROY, &heard, "a machine is gone, and still listed"));
        }
        let left = ours(&reply);
        self.tour.unanswered.retain(|label| left.iter().all(|it| it.label != *label));
        self.tour.machines = left;
        Ok(if let CloudReply::Listing(listing) = reply { listing.gaps } else { Vec::new() })
    }
}
