//! What must hold. Each check sets what the host has recorded or done against what the user was
//! told, what runs on the machines, or the provider's books.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use itertools::Itertools;
use schedhost_core::{
    Action, CloudReply, Effects, Input, InstanceStatus, Job, JobId, JobSpec, Lease, MemberId,
    OnLoss, Purchase, Rental, RentalStage, State, Timestamp, WHOLE,
};

use super::{
    RULES,
    machines::{LOST_AFTER, Process},
    provider::Sale,
    world::{Sight, World},
};
use crate::invariants::{Auditor, check_order_of_jobs};

/// Dollars, for rounding.
const EPSILON: f64 = 1e-6;

#[derive(Clone, Copy)]
pub enum Invariant {
    NoJobLost,
    NoAttemptTwice,
    NoStaleResult,
    NoOvercommitment,
    NoRentalUnaccounted,
    BudgetHolds,
    NoResultDestroyed,
    AllEnds,
}

impl fmt::Display for Invariant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NoJobLost => "no acknowledged job is lost",
            Self::NoAttemptTwice => "no attempt starts twice",
            Self::NoStaleResult => "no replaced attempt's result is accepted",
            Self::NoOvercommitment => "no device is overcommitted",
            Self::NoRentalUnaccounted => "no rental is unaccounted for",
            Self::BudgetHolds => "the budget holds",
            Self::NoResultDestroyed => "no result is destroyed that could be downloaded",
            Self::AllEnds => "everything ends",
        })
    }
}

macro_rules! hold {
    ($invariant:expr, $condition:expr, $($why:tt)+) => {
        assert!($condition, "broke \"{}\": {}", $invariant, format_args!($($why)+))
    };
}

pub(super) use hold;

/// What an onlooker has seen pass between the host and the world.
#[derive(Default)]
pub struct Witness {
    /// The members whose slots have been given to others.
    pub replaced: Vec<MemberId>,
    /// The members that have been asked for, with their attempts and slots.
    seated: Vec<(MemberId, usize, u32)>,
    tokens: u64,
    /// Those of the results that came from replaced members.
    stale: BTreeSet<u64>,
    /// The times of the checkpoints that came from any other.
    checkpoints: BTreeSet<Timestamp>,
    /// For each address, from when to when the host knew it to be out of reach.
    silences: BTreeMap<String, Vec<(Timestamp, Option<Timestamp>)>>,
    /// The labels of the orders that the provider has taken.
    orders: BTreeSet<String>,
    /// The machines in the listings that the host has been given since its last step.
    listed: Vec<String>,
    /// Whether the host may have had to do without its provider's word.
    has_gone_unanswered: bool,
    /// The machines found gone only after their expiry, when nobody can tell what ended them.
    found_expired: BTreeSet<String>,
    /// The bill of each machine when its stopped disk outlasted its reserve. What it costs after
    /// that is outside the total.
    late_bills: BTreeMap<String, f64>,
    auditor: Auditor,
}

impl Witness {
    pub fn token(&mut self) -> u64 {
        self.tokens += 1;
        self.tokens
    }
}

impl World {
    /// Notes an input just as the scheduler is given it.
    pub fn overhear(&mut self, input: &Input) {
        let (now, witness) = (self.now, &mut self.witness);
        witness.auditor.hear(&self.disk.jobs, input);
        let (member, token) = match input {
            Input::Reported { member, metrics, .. } => (member, metrics["token"] as u64),
            Input::Trained { member, result: Ok(work), .. } => (member, work.samples),
            Input::Checkpointed(member, at) if !witness.replaced.contains(member) => {
                witness.checkpoints.insert(*at);
                return;
            }
            Input::MachineUp(name, _) | Input::MachineDown(name, _) => {
                let Some(link) = self.host.links.get(name) else { return };
                let silences = witness.silences.entry(link.address.clone()).or_default();
                match (silences.last_mut().filter(|(_, until)| until.is_none()), input) {
                    (Some((_, until)), Input::MachineUp(..)) => *until = Some(now),
                    (None, Input::MachineDown(..)) => silences.push((now, None)),
                    _ => {}
                }
                return;
            }
            Input::CloudAnswered { answer: Ok(CloudReply::Listing(listing)), .. } => {
                // Only its order's answer can tell a machine from its twin.
                let awaited = self.host.scheduler.rentals().filter(|it| it.instance.is_none());
                let awaited = awaited.map(|rental| &rental.label).collect_vec();
                let known = listing.instances.iter().filter(|it| !awaited.contains(&&it.label));
                return witness.listed.extend(known.map(|instance| instance.id.clone()));
            }
            Input::CloudAnswered { answer: Ok(CloudReply::Instance(instance)), .. } => {
                let mut own = self.host.scheduler.rentals().filter(|it| it.label == instance.label);
                let has_expired = own.any(|it| it.lease.is_some_and(|lease| lease.expiry <= now));
                if has_expired && instance.status == InstanceStatus::Gone {
                    witness.found_expired.insert(instance.id.clone());
                }
                return;
            }
            Input::CloudAnswered { answer: Err(_), .. } => {
                return witness.has_gone_unanswered = true;
            }
            _ => return,
        };
        if witness.replaced.contains(member) {
            witness.stale.insert(token);
            self.saw(Sight::StaleResults);
        }
    }

