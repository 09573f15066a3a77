//! Sends changes to the placement policy, and checks and applies its decisions.

use itertools::Itertools;

use super::{JobEntry, Scheduler};
use crate::{
    Action, Attempt, Change, Decision, JobId, JobSpec, JobView, Level, Member, MemberId, Placement,
    PlacementError, Stage, State, ledger::Devices, rounds::Coordinator,
};

impl Scheduler {
    /// Takes the changes that the policy has not seen. Returns `None` if it need not be called.
    pub fn take_changes(&mut self) -> Option<Vec<Change>> {
        self.sync_rentals();
        let mut changes = Vec::new();
        for name in std::mem::take(&mut self.ledger.changed.placement) {
            let machine = self.ledger.usable(&name).cloned();
            changes.push(machine.map_or(Change::MachineGone(name), Change::Machine));
        }
        for id in std::mem::take(&mut self.dirty_jobs.placement) {
            if let Some(view) = self.view(id) {
                self.known_to_placement.insert(id);
                changes.push(Change::Job(view));
            } else if self.known_to_placement.remove(&id) {
                changes.push(Change::JobGone(id));
            }
        }
        let woken = self.policy_wake.take_if(|due| *due <= self.now).is_some();
        (woken || !changes.is_empty()).then_some(changes)
    }

    /// Makes the next changes describe the whole state, for a policy that has just started.
    pub fn resync_placement(&mut self) {
        self.policy_wake = None;
        self.dirty_jobs.placement = self.jobs.keys().copied().collect();
        self.known_to_placement.clear();
        self.ledger.changed.placement =
            self.ledger.machines().map(|machine| machine.name.clone()).collect();
    }

    /// Applies one of the policy's decisions, if it is valid.
    pub fn decide(&mut self, decision: Decision) -> Result<(), PlacementError> {
        match decision {
            Decision::Start(id, placements) => self.start(id, placements)?,
            Decision::Preempt(id) => self.preempt(id)?,
            Decision::Explain(id, why) => {
                if let Some(entry) = self.jobs.get_mut(&id) {
                    entry.explanation = Some(why);
                }
            }
            // The wake-up is always in the future, or a policy could keep the scheduler busy.
            Decision::WakeAt(due) => {
                self.policy_wake = Some(due.max(self.now + std::time::Duration::from_millis(1)));
            }
        }
        Ok(())
    }

    /// Starts the slots that are assigned to rentals, if the placement policy has no say in it.
    pub(super) fn start_on_rentals(&mut self, id: JobId) {
        let Some(entry) = self.jobs.get(&id) else { return };
        let Some(JobView { spec, vacant, started, .. }) = entry.view() else { return };
        let placements = self.rented_placements(&entry.job, &vacant);
        let is_placed = |slot| placements.iter().any(|placement| placement.slot == slot);
        if !placements.is_empty() && (started.is_some() || spec.required_slots().all(is_placed)) {
            self.place(id, Vec::new(), placements);
        }
    }

    /// Returns the job as the placement policy sees it, or `None` if the job is hidden from the
    /// policy. Slots that have rentals are left out. A queued job that may rent is shown only if
    /// the rentals of its required slots are ready and owned machines could hold the rest.
    fn view(&self, id: JobId) -> Option<JobView> {
        let entry = self.jobs.get(&id)?;
        let mut view = entry.view()?;
        if view.spec.may_rent() {
            let job = &entry.job;
            let spec = &view.spec;
            view.vacant = self.unassigned_slots(job, view.vacant);
            view.vacant.retain(|&slot| self.ledger.could_hold_slots(spec, &[slot], Devices::All));
            let required = spec.required_slots().collect_vec();
            let rented = self.rented_placements(job, &required);
            let rest = self.unassigned_slots(job, required.clone());
            let could_start = rented.len() + rest.len() == required.len()
                && !rest.is_empty()
                && self.ledger.could_hold_slots(spec, &rest, Devices::NotForeign);
            return (could_start || view.started.is_some()).then_some(view);
        }
        Some(view)
    }

