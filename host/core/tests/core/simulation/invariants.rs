//! The simulation's invariants. Each check compares what the host has recorded or done with what
//! the user was told, what runs on the machines, or the provider's records.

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
    provider::Vm,
    world::{Counter, World},
};
use crate::invariants::{Auditor, check_order_of_jobs};

/// The tolerance for rounding errors, in dollars.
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
    NoSubmissionTwice,
    NoExternalJobLeft,
    ExternalResultIsTrue,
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
            Self::NoSubmissionTwice => "no external job is submitted twice",
            Self::NoExternalJobLeft => "no external job is left running",
            Self::ExternalResultIsTrue => "an external job's recorded result is true",
            Self::AllEnds => "everything ends",
        })
    }
}

macro_rules! assert_invariant {
    ($invariant:expr, $condition:expr, $($why:tt)+) => {
        assert!($condition, "broke \"{}\": {}", $invariant, format_args!($($why)+))
    };
}

pub(super) use assert_invariant;

/// A record of the inputs and actions that have passed between the host and the world.
#[derive(Default)]
pub struct Observer {
    /// The members whose slots have been given to others.
    pub replaced: Vec<MemberId>,
    /// The members that the scheduler has asked to prepare, with their attempts and slots.
    prepared: Vec<(MemberId, usize, u32)>,
    tokens: u64,
    /// The tokens of the results that came from replaced members.
    stale: BTreeSet<u64>,
    /// The times of the checkpoints that came from members that had not been replaced.
    checkpoints: BTreeSet<Timestamp>,
    /// For each address, the periods during which the host knew the machine to be unreachable.
    outages: BTreeMap<String, Vec<(Timestamp, Option<Timestamp>)>>,
    /// The labels of the orders that the provider has taken.
    orders: BTreeSet<String>,
    /// The machines in the listings that the host has been given since its last step.
    listed: Vec<String>,
    /// Whether a cloud call has failed, so that the host may have decided without an answer.
    has_gone_unanswered: bool,
    /// The machines found gone only after their expiry, when nobody can tell what ended them.
    found_expired: BTreeSet<String>,
    /// The bill of each machine when its stopped disk outlasted its reserve. Later costs of that
    /// machine do not count towards the total.
    late_bills: BTreeMap<String, f64>,
    auditor: Auditor,
}

impl Observer {
    pub fn next_token(&mut self) -> u64 {
        self.tokens += 1;
        self.tokens
    }
}

impl World {
    /// Records an input just before the scheduler handles it.
    pub fn observe_input(&mut self, input: &Input) {
        let now = self.now;
        let observer = &mut self.observer;
        observer.auditor.observe_input(&self.disk.jobs, input);
        let (member, token) = match input {
            Input::Reported { member, metrics, .. } => (member, metrics["token"] as u64),
            Input::Trained { member, result: Ok(work), .. } => (member, work.samples),
            Input::Checkpointed(member, at) if !observer.replaced.contains(member) => {
                observer.checkpoints.insert(*at);
                return;
            }
            Input::MachineUp(name, _) | Input::MachineDown(name, _) => {
                let Some(link) = self.host.links.get(name) else { return };
                let outages = observer.outages.entry(link.address.clone()).or_default();
                match (outages.last_mut().filter(|(_, until)| until.is_none()), input) {
                    (Some((_, until)), Input::MachineUp(..)) => *until = Some(now),
                    (None, Input::MachineDown(..)) => outages.push((now, None)),
                    _ => {}
                }
                return;
            }
            Input::CloudAnswered { answer: Ok(CloudReply::Listing(listing)), .. } => {
                // Only the reply to an order can tell the ordered machine from a duplicate.
                let awaited =
                    self.host.scheduler.rentals().filter(|rental| rental.instance.is_none());
                let awaited = awaited.map(|rental| &rental.label).collect_vec();
                let known =
                    listing.instances.iter().filter(|instance| !awaited.contains(&&instance.label));
                observer.listed.extend(known.map(|instance| instance.id.clone()));
                return;
            }
            Input::CloudAnswered { answer: Ok(CloudReply::Instance(instance)), .. } => {
                let mut own =
                    self.host.scheduler.rentals().filter(|rental| rental.label == instance.label);
                let has_expired =
                    own.any(|rental| rental.lease.is_some_and(|lease| lease.expiry <= now));
                if has_expired && instance.status == InstanceStatus::Gone {
                    observer.found_expired.insert(instance.id.clone());
                }
                return;
            }
            Input::CloudAnswered { answer: Err(_), .. } => {
                observer.has_gone_unanswered = true;
                return;
            }
            _ => return,
        };
        if observer.replaced.contains(member) {
            observer.stale.insert(token);
            self.increment(Counter::StaleResults);
        }
    }

