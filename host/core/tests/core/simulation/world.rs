//! The clock, the dice, and the agenda of what is to happen.

use std::{collections::BTreeMap, fmt, time::Duration};

use fastrand::Rng;
use schedhost_core::{Budget, CloudRequest, Purchase, Rental, Timestamp};

use super::{
    disk::Disk,
    host::{Chore, Host},
    invariants::{Invariant, Witness, hold},
    machines::{Machine, Process},
    provider::Provider,
    user::User,
};

/// How long things go wrong, and how long the host then gets to finish.
const STORM: Duration = Duration::from_mins(15);
const CALM: Duration = Duration::from_hours(6);
/// Far more than any history takes. A host that needs more is going round in circles.
const MOST_STEPS: u64 = 50_000;
/// One seed in so many keeps its records in sled.
const SLED_SEEDS: u64 = 50;

#[derive(Default)]
pub struct World {
    pub now: Timestamp,
    pub rng: Rng,
    pub odds: Odds,
    /// Whether programs run until a test ends them.
    pub programs_run_on: bool,
    pub host: Host,
    pub disk: Disk,
    /// By address.
    pub machines: BTreeMap<String, Machine>,
    /// All that have ever started.
    pub processes: Vec<Process>,
    pub provider: Provider,
    pub user: User,
    pub witness: Witness,
    pub tally: Tally,
    agenda: BTreeMap<(Timestamp, u64), Event>,
    tickets: u64,
    is_traced: bool,
}

/// The chance that each sort of thing goes wrong, each time that it could.
#[derive(Clone, Copy, Debug, Default)]
pub struct Odds {
    pub crash: f64,
    pub delay: f64,
    pub cloud: f64,
    pub plugin: f64,
    pub program: f64,
}

pub enum Event {
    /// These die with the host.
    Host(Chore),
    Boot,
    Mishap,
    Command,
    Heal(String),
    PowerOff(String),
    /// A call reaches the provider, from the host of that number.
    Call(Box<CloudRequest>, u64),
    /// The provider gets round to an order whose reply was lost.
    LateOrder(Box<Purchase>, Timestamp),
    ProviderTick,
}

impl World {
    /// One in which nothing goes wrong unless a test sees to it.
    pub fn calm(budget: Budget) -> Self {
        let mut world = Self { rng: Rng::with_seed(0), ..Self::default() };
        world.user.budget = budget;
        world.open_market(false);
        world.boot();
        world
    }

    /// Lives through the storm that `seed` gives, and the calm after it.
    pub fn history(seed: u64, is_traced: bool) -> Self {
        let mut world = Self { rng: Rng::with_seed(seed), is_traced, ..Self::default() };
        if seed.is_multiple_of(SLED_SEEDS) {
            world.disk = Disk::with_sled();
            world.saw(Sight::SledSeeds);
        }
        // With some sorts of fault left out, the others get further.
        let mut odds =
            |most: f64| if world.rng.u8(..3) == 0 { 0.0 } else { world.rng.f64() * most };
        let (crash, delay, cloud) = (odds(0.03), odds(0.2), odds(0.4));
        world.odds = Odds { crash, delay, cloud, plugin: odds(0.1), program: odds(0.2) };
        world.build_fleet();
        if world.rng.u8(..4) < 3 {
            world.open_market(true);
            world.draw_budget();
        }
        world.trace(format_args!("{:?} {:?}", world.odds, world.user.budget));
        world.boot();
        world.after(Duration::ZERO, Event::Command);
        world.after(Duration::ZERO, Event::Mishap);
        world.pass(STORM);
        world.finish();
        world.check_outcome();
        world
    }

    /// Ends all faults, and goes on until the host has nothing left to do.
    pub fn finish(&mut self) {
        self.trace(format_args!("the faults stop"));
        self.odds = Odds::default();
        self.agenda.retain(|_, event| !matches!(event, Event::Mishap | Event::Command));
        let is_over = |world: &Self| {
            let is_due = |event: &Event| matches!(event, Event::LateOrder(..) | Event::Call(..));
            world.host.is_up && !world.host.is_busy && !world.agenda.values().any(is_due)
        };
        self.run_until(|world| world.host.is_up);
        let deadline = self.now + Duration::from_hours(1);
        self.run_and_pay_until(|world| is_over(world) || world.now > deadline);
        self.relent();
        self.run_and_pay_until(is_over);
        // The next command finds whatever turned up after this host had left.
        self.crash(self.provider.out_until.since(self.now));
        self.run_until(|world| world.host.is_up);
        self.pass(Duration::from_secs(10));
        self.run_until(is_over);
    }

