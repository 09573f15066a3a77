//! Tests of the default placement policy, with the real scheduler checking its decisions.

use std::time::Duration;

use schedhost_core::{
    Action, Capacity, Device, Input, JobId, JobSpec, LocalSgd, MachineRules, MemberId, Scheduler,
    Signal, Submission, Timestamp, WHOLE,
};
use schedhost_sandbox::PlacementPlugin;
use serde_json::Map;

use crate::{BUILTINS, spec};

const LOST_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Fleet {
    pub scheduler: Scheduler,
    policy: Option<PlacementPlugin>,
}

impl Fleet {
    pub fn with(mut self, name: &str, cpus: u32, gpus: &[&str]) -> Self {
        let device = |(index, model): (u32, &&str)| Device {
            index,
            model: model.to_string(),
            memory_mib: 1000,
        };
        let devices = (0..).zip(gpus).map(device).collect();
        let rules = MachineRules { lost_after: LOST_AFTER, reserved: name == "reserved" };
        self.scheduler.register_machine(name, rules);
        let capacity = Capacity { cpus: cpus * WHOLE, memory_mib: 1000, devices, gpu_fault: None };
        self.scheduler.handle(Input::MachineUp(name.into(), capacity));
        self
    }

    pub fn submit(&mut self, specs: impl Into<Vec<JobSpec>>) {
        let submission = Submission { specs: specs.into(), max_parallel: None, after: vec![] };
        self.scheduler.submit(vec![submission], |_| None);
    }

    /// Runs the policy, and returns each member that it places as `JOB MACHINE[DEVICES]`.
    fn place(&mut self) -> Vec<String> {
        let start = || PlacementPlugin::start(&BUILTINS["fifo"], &Map::new()).unwrap();
        let policy = self.policy.get_or_insert_with(start);
        while let Some(changes) = self.scheduler.take_changes() {
            for decision in policy.decide(Timestamp(0), &changes).unwrap() {
                self.scheduler.decide(decision).unwrap();
            }
        }
        let actions = self.scheduler.take_effects().actions.into_iter();
        let placed = actions.filter_map(|action| {
            let Action::Prepare(id) = action else { return None };
            let at = &self.scheduler.member(id)?.placement;
            Some(format!("{} {}{:?}", id.job, at.machine, at.devices))
        });
        placed.collect()
    }

    fn end(&mut self, job: u64) {
        self.scheduler.signal(JobId(job), Signal::Term, "enough");
        self.scheduler.handle(Input::Released(MemberId { job: JobId(job), index: 0 }, Ok(())));
    }
}

fn gpu(share: u32, model: Option<&str>) -> JobSpec {
    let mut spec = spec(1);
    let needs = &mut spec.roles[0].needs;
    needs.gpus = 1;
    needs.gpu_share = share;
    needs.gpu_model = model.map(String::from);
    spec
}

#[test]
fn jobs_start_by_priority_and_then_in_order() {
    let mut fleet = Fleet::default().with("a", 1, &[]);
    fleet.submit([0, -1, 0, 5].map(|priority| JobSpec { priority, ..spec(1) }));
    for job in [4, 1, 3, 2] {
        assert_eq!(fleet.place(), [format!("{job} a[]")]);
        fleet.end(job);
    }
}

#[test]
fn a_small_job_does_not_overtake_the_head_of_the_queue() {
    let mut fleet = Fleet::default().with("a", 2, &[]);
    fleet.submit([spec(1), spec(2), spec(1)]);
    assert_eq!(fleet.place(), ["1 a[]"]);
    assert!(fleet.scheduler.why_waiting(JobId(2)).unwrap().starts_with("is next"));
    fleet.end(1);
    assert_eq!(fleet.place(), ["2 a[]", "2 a[]"]);
}

#[test]
fn a_gang_is_spread_before_it_shares_a_machine() {
    let mut fleet = Fleet::default().with("a", 8, &[]).with("b", 1, &[]);
    fleet.submit([spec(4)]);
    assert_eq!(fleet.place(), ["1 a[]", "1 b[]", "1 a[]", "1 a[]"]);
}

#[test]
fn a_job_uses_only_the_machines_it_names_and_must_name_a_reserved_one_to_get_it() {
    let mut fleet = Fleet::default().with("a", 1, &[]).with("b", 1, &[]).with("reserved", 8, &[]);
    let on = |name: &str| JobSpec { on: vec![name.into()], ..spec(1) };
    fleet.submit([on("b"), on("reserved"), spec(1), spec(1)]);
    assert_eq!(fleet.place(), ["1 b[]", "2 reserved[]", "3 a[]"]);
}

#[test]
fn shares_fill_one_gpu_and_leave_the_other_whole() {
    let mut fleet = Fleet::default().with("a", 8, &["T4", "T4"]);
    fleet.submit([500, 300, WHOLE, 200, 1].map(|share| gpu(share, None)));
    assert_eq!(fleet.place(), ["1 a[0]", "2 a[0]", "3 a[1]", "4 a[0]"]);
}

#[test]
fn a_job_gets_the_model_that_it_names_even_one_that_turns_up_later() {
    let mut fleet = Fleet::default().with("a", 8, &["NVIDIA A100-SXM4-80GB", "NVIDIA A10"]);
    fleet.submit([gpu(WHOLE, Some("a10")), gpu(WHOLE, Some("a10"))]);
    assert_eq!(fleet.place(), ["1 a[1]"]);
    assert_eq!(fleet.with("b", 8, &["T4", "A10 PCIe"]).place(), ["2 b[1]"]);
}

#[test]
fn a_size_in_a_gpu_name_tells_apart_cards_of_one_name() {
    let device = |index, memory_mib| Device { index, model: "RTX 3060".into(), memory_mib };
    let devices = vec![device(0, 8192), device(1, 12288)];
    let capacity = Capacity { cpus: 8 * WHOLE, memory_mib: 1000, devices, gpu_fault: None };
    let mut fleet = Fleet::default().with("a", 8, &[]);
    fleet.scheduler.handle(Input::MachineUp("a".into(), capacity));
    fleet.submit([gpu(WHOLE, Some("3060 12GB")), gpu(WHOLE, Some("3060 12GB"))]);
    assert_eq!(fleet.place(), ["1 a[1]"]);
}

#[test]
fn a_gpu_that_somebody_else_uses_is_skipped() {
    let mut fleet = Fleet::default().with("a", 8, &["T4", "T4"]);
    fleet.scheduler.handle(Input::DevicesInUse("a".into(), [(0, "alice".into())].into()));
    fleet.submit([gpu(WHOLE, None), gpu(WHOLE, None)]);
    assert_eq!(fleet.place(), ["1 a[1]"]);
}

#[test]
fn a_lost_worker_is_replaced_before_a_queued_job_starts() {
    let mut fleet = Fleet::default().with("a", 1, &[]).with("b", 1, &[]);
    let local_sgd = Some(LocalSgd { rounds: 2, ..LocalSgd::default() });
    fleet.submit([JobSpec { local_sgd, ..spec(2) }, spec(1)]);
    assert_eq!(fleet.place(), ["1 a[]", "1 b[]"]);
    fleet.scheduler.handle(Input::MachineDown("b".into(), "no route".into()));
    fleet.scheduler.tick(Timestamp(0) + LOST_AFTER);
    assert_eq!(fleet.with("c", 1, &[]).place(), ["1 c[]"]);
}