    /// Checks the invariants that must hold after each event.
    pub fn check_after_event(&mut self) {
        self.observer.listed.clear();
        if let Some(theirs) = self.provider.vms.first() {
            let is_untouched = theirs.status != InstanceStatus::Gone;
            assert_invariant!(
                Invariant::NoRentalUnaccounted,
                is_untouched,
                "another's machine was destroyed"
            );
            self.check_budget();
        }
        for vm in self.provider.live().filter(|vm| !vm.is_stray) {
            self.check_on_record(vm);
        }
    }

    /// Checks a step's effects just before they are stored.
    pub fn check_effects(&mut self, effects: &Effects) {
        for job in &effects.jobs {
            self.check_results(job);
            let state_before = self.disk.jobs.get(&job.id).map(Job::state);
            if state_before == Some(State::Succeeded) {
                let id = job.id;
                let state = job.state();
                assert_invariant!(
                    Invariant::NoJobLost,
                    state == State::Succeeded,
                    "job {id} lost its success"
                );
            } else if job.state() == State::Succeeded && job.spec.delegation.is_none() {
                self.check_success(job);
                self.increment(Counter::Successes);
            }
        }
        for rental in &effects.rentals {
            self.check_destruction(rental);
        }
        self.check_external_effects(effects);
        self.counters.add(Counter::Rounds, effects.rounds.len() as u64);
        self.observer.auditor.check_effects(&self.disk.jobs, effects);
    }

    /// Checks the records just after a step's effects have been stored.
    pub fn check_records(&mut self) {
        for (id, receipt) in &self.user.receipts {
            let job = self.disk.jobs.get(id).filter(|job| job.spec.name == receipt.name);
            assert_invariant!(Invariant::NoJobLost, job.is_some(), "job {id} is not on record");
            let job = job.unwrap();
            let is_held = job.is_finalized() || self.host.scheduler.job(*id).is_some();
            assert_invariant!(
                Invariant::NoJobLost,
                is_held,
                "the scheduler has forgotten job {id}"
            );
            let stays_cancelled = receipt.cancelled.is_none_or(|count| count == job.attempts.len());
            assert_invariant!(
                Invariant::NoAttemptTwice,
                stays_cancelled,
                "job {id} was cancelled, and goes on"
            );
        }
        for vm in self.provider.live().filter(|vm| self.observer.listed.contains(&vm.address)) {
            self.check_on_record(vm);
        }
        check_order_of_jobs(&self.disk.jobs);
    }

    pub fn check_receipt(&self, id: JobId) {
        let is_new = !self.user.receipts.contains_key(&id);
        assert_invariant!(Invariant::NoJobLost, is_new, "the id {id} was given to a second job");
        assert_invariant!(
            Invariant::NoJobLost,
            self.disk.jobs.contains_key(&id),
            "job {id} is not on record"
        );
    }

