//! The lifecycle test, which creates, polls, lists and destroys two machines. It uses two so that
//! a provider that lists one machine per page has a second page.

use std::time::Instant;

use itertools::Itertools;
use schedhost_core::{
    CloudCall, CloudReply, Fault, Instance, InstanceStatus, Needs, Offer, Purchase, Query,
    RentalRequirements, WHOLE,
};

use super::{
    rules::{BAD_KEY, CREATE, DESTROY, DESTROY_TWICE, LIST, OFFERS, PAGING, POLL},
    session::{Abort, CallRecord, Session},
};

const MACHINES: usize = 2;
/// The limit on orders. It exceeds the number of machines, since an offer may be gone by the time
/// that it is ordered.
pub const MAX_ORDERS: usize = 6;

/// Returns a query for any machine with `gpus` GPUs. A query with GPUs also allows spot machines.
pub fn query(gpus: u32) -> Query {
    let needs = Needs { cpus: WHOLE, gpus, gpu_share: WHOLE, ..Needs::default() };
    Query {
        needs,
        requirements: RentalRequirements { spot: gpus > 0, ..RentalRequirements::default() },
        ..Query::default()
    }
}

pub struct LifecycleTest<'a> {
    pub session: Session<'a>,
    /// The machines that are not known to be gone, as the adapter last described them.
    pub machines: Vec<Instance>,
    /// The labels of orders that may have made a machine.
    pub unanswered: Vec<String>,
}

impl<'a> LifecycleTest<'a> {
    pub fn new(session: Session<'a>) -> Self {
        Self { session, machines: Vec::new(), unanswered: Vec::new() }
    }

    /// Runs the test, and returns the reason if it could not reach its end.
    pub fn run(&mut self) -> Option<String> {
        let abort = self.run_steps().err()?;
        let why = match &abort {
            Abort::Broken(rule) => {
                format!("the lifecycle test ended when it broke `{}`", rule.name)
            }
            Abort::Blocked(_) | Abort::Interrupted => {
                "the lifecycle test could not continue".into()
            }
        };
        self.session.report.blockers.extend(match abort {
            Abort::Broken(_) => None,
            Abort::Blocked(problem) => Some(problem),
            Abort::Interrupted => Some("the test was interrupted".into()),
        });
        if self.session.is_live() {
            self.clean_up();
        }
        Some(why)
    }

    fn run_steps(&mut self) -> Result<(), Abort> {
        let offers = self.offers()?;
        self.check_wrong_key()?;
        self.create(&offers)?;
        for at in 0..self.machines.len() {
            let handle = self.machines[at].handle.clone();
            self.await_running(&format!("poll {}", at + 1), at, handle)?;
        }
        // The host finds a machine in the list when the reply to its order was lost.
        if let Some((at, listed)) = self.list()?.into_iter().next_back() {
            self.await_running("poll by the list's handle", at, listed.handle)?;
        }
        self.destroy_all()
    }

    /// Returns the suitable on-demand offers, cheapest first.
    fn offers(&mut self) -> Result<Vec<Offer>, Abort> {
        let mut suitable = Vec::new();
        let mut last = None;
        for (step, query) in [("offers", query(0)), ("offers with a GPU", query(1))] {
            let (offers, record) = self.search(step, &query)?;
            let is_suitable = |offer: &Offer| !offer.spot && query.objection(offer).is_none();
            suitable.extend(offers.into_iter().filter(is_suitable));
            last = Some(record);
        }
        if let Some(record) = last.filter(|_| suitable.is_empty()) {
            return Err(self.session.fail(OFFERS, &record, "it has no offer on demand with a CPU"));
        }
        suitable.sort_by(|one, other| one.price.total_cmp(&other.price));
        Ok(suitable.into_iter().unique_by(|it| it.unit.clone().unwrap_or(it.id.clone())).collect())
    }