    /// Raises the total whenever the host says that it cannot pay to download some results.
    fn run_and_pay_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let is_parked = |world: &Self| world.host.scheduler.rentals().any(Rental::is_parked);
        loop {
            self.run_until(|world| is_done(world) || is_parked(world));
            if is_done(self) {
                return;
            }
            self.top_up();
            self.pass(Duration::from_mins(1));
        }
    }

    #[track_caller]
    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.now + CALM;
        while !is_done(self) {
            hold!(Invariant::AllEnds, self.advance(deadline), "{}", self.unfinished());
        }
    }

    pub fn pass(&mut self, span: Duration) {
        let end = self.now + span;
        while self.advance(end) {}
        self.now = end;
    }

    /// Lets the next thing happen, unless that is after `limit`.
    fn advance(&mut self, limit: Timestamp) -> bool {
        let planned = self.agenda.first_key_value().map(|((at, _), _)| *at);
        let next = planned.into_iter().chain(self.host.next_wake()).min();
        let Some(next) = next.filter(|next| *next <= limit) else { return false };
        self.now = self.now.max(next);
        match self.agenda.first_entry().filter(|due| due.key().0 == next) {
            Some(due) => {
                let event = due.remove();
                self.happen(event);
            }
            None => self.do_chore(Chore::Wake),
        }
        self.check();
        let steps = self.tally.of(Sight::Steps);
        hold!(Invariant::AllEnds, steps < MOST_STEPS, "it never rests: {}", self.unfinished());
        true
    }

    fn happen(&mut self, event: Event) {
        match event {
            Event::Host(_) if self.now < self.host.asleep_until => {
                self.after(self.host.asleep_until.since(self.now), event);
            }
            Event::Host(chore) => self.do_chore(chore),
            Event::Boot => self.boot(),
            Event::Mishap => self.mishap(),
            Event::Command => self.command(),
            Event::Heal(address) => self.heal(&address),
            Event::PowerOff(address) => self.switch(&address, false),
            Event::Call(request, caller) => self.answer_call(*request, caller),
            Event::LateOrder(purchase, sent) => drop(self.sell(&purchase, sent)),
            Event::ProviderTick => self.tend_sales(),
        }
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.tickets += 1;
        self.agenda.insert((self.now + delay, self.tickets), event);
    }

    pub fn forget_chores(&mut self) {
        self.agenda.retain(|_, event| !matches!(event, Event::Host(_) | Event::Boot));
    }

    pub fn happens(&mut self, odds: f64) -> bool {
        odds > 0.0 && self.rng.f64() < odds
    }

    /// A span of up to so many seconds.
    pub fn within(&mut self, seconds: u64) -> Duration {
        Duration::from_millis(self.rng.u64(..=seconds * 1000))
    }

    /// How long a message takes: up to `usual` seconds, and now and then far longer.
    pub fn latency(&mut self, usual: u64) -> Duration {
        let is_late = self.happens(self.odds.delay);
        self.tally.count(Sight::LateMessages, is_late.into());
        self.within(if is_late { 30 } else { usual })
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    pub fn saw(&mut self, sight: Sight) {
        self.tally.count(sight, 1);
    }

    pub fn trace(&self, what: fmt::Arguments) {
        if self.is_traced {
            println!("{:9.3} {what}", self.now.0 as f64 / 1000.0);
        }
    }
}

macro_rules! sights {
    ($($name:ident),+ $(,)?) => {
        /// What the histories must come across, if they are to prove anything.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Sight { $($name),+ }

        impl Sight {
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }
    };
}

sights! {
    Steps, SledSeeds, Jobs, Successes, Cancellations, Retries, Replacements, Rounds, Rentals,
    CrashesBeforeRecording, CrashesWhileActing, CrashesAtRest, Naps, Partitions, Reboots,
    LateMessages, LostReplies, StaleResults, Revocations, Strays, Expiries, SelfStops,
    StopsAtExpiry, DownloadsAfterExpiry, ParkedMachines, LateReturns,
    PluginFaults, OverruledAnswers,
}

#[derive(Debug, Default, PartialEq)]
pub struct Tally([u64; Sight::ALL.len()]);

impl Tally {
    pub fn of(&self, sight: Sight) -> u64 {
        self.0[sight as usize]
    }

    pub fn count(&mut self, sight: Sight, times: u64) {
        self.0[sight as usize] += times;
    }

    pub fn add(&mut self, other: &Self) {
        Sight::ALL.iter().for_each(|&sight| self.count(sight, other.of(sight)));
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Sight::ALL.iter().try_for_each(|&sight| writeln!(f, "{:>12} {sight:?}", self.of(sight)))
    }
}
