//! The simulation's virtual clock, random number generator and event queue.

use std::{collections::BTreeMap, fmt, time::Duration};

use fastrand::Rng;
use schedhost_core::{Budget, CloudRequest, Purchase, Rental, Timestamp};

use super::{
    disk::Disk,
    external_scheduler::ExternalScheduler,
    host::{Host, HostEvent},
    invariants::{Invariant, Observer, assert_invariant},
    machines::{Machine, Process},
    provider::Provider,
    user::User,
};

/// Faults are injected for this long.
const FAULT_PERIOD: Duration = Duration::from_mins(15);
/// `run_until` fails if its condition has not come true after this long.
const RUN_TIMEOUT: Duration = Duration::from_hours(6);
/// No history takes nearly this many steps, so a host that needs more is in an endless loop.
const MAX_STEPS: u64 = 50_000;
/// One seed in this many keeps its records in sled.
const SLED_SEED_INTERVAL: u64 = 50;
/// One seed in this many has an external scheduler.
const EXTERNAL_SEED_INTERVAL: u64 = 4;

#[derive(Default)]
pub struct World {
    pub now: Timestamp,
    pub rng: Rng,
    pub fault_rates: FaultRates,
    /// Whether programs run until a test ends them.
    pub programs_keep_running: bool,
    pub host: Host,
    pub disk: Disk,
    /// The owned and rented machines, by address.
    pub machines: BTreeMap<String, Machine>,
    /// Every process that has ever started.
    pub processes: Vec<Process>,
    pub provider: Provider,
    pub external: ExternalScheduler,
    pub user: User,
    pub observer: Observer,
    pub counters: Counters,
    event_queue: BTreeMap<(Timestamp, u64), Event>,
    /// The number of the last event, which keeps events of the same time in order.
    last_event_number: u64,
    is_traced: bool,
}

/// The probability of each kind of fault, at each point where the fault can occur.
#[derive(Clone, Copy, Debug, Default)]
pub struct FaultRates {
    pub crash: f64,
    pub delay: f64,
    pub cloud: f64,
    pub plugin: f64,
    pub program: f64,
}

pub enum Event {
    /// An event inside the host, which is dropped if the host crashes.
    Host(HostEvent),
    Boot,
    InjectFault,
    Command,
    Heal(String),
    PowerOff(String),
    /// A call reaches the provider. The number is the generation of the host that made the call.
    Call(Box<CloudRequest>, u64),
    /// The provider belatedly fills an order whose reply was lost.
    LateOrder(Box<Purchase>, Timestamp),
    ProviderTick,
}

impl World {
    /// Creates a world in which nothing goes wrong unless a test causes it.
    pub fn without_faults(budget: Budget) -> Self {
        let mut world = Self { rng: Rng::with_seed(0), ..Self::default() };
        world.user.budget = budget;
        world.open_market(false);
        world.boot();
        world
    }

    /// Runs the faults that `seed` produces, lets the host finish, and checks the outcome.
    pub fn simulate(seed: u64, is_traced: bool) -> Self {
        let mut world = Self { rng: Rng::with_seed(seed), is_traced, ..Self::default() };
        if seed.is_multiple_of(SLED_SEED_INTERVAL) {
            world.disk = Disk::with_sled();
            world.increment(Counter::SledSeeds);
        }
        // Some kinds of fault are left out, because the other kinds then reach deeper states.
        let mut draw_rate =
            |max: f64| if world.rng.u8(..3) == 0 { 0.0 } else { world.rng.f64() * max };
        world.fault_rates = FaultRates {
            crash: draw_rate(0.03),
            delay: draw_rate(0.2),
            cloud: draw_rate(0.4),
            plugin: draw_rate(0.1),
            program: draw_rate(0.2),
        };
        world.build_fleet();
        if world.rng.u8(..4) < 3 {
            world.open_market(true);
            world.draw_budget();
        }
        if seed.is_multiple_of(EXTERNAL_SEED_INTERVAL) {
            world.open_external_scheduler();
        }
        world.trace(format_args!("{:?} {:?}", world.fault_rates, world.user.budget));
        world.boot();
        world.schedule(Duration::ZERO, Event::Command);
        world.schedule(Duration::ZERO, Event::InjectFault);
        world.advance_time(FAULT_PERIOD);
        world.finish();
        world.check_outcome();
        world
    }

    /// Stops all faults, and runs until the host has nothing left to do.
    pub fn finish(&mut self) {
        self.trace(format_args!("the faults stop"));
        self.fault_rates = FaultRates::default();
        self.event_queue.retain(|_, event| !matches!(event, Event::InjectFault | Event::Command));
        let is_over = |world: &Self| {
            let is_due = |event: &Event| matches!(event, Event::LateOrder(..) | Event::Call(..));
            world.host.is_up && !world.host.is_busy && !world.event_queue.values().any(is_due)
        };
        self.run_until(|world| world.host.is_up);
        let deadline = self.now + Duration::from_hours(1);
        self.run_and_pay_until(|world| is_over(world) || world.now > deadline);
        self.lift_machine_caps();
        self.run_and_pay_until(is_over);
        // The user's next command starts a new host, which finds whatever appeared after this host
        // had exited.
        self.crash(self.provider.outage_until.since(self.now));
        self.run_until(|world| world.host.is_up);
        self.advance_time(Duration::from_secs(10));
        self.run_until(is_over);
    }

