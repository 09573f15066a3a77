//! The lives of two machines. Two, so that a provider with pages of one has a second page.

use std::time::Instant;

use itertools::Itertools;
use schedhost_core::{
    CloudCall, CloudReply, Fault, Instance, InstanceStatus, Needs, Offer, Purchase, Query,
    RentalRequirements, WHOLE,
};

use super::{
    BAD_KEY, CREATE, DESTROY, DESTROY_TWICE, LIST, OFFERS, PAGING, POLL,
    session::{Halt, Heard, Session},
};

const MACHINES: usize = 2;
/// Offers may be gone by the time that they are ordered.
pub const MOST_ORDERS: usize = 6;

/// Any machine, or with `gpus`, spot ones too.
pub fn query(gpus: u32) -> Query {
    let needs = Needs { cpus: WHOLE, gpus, gpu_share: WHOLE, ..Needs::default() };
    Query {
        needs,
        requirements: RentalRequirements { spot: gpus > 0, ..RentalRequirements::default() },
        ..Query::default()
    }
}

pub struct Tour<'a> {
    pub session: Session<'a>,
    /// Those that are not known to be gone, as last described.
    pub machines: Vec<Instance>,
    /// The labels of orders that may have made a machine.
    pub unanswered: Vec<String>,
}

impl<'a> Tour<'a> {
    pub fn new(session: Session<'a>) -> Self {
        Self { session, machines: Vec::new(), unanswered: Vec::new() }
    }

    /// Gives the reason if it could not come to its end.
    pub fn take(&mut self) -> Option<String> {
        let halt = self.go().err()?;
        let why = match &halt {
            Halt::Broken(rule) => format!("the tour ended when it broke `{}`", rule.name),
            Halt::Trouble(_) | Halt::Interrupted => "the tour could not go on".into(),
        };
        self.session.report.troubles.extend(match halt {
            Halt::Broken(_) => None,
            Halt::Trouble(trouble) => Some(trouble),
            Halt::Interrupted => Some("the test was interrupted".into()),
        });
        if self.session.is_live() {
            self.clean_up();
        }
        Some(why)
    }

