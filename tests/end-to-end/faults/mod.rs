//! Random `kill -9`s and network cuts during a mixed workload: see docs/faults.md.
//!
//! `blows` deals them, and `ledger` judges by what the jobs themselves have written down.

mod blows;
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
    containers::{Harbour, require_docker},
    recovery::add_relayed,
    world::{Running, World, require_numpy, require_ssh},
};

const BLOWS: (&str, u64) = ("SCHEDHOST_TEST_BLOWS", 12);
const SEED: (&str, u64) = ("SCHEDHOST_TEST_SEED", 1);

const MACHINES: [&str; 2] = ["a", "b"];
const CPUS: usize = 3;
const MOST_RENTALS: usize = 2;
const ROUNDS: usize = 8;
/// In the order in which they are submitted, over and over.
const JOBS: [&str; 6] = ["rented", "rounds", "boxed", "checkpoint", "gang", "plain"];
/// How long the whole workload may stand still. A rental may have to be waited out and replaced.
const PATIENCE: Duration = Duration::from_secs(300);

struct Campaign {
    rng: Rng,
    host: Option<Running>,
    /// A `run --detach` that is under way, which a blow may catch in the act.
    client: Option<Running>,
    /// The jobs that have been acknowledged.
    receipts: BTreeSet<u64>,
    outages: Vec<Outage>,
    /// The blows that are still to come of this dozen.
    deck: Vec<usize>,
    /// How many blows of each kind have found a target.
    dealt: BTreeMap<&'static str, u64>,
    machines: [(Sshd, Relay); 2],
    // These two last, and in this order, so that nothing is made after it has been cleared away.
    world: Harbour,
    project: Option<Project>,
}

#[test]
fn kills_and_cuts_during_a_mixed_workload_break_no_invariant() {
    require_ssh!();
    let python = require_numpy!();
    let mut world = require_docker!();
    world.world = World::new().with_programs(&python);
    let [blows, seed] =
        [BLOWS, SEED].map(|(name, usual)| env::var(name).map_or(usual, |it| it.parse().unwrap()));
    println!("to repeat: cargo xtask faults real --blows {blows} --seed {seed}");

    let (began, mut campaign) = (Instant::now(), Campaign::new(world, seed));
    while campaign.dealt.values().sum::<u64>() < blows {
        campaign.keep_busy();
        campaign.strike();
        campaign.check();
    }
    let jobs = campaign.finish();

    let starts = Ledger::read(&campaign.world).starts.len();
    let attempts: u64 = jobs.iter().map(|job| job["attempts"].as_u64().unwrap()).sum();
    println!("{:?}", campaign.dealt);
    println!("{:?}", jobs.iter().counts_by(|job| job["name"].as_str().unwrap()));
    println!(
        "{} jobs succeeded in {attempts} attempts, with {starts} processes and {} rentals, in {:.0?}",
        jobs.len(),
        campaign.rentals().len(),
        began.elapsed()
    );
}

impl Campaign {
    fn new(world: Harbour, seed: u64) -> Self {
        let keys = format!("cpus = {CPUS}\ngpus = 2\nlost_after = '2s'");
        let machines = MACHINES.map(|name| add_relayed(&world, name, &keys));
        configure(&world);
        let mut campaign = Self {
            rng: Rng::with_seed(seed),
            host: Some(world.serve()),
            client: None,
            receipts: BTreeSet::new(),
            outages: Vec::new(),
            deck: Vec::new(),
            dealt: BTreeMap::new(),
            machines,
            world,
            project: None,
        };
        for name in JOBS {
            campaign.client = Some(campaign.submit(name));
            campaign.await_receipt();
        }
        assert_eq!(campaign.receipts.len(), JOBS.len());
        campaign
    }

    fn submit(&self, name: &str) -> Running {
        self.world.start(&["run", "--detach", "--job", name])
    }

    fn await_receipt(&mut self) {
        let answer = self.client.take().map(Running::finish).filter(|it| it.code == Some(0));
        if let Some(id) = answer.map(|answer| answer.stdout.trim().parse().unwrap()) {
            assert!(self.receipts.insert(id), "the id {id} was given to a second job");
        }
    }

