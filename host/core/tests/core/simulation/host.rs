//! The runtime's loop, "record, then act", which may be cut off at any point.

use std::{collections::BTreeMap, time::Duration};

use schedhost_core::{Effects, Input, MemberId, Scheduler, Timestamp};

use super::{
    disk::Recovered,
    duties::Duty,
    links::Link,
    plugins::Seat,
    provider::{CLOUD, LABEL, RULES},
    world::{Event, Sight, World},
};
use crate::policy::{FirstFit, Spender};

/// All that is lost in a crash.
#[derive(Default)]
pub struct Host {
    pub is_up: bool,
    /// Counts the hosts so far.
    pub number: u64,
    pub asleep_until: Timestamp,
    /// Whether it would stay.
    pub is_busy: bool,
    pub scheduler: Scheduler,
    pub policy: Seat<FirstFit>,
    pub buyer: Seat<Spender>,
    /// By the machine's name.
    pub links: BTreeMap<String, Link>,
    pub duties: BTreeMap<MemberId, Duty>,
    inbox: Vec<Input>,
    alarm: Option<Timestamp>,
}

pub enum Chore {
    /// Takes the inbox, and a step.
    Wake,
    Tell(Box<Input>),
    Attend(MemberId),
    Probe(String),
    Renew(String),
}

impl Host {
    pub fn next_wake(&self) -> Option<Timestamp> {
        self.alarm.map(|alarm| alarm.max(self.asleep_until))
    }
}

impl World {
    pub fn boot(&mut self) {
        self.trace(format_args!("the host starts"));
        let Recovered { last_job, unsettled, rentals } = self.disk.recover();
        let mut scheduler = Scheduler::new(self.now, last_job);
        if self.provider.is_open() {
            scheduler.label_rentals(LABEL.into());
            scheduler.set_budget(self.user.budget);
            scheduler.open_cloud(CLOUD, RULES);
        }
        rentals.iter().for_each(|rental| scheduler.restore_rental(rental.clone()));
        self.host = Host { is_up: true, scheduler, number: self.host.number, ..Host::default() };
        self.enrol_fleet();
        rentals.iter().for_each(|rental| self.follow_rental(rental));
        unsettled.into_iter().for_each(|job| self.host.scheduler.restore(job));
        self.step();
    }

    /// `kill -9`, and another host after `absence`.
    pub fn crash(&mut self, absence: Duration) {
        self.trace(format_args!("the host is killed"));
        self.host = Host { number: self.host.number + 1, ..Host::default() };
        self.forget_chores();
        self.after(absence, Event::Boot);
    }

    /// Says whether the host died just now.
    pub fn dies(&mut self, odds: f64, when: Sight) -> bool {
        let dies = self.happens(odds);
        if dies {
            let is_long = self.rng.u8(..10) == 0;
            let absence = if is_long { 3 * 3600 } else { self.pick(&[1, 1, 10, 10, 100, 600]) };
            let absence = self.within(absence);
            self.saw(when);
            self.crash(absence);
        }
        dies
    }

    /// Inputs keep their order, and several may share a step.
    pub fn tell(&mut self, input: Input) {
        if self.host.inbox.is_empty() {
            let latency = self.latency(0);
            self.later(latency, Chore::Wake);
        }
        self.host.inbox.push(input);
    }

    pub fn later(&mut self, delay: Duration, chore: Chore) {
        if self.host.is_up {
            self.after(delay, Event::Host(chore));
        }
    }

    pub fn do_chore(&mut self, chore: Chore) {
        match chore {
            Chore::Wake => {
                self.host.scheduler.tick(self.now);
                for input in std::mem::take(&mut self.host.inbox) {
                    self.trace(format_args!("< {input:?}"));
                    self.overhear(&input);
                    self.host.scheduler.handle(input);
                }
                self.step();
            }
            Chore::Tell(input) => self.tell(*input),
            Chore::Attend(member) => self.attend(member),
            Chore::Probe(name) => self.probe(&name),
            Chore::Renew(name) => self.keep_renewing(name),
        }
    }

    /// Says whether the host lived to the end of it.
    pub fn step(&mut self) -> bool {
        self.saw(Sight::Steps);
        self.consult_policies();
        let mut effects = self.host.scheduler.take_effects();
        let has_records = !(effects.jobs.is_empty() && effects.rentals.is_empty());
        let odds = if has_records { self.odds.crash } else { 0.0 };
        if self.dies(odds, Sight::CrashesBeforeRecording) {
            return false;
        }
        self.check_effects(&effects);
        self.disk.commit(&mut effects);
        self.check_records();

        let Effects { events, rentals, requests, actions, .. } = effects;
        events
            .iter()
            .for_each(|(id, event)| self.trace(format_args!("= job {id} {:?}", event.what)));
        rentals.iter().for_each(|rental| self.follow_rental(rental));
        for request in requests {
            if self.dies(odds, Sight::CrashesWhileActing) {
                return false;
            }
            self.trace(format_args!("> {:?} {:?}", request.subject, request.call));
            let latency = self.latency(1);
            self.after(latency, Event::Call(request.into(), self.host.number));
        }
        for action in actions {
            if self.dies(odds, Sight::CrashesWhileActing) {
                return false;
            }
            self.trace(format_args!("> {action:?}"));
            self.act(action);
        }
        if self.dies(odds, Sight::CrashesWhileActing) {
            return false;
        }
        let soonest = self.now + Duration::from_millis(1);
        self.host.alarm = self.host.scheduler.next_wake().map(|due| due.max(soonest));
        self.host.is_busy = self.host.scheduler.has_work();
        true
    }
}
