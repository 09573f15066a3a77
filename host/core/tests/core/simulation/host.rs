//! A model of the runtime's "record, then act" loop, which may crash at any point.

use std::{collections::BTreeMap, time::Duration};

use schedhost_core::{Effects, Input, MemberId, Scheduler, Timestamp};

use super::{
    disk::Recovered,
    links::Link,
    member_runners::MemberRunner,
    plugins::PolicySupervisor,
    provider::{CLOUD, LABEL, RULES},
    world::{Counter, Event, World},
};
use crate::policy::{CheapestOffer, FirstFit};

/// The state that is lost in a crash.
#[derive(Default)]
pub struct Host {
    pub is_up: bool,
    /// The number of hosts that crashed before this one.
    pub generation: u64,
    pub asleep_until: Timestamp,
    /// Whether the scheduler has work left, so that a real host would not exit.
    pub is_busy: bool,
    pub scheduler: Scheduler,
    pub placement_policy: PolicySupervisor<FirstFit>,
    pub acquisition_policy: PolicySupervisor<CheapestOffer>,
    /// The connections, by machine name.
    pub links: BTreeMap<String, Link>,
    pub runners: BTreeMap<MemberId, MemberRunner>,
    inbox: Vec<Input>,
    wake_at: Option<Timestamp>,
}

pub enum HostEvent {
    /// The host handles the inputs in its inbox and then takes a step.
    Wake,
    SendInput(Box<Input>),
    RunTask(MemberId),
    Probe(String),
    Renew(String),
}

impl Host {
    pub fn next_wake(&self) -> Option<Timestamp> {
        self.wake_at.map(|wake_at| wake_at.max(self.asleep_until))
    }
}

impl World {
    pub fn boot(&mut self) {
        self.trace(format_args!("the host starts"));
        let Recovered { last_job, unfinalized, rentals } = self.disk.recover();
        let mut scheduler = Scheduler::new(self.now, last_job);
        if self.provider.is_open() {
            scheduler.label_rentals(LABEL.into());
            scheduler.set_budget(self.user.budget);
            scheduler.open_cloud(CLOUD, RULES);
        }
        for rental in &rentals {
            scheduler.restore_rental(rental.clone());
        }
        let generation = self.host.generation;
        self.host = Host { is_up: true, scheduler, generation, ..Host::default() };
        self.register_fleet();
        for rental in &rentals {
            self.follow_rental(rental);
        }
        for job in unfinalized {
            self.host.scheduler.restore(job);
        }
        self.step();
    }

    /// Kills the host as `kill -9` would, and starts another host after `absence`.
    pub fn crash(&mut self, absence: Duration) {
        self.trace(format_args!("the host is killed"));
        self.host = Host { generation: self.host.generation + 1, ..Host::default() };
        self.drop_host_events();
        self.schedule(absence, Event::Boot);
    }

    /// Crashes the host with the given probability, and returns whether the host crashed.
    pub fn maybe_crash(&mut self, probability: f64, when: Counter) -> bool {
        let crashes = self.draw_chance(probability);
        if crashes {
            let is_long = self.rng.u8(..10) == 0;
            let absence = if is_long { 3 * 3600 } else { self.pick(&[1, 1, 10, 10, 100, 600]) };
            let absence = self.draw_duration(absence);
            self.increment(when);
            self.crash(absence);
        }
        crashes
    }

    /// Queues an input for the scheduler. Inputs keep their order, and several may share a step.
    pub fn send_input(&mut self, input: Input) {
        if self.host.inbox.is_empty() {
            let latency = self.draw_latency(0);
            self.schedule_on_host(latency, HostEvent::Wake);
        }
        self.host.inbox.push(input);
    }

    pub fn schedule_on_host(&mut self, delay: Duration, event: HostEvent) {
        if self.host.is_up {
            self.schedule(delay, Event::Host(event));
        }
    }

    pub fn handle_host_event(&mut self, event: HostEvent) {
        match event {
            HostEvent::Wake => {
                self.host.scheduler.tick(self.now);
                for input in std::mem::take(&mut self.host.inbox) {
                    self.trace(format_args!("< {input:?}"));
                    self.observe_input(&input);
                    self.host.scheduler.handle(input);
                }
                self.step();
            }
            HostEvent::SendInput(input) => self.send_input(*input),
            HostEvent::RunTask(member) => self.run_task(member),
            HostEvent::Probe(name) => self.probe(&name),
            HostEvent::Renew(name) => self.keep_renewing(name),
        }
    }

    /// Consults the policies, stores the records and carries out the actions. Returns false if the
    /// host crashed during the step.
    pub fn step(&mut self) -> bool {
        self.increment(Counter::Steps);
        self.consult_policies();
        let mut effects = self.host.scheduler.take_effects();
        let has_records = !(effects.jobs.is_empty() && effects.rentals.is_empty());
        let crash_rate = if has_records { self.fault_rates.crash } else { 0.0 };
        if self.maybe_crash(crash_rate, Counter::CrashesBeforeRecording) {
            return false;
        }
        self.check_effects(&effects);
        self.disk.commit(&mut effects);
        self.check_records();

        let Effects { events, rentals, requests, actions, .. } = effects;
        for (id, event) in &events {
            if let Some((level, text)) = event.what.note() {
                self.trace(format_args!("= job {id} Note({level:?}, {text:?})"));
            }
        }
        for rental in &rentals {
            self.follow_rental(rental);
        }
        for request in requests {
            if self.maybe_crash(crash_rate, Counter::CrashesWhileActing) {
                return false;
            }
            self.trace(format_args!("> {:?} {:?}", request.subject, request.call));
            let latency = self.draw_latency(1);
            self.schedule(latency, Event::Call(request.into(), self.host.generation));
        }
        for action in actions {
            if self.maybe_crash(crash_rate, Counter::CrashesWhileActing) {
                return false;
            }
            self.trace(format_args!("> {action:?}"));
            self.carry_out(action);
        }
        if self.maybe_crash(crash_rate, Counter::CrashesWhileActing) {
            return false;
        }
        let soonest = self.now + Duration::from_millis(1);
        self.host.wake_at = self.host.scheduler.next_wake().map(|due| due.max(soonest));
        self.host.is_busy = self.host.scheduler.has_work();
        true
    }
}
