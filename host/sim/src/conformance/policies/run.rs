//! Runs one scenario until it ends or the policy breaks a rule.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use itertools::Itertools;
use schedhost_core::{
    AcquisitionDecision, AcquisitionError, CloudRules, Decision, Ending, Input, JobId,
    LABEL_PREFIX, Link, MachineRules, Outcome, PlacementError, Signal, Timestamp,
};
use schedhost_sandbox::{AcquisitionPlugin, PlacementPlugin, Plugin, PluginKind};
use serde_json::Map;

use super::{
    case::format_seconds,
    rules::{
        ALLOWED_MACHINES, BUDGET, CAPACITY, KNOWN_IDS, PROGRESS, RELEASES, SETTLES, VACANT_SLOTS,
        WHOLE_GANGS,
    },
    scenario::{CLOUD, Job, Machine, Scenario},
};
use crate::{
    Delays, Error, World,
    conformance::{Rule, Subject, report::Violation},
    provider::Provider,
};

/// The clock starts far from zero, like a real one, to catch a policy that mistakes a time for a
/// duration.
const START: Timestamp = Timestamp(1_800_000_000_000);
const DAY: Duration = Duration::from_hours(24);
/// How long a policy is watched when nothing can be paid for.
const UNAFFORDABLE_TIMEOUT: Duration = Duration::from_mins(15);
const BOOT_DELAY: Duration = Duration::from_secs(45);
/// While a preempted job stops, it is queued and has no vacant slot.
const STOP_DELAY: Duration = Duration::from_secs(5);
const LOST_AFTER: Duration = Duration::from_mins(2);
/// How often an acquisition policy may be called at one instant.
const MAX_CALLS: usize = 1000;

#[derive(Default)]
pub struct RunResult {
    pub violation: Option<Violation>,
    /// Every decision of the plugin under test, each with its time.
    pub answers: Vec<String>,
    pub steps: usize,
}

pub fn run(subject: &Subject, placement: &Plugin, scenario: &Scenario) -> RunResult {
    let (policy, acquisition) = match start(subject, placement) {
        Ok(started) => started,
        Err(error) => {
            return RunResult { violation: Some((&error.problem).into()), ..RunResult::default() };
        }
    };
    let mut world = World::new(START, policy, Delays { stop: STOP_DELAY, ..Delays::default() });
    world.decisions = acquisition.is_none().then(Vec::new);
    let provider = Provider::new(BOOT_DELAY);
    let run = RunResult::default();
    let mut simulation =
        Simulation { subject, placement, scenario, world, acquisition, provider, run };
    let violation = simulation.run_scenario().err().map(|Violation { rule, what, timed_out }| {
        // A stall is found whenever the suite stops waiting, so its time would mean nothing.
        let omits_time = [PROGRESS, RELEASES].contains(&rule);
        let what = if omits_time {
            what
        } else {
            format!("at {}, {what}", format_seconds(simulation.elapsed_seconds()))
        };
        Violation { rule, what, timed_out }
    });
    RunResult { violation, ..simulation.run }
}

/// Starts fresh instances of the placement policy and, if one is tested, the acquisition policy.
pub fn start(
    Subject { plugin, settings, .. }: &Subject,
    placement: &Plugin,
) -> Result<(PlacementPlugin, Option<AcquisitionPlugin>), schedhost_sandbox::Error> {
    Ok(match plugin.kind() {
        PluginKind::Acquisition => (
            PlacementPlugin::start(placement, &Map::new())?,
            Some(AcquisitionPlugin::start(plugin, settings)?),
        ),
        _ => (PlacementPlugin::start(plugin, settings)?, None),
    })
}

enum Event<'a> {
    Submit(&'a Job),
    Cancel(JobId),
    Input(Box<Input>),
    Revoke,
    Restart,
}

fn timeline(Scenario { machines, jobs, market, restarts }: &Scenario) -> Vec<(u64, Event<'_>)> {
    let mut events = Vec::new();
    for machine @ Machine { name, outage, foreign_gpu_use, .. } in machines {
        let mut during = |span: &Option<Range<u64>>, first, last| {
            if let Some(Range { start, end }) = *span {
                events.extend([
                    (start, Event::Input(Box::new(first))),
                    (end, Event::Input(Box::new(last))),
                ]);
            }
        };
        let down = Input::MachineDown(name.clone(), "it is unreachable".into());
        during(outage, down, Input::MachineUp(name.clone(), machine.capacity()));
        let in_use = |users| Input::DevicesInUse(name.clone(), users);
        during(foreign_gpu_use, in_use([(0, "somebody".into())].into()), in_use(BTreeMap::new()));
    }
    for (job, id) in jobs.iter().zip(1..) {
        events.push((job.at, Event::Submit(job)));
        if let Some(delay) = job.cancelled_after {
            events.push((job.at + delay, Event::Cancel(JobId(id))));
        }
    }
    let spot_outage = market.iter().flat_map(|market| &market.spot_outage);
    events.extend(spot_outage.map(|span| (span.start, Event::Revoke)));
    events.extend(restarts.iter().map(|&at| (at, Event::Restart)));
    events.sort_by_key(|(at, _)| *at);
    events
}

