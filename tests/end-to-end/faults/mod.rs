//! Injects random `kill -9`s and network cuts during a mixed workload: see
//! docs/contributing/faults.md.
//!
//! `injection` causes the faults, and `ledger` checks what the jobs themselves have recorded.

mod injection;
mod ledger;

use std::{
    collections::{BTreeMap, BTreeSet},
    env, thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use itertools::Itertools;
use ledger::{Ledger, Outage};
use schedhost_test_support::{
    docker::{Project, docker},
    relay::Relay,
    sshd::Sshd,
    wait,
};
use serde_json::Value;

use crate::{
    containers::{DockerWorld, require_docker},
    recovery::add_relayed,
    world::{Running, World, require_numpy, require_ssh},
};

// Each setting is the name of an environment variable and its default value.
const FAULT_COUNT: (&str, u64) = ("SCHEDHOST_TEST_FAULTS", 12);
const SEED: (&str, u64) = ("SCHEDHOST_TEST_SEED", 1);

const MACHINES: [&str; 2] = ["a", "b"];
const CPUS: usize = 3;
const MAX_RENTALS: usize = 2;
const ROUNDS: usize = 8;
/// The names of the jobs, in the order of their first submission. Each runs over and over.
const JOBS: [&str; 6] = ["rented", "rounds", "boxed", "checkpoint", "gang", "plain"];
/// How long the whole workload may make no progress. The limit is long because the host may have
/// to wait for a rental to time out and then replace it.
const STALL_TIMEOUT: Duration = Duration::from_secs(300);

struct Campaign {
    rng: Rng,
    host: Option<Running>,
    /// A `run --detach` that is still running, so that a fault may interrupt the submission.
    client: Option<Running>,
    /// The ids of the jobs whose submission the host has acknowledged.
    acknowledged_jobs: BTreeSet<u64>,
    outages: Vec<Outage>,
    /// The indexes of the faults that remain in the current batch.
    pending_faults: Vec<usize>,
    /// How many faults of each kind have found a target.
    injected_counts: BTreeMap<&'static str, u64>,
    machines: [Machine; 2],
    // These two fields are dropped last, and in this order, so that nothing is created after they
    // have cleaned up.
    world: DockerWorld,
    project: Option<Project>,
}

/// An SSH server and the relay through which the host reaches it.
struct Machine {
    server: Sshd,
    relay: Relay,
}

#[test]
fn kills_and_cuts_during_a_mixed_workload_break_no_invariant() {
    require_ssh!();
    let python = require_numpy!();
    let mut world = require_docker!();
    world.world = World::new().with_programs(&python);
    let setting = |(name, default)| env::var(name).map_or(default, |text| text.parse().unwrap());
    let fault_count = setting(FAULT_COUNT);
    let seed = setting(SEED);
    println!("to repeat: cargo xtask faults real --faults {fault_count} --seed {seed}");

    let began = Instant::now();
    let mut campaign = Campaign::new(world, seed);
    while campaign.injected_counts.values().sum::<u64>() < fault_count {
        campaign.keep_busy();
        campaign.inject_fault();
        campaign.check();
    }
    let jobs = campaign.finish();

    let starts = Ledger::read(&campaign.world).starts.len();
    let attempts: u64 = jobs.iter().map(|job| job["attempts"].as_u64().unwrap()).sum();
    println!("{:?}", campaign.injected_counts);
    println!("{:?}", jobs.iter().counts_by(|job| job["name"].as_str().unwrap()));
    println!(
        "{} jobs succeeded in {attempts} attempts, with {starts} processes and {} rentals, in {:.0?}",
        jobs.len(),
        campaign.rentals().len(),
        began.elapsed()
    );
}

impl Campaign {
    fn new(world: DockerWorld, seed: u64) -> Self {
        let keys = format!("cpus = {CPUS}\ngpus = 2\nlost_after = '2s'");
        let machines = MACHINES.map(|name| {
            let (server, relay) = add_relayed(&world, name, &keys);
            Machine { server, relay }
        });
        configure(&world);
        let mut campaign = Self {
            rng: Rng::with_seed(seed),
            host: Some(world.serve()),
            client: None,
            acknowledged_jobs: BTreeSet::new(),
            outages: Vec::new(),
            pending_faults: Vec::new(),
            injected_counts: BTreeMap::new(),
            machines,
            world,
            project: None,
        };
        for name in JOBS {
            campaign.client = Some(campaign.submit(name));
            campaign.await_submission();
        }
        assert_eq!(campaign.acknowledged_jobs.len(), JOBS.len());
        campaign
    }

    fn submit(&self, name: &str) -> Running {
        self.world.start(&["run", "--detach", "--job", name])
    }

    fn await_submission(&mut self) {
        let answer =
            self.client.take().map(Running::finish).filter(|outcome| outcome.code == Some(0));
        if let Some(id) = answer.map(|answer| answer.stdout.trim().parse().unwrap()) {
            assert!(self.acknowledged_jobs.insert(id), "the id {id} was given to a second job");
        }
    }

    /// Keeps a job of each kind going, and lets the work move on a little.
    fn keep_busy(&mut self) {
        self.host.get_or_insert_with(|| self.world.serve());
        self.await_submission();
        let before = self.world.read("ledger").len();
        let began = Instant::now();
        // The timing of a fault is meant to be random, so this wait may end without any progress.
        let longest = Duration::from_millis(self.rng.u64(1000..4000));
        while self.world.read("ledger").len() == before && began.elapsed() < longest {
            thread::sleep(Duration::from_millis(20));
        }
        let unfinished =
            self.world.jobs().into_iter().filter(|job| job["ended"].is_null()).collect_vec();
        let idle =
            JOBS.into_iter().filter(|name| unfinished.iter().all(|job| job["name"] != *name));
        let next_job = self.rng.choice(idle.collect_vec());
        self.client = next_job.map(|name| self.submit(name));
        thread::sleep(Duration::from_millis(self.rng.u64(..700)));
    }

    /// Checks the invariants that must hold after each fault.
    fn check(&mut self) {
        let known = self.world.jobs().iter().map(|job| job["id"].as_u64().unwrap()).collect();
        assert!(
            self.acknowledged_jobs.is_subset(&known),
            "of {:?}, {known:?} are left",
            self.acknowledged_jobs
        );
        Ledger::read(&self.world).check(&self.outages);

        let before = self.rented_containers();
        let rentals = self.rentals();
        if let (None, Some(rental)) = (&self.project, rentals.first()) {
            let label = rental["label"].as_str().unwrap();
            self.project = Some(Project(label.split('-').take(3).join("-")));
        }
        assert!(before.len() <= MAX_RENTALS, "{before:?} are more than the budget allows");
        // A container that exists both before and after also existed when the rentals were read.
        for name in self.rented_containers().iter().filter(|name| before.contains(name)) {
            let is_its_record =
                |rental: &Value| rental["label"] == **name && rental["state"] != "ended";
            assert!(rentals.iter().any(is_its_record), "{name} is on no record: {rentals:#?}");
        }
    }

    /// Lets every job end, checks the results, and returns the jobs.
    fn finish(&mut self) -> Vec<Value> {
        for machine in &self.machines {
            machine.relay.restore();
        }
        self.host.get_or_insert_with(|| self.world.serve());
        self.await_submission();
        let mut last_length = 0;
        let mut last_progress = Instant::now();
        while self.world.jobs().iter().any(|job| job["ended"].is_null())
            || self.rentals().iter().any(|rental| rental["state"] != "ended")
        {
            let length = self.world.read("ledger").len();
            if length != last_length {
                last_length = length;
                last_progress = Instant::now();
            }
            assert!(
                last_progress.elapsed() < STALL_TIMEOUT,
                "nothing moves:\n{}",
                self.world.ok(&["ps"])
            );
            thread::sleep(Duration::from_millis(500));
        }
        self.check();
        let jobs = self.world.jobs();
        let ledger = Ledger::read(&self.world);
        for id in jobs.iter().map(|job| job["id"].to_string()) {
            ledger.check_results(&self.world.job(&id), &self.world.ok(&["logs", &id]));
        }
        wait::until("each kill that is owed is delivered", || {
            self.programs().is_empty() && self.world.containers().is_empty()
        });
        self.world.ok(&["stop"]);
        self.host.take().unwrap().finish().exits(0);
        self.world.assert_empty();
        self.project.as_ref().unwrap().assert_nothing_left();
        jobs
    }

    fn rentals(&self) -> Vec<Value> {
        let listed = self.world.run(&["rentals", "--json"]).exits(0).json();
        listed["rentals"].as_array().unwrap().clone()
    }

    /// Returns the names of the rented containers as Docker lists them.
    fn rented_containers(&self) -> Vec<String> {
        let ours = format!("--filter=volume={}", self.world.out("x").parent().unwrap().display());
        let list =
            ["ps", "--all", "--format={{.Names}}", "--filter=label=schedhost.machine", &ours];
        docker(&list).lines().map(String::from).collect()
    }
}

fn configure(world: &DockerWorld) {
    world.write("witness.py", include_str!("../scripts/witness.py"));
    // The Compose file has one more service than the budget allows.
    let service =
        |n| format!("  worker-{n}:\n    image: {}\n    volumes: ['@OUT@:@OUT@']\n", world.image);
    world.write(
        "docker-compose.yml",
        &format!("services:\n{}", (0..=MAX_RENTALS).map(service).join("")),
    );
    world.configure(&format!(
        "[budget]\nmachines = {MAX_RENTALS}\n\
         [clouds.compose]\nplugin = 'compose'\npoll = '2s'\nsettle = '30s'"
    ));
    let jobs = [
        ("plain", "plain", "gpus = 1".into()),
        ("gang", "plain", "nodes = 3\ngpus = 1".into()),
        ("rounds", "rounds", format!("nodes = 2\nrounds = {ROUNDS}")),
        ("checkpoint", "checkpoint", "checkpoint = 'saved'\ncheckpoint_every = '300ms'".into()),
        ("boxed", "plain", format!("launcher = {}", world.launcher(""))),
        // These members must reach each other, so the job runs only on the cloud.
        ("rented", "plain", "nodes = 2\ncloud = 'compose'\nlauncher = 'torch-env'".into()),
    ];
    for (name, kind, keys) in jobs {
        world.configure(&format!(
            "[jobs.{name}]\ncommand = ['python3', 'witness.py', '@OUT@', '{kind}']\n\
             environment = 'none'\noutputs = ['result']\nretries = 100\nmax_wait = '1h'\n{keys}"
        ));
    }
}
