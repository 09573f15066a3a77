//! One scenario, from its start until all is over or a rule is broken.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use itertools::Itertools;
use schedhost_core::{
    AcquisitionDecision, AcquisitionError, CloudRules, Decision, Ending, Input, JobId,
    LABEL_PREFIX, Link, MachineRules, PlacementError, Signal, State, Timestamp,
};
use schedhost_sandbox::{AcquisitionPlugin, Kind, PlacementPlugin, Plugin};
use serde_json::Map;

use super::{
    ALLOWED_MACHINES, BUDGET, CAPACITY, KNOWN_IDS, PROGRESS, RELEASES, SETTLES, VACANT_SLOTS,
    WHOLE_GANGS,
    case::time,
    scenario::{CLOUD, Job, Machine, Scenario},
};
use crate::{
    Delays, Error, World,
    conformance::{Subject, report::Breach},
    provider::Provider,
};

/// Far from zero, as a real clock is, for a policy that takes a time for a duration.
const START: Timestamp = Timestamp(1_800_000_000_000);
const DAY: Duration = Duration::from_hours(24);
/// How long a policy is watched when nothing can be paid for.
const WHILE: Duration = Duration::from_mins(15);
const BOOT: Duration = Duration::from_secs(45);
/// While a preempted job stops, it is queued and has no vacant slot.
const STOP: Duration = Duration::from_secs(5);
const LOST_AFTER: Duration = Duration::from_mins(2);
/// How often an acquisition policy may be called at one instant.
const MOST_CALLS: usize = 1000;

#[derive(Default)]
pub struct Run {
    pub breach: Option<Breach>,
    /// All that the subject said, each with its time.
    pub answers: Vec<String>,
    pub steps: usize,
}

pub fn run(subject: &Subject, placement: &Plugin, scenario: &Scenario) -> Run {
    let (policy, buyer) = match start(subject, placement) {
        Ok(started) => started,
        Err(error) => return Run { breach: Some((&error.problem).into()), ..Run::default() },
    };
    let mut world = World::new(START, policy, Delays { stop: STOP, ..Delays::default() });
    world.decisions = buyer.is_none().then(Vec::new);
    let (provider, run) = (Provider::new(BOOT), Run::default());
    let mut play = Play { subject, placement, scenario, world, buyer, provider, run };
    let breach = play.out().err().map(|Breach { rule, what, is_slow }| {
        // A stall is found at whatever time the suite stops waiting.
        let is_timeless = [PROGRESS, RELEASES].contains(&rule);
        let what = if is_timeless { what } else { format!("at {}, {what}", time(play.second())) };
        Breach { rule, what, is_slow }
    });
    Run { breach, ..play.run }
}