struct Simulation<'a> {
    subject: &'a Subject,
    placement: &'a Plugin,
    scenario: &'a Scenario,
    world: World,
    acquisition: Option<AcquisitionPlugin>,
    provider: Provider,
    run: RunResult,
}

impl Simulation<'_> {
    fn run_scenario(&mut self) -> Result<(), Violation> {
        self.set_up();
        for (elapsed_seconds, simultaneous) in
            &timeline(self.scenario).into_iter().chunk_by(|(at, _)| *at)
        {
            let time = START + Duration::from_secs(elapsed_seconds);
            self.run_until(time, |_| false)?;
            self.world.advance(time).map_err(|error| self.violation(error))?;
            simultaneous.into_iter().try_for_each(|(_, event)| self.apply(event))?;
            self.settle()?;
        }

        let timeout = if self.scenario.can_pay() { DAY } else { UNAFFORDABLE_TIMEOUT };
        self.run_until(self.world.now() + timeout, |simulation| simulation.world.is_done())?;
        if let Some(id) = self.unfinished().filter(|_| self.scenario.can_pay()) {
            let why = self.world.scheduler.why_waiting(id).unwrap_or("has not ended".into());
            return Err(PROGRESS.broken(format!("a day later, job {id} still {why}")));
        }
        self.run_until(self.world.now() + DAY, |simulation| {
            simulation.provider.running().next().is_none()
        })?;
        self.provider.running().next().map_or(Ok(()), |sale| {
            let (name, offer) = (&sale.machine, &sale.offer);
            Err(RELEASES.broken(format!("a day after the last job, it still has {name} ({offer})")))
        })
    }

    fn set_up(&mut self) {
        let scheduler = &mut self.world.scheduler;
        for machine @ Machine { name, reserved, .. } in &self.scenario.machines {
            scheduler.register_machine(
                name,
                MachineRules { lost_after: LOST_AFTER, reserved: *reserved },
            );
            scheduler.handle(Input::MachineUp(name.clone(), machine.capacity()));
        }
        if let Some(market) = &self.scenario.market {
            // These limits are long, or the host would release the rentals that the policy forgets.
            let unattended = 10 * DAY;
            let expiry = 10 * DAY;
            scheduler.label_rentals(LABEL_PREFIX.into());
            scheduler.open_cloud(CLOUD, CloudRules { unattended, expiry, ..CloudRules::default() });
            scheduler.set_budget(market.budget);
        }
    }

    fn run_until(
        &mut self,
        until: Timestamp,
        is_over: impl Fn(&Self) -> bool,
    ) -> Result<(), Violation> {
        while let Some(next) = self.world.next_event().filter(|&at| at < until && !is_over(self)) {
            self.world
                .advance(next.max(self.world.now()))
                .map_err(|error| self.violation(error))?;
            self.settle()?;
        }
        Ok(())
    }

    fn apply(&mut self, event: Event) -> Result<(), Violation> {
        match event {
            Event::Submit(job) => {
                let spec = job.spec(self.subject, self.acquisition.is_some());
                self.world.submit(spec, Duration::from_secs(job.work));
            }
            Event::Cancel(id) => self.world.scheduler.signal(id, Signal::Term, "it was cancelled"),
            Event::Input(input) => self.world.scheduler.handle(*input),
            Event::Revoke => {
                let revoked = self.provider.revoke(self.world.now());
                self.world.lose(revoked);
            }
            Event::Restart => return self.restart(),
        }
        Ok(())
    }

    /// Restarts the policies as a restart of the host does: they learn of the jobs before the
    /// machines have reconnected.
    fn restart(&mut self) -> Result<(), Violation> {
        let started = start(self.subject, self.placement);
        let (policy, acquisition) = started.map_err(|error| Violation::from(&error.problem))?;
        self.world.replace_policy(policy);
        self.acquisition = acquisition;
        if self.acquisition.is_some() {
            self.world.scheduler.resync_acquisition();
        }
        let scenario = self.scenario;
        let reachable = scenario.machines.iter().filter(|it| self.is_up(&it.name)).collect_vec();
        for machine in &reachable {
            self.world.scheduler.handle(Input::MachineChanged(machine.name.clone()));
        }
        self.settle()?;
        for machine in reachable {
            self.world.scheduler.handle(Input::MachineUp(machine.name.clone(), machine.capacity()));
        }
        Ok(())
    }

    /// Runs the policies and the provider until none of them has work left at this instant.
    fn settle(&mut self) -> Result<(), Violation> {
        for _ in 0..MAX_CALLS {
            self.run.steps += 1;
            self.consult_placement()?;
            let requests = self.world.take_requests();
            if requests.is_empty() {
                let had_changes = self.consult_acquisition()?;
                if !had_changes {
                    return Ok(());
                }
            }
            for request in requests {
                let available = self
                    .scenario
                    .market
                    .as_ref()
                    .map(|it| it.available_offers(self.elapsed_seconds()));
                self.provider.answer(request, &available.unwrap_or_default(), &mut self.world);
            }
        }
        Err(SETTLES.broken(format!("it went on for {MAX_CALLS} calls without letting time pass")))
    }

    fn consult_placement(&mut self) -> Result<(), Violation> {
        let outcome = self.world.settle();
        for decision in self.world.decisions.as_mut().map(std::mem::take).unwrap_or_default() {
            self.record_answer(&decision);
            // The scheduler ignores an explanation for an unknown job, so the suite checks for one.
            if let Decision::Explain(id, _) = decision
                && !self.world.records().contains_key(&id)
            {
                return Err(KNOWN_IDS.broken(format!("it explained job {id}, which never existed")));
            }
        }
        outcome.map_err(|error| self.violation(error))
    }

    /// Consults the acquisition policy, and returns whether there were any changes to send to it.
    fn consult_acquisition(&mut self) -> Result<bool, Violation> {
        let Some(acquisition) = &mut self.acquisition else { return Ok(false) };
        let Some((budget, changes)) = self.world.scheduler.take_acquisition_changes() else {
            return Ok(false);
        };
        let decisions = acquisition.decide(self.world.now(), budget, &changes);
        let decisions = decisions.map_err(|error| Violation::from(&error.problem))?;
        for decision in &decisions {
            self.record_answer(decision);
        }
        let abandoned = decisions.iter().find_map(|decision| match decision {
            AcquisitionDecision::GiveUp(id, _) if self.scenario.can_pay() => Some(*id),
            _ => None,
        });
        self.world.scheduler.acquire(decisions).map_err(|error| {
            let rule = match error {
                AcquisitionError::UnknownId(_) => KNOWN_IDS,
                AcquisitionError::WrongSlots { .. } => VACANT_SLOTS,
                AcquisitionError::Unsuitable { .. } => CAPACITY,
                AcquisitionError::OverBudget(_) => BUDGET,
            };
            rule.broken(error.to_string())
        })?;
        match abandoned.and_then(|id| Some((id, self.world.scheduler.job(id)?.ending.as_ref()?))) {
            Some((id, Ending { outcome: Outcome::Failed, reason: Some(why), .. })) => {
                Err(PROGRESS.broken(format!("it gave up job {id}, which could have run: {why}")))
            }
            _ => Ok(true),
        }
    }

    fn violation(&self, error: Error) -> Violation {
        let rule = match &error {
            Error::Plugin(error) => return (&error.problem).into(),
            Error::Refused(refusal) => {
                return self.rule_broken_by(refusal).broken(refusal.to_string());
            }
            // This early, the wake-ups are at fault, as the jobs may just be waiting for a boot.
            Error::NoProgress(_) if self.elapsed_seconds() < 3600 => SETTLES,
            Error::Stalled { .. } | Error::NoProgress(_) => PROGRESS,
            Error::TooManyCalls(_) | Error::WakeUpLoop(_) => SETTLES,
        };
        rule.broken(format!("it {error}"))
    }

    fn rule_broken_by(&self, refusal: &PlacementError) -> Rule {
        let scheduler = &self.world.scheduler;
        let may_use = |job, name: &str| {
            let spec = scheduler.job(job).map(|job| &job.spec);
            spec.is_some_and(|spec| scheduler.candidates(spec).any(|it| it.name == name))
        };
        match refusal {
            PlacementError::NotWaiting(_) | PlacementError::NotRunning(_) => KNOWN_IDS,
            PlacementError::WrongSlots { .. } => WHOLE_GANGS,
            PlacementError::DoesNotFit { machine, .. } if !self.is_up(machine) => KNOWN_IDS,
            PlacementError::DoesNotFit { job, machine, .. } if !may_use(*job, machine) => {
                ALLOWED_MACHINES
            }
            PlacementError::DoesNotFit { .. } => CAPACITY,
        }
    }

    /// Returns a job that has not finished and that the scenario does not cancel.
    fn unfinished(&self) -> Option<JobId> {
        let mut jobs = self.world.records().iter().zip(&self.scenario.jobs);
        let left =
            jobs.find(|((_, it), job)| it.finished.is_none() && job.cancelled_after.is_none());
        left.map(|((id, _), _)| *id)
    }

    fn is_up(&self, name: &str) -> bool {
        self.world.scheduler.machines().any(|it| it.name == name && it.link == Link::Up)
    }

    fn record_answer(&mut self, answer: &impl std::fmt::Debug) {
        self.run.answers.push(format!("{answer:?} at {}", format_seconds(self.elapsed_seconds())));
    }

    fn elapsed_seconds(&self) -> u64 {
        self.world.now().since(START).as_secs()
    }
}
