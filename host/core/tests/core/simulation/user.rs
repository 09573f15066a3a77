//! A simulated user who submits, cancels and resumes jobs, and remembers what the host confirmed.

use std::{collections::BTreeMap, time::Duration};

use schedhost_core::{
    Budget, Checkpoint, Dependency, Job, JobId, JobSpec, LocalSgd, OnLoss, Role, Scheduler, Signal,
    State, Submission,
};

use super::{
    disk::Disk,
    provider::{CLOUD, PRICE, RULES},
    world::{Counter, Event, World},
};
use crate::{gang, local_sgd, with_gpus, with_outputs};

const MAX_JOBS: usize = 5;

#[derive(Default)]
pub struct User {
    pub budget: Budget,
    /// The jobs that the host has acknowledged.
    pub receipts: BTreeMap<JobId, Receipt>,
    names_used: u32,
}

#[derive(Default)]
pub struct Receipt {
    pub name: String,
    /// The job's number of attempts when it was cancelled, if it has not been resumed since.
    pub cancelled: Option<usize>,
    /// Whether a cancellation may ever have reached the host.
    pub was_cancelled: bool,
}

impl World {
    pub fn draw_budget(&mut self) {
        self.user.budget = Budget {
            total: self.pick(&[None, Some(3.0), Some(6.0), Some(12.0), Some(30.0)]),
            per_hour: self.pick(&[None, None, Some(PRICE * 2.0), Some(PRICE * 4.0)]),
            machines: self.pick(&[None, Some(2), Some(3), Some(4)]),
        };
    }

    pub fn run_user_command(&mut self) {
        let pause = self.pick(&[2, 60, 240]);
        let pause = self.draw_duration(pause);
        self.schedule(pause, Event::Command);
        if !self.host.is_up || self.host.asleep_until > self.now {
            return;
        }
        let known = self.rng.choice(self.user.receipts.keys()).copied();
        match (self.rng.u8(..10), known) {
            (0..2, Some(id)) => {
                let signal = self.pick(&[Signal::Term, Signal::Term, Signal::Kill, Signal::Usr1]);
                self.signal(id, signal);
            }
            (2..4, Some(id)) => self.resume(id),
            (4, Some(_)) if self.provider.is_open() && self.rng.u8(..4) == 0 => {
                self.release_all_rentals()
            }
            (4, Some(_)) if self.provider.is_open() => self.raise_total(),
            _ if self.user.receipts.len() >= MAX_JOBS => {}
            (kind, known) => {
                let mut spec = self.draw_spec();
                let count = if kind == 9 { 3 } else { 1 };
                spec.matrix.extend((count > 1).then(|| ("lr".into(), 1.into())));
                let after = Vec::from_iter(known.filter(|_| kind == 8).map(Dependency::Job));
                let max_parallel = Some(self.rng.u32(1..3));
                self.submit_all(Submission { specs: vec![spec; count], max_parallel, after });
            }
        }
    }

    pub fn submit(&mut self, spec: JobSpec) {
        self.submit_all(Submission { specs: vec![spec], max_parallel: None, after: Vec::new() });
    }

    pub fn submit_all(&mut self, mut submission: Submission) {
        let mut names = Vec::new();
        for spec in &mut submission.specs {
            self.user.names_used += 1;
            spec.name = format!("job-{}", self.user.names_used);
            names.push(spec.name.clone());
        }
        self.trace(format_args!("! {submission:?}"));
        let ids =
            self.send_request(|scheduler, disk| scheduler.submit(vec![submission], disk.states()));
        for (id, name) in ids.into_iter().flatten().zip(names) {
            self.increment(Counter::Jobs);
            self.check_receipt(id);
            self.user.receipts.insert(id, Receipt { name, ..Receipt::default() });
        }
    }

    pub fn signal(&mut self, id: JobId, signal: Signal) {
        self.trace(format_args!("! {signal} to job {id}"));
        self.user.receipts.get_mut(&id).unwrap().was_cancelled |= signal.cancels();
        let reply = self.send_request(|scheduler, _| scheduler.signal(id, signal, "killed"));
        if reply.is_some() && signal.cancels() {
            self.increment(Counter::Cancellations);
            let attempts = self.disk.jobs[&id].attempts.len();
            self.user.receipts.get_mut(&id).unwrap().cancelled = Some(attempts);
        }
    }

    pub fn resume(&mut self, id: JobId) {
        self.trace(format_args!("! resume job {id}"));
        self.user.receipts.get_mut(&id).unwrap().cancelled = None;
        self.send_request(|scheduler, disk| {
            scheduler.resume(disk.jobs[&id].clone(), None, disk.states())
        });
    }

    fn release_all_rentals(&mut self) {
        self.trace(format_args!("! give every rental back"));
        self.send_request(|scheduler, _| scheduler.release_rentals("is released", |_| true));
    }