/// Fresh instances.
pub fn start(
    Subject { plugin, settings, .. }: &Subject,
    placement: &Plugin,
) -> Result<(PlacementPlugin, Option<AcquisitionPlugin>), schedhost_sandbox::Error> {
    Ok(match plugin.kind() {
        Kind::Acquisition => (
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
    for machine @ Machine { name, outage, intrusion, .. } in machines {
        let mut during = |span: &Option<Range<u64>>, first, last| {
            if let Some(Range { start, end }) = *span {
                events.extend([
                    (start, Event::Input(Box::new(first))),
                    (end, Event::Input(Box::new(last))),
                ]);
            }
        };
        let down = Input::MachineDown(name.clone(), "it is out of reach".into());
        during(outage, down, Input::MachineUp(name.clone(), machine.capacity()));
        let in_use = |users| Input::DevicesInUse(name.clone(), users);
        during(intrusion, in_use([(0, "somebody".into())].into()), in_use(BTreeMap::new()));
    }
    for (job, id) in jobs.iter().zip(1..) {
        events.push((job.at, Event::Submit(job)));
        events.extend(job.cancelled_after.map(|span| (job.at + span, Event::Cancel(JobId(id)))));
    }
    let drought = market.iter().flat_map(|market| &market.drought);
    events.extend(drought.map(|span| (span.start, Event::Revoke)));
    events.extend(restarts.iter().map(|&at| (at, Event::Restart)));
    events.sort_by_key(|(at, _)| *at);
    events
}

struct Play<'a> {
    subject: &'a Subject,
    placement: &'a Plugin,
    scenario: &'a Scenario,
    world: World,
    buyer: Option<AcquisitionPlugin>,
    provider: Provider,
    run: Run,
}

impl Play<'_> {
    fn out(&mut self) -> Result<(), Breach> {
        self.furnish();
        for (second, together) in &timeline(self.scenario).into_iter().chunk_by(|(at, _)| *at) {
            let time = START + Duration::from_secs(second);
            self.go_on(time, |_| false)?;
            self.world.advance(time).map_err(|error| self.breach(error))?;
            together.into_iter().try_for_each(|(_, event)| self.happen(event))?;
            self.settle()?;
        }

        let patience = if self.scenario.can_pay() { DAY } else { WHILE };
        self.go_on(self.world.now() + patience, |play| play.world.is_done())?;
        if let Some(id) = self.unfinished().filter(|_| self.scenario.can_pay()) {
            let why = self.world.scheduler.why_waiting(id).unwrap_or("has not ended".into());
            return Err(PROGRESS.broken(format!("a day later, job {id} still {why}")));
        }
        self.go_on(self.world.now() + DAY, |play| play.provider.running().next().is_none())?;
        self.provider.running().next().map_or(Ok(()), |sale| {
            let (name, offer) = (&sale.machine, &sale.offer);
            Err(RELEASES.broken(format!("a day after the last job, it still has {name} ({offer})")))
        })
    }

    fn furnish(&mut self) {
        let scheduler = &mut self.world.scheduler;
        for machine @ Machine { name, reserved, .. } in &self.scenario.machines {
            scheduler.register_machine(
                name,
                MachineRules { lost_after: LOST_AFTER, reserved: *reserved },
            );
            scheduler.handle(Input::MachineUp(name.clone(), machine.capacity()));
        }
        if let Some(market) = &self.scenario.market {
            // The host's own limits would give back what the policy forgets.
            let (unattended, expiry) = (10 * DAY, 10 * DAY);
            scheduler.label_rentals(LABEL_PREFIX.into());
            scheduler.open_cloud(CLOUD, CloudRules { unattended, expiry, ..CloudRules::default() });
            scheduler.set_budget(market.budget);
        }
    }

    fn go_on(&mut self, until: Timestamp, is_over: impl Fn(&Self) -> bool) -> Result<(), Breach> {
        while let Some(next) = self.world.next_event().filter(|&at| at < until && !is_over(self)) {
            self.world.advance(next.max(self.world.now())).map_err(|error| self.breach(error))?;
            self.settle()?;
        }
        Ok(())
    }

    fn happen(&mut self, event: Event) -> Result<(), Breach> {
        match event {
            Event::Submit(job) => {
                let spec = job.spec(self.subject, self.buyer.is_some());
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

    /// As when the host starts again: it knows its jobs before its machines have answered.
    fn restart(&mut self) -> Result<(), Breach> {
        let started = start(self.subject, self.placement);
        let (policy, buyer) = started.map_err(|error| Breach::from(&error.problem))?;
        self.world.replace_policy(policy);
        self.buyer = buyer;
        if self.buyer.is_some() {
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

    /// Until the policies and the provider have no more to say.
    fn settle(&mut self) -> Result<(), Breach> {
        for _ in 0..MOST_CALLS {
            self.run.steps += 1;
            self.consult_placement()?;
            let requests = self.world.take_requests();
            if requests.is_empty() && !self.consult_buyer()? {
                return Ok(());
            }
            for request in requests {
                let stock = self.scenario.market.as_ref().map(|it| it.stock(self.second()));
                self.provider.answer(request, &stock.unwrap_or_default(), &mut self.world);
            }
        }
        Err(SETTLES.broken(format!("it went on for {MOST_CALLS} calls without letting time pass")))
    }

    fn consult_placement(&mut self) -> Result<(), Breach> {
        let outcome = self.world.settle();
        for decision in self.world.decisions.as_mut().map(std::mem::take).unwrap_or_default() {
            self.note(&decision);
            // The scheduler lets this pass, since it does no harm.
            if let Decision::Explain(id, _) = decision
                && !self.world.records().contains_key(&id)
            {
                return Err(KNOWN_IDS.broken(format!("it explained job {id}, which never was")));
            }
        }
        outcome.map_err(|error| self.breach(error))
    }

    /// Says whether there was anything to tell it.
    fn consult_buyer(&mut self) -> Result<bool, Breach> {
        let Some(buyer) = &mut self.buyer else { return Ok(false) };
        let Some((funds, tidings)) = self.world.scheduler.take_acquisition_changes() else {
            return Ok(false);
        };
        let moves = buyer.decide(self.world.now(), funds, &tidings);
        let moves = moves.map_err(|error| Breach::from(&error.problem))?;
        moves.iter().for_each(|step| self.note(step));
        let abandoned = moves.iter().find_map(|step| match step {
            AcquisitionDecision::GiveUp(id, _) if self.scenario.can_pay() => Some(*id),
            _ => None,
        });
        self.world.scheduler.acquire(moves).map_err(|veto| {
            let rule = match veto {
                AcquisitionError::UnknownId(_) => KNOWN_IDS,
                AcquisitionError::WrongSlots { .. } => VACANT_SLOTS,
                AcquisitionError::Unsuitable { .. } => CAPACITY,
                AcquisitionError::OverBudget(_) => BUDGET,
            };
            rule.broken(veto.to_string())
        })?;
        match abandoned.and_then(|id| Some((id, self.world.scheduler.job(id)?.ending.as_ref()?))) {
            Some((id, Ending { state: State::Failed, reason: Some(why), .. })) => {
                Err(PROGRESS.broken(format!("it gave up job {id}, which could have run: {why}")))
            }
            _ => Ok(true),
        }
    }

    fn breach(&self, error: Error) -> Breach {
        let rule = match &error {
            Error::Plugin(error) => return (&error.problem).into(),
            Error::Refused(refusal) => {
                return self.rule_behind(refusal).broken(refusal.to_string());
            }
            // So soon, it is the wake-ups that are amiss: the jobs may only wait for a boot.
            Error::Fruitless(_) if self.second() < 3600 => SETTLES,
            Error::Stalled { .. } | Error::Fruitless(_) => PROGRESS,
            Error::Restless(_) | Error::Sleepless(_) => SETTLES,
        };
        rule.broken(format!("it {error}"))
    }

    fn rule_behind(&self, refusal: &PlacementError) -> super::Rule {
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

    /// A job that has not run to its end, though nobody cancelled it.
    fn unfinished(&self) -> Option<JobId> {
        let mut jobs = self.world.records().iter().zip(&self.scenario.jobs);
        let left =
            jobs.find(|((_, it), job)| it.finished.is_none() && job.cancelled_after.is_none());
        left.map(|((id, _), _)| *id)
    }

    fn is_up(&self, name: &str) -> bool {
        self.world.scheduler.machines().any(|it| it.name == name && it.link == Link::Up)
    }

    fn note(&mut self, answer: &impl std::fmt::Debug) {
        self.run.answers.push(format!("{answer:?} at {}", time(self.second())));
    }

    fn second(&self) -> u64 {
        self.world.now().since(START).as_secs()
    }
}