    /// After each event.
    pub fn check(&mut self) {
        self.witness.listed.clear();
        if let Some(theirs) = self.provider.sales.first() {
            let is_untouched = theirs.status != InstanceStatus::Gone;
            hold!(Invariant::NoRentalUnaccounted, is_untouched, "another's machine was destroyed");
            self.check_budget();
        }
        for sale in self.provider.live().filter(|sale| !sale.is_stray) {
            self.check_on_record(sale);
        }
    }

    /// Just before they are stored.
    pub fn check_effects(&mut self, effects: &Effects) {
        for job in &effects.jobs {
            self.check_results(job);
            let state_before = self.disk.jobs.get(&job.id).map(Job::state);
            if state_before == Some(State::Succeeded) {
                let (id, state) = (job.id, job.state());
                hold!(Invariant::NoJobLost, state == State::Succeeded, "job {id} lost its success");
            } else if job.state() == State::Succeeded {
                self.check_success(job);
                self.saw(Sight::Successes);
            }
        }
        effects.rentals.iter().for_each(|rental| self.check_destruction(rental));
        self.tally.count(Sight::Rounds, effects.rounds.len() as u64);
        self.witness.auditor.check_effects(&self.disk.jobs, effects);
    }

    /// Just after.
    pub fn check_records(&mut self) {
        for (id, receipt) in &self.user.receipts {
            let job = self.disk.jobs.get(id).filter(|job| job.spec.name == receipt.name);
            hold!(Invariant::NoJobLost, job.is_some(), "job {id} is not on record");
            let job = job.unwrap();
            let is_held = job.is_finalized() || self.host.scheduler.job(*id).is_some();
            hold!(Invariant::NoJobLost, is_held, "the scheduler has forgotten job {id}");
            let stays_cancelled = receipt.cancelled.is_none_or(|count| count == job.attempts.len());
            hold!(
                Invariant::NoAttemptTwice,
                stays_cancelled,
                "job {id} was cancelled, and goes on"
            );
        }
        for sale in self.provider.live().filter(|sale| self.witness.listed.contains(&sale.address))
        {
            self.check_on_record(sale);
        }
        check_order_of_jobs(&self.disk.jobs);
    }

    pub fn check_receipt(&self, id: JobId) {
        let is_new = !self.user.receipts.contains_key(&id);
        hold!(Invariant::NoJobLost, is_new, "the id {id} was given to a second job");
        hold!(Invariant::NoJobLost, self.disk.jobs.contains_key(&id), "job {id} is not on record");
    }

    pub fn check_action(&mut self, action: &Action) {
        match *action {
            Action::Prepare(id) if self.witness.seated.iter().all(|(other, ..)| *other != id) => {
                let (_, member) = self.record_of(id);
                let (attempt, slot) = (member.attempt, member.slot());
                let Witness { seated, replaced, .. } = &mut self.witness;
                for &(other, its_attempt, its_slot) in seated.iter() {
                    let is_over =
                        other.job == id.job && (its_attempt < attempt || its_slot == slot);
                    if is_over && !replaced.contains(&other) {
                        replaced.push(other);
                        let is_retry = its_attempt < attempt;
                        self.tally
                            .count(if is_retry { Sight::Retries } else { Sight::Replacements }, 1);
                    }
                }
                seated.push((id, attempt, slot));
            }
            Action::Average { ref results, .. } => {
                let stale = results.iter().find(|(_, token)| self.witness.stale.contains(token));
                hold!(Invariant::NoStaleResult, stale.is_none(), "{stale:?} is averaged");
            }
            _ => {}
        }
    }

    fn check_results(&self, job: &Job) {
        let Witness { stale, checkpoints, .. } = &self.witness;
        let reported = job.metrics.get("token").map(|&token| token as u64);
        let endings = job.attempts.iter().filter_map(|attempt| attempt.ending.as_ref());
        let causes =
            endings.filter_map(|it| it.reason.as_ref()?.split('#').nth(1)?.parse::<u64>().ok());
        let (id, is_fresh) = (job.id, causes.chain(reported).all(|token| !stale.contains(&token)));
        hold!(
            Invariant::NoStaleResult,
            is_fresh,
            "job {id} has a replaced member's metric or exit"
        );
        let mut saved = job.attempts.iter().filter_map(|attempt| attempt.saved);
        let is_fresh = job.spec.local_sgd.is_some() || saved.all(|at| checkpoints.contains(&at));
        hold!(Invariant::NoStaleResult, is_fresh, "job {id} has a replaced member's checkpoint");
    }

