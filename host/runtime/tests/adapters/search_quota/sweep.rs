//! Runs a sweep that is limited by `machines = 4` on a simulated clock, with the real core and a
//! compiled policy.

use std::time::Duration;

use schedhost_core::{
    Budget, Checkpoint, CloudCall, CloudReply, CloudRequest, CloudRules, Enforcer, Fault, Input,
    Job, JobId, JobSpec, LABEL_PREFIX, Needs, Offer, PluginRef, Query, RentalRequirements, Role,
    State, Timestamp, WHOLE,
};
use schedhost_sandbox::{AcquisitionPlugin, PlacementPlugin, Plugin};
use schedhost_sim::{Delays, Provider, World};
use serde_json::Map;

use crate::harness::PLUGINS;

pub const BOOT: Duration = Duration::from_mins(2);
pub const ROWS_PER_SEARCH: usize = 16;
const CLOUD: &str = "sky";

type Search<'a> = Box<dyn Fn(&Query) -> Result<Vec<Offer>, Fault> + 'a>;

pub struct Sweep<'a> {
    pub world: World,
    pub provider: Provider,
    /// The function with which the cloud answers a search.
    pub search: Search<'a>,
    /// The time and query of each search that the cloud answered with offers.
    pub searches: Vec<(Timestamp, Query)>,
    pub refusals: usize,
    acquisition_policy: AcquisitionPlugin,
    /// Every offer that has been found. An order for any of them succeeds.
    pub found: Vec<Offer>,
}

/// Returns offers for sixteen machines, each on demand and, if the query allows, as spot.
pub fn offers(query: &Query) -> Result<Vec<Offer>, Fault> {
    let offer = |(unit, spot): (usize, bool)| Offer {
        id: format!("{unit}-{spot}"),
        unit: Some(unit.to_string()),
        cpus: 8 * WHOLE,
        memory_mib: 64 << 10,
        gpus: 1,
        gpu_model: "RTX 4090".into(),
        spot,
        price: (0.4 + unit as f64 / 100.0) * if spot { 0.5 } else { 1.0 },
        enforcer: Enforcer::Watchdog,
        ..Offer::default()
    };
    let forms = (0..ROWS_PER_SEARCH).flat_map(|unit| [(unit, false), (unit, true)]);
    Ok(forms.filter(|(_, spot)| query.requirements.spot || !spot).map(offer).collect())
}

pub fn job(work: Duration, spot: bool) -> JobSpec {
    let role = Role {
        name: "main".into(),
        slots: 1,
        needs: Needs { cpus: WHOLE, gpus: 1, gpu_share: WHOLE, ..Needs::default() },
        requirements: RentalRequirements {
            clouds: vec![CLOUD.into()],
            spot,
            ..RentalRequirements::default()
        },
        ..Role::default()
    };
    JobSpec {
        name: "trial".into(),
        roles: vec![role],
        rents_all: true,
        checkpoint: Some(Checkpoint { path: "checkpoint".into(), every: Duration::from_mins(1) }),
        estimate: Some(work),
        deadline: Some(Duration::from_hours(200)),
        ..JobSpec::default()
    }
}

impl Sweep<'_> {
    pub fn new(policy: &Plugin) -> Self {
        let fifo = PLUGINS.load(&PluginRef::builtin("fifo")).unwrap();
        let fifo = PlacementPlugin::start(&fifo, &Map::new()).unwrap();
        let mut world = World::new(Timestamp(0), fifo, Delays::default());
        world.scheduler.label_rentals(LABEL_PREFIX.into());
        // No lease ends, so that a job can fail only for want of offers.
        let rules = CloudRules { expiry: Duration::from_hours(100), ..CloudRules::default() };
        world.scheduler.open_cloud(CLOUD, rules);
        world.scheduler.set_budget(Budget { machines: Some(4), ..Budget::default() });
        Self {
            world,
            provider: Provider::new(BOOT),
            search: Box::new(offers),
            searches: Vec::new(),
            refusals: 0,
            acquisition_policy: AcquisitionPlugin::start(policy, &Map::new()).unwrap(),
            found: Vec::new(),
        }
    }

    pub fn rows(&self) -> usize {
        self.searches.len() * ROWS_PER_SEARCH
    }

    /// Submits the jobs as one batch. Each runs for its estimate.
    pub fn submit(&mut self, specs: impl IntoIterator<Item = JobSpec>) -> Vec<JobId> {
        let with_work = |spec: JobSpec| (spec.estimate.unwrap(), spec);
        let (work, specs): (Vec<_>, _) = specs.into_iter().map(with_work).unzip();
        self.world.submit_batch(specs, &work)
    }

    /// Runs for `hours`, and submits more of `spec` whenever the queue is getting short.
    pub fn keep_busy(&mut self, spec: &JobSpec, hours: u32) {
        for _ in 0..hours {
            let wanted = 8 + 4 * 3600 / spec.estimate.unwrap().as_secs() as usize;
            let queued = self.world.scheduler.jobs().filter(|job| job.state() == State::Queued);
            if queued.count() < wanted {
                self.submit(vec![spec.clone(); wanted]);
            }
            self.run_for(Duration::from_hours(1));
        }
    }

    pub fn run_for(&mut self, span: Duration) {
        let end = self.world.now() + span;
        self.settle();
        while let Some(time) = self.world.next_event().filter(|&time| time < end) {
            self.world.pass_time(time.max(self.world.now()));
            self.settle();
        }
        self.world.pass_time(end);
        self.settle();
    }

    /// Revokes every spot machine, just after a checkpoint.
    pub fn revoke(&mut self) {
        let now = self.world.now();
        let members = self.world.scheduler.jobs().flat_map(Job::active_members);
        let working: Vec<_> = members.filter(|m| m.launched.is_some()).map(|m| m.id).collect();
        for member in working {
            self.world.scheduler.handle(Input::Checkpointed(member, now));
        }
        self.world.lose(self.provider.revoke(now));
    }

    /// Returns the hours of work that have been finished. It panics if a job has failed.
    pub fn finished_hours(&self) -> f64 {
        let mut finished = Duration::ZERO;
        for (&id, record) in self.world.records() {
            let ending = self.world.scheduler.job(id).map(|job| &job.ending);
            match record.finished {
                Some(_) => finished += record.work,
                None => assert_eq!(ending, Some(&None), "job {id} was lost"),
            }
        }
        finished.as_secs_f64() / 3600.0
    }

    fn settle(&mut self) {
        loop {
            self.world.settle().unwrap();
            let requests = self.world.take_requests();
            if !requests.is_empty() {
                requests.into_iter().for_each(|request| self.answer(request));
                continue;
            }
            let Some((budget, changes)) = self.world.scheduler.take_acquisition_changes() else {
                return;
            };
            let decisions =
                self.acquisition_policy.decide(self.world.now(), budget, &changes).unwrap();
            self.world.scheduler.acquire(decisions).unwrap();
        }
    }

    fn answer(&mut self, request: CloudRequest) {
        let CloudRequest { cloud, subject, call: CloudCall::Offers(query) } = request else {
            return self.provider.answer(request, &self.found, &mut self.world);
        };
        let answer = (self.search)(&query);
        match &answer {
            Ok(offers) => {
                self.found.retain(|known| !offers.contains(known));
                self.found.extend_from_slice(offers);
                self.searches.push((self.world.now(), query));
            }
            Err(_) => self.refusals += 1,
        }
        let answer = answer.map(CloudReply::Offers);
        self.world.scheduler.handle(Input::CloudAnswered { cloud, subject, answer });
    }
}
