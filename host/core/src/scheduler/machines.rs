//! Handles machines that come up, go down or change, and the effects on their members.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{Scheduler, Timer};
use crate::{Capacity, JobSpec, Level, Link, MachineRules, MachineView, Member};

impl Scheduler {
    /// Adds a machine, or changes its rules.
    pub fn register_machine(&mut self, name: &str, rules: MachineRules) {
        self.ledger.register_machine(name, rules);
        if let Some(Link::Down { since, .. }) = self.ledger.get(name).map(|machine| &machine.link) {
            self.timers.insert((*since + rules.lost_after, Timer::LostAfter(name.to_owned())));
        }
        self.review_queue();
    }

    /// Places nothing more on a machine. Its present members carry on.
    pub fn retire(&mut self, name: &str) {
        self.ledger.retire(name);
        self.review_queue();
    }

    pub fn machines(&self) -> impl Iterator<Item = &MachineView> {
        self.ledger.machines()
    }

    /// Returns the machines that a job is allowed on, reachable or not.
    pub fn candidates<'a>(&'a self, spec: &'a JobSpec) -> impl Iterator<Item = &'a MachineView> {
        self.ledger.candidates(spec)
    }

    pub(super) fn machine_up(&mut self, name: &str, capacity: Capacity) {
        let Some(machine) = self.ledger.get_mut(name) else { return };
        let rental = self.provisioner.named(name);
        // A rental has the capacity that was paid for, since a container may see its whole host.
        machine.capacity = rental.map_or(capacity, |rental| rental.cloud_offer.offer.capacity());
        if let Some(rental) = rental {
            self.provisioner.logged_in(rental.id);
        }
        let former_link = self.ledger.set_link(name, Link::Up, self.now);
        if let Some(Link::Down { .. }) = former_link {
            self.note_jobs_on(name, Level::Info, &format!("{name} is in reach again"));
        }
        self.unblock();
        self.review_queue();
    }

    pub(super) fn machine_down(&mut self, name: &str, why: String) {
        let now = self.now;
        let Some(rules) = self.ledger.rules(name) else { return };
        if let Some(rental) = self.provisioner.named(name) {
            self.provisioner.logged_out(rental.id, why.clone());
        }
        let Some(machine) = self.ledger.get_mut(name) else { return };
        if let Link::Down { why: known, .. } = &mut machine.link {
            *known = why;
            return;
        }
        let note = format!("{name} is out of reach, and its processes are left running: {why}");
        self.ledger.set_link(name, Link::Down { since: now, why }, now);
        if self.provisioner.named(name).is_none() {
            self.timers.insert((now + rules.lost_after, Timer::LostAfter(name.to_owned())));
        }
        self.note_jobs_on(name, Level::Warning, &note);
        let jobs = self.members_on(name).map(|member| member.id.job).dedup().collect_vec();
        for id in jobs {
            self.advance(id);
        }
        self.review_queue();
    }

    /// Marks a machine that is down as untried. A machine with members stays down, so that its
    /// `lost_after` timeout keeps running.
    pub(super) fn machine_retried(&mut self, name: &str) {
        if self.members_on(name).next().is_none()
            && let Some(machine) = self.ledger.get_mut(name)
            && machine.link != Link::Up
        {
            machine.link = Link::Untried;
        }
    }

    pub(super) fn machine_changed(&mut self, name: &str) {
        if let Some(machine) = self.ledger.get_mut(name) {
            machine.link = Link::Untried;
        }
        self.review_queue();
    }

    pub(super) fn devices_in_use(&mut self, name: &str, users: Option<BTreeMap<u32, String>>) {
        let has_changed = self.ledger.update_foreign_devices(name, users);
        if has_changed {
            self.review_queue();
        }
    }

    pub fn is_down(&self, name: &str) -> bool {
        self.ledger.get(name).is_some_and(|machine| matches!(machine.link, Link::Down { .. }))
    }

    pub(super) fn members_on<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Member> {
        let members = self.members_by_machine.get(name).into_iter().flatten();
        members.filter_map(|&id| self.member(id)).filter(|member| member.is_present())
    }

    fn note_jobs_on(&mut self, name: &str, level: Level, text: &str) {
        for id in self.members_on(name).map(|member| member.id.job).dedup().collect_vec() {
            self.note(id, level, text.to_owned());
        }
    }

    /// Describes each machine that the job may use, with its capacity or why it is unreachable.
    pub(super) fn describe_candidates(&self, spec: &JobSpec) -> String {
        const LISTED: usize = 8;
        let mut lines = self.ledger.candidates(spec).map(
            |MachineView { name, link, capacity, .. }| match link {
                Link::Untried => format!("{name} has not answered yet"),
                Link::Up => format!("{name} has {capacity}"),
                Link::Down { why, .. } => format!("{name} is out of reach ({why})"),
            },
        );
        let listed = lines.by_ref().take(LISTED).join("; ");
        match lines.count() {
            0 if listed.is_empty() => "there is no machine that it may use".into(),
            0 => listed,
            more => format!("{listed}; and {more} more"),
        }
    }

    /// Describes the GPUs that the job could use if another user's process were not on them.
    pub(super) fn foreign_devices(&self, spec: &JobSpec) -> Vec<String> {
        let machines =
            self.ledger.candidates_with_foreign_devices(spec).filter(|_| spec.wants_gpus());
        machines
            .flat_map(|MachineView { name, foreign, .. }| {
                foreign
                    .iter()
                    .map(move |(gpu, user)| format!("GPU {gpu} of {name} is in use by {user}"))
            })
            .collect()
    }
}