    pub fn check_action(&mut self, action: &Action) {
        match *action {
            Action::Prepare(id)
                if self.observer.prepared.iter().all(|(other, ..)| *other != id) =>
            {
                let (_, member) = self.record_of(id);
                let attempt = member.attempt;
                let slot = member.slot();
                let Observer { prepared, replaced, .. } = &mut self.observer;
                for &(other, other_attempt, other_slot) in prepared.iter() {
                    let is_over =
                        other.job == id.job && (other_attempt < attempt || other_slot == slot);
                    if is_over && !replaced.contains(&other) {
                        replaced.push(other);
                        let is_retry = other_attempt < attempt;
                        let counter =
                            if is_retry { Counter::Retries } else { Counter::Replacements };
                        self.counters.add(counter, 1);
                    }
                }
                prepared.push((id, attempt, slot));
            }
            Action::Average { ref results, .. } => {
                let stale = results.iter().find(|(_, token)| self.observer.stale.contains(token));
                assert_invariant!(
                    Invariant::NoStaleResult,
                    stale.is_none(),
                    "{stale:?} is averaged"
                );
            }
            _ => {}
        }
    }

    fn check_results(&self, job: &Job) {
        let Observer { stale, checkpoints, .. } = &self.observer;
        let reported = job.metrics.get("token").map(|&token| token as u64);
        let endings = job.attempts.iter().filter_map(|attempt| attempt.ending());
        let causes = endings
            .filter_map(|ending| ending.reason_text()?.split('#').nth(1)?.parse::<u64>().ok());
        let id = job.id;
        let is_fresh = causes.chain(reported).all(|token| !stale.contains(&token));
        assert_invariant!(
            Invariant::NoStaleResult,
            is_fresh,
            "job {id} has a replaced member's metric or exit"
        );
        let mut saved = job.attempts.iter().filter_map(|attempt| attempt.saved);
        let is_fresh = job.spec.local_sgd.is_some() || saved.all(|at| checkpoints.contains(&at));
        assert_invariant!(
            Invariant::NoStaleResult,
            is_fresh,
            "job {id} has a replaced member's checkpoint"
        );
    }

    /// Checks that a succeeded job's programs really finished, because a false success loses the
    /// job's work as surely as forgetting the job does.
    fn check_success(&self, job: &Job) {
        let id = job.id;
        let spec = &job.spec;
        let is_in_last_attempt =
            |process: &&Process| process.member.job == id && process.attempt == job.attempts.len();
        let has_finished = |process: &Process| {
            // Only the provider can tell an exit that a shutdown caused from a normal exit.
            let is_excusable = self.observer.has_gone_unanswered
                || self.observer.found_expired.contains(&process.address)
                || spec.local_sgd.is_some();
            let was_rented = self.machines[&process.address].vm_index.is_some();
            let end = process.ended(self.now).filter(|end| end.code == Some(0));
            end.is_some_and(|end| end.is_voluntary || (was_rented && is_excusable))
        };
        let finished = self
            .processes
            .iter()
            .filter(is_in_last_attempt)
            .filter(|process| has_finished(process));
        let finished = finished.map(|process| process.slot).collect_vec();
        let is_needed =
            |&slot: &u32| spec.waits_for_slot(slot) && spec.on_loss(slot) != OnLoss::Continue;
        let has_really_succeeded = !finished.is_empty()
            && (spec.local_sgd.is_some()
                || spec.needs_peers
                || spec.required_slots().filter(is_needed).all(|slot| finished.contains(&slot)));
        assert_invariant!(
            Invariant::NoJobLost,
            has_really_succeeded,
            "job {id} succeeded, and its programs did not"
        );
    }