    /// Raises the total whenever the host says that it cannot pay to download some results.
    fn run_and_pay_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let awaits_restart_money =
            |world: &Self| world.host.scheduler.rentals().any(Rental::awaits_restart_money);
        loop {
            self.run_until(|world| is_done(world) || awaits_restart_money(world));
            if is_done(self) {
                return;
            }
            self.raise_total();
            self.advance_time(Duration::from_mins(1));
        }
    }

    #[track_caller]
    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.now + RUN_TIMEOUT;
        while !is_done(self) {
            assert_invariant!(
                Invariant::AllEnds,
                self.advance(deadline),
                "{}",
                self.describe_unfinished()
            );
        }
    }

    pub fn advance_time(&mut self, span: Duration) {
        let end = self.now + span;
        while self.advance(end) {}
        self.now = end;
    }

    /// Handles the next event, unless it comes after `limit`. Returns whether it handled one.
    fn advance(&mut self, limit: Timestamp) -> bool {
        let planned = self.event_queue.first_key_value().map(|((at, _), _)| *at);
        let next = planned.into_iter().chain(self.host.next_wake()).min();
        let Some(next) = next.filter(|next| *next <= limit) else { return false };
        self.now = self.now.max(next);
        match self.event_queue.first_entry().filter(|due| due.key().0 == next) {
            Some(due) => {
                let event = due.remove();
                self.handle_event(event);
            }
            None => self.handle_host_event(HostEvent::Wake),
        }
        self.check_after_event();
        let steps = self.counters.get(Counter::Steps);
        assert_invariant!(
            Invariant::AllEnds,
            steps < MAX_STEPS,
            "it never rests: {}",
            self.describe_unfinished()
        );
        true
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Host(_) if self.now < self.host.asleep_until => {
                self.schedule(self.host.asleep_until.since(self.now), event);
            }
            Event::Host(event) => self.handle_host_event(event),
            Event::Boot => self.boot(),
            Event::InjectFault => self.inject_fault(),
            Event::Command => self.run_user_command(),
            Event::Heal(address) => self.heal(&address),
            Event::PowerOff(address) => self.set_power(&address, false),
            Event::Call(request, caller) => self.answer_call(*request, caller),
            Event::LateOrder(purchase, sent) => {
                self.create_vm(&purchase, sent);
            }
            Event::ProviderTick => self.tick_provider(),
        }
    }

    pub fn schedule(&mut self, delay: Duration, event: Event) {
        self.last_event_number += 1;
        self.event_queue.insert((self.now + delay, self.last_event_number), event);
    }

    pub fn drop_host_events(&mut self) {
        self.event_queue.retain(|_, event| !matches!(event, Event::Host(_) | Event::Boot));
    }

    pub fn draw_chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.f64() < probability
    }

    /// Draws a duration of up to `seconds`.
    pub fn draw_duration(&mut self, seconds: u64) -> Duration {
        Duration::from_millis(self.rng.u64(..=seconds * 1000))
    }

    /// Draws a message's delay, which is up to `usual` seconds but occasionally far longer.
    pub fn draw_latency(&mut self, usual: u64) -> Duration {
        let is_late = self.draw_chance(self.fault_rates.delay);
        self.counters.add(Counter::LateMessages, is_late.into());
        self.draw_duration(if is_late { 30 } else { usual })
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    pub fn increment(&mut self, counter: Counter) {
        self.counters.add(counter, 1);
    }

    pub fn trace(&self, what: fmt::Arguments) {
        if self.is_traced {
            println!("{:9.3} {what}", self.now.0 as f64 / 1000.0);
        }
    }
}

macro_rules! counters {
    ($($name:ident),+ $(,)?) => {
        /// The events that the histories must contain if they are to prove anything.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Counter { $($name),+ }

        impl Counter {
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

counters! {
    Steps, SledSeeds, Jobs, Successes, Cancellations, Retries, Replacements, Rounds, Rentals,
    CrashesBeforeRecording, CrashesWhileActing, CrashesWhileIdle, HostSleeps, Partitions, Reboots,
    LateMessages, LostReplies, StaleResults, Revocations, Strays, Expiries, SelfStops,
    StopsAtExpiry, DownloadsAfterExpiry, ParkedMachines, LateReturns,
    PluginFaults, RefusedAnswers,
    ExternalJobs, ExternalSuccesses, UnclearSubmissions, LateListings, ForgottenJobs,
    UnknownOutcomes, ExternalPreemptions, ExternalRequeues, StatusOutages, IgnoredCancellations,
    FailedCancellations,
}

#[derive(Debug, PartialEq)]
pub struct Counters([u64; Counter::ALL.len()]);

impl Default for Counters {
    fn default() -> Self {
        Self([0; Counter::ALL.len()])
    }
}

impl Counters {
    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize]
    }

    pub fn add(&mut self, counter: Counter, times: u64) {
        self.0[counter as usize] += times;
    }

    pub fn merge(&mut self, other: &Self) {
        for &counter in Counter::ALL {
            self.add(counter, other.get(counter));
        }
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Counter::ALL
            .iter()
            .try_for_each(|&counter| writeln!(f, "{:>12} {counter:?}", self.get(counter)))
    }
}