    fn go(&mut self) -> Result<(), Halt> {
        let offers = self.offers()?;
        self.wrong_key()?;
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

    /// Those that will do, cheapest first.
    fn offers(&mut self) -> Result<Vec<Offer>, Halt> {
        let (mut suitable, mut last) = (Vec::new(), None);
        for (step, query) in [("offers", query(0)), ("offers with a GPU", query(1))] {
            let (offers, heard) = self.search(step, &query)?;
            let will_do = |offer: &Offer| !offer.spot && query.objection(offer).is_none();
            suitable.extend(offers.into_iter().filter(will_do));
            last = Some(heard);
        }
        if let Some(heard) = last.filter(|_| suitable.is_empty()) {
            return Err(self.session.fail(OFFERS, &heard, "it has no offer on demand with a CPU"));
        }
        suitable.sort_by(|one, other| one.price.total_cmp(&other.price));
        Ok(suitable.into_iter().unique_by(|it| it.unit.clone().unwrap_or(it.id.clone())).collect())
    }

    pub fn search(&mut self, step: &str, query: &Query) -> Result<(Vec<Offer>, Heard), Halt> {
        let heard = self.session.repeat(step, CloudCall::Offers(query.clone()), |_| true)?;
        let CloudReply::Offers(offers) = self.session.expect(OFFERS, &heard)? else {
            return Ok((Vec::new(), heard));
        };
        match flaw(&offers) {
            Some(what) => _ = self.session.fail(OFFERS, &heard, what),
            None => self.session.report.pass(OFFERS),
        }
        Ok((offers, heard))
    }

    /// Only the provider knows how it refuses a key, and it may not be with a 401.
    fn wrong_key(&mut self) -> Result<(), Halt> {
        let Some(heard) = self.session.list_as_stranger()? else { return Ok(()) };
        match heard.answer {
            Err(Fault::Denied(_)) => self.session.report.pass(BAD_KEY),
            Ok(_) if !heard.was_let_down() => {
                self.session.report.skip(BAD_KEY, "the provider took a wrong key");
            }
            _ => _ = self.session.fail(BAD_KEY, &heard, format!("it answered {}", heard.said())),
        }
        Ok(())
    }

    fn create(&mut self, mut offers: &[Offer]) -> Result<(), Halt> {
        let mut refusal = String::new();
        for number in 1..=MOST_ORDERS {
            let Some(offer) = offers.first().filter(|_| self.machines.len() < MACHINES) else {
                break;
            };
            let heard = self.order(number, offer)?;
            if heard.answer.is_err() || offer.unit.is_some() {
                offers = &offers[1..];
            }
            match &heard.answer {
                Err(Fault::Unavailable(why)) => refusal.clone_from(why),
                _ => drop(self.session.expect(CREATE, &heard)?),
            }
        }
        if self.machines.is_empty() {
            return Err(Halt::Trouble(format!("no offer could be rented: {refusal}")));
        }
        Ok(())
    }

    pub fn order(&mut self, number: usize, offer: &Offer) -> Result<Heard, Halt> {
        let label = format!("{}{number}", self.session.prefix());
        let purchase = Purchase {
            offer: offer.clone(),
            label: label.clone(),
            price: offer.price,
            image: None,
            expiry: (offer.price > 0.0).then(|| self.session.now() + self.session.life()),
            unattended: self.session.life(),
        };
        self.unanswered.extend((!self.session.is_interrupted()).then(|| label.clone()));
        let call = CloudCall::Create(purchase.into());
        let heard = self.session.repeat(&format!("create {number}"), call, |_| true)?;
        if !matches!(heard.answer, Err(Fault::Unknown(_))) {
            self.unanswered.pop();
        }
        let Some(made) = heard.instance() else { return Ok(heard) };
        let is_unique = !made.id.is_empty() && self.machines.iter().all(|it| it.id != made.id);
        self.machines.push(made.clone());
        let what = if made.label != label {
            format!("the order's label is {label:?}, and the machine's is {:?}", made.label)
        } else if !is_unique {
            format!("the id {:?} does not tell it from other machines", made.id)
        } else {
            self.session.report.pass(CREATE);
            return Ok(heard);
        };
        Err(self.session.fail(CREATE, &heard, what))
    }

    pub fn await_running(&mut self, step: &str, at: usize, handle: String) -> Result<(), Halt> {
        let has_come = |reply: &CloudReply| {
            !is_in(reply, &InstanceStatus::Starting) && !is_in(reply, &InstanceStatus::Unreachable)
        };
        let heard = self.session.repeat(step, CloudCall::Poll { handle }, has_come)?;
        let CloudReply::Instance(now) = self.session.expect(POLL, &heard)? else { return Ok(()) };
        let Instance { id, label, .. } = &self.machines[at];
        let what = match &now.status {
            InstanceStatus::Failed(Fault::Unavailable(why) | Fault::Denied(why)) => {
                return Err(Halt::Trouble(format!("the provider did not start {label}: {why}")));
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
            _ => format!("it never ran, and the last answer was {}", heard.said()),
        };
        Err(self.session.fail(POLL, &heard, what))
    }

    /// Gives each machine that is listed, with its position among ours.
    fn list(&mut self) -> Result<Vec<(usize, Instance)>, Halt> {
        let ours = &self.machines;
        let has_all = |reply: &CloudReply| among(reply, ours).len() >= ours.len();
        let heard = self.session.repeat("list", CloudCall::List, has_all)?;
        let found = among(&self.session.expect(LIST, &heard)?, ours);

        let missing = ours.iter().find(|it| found.iter().all(|(_, one)| one.id != it.id));
        let twice = found.iter().map(|(_, it)| &it.label).duplicates().next();
        let verdict = match (missing, twice) {
            (_, Some(label)) => Err((LIST, format!("{label} is in it twice"))),
            (Some(Instance { id, label, .. }), _) => {
                let rule = if found.is_empty() { LIST } else { PAGING };
                let (listed, made) = (found.len(), ours.len());
                Err((rule, format!("it has {listed} of {made}, and lacks {label}, of id {id}")))
            }
            (None, None) => Ok(()),
        };
        let is_paged = !heard.exchanges.iter().filter_map(|it| it.ask.resource()).all_unique();
        match verdict {
            Err((rule, what)) => {
                self.session.fail(rule, &heard, what);
                let other = if rule == LIST { PAGING } else { LIST };
                self.session.report.skip(other, &format!("the list broke `{}`", rule.name));
            }
            Ok(()) if is_paged => {
                [LIST, PAGING].into_iter().for_each(|it| self.session.report.pass(it))
            }
            Ok(()) => {
                self.session.report.pass(LIST);
                self.session.report.skip(PAGING, "the list came in one page");
            }
        }
        Ok(found)
    }

    fn destroy_all(&mut self) -> Result<(), Halt> {
        let all = self.machines.clone();
        for (machine, number) in all.iter().zip(1..) {
            let handle = self.release(&number.to_string(), machine)?;
            self.session.report.pass(DESTROY);
            let step = format!("destroy {number} again");
            let heard = self.session.repeat(&step, CloudCall::Destroy { handle }, |_| true)?;
            match self.session.expect(DESTROY_TWICE, &heard) {
                Ok(_) => self.session.report.pass(DESTROY_TWICE),
                Err(Halt::Broken(_)) => {}
                Err(trouble) => return Err(trouble),
            }
        }
        let has_none = |reply: &CloudReply| among(reply, &all).is_empty();
        let heard = self.session.repeat("list at the end", CloudCall::List, has_none)?;
        let left = among(&self.session.expect(LIST, &heard)?, &all);
        self.machines = left.into_iter().map(|(_, machine)| machine).collect();
        self.machines.first().map_or(Ok(()), |Instance { label, .. }| {
            Err(self.session.fail(DESTROY, &heard, format!("{label} is gone, and still listed")))
        })
    }

    /// Destroys it until it is gone, as the host does, and gives its last handle.
    pub fn release(&mut self, name: &str, machine: &Instance) -> Result<String, Halt> {
        let (step, began) = (format!("destroy {name}"), Instant::now());
        let mut handle = machine.handle.clone();
        loop {
            let destroyed =
                self.session.call(&step, CloudCall::Destroy { handle: handle.clone() })?;
            let poll = CloudCall::Poll { handle: handle.clone() };
            let polled = self.session.call(&format!("poll {name} as it goes"), poll)?;
            if polled.answer.as_ref().is_ok_and(|reply| is_in(reply, &InstanceStatus::Gone)) {
                self.machines.retain(|it| it.handle != machine.handle);
                return Ok(handle);
            }
            if !self.session.wait_to_repeat(&step, began) {
                self.session.expect(DESTROY, &destroyed)?;
                self.session.expect(DESTROY, &polled)?;
                let what = format!("it was destroyed, and the last answer was {}", polled.said());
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
        let heard = self.session.repeat("list to clean up", CloudCall::List, has_all).ok();
        let found = heard.and_then(|heard| heard.answer.ok()).iter().flat_map(find).collect_vec();
        self.unanswered.retain(|label| found.iter().all(|it| it.label != *label));
        self.machines.extend(found);
    }

    /// Leaves nothing to be billed, or says what may be. This part is not judged.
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
            self.session.report.troubles.push(format!(
                "machines may be left, and billed: remove those labelled {prefix}* by hand"
            ));
        }
    }
}

fn flaw(offers: &[Offer]) -> Option<String> {
    let twice = offers.iter().map(|offer| &offer.id).duplicates().next();
    let vague = offers.iter().find_map(|Offer { id, cpus, gpus, gpu_model, vram_mib, .. }| {
        let is_vague = *gpus > 0 && (gpu_model.is_empty() || *vram_mib == 0);
        let lack = if *cpus == 0 { "no CPUs" } else { "GPUs of no model, or of no memory" };
        (*cpus == 0 || is_vague).then(|| format!("the offer {id:?} has {lack}"))
    });
    twice.map(|id| format!("two offers have the id {id:?}")).or(vague)
}

fn is_in(reply: &CloudReply, status: &InstanceStatus) -> bool {
    matches!(reply, CloudReply::Instance(instance) if instance.status == *status)
}

/// Those of a list that are not gone.
pub fn listed(reply: &CloudReply) -> impl Iterator<Item = &Instance> {
    let all = if let CloudReply::Listing(listing) = reply { &listing.instances[..] } else { &[] };
    all.iter().filter(|instance| instance.status != InstanceStatus::Gone)
}

/// The entries of a list that are `ours`, each with its position there.
fn among(reply: &CloudReply, ours: &[Instance]) -> Vec<(usize, Instance)> {
    let position =
        |it: &Instance| ours.iter().position(|own| own.id == it.id && own.label == it.label);
    listed(reply).filter_map(|it| Some((position(it)?, it.clone()))).collect()
}
