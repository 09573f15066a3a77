//! Makes the views of jobs.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    path::PathBuf,
};

use schedhost_api::{
    requests::Detail,
    views::{
        Activity, AttemptView, EndingView, ExternalJobView, JobFiles, JobView, MemberView,
        ProcessView, RoleView, TrainingView,
    },
};
use schedhost_core::{
    Job, JobId, Member, Outcome, Process, Rental, RentalId, Role, Stage, State, Timestamp,
};
use schedhost_fleet::retired_path;
use schedhost_runtime::{JobFolder, StateFolder, now};
use schedhost_store::Store;

use super::{history, rental};
use crate::error::Result;

/// Makes the views of some jobs as of one moment.
pub(crate) struct JobViews<'a> {
    store: &'a Store,
    state: &'a StateFolder,
    now: Timestamp,
    /// The jobs of a sweep share their rentals, so each is read once.
    rentals: BTreeMap<RentalId, Option<Rental>>,
}

impl<'a> JobViews<'a> {
    pub fn new(store: &'a Store, state: &'a StateFolder) -> Self {
        Self { store, state, now: now(), rentals: BTreeMap::new() }
    }

    /// Returns a job's view, which does not yet say why the job waits.
    pub fn view(&mut self, job: &Job, detail: Detail) -> Result<JobView> {
        let rentals = self.rentals_of(job.id)?;
        let mut view = summary(job, &self.state.job(job.id));
        for rental in &rentals {
            view.cost += rental.cost_to(job.id, self.now);
            view.rentals.push(rental::view(rental, self.state, self.now));
        }
        if detail != Detail::Summary && job.spec.local_sgd.is_some() {
            view.rounds = self.store.rounds(job.id)?.iter().map(history::round).collect();
        }
        if detail == Detail::RoundsAndNotes {
            let events = self.store.events(job.id)?;
            let events = events.iter().map(|(number, event)| history::event(job, *number, event));
            view.notes = events.filter(|event| event.as_note().is_some()).collect();
        }
        Ok(view)
    }

    pub fn rentals_of(&mut self, job: JobId) -> Result<Vec<Rental>> {
        let mut rentals = Vec::new();
        for id in self.store.rental_ids_of(job)? {
            let rental = match self.rentals.entry(id) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => unknown.insert(self.store.rental(id)?),
            };
            rentals.extend(rental.clone());
        }
        Ok(rentals)
    }
}

/// Returns a job's view without its rentals and its history.
fn summary(job: &Job, folder: &JobFolder) -> JobView {
    let spec = &job.spec;
    let ending = job.ending.as_ref();
    let attempts = job.attempts.iter().map(|attempt| AttemptView {
        started: job.start_of(attempt),
        launched: attempt.launched,
        closed: attempt.closed(),
    });
    JobView {
        id: job.id,
        name: spec.name.clone(),
        project: spec.project.clone(),
        tags: spec.tags.clone(),
        priority: spec.priority,
        matrix: spec.matrix.clone(),
        after: job.after.clone(),
        revision: spec.revision.clone(),
        secrets: spec.secrets.clone(),
        roles: spec.given_roles().iter().map(role).collect(),
        slots: spec.slot_count(),
        takes_late_members: spec.local_sgd.is_some() || spec.takes_late_members(),
        submitted: job.submitted,
        state: job.shown_state(),
        reason: ending.and_then(|ending| ending.reason_text()),
        awaits_admission: !job.is_admitted && ending.is_none() && spec.max_wait.is_none(),
        activity: activity(job),
        ending: ending.map(|ending| EndingView {
            at: ending.at,
            exit_code: ending.exit_code,
            was_rejected: ending.outcome == Outcome::Rejected,
        }),
        attempts: attempts.collect(),
        members: job.members.iter().map(|placed| member(job, placed)).collect(),
        training: spec.local_sgd.map(|settings| TrainingView {
            committed_rounds: job.training.committed,
            total_rounds: settings.rounds,
        }),
        external: external(job),
        metrics: job.metrics.clone(),
        log_metrics: spec.log_metrics.clone(),
        files: files(job, folder),
        rentals: Vec::new(),
        cost: 0.0,
        notes: Vec::new(),
        rounds: Vec::new(),
    }
}

fn activity(job: &Job) -> Option<Activity> {
    if job.state() != State::Running {
        return None;
    }
    let is_launched = job.active_members().any(|member| member.stage == Stage::Running);
    Some(if !job.is_in_progress() {
        Activity::Stopping
    } else if !is_launched {
        Activity::SettingUp
    } else if job.shown_state() == State::Queued {
        Activity::QueuedExternally
    } else {
        Activity::Running
    })
}

fn role(role: &Role) -> RoleView {
    RoleView {
        name: role.name.clone(),
        command: role.command.clone(),
        min_nodes: role.slots - role.optional_slots,
        max_nodes: role.slots,
        needs: role.needs.clone(),
        on_loss: role.on_loss,
        leads: role.leads,
        follows_checkpoint: role.follows_checkpoint,
    }
}

fn member(job: &Job, member: &Member) -> MemberView {
    let (role, index_in_role) = job.spec.role_and_index_of(member.slot()).unzip();
    let process = |process: &Process| ProcessView {
        rank: process.plan.rank,
        argv: process.plan.argv.clone(),
        exit: process.exit.clone(),
    };
    MemberView {
        attempt: member.attempt,
        slot: member.slot(),
        name: job.spec.slot_name(member.slot()),
        role: role.map(|role| role.name.clone()),
        index_in_role,
        machine: member.placement.machine.clone(),
        devices: member.placement.devices.clone(),
        folder: member_folder(job, member),
        stage: member.stage,
        joined: member.joined,
        lost: member.lost,
        processes: member.processes.iter().map(process).collect(),
        usage: None,
        mean_usage: member.usage.and_then(|summary| summary.mean().if_known()),
        peak_usage: member.usage.and_then(|summary| summary.peak().if_known()),
    }
}

/// Returns where a member's copy of the project is now. It is moved aside when the member is
/// released, unless it holds results that could not be downloaded.
fn member_folder(job: &Job, member: &Member) -> Option<String> {
    let is_in_place =
        member.stage != Stage::Released || job.attempts[member.attempt - 1].has_left_results();
    let folder = &member.workspace_info.as_ref()?.folder;
    Some(if is_in_place { folder.clone() } else { retired_path(folder, member.id, job.submitted) })
}

fn external(job: &Job) -> Option<ExternalJobView> {
    let delegation = job.spec.delegation.as_ref()?;
    let external = job.attempts.last().and_then(|attempt| attempt.external.as_deref());
    Some(ExternalJobView {
        scheduler: delegation.scheduler.clone(),
        name: external.map(|external| external.name.clone()),
        id: external.and_then(|external| external.id.clone()),
        phase: external.filter(|external| external.is_accepted).map(|external| external.phase),
    })
}

fn files(job: &Job, folder: &JobFolder) -> JobFiles {
    // JSON cannot hold a path that is not UTF-8, which a job may give its checkpoint.
    let as_text = |path: PathBuf| PathBuf::from(path.to_string_lossy().into_owned());
    let outputs = folder.outputs(job);
    JobFiles {
        has_outputs: outputs.read_dir().is_ok_and(|mut entries| entries.next().is_some()),
        outputs: as_text(outputs),
        lists_outputs: !job.spec.outputs.is_empty(),
        checkpoint: folder.first_checkpoint(job).map(as_text),
        model: folder.model(job).map(as_text),
    }
}
