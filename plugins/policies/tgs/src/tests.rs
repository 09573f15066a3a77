use schedhost_sdk::placement::testing::{Bench, JobBuilder, job, machine};

use super::*;

fn of_class(id: JobId, class: &str) -> JobBuilder {
    job(id).share(100).params(&format!(r#"{{"class": "{class}"}}"#))
}

/// Submits a job of each class together, numbered from 1.
fn bench(machine: Machine, classes: &[&str]) -> Bench<Tgs> {
    let mut bench = Bench::new(Tgs::default(), [machine]);
    bench.submit((1..).zip(classes).map(|(id, class)| of_class(id, class)));
    bench
}

/// Returns a machine with one whole GPU, and a second GPU that is split into MIG instances.
fn with_mig(instances: u32) -> Machine {
    let mut machine = machine("lab", 1 + instances);
    for (device, index) in machine.devices[1..].iter_mut().zip(1010..) {
        device.index = index;
        device.model = "A100 MIG 3g.20gb".into();
    }
    machine
}

#[test]
fn each_class_has_its_slots_and_a_job_without_one_is_passed_over() {
    let classes = ["low", "low", "high", "high", "Co-ex", "co-EX", "Co-ex", "mps", "mps", "mps"];
    let mut bench = bench(machine("lab", 1), &classes);
    assert_eq!(bench.running(), [1, 3, 5, 6, 8, 9]);
    bench.finish(8);
    assert_eq!(bench.running(), [1, 3, 5, 6, 9, 10]);
}

#[test]
fn ex_is_alone_on_its_gpu_whatever_it_claims() {
    let mut bench = bench(machine("lab", 1), &["Ex", "Ex", "low"]);
    bench.submit([job(4).share(100)]);
    assert_eq!(bench.running(), [1]);
    bench.finish(2);
    bench.finish(1);
    bench.submit([of_class(5, "Ex")]);
    bench.finish(3);
    assert_eq!(bench.running(), [4]);
    bench.finish(4);
    assert_eq!(bench.running(), [5]);
}

#[test]
fn high_goes_first_among_those_that_come_together() {
    assert_eq!(bench(machine("lab", 1), &["Ex", "high"]).running(), [2]);
}

#[test]
fn a_job_takes_the_lowest_gpus_that_have_a_slot() {
    let mut bench = bench(machine("lab", 3), &["low"]);
    bench.submit([of_class(2, "low").gpus(2), of_class(3, "high").gpus(2)]);
    assert_eq!(bench.devices_of(2), [1, 2]);
    assert_eq!(bench.devices_of(3), [0, 1]);
}

#[test]
fn the_first_mig_instance_is_for_mig_high_and_the_rest_for_mig_low() {
    let classes = ["mig-low", "mig-high", "mig-high", "mig-low", "Ex", "Ex"];
    let bench = bench(with_mig(3), &classes);
    assert_eq!(bench.running(), [1, 2, 4, 5]);
    assert_eq!([1, 2, 4, 5].map(|id| bench.devices_of(id)[0]), [1011, 1010, 1012, 0]);
}

#[test]
fn no_job_waits_for_a_kind_of_device_that_the_fleet_lacks() {
    assert_eq!(bench(with_mig(1), &["Ex", "mig-low"]).running(), [1, 2]);
}

#[test]
fn a_fresh_policy_knows_which_slots_are_taken() {
    let mut bench = bench(machine("lab", 1), &["high", "high"]);
    bench.restart(Tgs::default());
    assert_eq!(bench.running(), [1]);
}

#[test]
fn an_unknown_class_does_not_start() {
    assert_eq!(bench(machine("lab", 1), &["hihg", "low"]).running(), [2]);
}

#[test]
fn a_gang_starts_whole_and_its_optional_members_when_there_is_a_slot() {
    let mut bench = bench(machine("lab", 3), &["low"]);
    bench.submit([of_class(2, "low").members(3, 3), of_class(3, "low").members(2, 3)]);
    assert_eq!(bench.devices_of(3), [1, 2]);
    bench.finish(1);
    assert_eq!((bench.running(), bench.devices_of(3)), (vec![3], vec![1, 2, 0]));
}