    /// A success that is not true loses the job's work as surely as forgetting it does.
    fn check_success(&self, job: &Job) {
        let (id, spec) = (job.id, &job.spec);
        let is_its = |it: &&Process| it.member.job == id && it.attempt == job.attempts.len();
        let has_finished = |process: &Process| {
            // Only the provider can tell a program's answer to a shutdown from its own end.
            let is_believable = self.witness.has_gone_unanswered
                || self.witness.found_expired.contains(&process.address)
                || spec.local_sgd.is_some();
            let was_rented = self.machines[&process.address].sale.is_some();
            let end = process.ended(self.now).filter(|end| end.code == Some(0));
            end.is_some_and(|end| end.is_own || (was_rented && is_believable))
        };
        let finished = self.processes.iter().filter(is_its).filter(|it| has_finished(it));
        let finished = finished.map(|process| process.slot).collect_vec();
        let is_needed = |&slot: &u32| spec.decides(slot) && spec.on_loss(slot) != OnLoss::Continue;
        let is_true = !finished.is_empty()
            && (spec.local_sgd.is_some()
                || spec.needs_peers
                || spec.required_slots().filter(is_needed).all(|slot| finished.contains(&slot)));
        hold!(Invariant::NoJobLost, is_true, "job {id} succeeded, and its programs did not");
    }

    pub fn check_start(&self, spec: &JobSpec, new: &Process) {
        let (id, slot) = (new.member, new.slot);
        let is_open = !self.disk.jobs[&id.job].state().has_ended();
        hold!(Invariant::NoAttemptTwice, is_open, "{id} starts after its job has ended");
        let takes_turns = spec.local_sgd.is_some() || spec.on_loss(slot) == OnLoss::Replace;
        for old in self.processes.iter().filter(|old| old.member.job == id.job) {
            let is_namesake = old.attempt == new.attempt && old.slot == slot;
            let is_repeat = old.member == id || (is_namesake && !takes_turns);
            hold!(Invariant::NoAttemptTwice, !is_repeat, "{id} repeats {}", old.member);
            let overlaps =
                (is_namesake || old.attempt != new.attempt) && old.ended(self.now).is_none();
            let is_sound = !overlaps || self.may_be_given_up(old);
            hold!(Invariant::NoAttemptTwice, is_sound, "{id} starts while {} runs", old.member);
        }
    }

    /// Whether its machine was silent for long enough, or at all if its job was cancelled; or is a
    /// rental that is being destroyed.
    fn may_be_given_up(&self, process: &Process) -> bool {
        let receipt = self.user.receipts.get(&process.member.job);
        let was_cancelled = receipt.is_some_and(|receipt| receipt.was_cancelled);
        let limit = if was_cancelled { Duration::ZERO } else { LOST_AFTER };
        let mut silences = self.witness.silences.get(&process.address).into_iter().flatten();
        let is_doomed = |rental: &Rental| {
            matches!(rental.stage, RentalStage::Releasing | RentalStage::Ended)
                && rental.instance.as_ref().is_some_and(|it| it.id == process.address)
        };
        self.disk.rentals.values().any(is_doomed)
            || silences.any(|&(from, until)| {
                let until = until.unwrap_or(self.now);
                until >= process.started && until.since(from) >= limit
            })
    }

    /// Use only ever rises when something starts.
    pub fn check_room(&self, address: &str) {
        let (capacity, running) = (&self.machines[address].capacity, || self.running_on(address));
        let has_room = running().map(|it| it.needs.cpus).sum::<u32>() <= capacity.cpus
            && running().map(|it| it.needs.memory_mib).sum::<u64>() <= capacity.memory_mib;
        hold!(Invariant::NoOvercommitment, has_room, "{address} has too little CPU or memory");
        for device in running().flat_map(|process| &process.devices) {
            let uses = running().flat_map(|it| it.devices.iter().map(|d| (d, it.needs.gpu_share)));
            let share: u32 = uses.filter(|(other, _)| *other == device).map(|(_, it)| it).sum();
            let has_room = share <= WHOLE && capacity.devices.iter().any(|it| it.index == *device);
            hold!(Invariant::NoOvercommitment, has_room, "GPU {device} of {address} has {share}");
        }
    }