    pub fn check_start(&self, spec: &JobSpec, new: &Process) {
        let id = new.member;
        let slot = new.slot;
        let is_open = !self.disk.jobs[&id.job].state().has_ended();
        assert_invariant!(
            Invariant::NoAttemptTwice,
            is_open,
            "{id} starts after its job has ended"
        );
        let may_be_refilled = spec.local_sgd.is_some() || spec.on_loss(slot) == OnLoss::Replace;
        for old in self.processes.iter().filter(|old| old.member.job == id.job) {
            let is_same_slot = old.attempt == new.attempt && old.slot == slot;
            let is_repeat = old.member == id || (is_same_slot && !may_be_refilled);
            assert_invariant!(Invariant::NoAttemptTwice, !is_repeat, "{id} repeats {}", old.member);
            let overlaps =
                (is_same_slot || old.attempt != new.attempt) && old.ended(self.now).is_none();
            let is_allowed = !overlaps || self.may_be_treated_as_lost(old);
            assert_invariant!(
                Invariant::NoAttemptTwice,
                is_allowed,
                "{id} starts while {} runs",
                old.member
            );
        }
    }

    /// Returns whether the host may treat a running process as lost. It may if the machine was
    /// unreachable for long enough (or at all, for a cancelled job), or is a rental that is being
    /// destroyed.
    fn may_be_treated_as_lost(&self, process: &Process) -> bool {
        let receipt = self.user.receipts.get(&process.member.job);
        let was_cancelled = receipt.is_some_and(|receipt| receipt.was_cancelled);
        let limit = if was_cancelled { Duration::ZERO } else { LOST_AFTER };
        let mut outages = self.observer.outages.get(&process.address).into_iter().flatten();
        let is_being_destroyed = |rental: &Rental| {
            matches!(rental.stage, RentalStage::Releasing | RentalStage::Ended)
                && rental.instance.as_ref().is_some_and(|instance| instance.id == process.address)
        };
        self.disk.rentals.values().any(is_being_destroyed)
            || outages.any(|&(from, until)| {
                let until = until.unwrap_or(self.now);
                until >= process.started && until.since(from) >= limit
            })
    }

    /// Checks that a machine's processes fit its capacity. Usage rises only when a process starts,
    /// so no other event needs this check.
    pub fn check_capacity(&self, address: &str) {
        let capacity = &self.machines[address].capacity;
        let running = || self.running_on(address);
        let has_room = running().map(|process| process.needs.cpus).sum::<u32>() <= capacity.cpus
            && running().map(|process| process.needs.memory_mib).sum::<u64>()
                <= capacity.memory_mib;
        assert_invariant!(
            Invariant::NoOvercommitment,
            has_room,
            "{address} has too little CPU or memory"
        );
        for device in running().flat_map(|process| &process.devices) {
            let uses = running()
                .flat_map(|process| process.devices.iter().map(|d| (d, process.needs.gpu_share)));
            let share: u32 =
                uses.filter(|(other, _)| *other == device).map(|(_, share)| share).sum();
            let has_room =
                share <= WHOLE && capacity.devices.iter().any(|known| known.index == *device);
            assert_invariant!(
                Invariant::NoOvercommitment,
                has_room,
                "GPU {device} of {address} has {share}"
            );
        }
    }

    pub fn check_order(&mut self, Purchase { label, .. }: &Purchase) {
        self.increment(Counter::Rentals);
        let is_recorded = self.disk.rentals.values().any(|rental| rental.label == *label);
        assert_invariant!(
            Invariant::NoRentalUnaccounted,
            is_recorded,
            "{label} is ordered with no record"
        );
        let is_first = self.observer.orders.insert(label.clone());
        assert_invariant!(Invariant::NoRentalUnaccounted, is_first, "{label} is ordered twice");
    }

    fn check_on_record(&self, Vm { address, order, .. }: &Vm) {
        let accounts_for_vm = |rental: &Rental| {
            rental.stage != RentalStage::Ended
                && rental.label == order.label
                && rental.instance.as_ref().is_none_or(|instance| instance.id == *address)
        };
        let is_recorded = self.disk.rentals.values().rev().any(accounts_for_vm);
        assert_invariant!(
            Invariant::NoRentalUnaccounted,
            is_recorded,
            "{address} exists, and is on no record"
        );
    }