    pub fn search(&mut self, step: &str, query: &Query) -> Result<(Vec<Offer>, CallRecord), Abort> {
        let record = self.session.repeat(step, CloudCall::Offers(query.clone()), |_| true)?;
        let CloudReply::Offers(offers) = self.session.expect(OFFERS, &record)? else {
            return Ok((Vec::new(), record));
        };
        match find_offer_error(&offers) {
            Some(what) => {
                self.session.fail(OFFERS, &record, what);
            }
            None => self.session.report.pass(OFFERS),
        }
        Ok((offers, record))
    }

    /// Checks that a wrong key is reported as `denied`. This needs the provider's own reply,
    /// because a provider may refuse a key with something other than a 401.
    fn check_wrong_key(&mut self) -> Result<(), Abort> {
        let Some(record) = self.session.list_with_wrong_key()? else { return Ok(()) };
        match record.answer {
            Err(Fault::Denied(_)) => self.session.report.pass(BAD_KEY),
            Ok(_) if !record.had_provider_failure() => {
                self.session.report.skip(BAD_KEY, "the provider accepted a wrong key");
            }
            _ => {
                self.session.fail(
                    BAD_KEY,
                    &record,
                    format!("it answered {}", record.describe_answer()),
                );
            }
        }
        Ok(())
    }

    fn create(&mut self, mut offers: &[Offer]) -> Result<(), Abort> {
        let mut refusal = String::new();
        for number in 1..=MAX_ORDERS {
            let Some(offer) = offers.first().filter(|_| self.machines.len() < MACHINES) else {
                break;
            };
            let record = self.order(number, offer)?;
            if record.answer.is_err() || offer.unit.is_some() {
                offers = &offers[1..];
            }
            match &record.answer {
                Err(Fault::Unavailable(why)) => refusal.clone_from(why),
                _ => {
                    self.session.expect(CREATE, &record)?;
                }
            }
        }
        if self.machines.is_empty() {
            return Err(Abort::Blocked(format!("no offer could be rented: {refusal}")));
        }
        Ok(())
    }

    pub fn order(&mut self, number: usize, offer: &Offer) -> Result<CallRecord, Abort> {
        let label = format!("{}{number}", self.session.prefix());
        let purchase = Purchase {
            offer: offer.clone(),
            label: label.clone(),
            price: offer.price,
            image: None,
            expiry: (offer.price > 0.0).then(|| self.session.now() + self.session.life()),
            // The expiry must come first, since it destroys the machine. Being unattended only stops
            // it, and its disk would go on billing. The watchdog rounds the expiry up to a second.
            unattended: self.session.life() + std::time::Duration::from_secs(5),
        };
        if !self.session.is_interrupted() {
            self.unanswered.push(label.clone());
        }
        let call = CloudCall::Create(purchase.into());
        let record = self.session.repeat(&format!("create {number}"), call, |_| true)?;
        if !matches!(record.answer, Err(Fault::Unknown(_))) {
            self.unanswered.pop();
        }
        let Some(made) = record.instance() else { return Ok(record) };
        let is_unique = !made.id.is_empty() && self.machines.iter().all(|it| it.id != made.id);
        self.machines.push(made.clone());
        let what = if made.label != label {
            format!("the order's label is {label:?}, and the machine's is {:?}", made.label)
        } else if !is_unique {
            format!("the id {:?} does not distinguish it from other machines", made.id)
        } else {
            self.session.report.pass(CREATE);
            return Ok(record);
        };
        Err(self.session.fail(CREATE, &record, what))
    }