    pub fn check_order(&mut self, Purchase { label, .. }: &Purchase) {
        self.saw(Sight::Rentals);
        let is_recorded = self.disk.rentals.values().any(|rental| rental.label == *label);
        hold!(Invariant::NoRentalUnaccounted, is_recorded, "{label} is ordered with no record");
        let is_first = self.witness.orders.insert(label.clone());
        hold!(Invariant::NoRentalUnaccounted, is_first, "{label} is ordered twice");
    }

    fn check_on_record(&self, Sale { address, order, .. }: &Sale) {
        let accounts_for_it = |rental: &Rental| {
            rental.stage != RentalStage::Ended
                && rental.label == order.label
                && rental.instance.as_ref().is_none_or(|instance| instance.id == *address)
        };
        let is_recorded = self.disk.rentals.values().rev().any(accounts_for_it);
        hold!(Invariant::NoRentalUnaccounted, is_recorded, "{address} exists, and is on no record");
    }

    fn check_budget(&mut self) {
        let has_outlasted_reserve = |sale: &Sale| {
            let own = self.disk.rentals.values().filter(|it| it.label == sale.order.label);
            let mut leases = own.filter_map(|rental| rental.lease);
            // The host counts the last three polls of the reserve as too late to ask for money.
            let is_over = |lease: Lease| lease.end() <= self.now + RULES.poll * 3;
            sale.status != InstanceStatus::Running && leases.any(is_over)
        };
        let late = self.provider.live().filter(|sale| {
            !sale.is_stray
                && !self.witness.late_bills.contains_key(&sale.address)
                && has_outlasted_reserve(sale)
        });
        for (address, bill) in late.map(|sale| (sale.address.clone(), sale.bill)).collect_vec() {
            self.witness.late_bills.insert(address, bill);
            self.saw(Sight::LateReturns);
        }
        let since_late =
            |sale: &Sale| Some(sale.bill - self.witness.late_bills.get(&sale.address)?);
        let excused: f64 = self.provider.sales.iter().filter_map(since_late).sum();
        let (budget, bill) = (self.user.budget, self.bill() - excused);
        let is_within = budget.total.is_none_or(|total| bill <= total + EPSILON);
        hold!(Invariant::BudgetHolds, is_within, "the bill is {bill} under {budget:?}");
        let live = || self.provider.live().filter(|sale| !sale.is_stray);
        let (count, rate) = (live().count(), live().map(|sale| sale.order.price).sum::<f64>());
        let is_within = budget.machines.is_none_or(|most| count <= most as usize)
            && budget.per_hour.is_none_or(|most| rate <= most + EPSILON);
        hold!(Invariant::BudgetHolds, is_within, "{count} machines cost {rate} under {budget:?}");
    }

    /// Dollars, for all that a budget is meant to hold.
    pub fn bill(&self) -> f64 {
        self.provider.sales.iter().filter(|sale| !sale.is_stray).map(|sale| sale.bill).sum()
    }

    /// Once the faults have stopped, and the host has nothing left to do.
    pub fn check_outcome(&mut self) {
        let is_over = self.disk.jobs.values().all(Job::is_finalized)
            && self.disk.rentals.values().all(|rental| rental.stage == RentalStage::Ended)
            && self.processes.iter().all(|process| process.ended(self.now).is_some())
            && self.provider.live().next().is_none();
        hold!(Invariant::AllEnds, is_over, "the host has left {}", self.unfinished());
        let is_free = self.host.scheduler.machines().all(|machine| machine.claimed_cpus == 0);
        hold!(Invariant::AllEnds, is_free, "a claim is left");
        for job in self.disk.jobs.values() {
            let is_same = schedhost_store::round_trip_job(job).is_ok_and(|read| read == *job);
            hold!(Invariant::NoJobLost, is_same, "job {} is read back changed", job.id);
        }
        let strays = self.provider.sales.iter().filter(|sale| sale.is_stray).count();
        self.tally.count(Sight::Strays, strays as u64);
    }

    pub fn unfinished(&self) -> String {
        let jobs = self.disk.jobs.values().filter(|job| !job.is_finalized()).map(|job| {
            let why = self.host.scheduler.why_waiting(job.id).unwrap_or_default();
            format!("job {} ({} {why})", job.id, job.state())
        });
        let rentals = self.disk.rentals.values().filter(|it| it.stage != RentalStage::Ended);
        let rentals = rentals.map(|rental| format!("{} ({})", rental.machine(), rental.stage));
        let running = self.processes.iter().filter(|process| process.ended(self.now).is_none());
        let running = running.map(|process| format!("process {}", process.member));
        let machines = self.provider.live().map(|sale| sale.address.clone());
        jobs.chain(rentals).chain(running).chain(machines).join(", ")
    }
}
