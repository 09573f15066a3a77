//! The conversation with the placement policy: it proposes, and this module checks.

use itertools::Itertools;

use super::{Entry, Scheduler};
use crate::{
    Action, Attempt, Change, Decision, JobId, JobView, Level, Member, MemberId, Placement, Refusal,
    Stage, State, rounds::Coordinator,
};

impl Scheduler {
    /// What the policy has not been told, or `None` if there is no reason to call it.
    pub fn take_changes(&mut self) -> Option<Vec<Change>> {
        let mut changes = Vec::new();
        for name in std::mem::take(&mut self.ledger.changed) {
            let machine = self.ledger.usable(&name).cloned();
            changes.push(machine.map_or(Change::MachineGone(name), Change::Machine));
        }
        for id in std::mem::take(&mut self.untold) {
            if let Some(view) = self.jobs.get(&id).and_then(Entry::view) {
                self.told.insert(id);
                changes.push(Change::Job(view));
            } else if self.told.remove(&id) {
                changes.push(Change::JobGone(id));
            }
        }
        let woken = self.policy_wake.take_if(|due| *due <= self.now).is_some();
        (woken || !changes.is_empty()).then_some(changes)
    }

    /// Makes the next changes describe everything, for a policy that knows nothing.
    pub fn retell_everything(&mut self) {
        self.policy_wake = None;
        self.untold = self.jobs.keys().copied().collect();
        self.told.clear();
        self.ledger.changed = self.ledger.machines().map(|machine| machine.name.clone()).collect();
    }

    /// Acts on one of the policy's answers, if it is sound.
    pub fn decide(&mut self, decision: Decision) -> Result<(), Refusal> {
        match decision {
            Decision::Start(id, placements) => {
                self.claim(id, &placements)?;
                self.place(id, placements);
            }
            Decision::Preempt(id) => self.preempt(id)?,
            Decision::Explain(id, why) => {
                if let Some(entry) = self.jobs.get_mut(&id) {
                    entry.explanation = Some(why);
                }
            }
            // Never the present instant, or a policy could keep the scheduler to itself.
            Decision::WakeAt(due) => {
                self.policy_wake = Some(due.max(self.now + std::time::Duration::from_millis(1)));
            }
        }
        Ok(())
    }

    /// Claims all of the placements or none.
    fn claim(&mut self, id: JobId, placements: &[Placement]) -> Result<(), Refusal> {
        let view = self.jobs.get(&id).and_then(Entry::view).filter(|view| !view.vacant.is_empty());
        let JobView { spec, vacant, started, .. } = view.ok_or(Refusal::NotWaiting(id))?;
        let given = placements.iter().map(|placement| placement.slot).sorted().collect_vec();
        let sound = match started {
            None => given == vacant,
            Some(_) => {
                !given.is_empty()
                    && given.iter().all_unique()
                    && given.iter().all(|slot| vacant.contains(slot))
            }
        };
        if !sound {
            return Err(Refusal::WrongSlots { job: id, given, vacant });
        }
        let roles = spec.slots().collect_vec();
        let needs = |placement: &Placement| &roles[placement.slot as usize].needs;
        for (count, placement) in placements.iter().enumerate() {
            if let Some(problem) = self.ledger.objection(&spec, needs(placement), placement) {
                placements[..count].iter().for_each(|made| self.ledger.release(needs(made), made));
                let machine = placement.machine.clone();
                return Err(Refusal::DoesNotFit { job: id, machine, problem });
            }
            self.ledger.claim(needs(placement), placement);
        }
        Ok(())
    }

    fn place(&mut self, id: JobId, mut placements: Vec<Placement>) {
        placements.sort_by_key(|placement| placement.slot);
        let machines = placements.iter().map(|placement| &placement.machine).unique().join(", ");
        let slots = placements.iter().map(|placement| placement.slot).join(", ");
        let has_gpus = |at: &Placement| {
            self.ledger.get(&at.machine).is_some_and(|m| !m.capacity.devices.is_empty())
        };
        let (now, beside_gpus) = (self.now, placements.iter().any(has_gpus));
        let Some(entry) = self.edit(id) else { return };
        let job = &mut entry.job;
        let ids = (job.members.len()..).map(|index| MemberId { job: id, index });
        let ids = ids.take(placements.len()).collect_vec();
        let is_new_attempt = job.state() == State::Queued;
        let note = if is_new_attempt {
            job.attempts.push(Attempt { placed: now, ..Attempt::default() });
            job.training.leader = None;
            match job.attempts.len() {
                1 => format!("placed on {machines}"),
                number => format!("attempt {number} placed on {machines}"),
            }
        } else {
            format!("replacing worker {slots} on {machines}")
        };
        let attempt = job.attempts.len();
        job.members.extend(ids.iter().zip(placements).map(|(&id, placement)| Member {
            id,
            attempt,
            placement,
            stage: Stage::Preparing,
            site: None,
            processes: Vec::new(),
            launched: None,
            joined: false,
            lost: false,
        }));
        if is_new_attempt {
            entry.coordinator = Coordinator::new(job);
        }
        entry.offered = false;
        entry.explanation = None;
        let spec = job.spec.clone();
        self.note(id, Level::Info, note);
        if beside_gpus && !spec.wants_gpus() && !spec.sees_all_gpus {
            self.note(id, Level::Info, "it asked for no GPU, so it sees none".into());
        }
        for skipped in self.foreign_devices(&spec) {
            self.note(id, Level::Info, format!("{skipped}, so it was skipped"));
        }
        self.effects.actions.extend(ids.into_iter().map(Action::Prepare));
    }
}

impl Entry {
    /// The job as the policy sees it, if it does. One that has been preempted is back in the queue
    /// at once, with no vacant slot until its members are gone.
    fn view(&self) -> Option<JobView> {
        let job = &self.job;
        let attempt = job.open_attempt().filter(|attempt| !attempt.preempted);
        let present = job.latest_members().filter(|m| m.is_present() && job.has_claim(m));
        (self.offered || job.state() == State::Running).then(|| JobView {
            id: job.id,
            spec: job.spec.clone(),
            submitted: job.submitted,
            started: attempt.map(|attempt| attempt.placed),
            progress: job.progress(),
            placed: present.map(|member| member.placement.clone()).collect(),
            vacant: if self.missing_secrets.is_empty() { job.vacant_slots() } else { Vec::new() },
        })
    }
}