    fn check_budget(&mut self) {
        let has_outlasted_reserve = |vm: &Vm| {
            let own = self.disk.rentals.values().filter(|rental| rental.label == vm.order.label);
            let mut leases = own.filter_map(|rental| rental.lease);
            // The host counts the last three polls of the reserve as too late to ask for money.
            let is_over = |lease: Lease| lease.end() <= self.now + RULES.poll * 3;
            vm.status != InstanceStatus::Running && leases.any(is_over)
        };
        let late = self.provider.live().filter(|vm| {
            !vm.is_stray
                && !self.observer.late_bills.contains_key(&vm.address)
                && has_outlasted_reserve(vm)
        });
        for (address, bill) in late.map(|vm| (vm.address.clone(), vm.bill)).collect_vec() {
            self.observer.late_bills.insert(address, bill);
            self.increment(Counter::LateReturns);
        }
        let since_late = |vm: &Vm| Some(vm.bill - self.observer.late_bills.get(&vm.address)?);
        let excused: f64 = self.provider.vms.iter().filter_map(since_late).sum();
        let budget = self.user.budget;
        let bill = self.bill() - excused;
        let is_within = budget.total.is_none_or(|total| bill <= total + EPSILON);
        assert_invariant!(Invariant::BudgetHolds, is_within, "the bill is {bill} under {budget:?}");
        let live = || self.provider.live().filter(|vm| !vm.is_stray);
        let count = live().count();
        let rate = live().map(|vm| vm.order.price).sum::<f64>();
        let is_within = budget.machines.is_none_or(|limit| count <= limit as usize)
            && budget.per_hour.is_none_or(|limit| rate <= limit + EPSILON);
        assert_invariant!(
            Invariant::BudgetHolds,
            is_within,
            "{count} machines cost {rate} under {budget:?}"
        );
    }

    /// Returns the dollars billed for all machines that a budget is meant to cover.
    pub fn bill(&self) -> f64 {
        self.provider.vms.iter().filter(|vm| !vm.is_stray).map(|vm| vm.bill).sum()
    }

    /// Checks the final state, once the faults have stopped and the host has nothing left to do.
    pub fn check_outcome(&mut self) {
        let is_over = self.disk.jobs.values().all(Job::is_finalized)
            && self.disk.rentals.values().all(|rental| rental.stage == RentalStage::Ended)
            && self.processes.iter().all(|process| process.ended(self.now).is_some())
            && self.provider.live().next().is_none();
        assert_invariant!(
            Invariant::AllEnds,
            is_over,
            "the host has left {}",
            self.describe_unfinished()
        );
        let is_free = self.host.scheduler.machines().all(|machine| machine.claimed_cpus == 0);
        assert_invariant!(Invariant::AllEnds, is_free, "a claim is left");
        for job in self.disk.jobs.values() {
            let is_same = schedhost_store::round_trip_job(job).is_ok_and(|read| read == *job);
            assert_invariant!(Invariant::NoJobLost, is_same, "job {} is read back changed", job.id);
        }
        let strays = self.provider.vms.iter().filter(|vm| vm.is_stray).count();
        self.counters.add(Counter::Strays, strays as u64);
    }

    pub fn describe_unfinished(&self) -> String {
        let jobs = self.disk.jobs.values().filter(|job| !job.is_finalized()).map(|job| {
            let why = self.host.scheduler.why_waiting(job.id).unwrap_or_default();
            format!("job {} ({} {why})", job.id, job.state())
        });
        let rentals =
            self.disk.rentals.values().filter(|rental| rental.stage != RentalStage::Ended);
        let rentals = rentals.map(|rental| format!("{} ({})", rental.machine(), rental.stage));
        let running = self.processes.iter().filter(|process| process.ended(self.now).is_none());
        let running = running.map(|process| format!("process {}", process.member));
        let machines = self.provider.live().map(|vm| vm.address.clone());
        jobs.chain(rentals).chain(running).chain(machines).join(", ")
    }
}