    pub fn await_running(&mut self, step: &str, at: usize, handle: String) -> Result<(), Abort> {
        let has_left_startup = |reply: &CloudReply| {
            !has_status(reply, &InstanceStatus::Starting)
                && !has_status(reply, &InstanceStatus::Unreachable)
        };
        let record = self.session.repeat(step, CloudCall::Poll { handle }, has_left_startup)?;
        let CloudReply::Instance(now) = self.session.expect(POLL, &record)? else { return Ok(()) };
        let Instance { id, label, .. } = &self.machines[at];
        let what = match &now.status {
            InstanceStatus::Failed(Fault::Unavailable(why) | Fault::Denied(why)) => {
                return Err(Abort::Blocked(format!("the provider did not start {label}: {why}")));
            }
            InstanceStatus::Running if (&now.id, &now.label) != (id, label) => {
                format!("{label:?}, with id {id:?}, became {:?}, with {:?}", now.label, now.id)
            }
            InstanceStatus::Running if now.routes.is_empty() => "it runs, with no route".into(),
            InstanceStatus::Running => {
                self.machines[at] = *now;
                self.session.report.pass(POLL);
                return Ok(());
            }
            _ => format!("it never ran, and the last answer was {}", record.describe_answer()),
        };
        Err(self.session.fail(POLL, &record, what))
    }

    /// Checks the list, and returns each of our machines in it with its index in `self.machines`.
    fn list(&mut self) -> Result<Vec<(usize, Instance)>, Abort> {
        let ours = &self.machines;
        let has_all = |reply: &CloudReply| listed_among(reply, ours).len() >= ours.len();
        let record = self.session.repeat("list", CloudCall::List, has_all)?;
        let found = listed_among(&self.session.expect(LIST, &record)?, ours);

        let missing = ours.iter().find(|it| found.iter().all(|(_, one)| one.id != it.id));
        let twice = found.iter().map(|(_, it)| &it.label).duplicates().next();
        let outcome = match (missing, twice) {
            (_, Some(label)) => Err((LIST, format!("{label} is in it twice"))),
            (Some(Instance { id, label, .. }), _) => {
                let rule = if found.is_empty() { LIST } else { PAGING };
                let listed = found.len();
                let made = ours.len();
                Err((rule, format!("it has {listed} of {made}, and lacks {label}, of id {id}")))
            }
            (None, None) => Ok(()),
        };
        let is_paged = !record.exchanges.iter().filter_map(|it| it.ask.resource()).all_unique();
        match outcome {
            Err((rule, what)) => {
                self.session.fail(rule, &record, what);
                let other = if rule == LIST { PAGING } else { LIST };
                self.session.report.skip(other, &format!("the list broke `{}`", rule.name));
            }
            Ok(()) if is_paged => {
                self.session.report.pass(LIST);
                self.session.report.pass(PAGING);
            }
            Ok(()) => {
                self.session.report.pass(LIST);
                self.session.report.skip(PAGING, "the list came in one page");
            }
        }
        Ok(found)
    }

    fn destroy_all(&mut self) -> Result<(), Abort> {
        let all = self.machines.clone();
        for (machine, number) in all.iter().zip(1..) {
            let handle = self.release(&number.to_string(), machine)?;
            self.session.report.pass(DESTROY);
            let step = format!("destroy {number} again");
            let record = self.session.repeat(&step, CloudCall::Destroy { handle }, |_| true)?;
            match self.session.expect(DESTROY_TWICE, &record) {
                Ok(_) => self.session.report.pass(DESTROY_TWICE),
                Err(Abort::Broken(_)) => {}
                Err(problem) => return Err(problem),
            }
        }
        let has_none = |reply: &CloudReply| listed_among(reply, &all).is_empty();
        let record = self.session.repeat("list at the end", CloudCall::List, has_none)?;
        let left = listed_among(&self.session.expect(LIST, &record)?, &all);
        self.machines = left.into_iter().map(|(_, machine)| machine).collect();
        match self.machines.first() {
            Some(Instance { label, .. }) => Err(self.session.fail(
                DESTROY,
                &record,
                format!("{label} is gone, and still listed"),
            )),
            None => Ok(()),
        }
    }