    pub fn raise_total(&mut self) {
        if let Some(total) = &mut self.user.budget.total {
            *total += 3.0;
        }
        let budget = self.user.budget;
        self.trace(format_args!("! {budget:?}"));
        self.send_request(|scheduler, _| {
            scheduler.set_budget(budget);
            scheduler.open_cloud(CLOUD, RULES);
        });
    }

    /// Lifts the caps on machines, if a running job waits for one more than they allow.
    pub fn lift_machine_caps(&mut self) {
        let scheduler = &self.host.scheduler;
        let is_short = |job: &Job| job.is_in_progress() && scheduler.why_waiting(job.id).is_some();
        if scheduler.jobs().any(is_short) {
            self.user.budget = Budget { total: self.user.budget.total, ..Budget::default() };
            let budget = self.user.budget;
            self.trace(format_args!("! {budget:?}"));
            self.send_request(|scheduler, _| scheduler.set_budget(budget));
        }
    }

    /// Sends a request to the host. Returns the answer, unless the host crashes before replying.
    fn send_request<T>(&mut self, request: impl FnOnce(&mut Scheduler, &Disk) -> T) -> Option<T> {
        self.host.scheduler.tick(self.now);
        if !self.step() {
            return None;
        }
        self.retry_links();
        let answer = request(&mut self.host.scheduler, &self.disk);
        self.step().then_some(answer)
    }

    fn draw_spec(&mut self) -> JobSpec {
        let is_delegated = self.external.is_used && self.rng.u8(..3) > 0;
        let spec = if is_delegated { self.draw_delegated_spec() } else { self.draw_placed_spec() };
        let mut limit = || (self.rng.u8(..6) == 0).then(|| self.draw_duration(300));
        JobSpec { max_wait: limit(), max_run: limit(), retries: self.rng.u32(..3), ..spec }
    }

    fn draw_delegated_spec(&mut self) -> JobSpec {
        let shares_files = self.rng.bool();
        let mut spec = if shares_files { with_outputs(gang(2)) } else { gang(2) };
        spec.delegate("slurm".into(), shares_files);
        spec
    }

    fn draw_placed_spec(&mut self) -> JobSpec {
        let slots = self.rng.u32(1..4);
        let gpus = self.rng.u32(..2);
        let mut spec = match self.rng.u8(..7) {
            0 => gang(1),
            1..3 => JobSpec { needs_peers: self.rng.u8(..3) == 0, ..gang(slots) },
            3..5 => self.draw_local_sgd(slots),
            _ => self.draw_roles(slots),
        };
        spec = with_gpus(gpus, if self.rng.bool() { with_outputs(spec) } else { spec });
        let needs = &mut spec.roles[0].needs;
        needs.gpu_share = self.pick(&[500, 1000]);
        needs.memory_mib = self.pick(&[0, 0, 400]);
        if self.provider.is_open() && self.rng.u8(..4) > 0 {
            let spot = self.rng.u8(..4) > 0;
            spec.rents_all = spec.needs_peers || self.rng.u8(..3) > 0;
            for role in &mut spec.roles {
                role.requirements.clouds = vec![CLOUD.into()];
                role.requirements.spot = spot;
            }
        }
        spec.snapshot = self.rng.u64(..).to_string();
        spec.upload_bytes = self.pick(&[0, 1 << 20, 1 << 30]);
        spec.installs_packages = self.rng.u8(..4) == 0;
        let every = Duration::from_secs(10);
        spec.checkpoint = self.rng.bool().then(|| Checkpoint { path: "ckpt".into(), every });
        spec
    }

    fn draw_local_sgd(&mut self, slots: u32) -> JobSpec {
        let spec = local_sgd(slots, self.rng.u32(1..5));
        let quorum = self.pick(&[None, Some(1)]);
        let overlap = self.rng.bool();
        JobSpec { local_sgd: spec.local_sgd.map(|sgd| LocalSgd { quorum, overlap, ..sgd }), ..spec }
    }

    fn draw_roles(&mut self, slots: u32) -> JobSpec {
        let mut role = |slots, leads| {
            let on_loss = self.pick(&[OnLoss::Restart, OnLoss::Replace, OnLoss::Continue]);
            let optional_slots = self.rng.u32(..slots);
            let leads = leads && self.rng.bool();
            Role { slots, optional_slots, on_loss, leads, ..gang(1).roles.remove(0) }
        };
        let mut roles = vec![role(slots, true), role(1, false)];
        roles[1].follows_checkpoint = self.rng.u8(..4) == 0;
        JobSpec { roles, ..JobSpec::default() }
    }
}

impl Disk {
    fn states(&self) -> impl Fn(JobId) -> Option<State> {
        |id| self.jobs.get(&id).map(Job::state)
    }
}