    /// Keeps a job of each kind going, and lets the work move on a little.
    fn keep_busy(&mut self) {
        self.host.get_or_insert_with(|| self.world.serve());
        self.await_receipt();
        let (before, began) = (self.world.read("ledger").len(), Instant::now());
        // When a blow falls is part of the dice, so this is no wait for a condition.
        let longest = Duration::from_millis(self.rng.u64(1000..4000));
        while self.world.read("ledger").len() == before && began.elapsed() < longest {
            thread::sleep(Duration::from_millis(20));
        }
        let going =
            self.world.jobs().into_iter().filter(|job| job["ended"].is_null()).collect_vec();
        let idle = JOBS.into_iter().filter(|name| going.iter().all(|job| job["name"] != *name));
        self.client = self.rng.choice(idle.collect_vec()).map(|name| self.submit(name));
        thread::sleep(Duration::from_millis(self.rng.u64(..700)));
    }

    /// After each blow.
    fn check(&mut self) {
        let known = self.world.jobs().iter().map(|job| job["id"].as_u64().unwrap()).collect();
        assert!(self.receipts.is_subset(&known), "of {:?}, {known:?} are left", self.receipts);
        Ledger::read(&self.world).check(&self.outages);

        let (before, rentals) = (self.rented_containers(), self.rentals());
        if let (None, Some(rental)) = (&self.project, rentals.first()) {
            let label = rental["label"].as_str().unwrap();
            self.project = Some(Project(label.split('-').take(3).join("-")));
        }
        assert!(before.len() <= MOST_RENTALS, "{before:?} are more than the budget allows");
        // One that is there before and after was there when the records were read.
        for name in self.rented_containers().iter().filter(|name| before.contains(name)) {
            let is_its = |rental: &Value| rental["label"] == **name && rental["state"] != "ended";
            assert!(rentals.iter().any(is_its), "{name} is on no record: {rentals:#?}");
        }
    }

    /// Lets every job end, and checks what came of it.
    fn finish(&mut self) -> Vec<Value> {
        self.machines.iter().for_each(|(_, relay)| relay.restore());
        self.host.get_or_insert_with(|| self.world.serve());
        self.await_receipt();
        let (mut heard, mut moved) = (0, Instant::now());
        while self.world.jobs().iter().any(|job| job["ended"].is_null())
            || self.rentals().iter().any(|rental| rental["state"] != "ended")
        {
            if std::mem::replace(&mut heard, self.world.read("ledger").len()) != heard {
                moved = Instant::now();
            }
            assert!(moved.elapsed() < PATIENCE, "nothing moves:\n{}", self.world.ok(&["ps"]));
            thread::sleep(Duration::from_millis(500));
        }
        self.check();
        let (jobs, ledger) = (self.world.jobs(), Ledger::read(&self.world));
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

    /// By Docker's account.
    fn rented_containers(&self) -> Vec<String> {
        let ours = format!("--filter=volume={}", self.world.out("x").parent().unwrap().display());
        let list =
            ["ps", "--all", "--format={{.Names}}", "--filter=label=schedhost.machine", &ours];
        docker(&list).lines().map(String::from).collect()
    }
}

fn configure(world: &Harbour) {
    world.write("witness.py", include_str!("../scripts/witness.py"));
    // One more than the budget allows.
    let service =
        |n| format!("  worker-{n}:\n    image: {}\n    volumes: ['@OUT@:@OUT@']\n", world.image);
    world.write(
        "docker-compose.yml",
        &format!("services:\n{}", (0..=MOST_RENTALS).map(service).join("")),
    );
    world.configure(&format!(
        "[budget]\nmachines = {MOST_RENTALS}\n\
         [clouds.compose]\nplugin = 'compose'\npoll = '2s'\nsettle = '30s'"
    ));
    let jobs = [
        ("plain", "plain", "gpus = 1".into()),
        ("gang", "plain", "nodes = 3\ngpus = 1".into()),
        ("rounds", "rounds", format!("nodes = 2\nrounds = {ROUNDS}")),
        ("checkpoint", "checkpoint", "checkpoint = 'saved'\ncheckpoint_every = '300ms'".into()),
        ("boxed", "plain", format!("launcher = {}", world.launcher(""))),
        // Members that must reach each other keep to the cloud.
        ("rented", "plain", "nodes = 2\ncloud = 'compose'\nlauncher = 'torch-env'".into()),
    ];
    for (name, kind, keys) in jobs {
        world.configure(&format!(
            "[jobs.{name}]\ncommand = ['python3', 'witness.py', '@OUT@', '{kind}']\n\
             environment = 'none'\noutputs = ['result']\nretries = 100\nmax_wait = '1h'\n{keys}"
        ));
    }
}