    /// Repeats the destroy call until the machine is gone, as the host does, and returns the
    /// machine's last handle.
    pub fn release(&mut self, name: &str, machine: &Instance) -> Result<String, Abort> {
        let step = format!("destroy {name}");
        let began = Instant::now();
        let mut handle = machine.handle.clone();
        loop {
            let destroyed =
                self.session.call(&step, CloudCall::Destroy { handle: handle.clone() })?;
            let poll = CloudCall::Poll { handle: handle.clone() };
            let polled = self.session.call(&format!("poll {name} as it goes"), poll)?;
            if polled.answer.as_ref().is_ok_and(|reply| has_status(reply, &InstanceStatus::Gone)) {
                self.machines.retain(|it| it.handle != machine.handle);
                return Ok(handle);
            }
            if !self.session.wait_to_repeat(&step, began) {
                self.session.expect(DESTROY, &destroyed)?;
                self.session.expect(DESTROY, &polled)?;
                let what = format!(
                    "it was destroyed, and the last answer was {}",
                    polled.describe_answer()
                );
                return Err(self.session.fail(DESTROY, &polled, what));
            }
            handle = polled.instance().map_or(handle, |latest| latest.handle.clone());
        }
    }

    /// Looks in the provider's list for the machines of orders that had no answer.
    pub fn find_unanswered(&mut self) {
        let sought = self.unanswered.clone();
        if sought.is_empty() {
            return;
        }
        let find = |reply: &CloudReply| {
            listed(reply).filter(|it| sought.contains(&it.label)).cloned().collect_vec()
        };
        let has_all = |reply: &CloudReply| find(reply).len() >= sought.len();
        let record = self.session.repeat("list to clean up", CloudCall::List, has_all).ok();
        let found =
            record.and_then(|record| record.answer.ok()).iter().flat_map(find).collect_vec();
        self.unanswered.retain(|label| found.iter().all(|it| it.label != *label));
        self.machines.extend(found);
    }

    /// Destroys the remaining machines, and reports any that may still be billed. These calls do
    /// not count for or against any rule.
    fn clean_up(&mut self) {
        let report = self.session.report.clone();
        self.session.ignore_interruptions();
        self.find_unanswered();
        for machine in self.machines.clone() {
            _ = self.release("to clean up", &machine);
        }
        self.session.report = report;
        if !self.machines.is_empty() || !self.unanswered.is_empty() {
            let prefix = self.session.prefix();
            self.session.report.blockers.push(format!(
                "machines may be left, and billed: remove those labelled {prefix}* by hand"
            ));
        }
    }
}

fn find_offer_error(offers: &[Offer]) -> Option<String> {
    let twice = offers.iter().map(|offer| &offer.id).duplicates().next();
    let incomplete =
        offers.iter().find_map(|Offer { id, cpus, gpus, gpu_model, vram_mib, .. }| {
            let lacks_gpu_details = *gpus > 0 && (gpu_model.is_empty() || *vram_mib == 0);
            let lack = if *cpus == 0 { "no CPUs" } else { "GPUs of no model, or of no memory" };
            (*cpus == 0 || lacks_gpu_details).then(|| format!("the offer {id:?} has {lack}"))
        });
    twice.map(|id| format!("two offers have the id {id:?}")).or(incomplete)
}

fn has_status(reply: &CloudReply, status: &InstanceStatus) -> bool {
    matches!(reply, CloudReply::Instance(instance) if instance.status == *status)
}

/// Returns the instances in a list reply that are not gone.
pub fn listed(reply: &CloudReply) -> impl Iterator<Item = &Instance> {
    let all = if let CloudReply::Listing(listing) = reply { &listing.instances[..] } else { &[] };
    all.iter().filter(|instance| instance.status != InstanceStatus::Gone)
}

/// Returns the listed instances that are in `ours`, each with its index in `ours`.
fn listed_among(reply: &CloudReply, ours: &[Instance]) -> Vec<(usize, Instance)> {
    let position =
        |it: &Instance| ours.iter().position(|own| own.id == it.id && own.label == it.label);
    listed(reply).filter_map(|it| Some((position(it)?, it.clone()))).collect()
}