    fn start(&mut self, id: JobId, placements: Vec<Placement>) -> Result<(), PlacementError> {
        let view = self.view(id).filter(|view| !view.vacant.is_empty());
        let JobView { spec, vacant, started, .. } = view.ok_or(PlacementError::NotWaiting(id))?;
        let given = placements.iter().map(|placement| placement.slot).sorted().collect_vec();
        let mut required = spec.required_slots().filter(|slot| vacant.binary_search(slot).is_ok());
        let is_valid = !given.is_empty()
            && given.iter().all_unique()
            && given.iter().all(|slot| vacant.binary_search(slot).is_ok())
            && (started.is_some() || required.all(|slot| given.binary_search(&slot).is_ok()));
        if !is_valid {
            return Err(PlacementError::WrongSlots { job: id, given, vacant });
        }
        self.claim(id, &spec, &placements)?;
        let job = &self.jobs[&id].job;
        let rented = self.rented_placements(job, &job.vacant_slots());
        self.place(id, placements, rented);
        Ok(())
    }

    /// Claims all of the placements or none.
    fn claim(
        &mut self,
        id: JobId,
        spec: &JobSpec,
        placements: &[Placement],
    ) -> Result<(), PlacementError> {
        let roles = spec.slots().collect_vec();
        let needs = |placement: &Placement| &roles[placement.slot as usize].needs;
        for (count, placement) in placements.iter().enumerate() {
            if let Some(problem) = self.ledger.objection(spec, needs(placement), placement) {
                for made in &placements[..count] {
                    self.ledger.release(needs(made), made);
                }
                let machine = placement.machine.clone();
                return Err(PlacementError::DoesNotFit { job: id, machine, problem });
            }
            self.ledger.claim(needs(placement), placement);
        }
        Ok(())
    }

    /// Creates a member for each placement, and opens an attempt if the job is queued. `placements`
    /// must be claimed already, and `rented` must be known to fit.
    pub(super) fn place(
        &mut self,
        id: JobId,
        mut placements: Vec<Placement>,
        rented: Vec<Placement>,
    ) {
        for at in rented {
            if let Some(role) = self.jobs[&id].job.spec.role_of(at.slot) {
                self.ledger.claim(&role.needs, &at);
                placements.push(at);
            }
        }
        placements.sort_by_key(|placement| placement.slot);
        let machines = placements.iter().map(|placement| &placement.machine).unique().join(", ");
        let has_gpus = |at: &Placement| {
            self.ledger.get(&at.machine).is_some_and(|m| !m.capacity.devices.is_empty())
        };
        let now = self.now;
        let beside_gpus = placements.iter().any(has_gpus);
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
            let slots = placements.iter().map(|at| job.spec.slot_name(at.slot)).join(", ");
            let was_filled = |at: &Placement| job.latest_members().any(|m| m.slot() == at.slot);
            let verb = if placements.iter().any(was_filled) { "replacing" } else { "adding" };
            format!("{verb} {slots} on {machines}")
        };
        let attempt = job.attempts.len();
        job.members.extend(ids.iter().zip(placements).map(|(&id, placement)| Member {
            id,
            attempt,
            placement,
            stage: Stage::Preparing,
            workspace_info: None,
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
        for &member in &ids {
            let machine = &self.jobs[&id].job.members[member.index].placement.machine;
            self.members_by_machine.entry(machine.clone()).or_default().insert(member);
        }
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

impl JobEntry {
    /// Returns the job as policies see it, or `None` if it is hidden from them. A preempted job is
    /// back in the queue at once, but has no vacant slot until its members are gone.
    pub(super) fn view(&self) -> Option<JobView> {
        let job = &self.job;
        let attempt = job.open_attempt().filter(|attempt| !attempt.preempted);
        let present = job.latest_members().filter(|m| m.is_present() && job.has_claim(m));
        let is_seen = self.offered || job.state() == State::Running;
        (is_seen && job.spec.delegation.is_none()).then(|| JobView {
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
