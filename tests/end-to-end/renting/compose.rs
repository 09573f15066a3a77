//! Tests renting real containers as machines, through the Compose adapter.

use schedhost_test_support::{
    docker::{self, Project},
    wait,
};
use serde_json::Value;

use crate::{
    averaging::workers,
    world::{World, each},
};

/// Returns the Compose project of a job's rentals. Each rental's label starts with its name.
fn project_of(job: &Value) -> Project {
    let label = job["rentals"][0]["label"].as_str().unwrap();
    Project(label.split('-').take(3).collect::<Vec<_>>().join("-"))
}

/// Returns an image with the packages of the digits example. The image is built once and kept, so
/// that each container need not install them.
fn with_digits_packages(base: &str) -> &'static str {
    const IMAGE: &str = "schedhost-test-digits";
    if docker::docker(&["images", "--quiet", IMAGE]).is_empty() {
        let packages = include_str!("../../../examples/digits/requirements.txt").lines();
        let install = "ln -s python3 /usr/bin/python; pip install --break-system-packages \"$@\"";
        let create = ["create", base, "sh", "-ec", install, "sh"].into_iter().chain(packages);
        let container = docker::docker(&create.collect::<Vec<_>>());
        docker::docker(&["start", "--attach", &container]);
        docker::docker(&["commit", &container, IMAGE]);
        docker::docker(&["rm", &container]);
    }
    IMAGE
}

#[test]
fn digits_trains_across_containers_though_one_is_killed() {
    let Some(image) = docker::base_image("jobs in containers") else { return };
    let image = with_digits_packages(image);
    let world = World::new();
    world.ok(&["init"]);
    // There are enough rounds that the kill comes in the middle of the run.
    let flags = ["--compose", "--docker-image", image, "--nodes", "2", "--rounds", "150"];
    let run = world.start(&[&["run", "--json", "--environment", "none"], &flags[..]].concat());
    run.await_stderr("compose-2 is being rented");
    let project = project_of(&world.job("1"));
    run.await_stderr("round 3/150");
    docker::docker(&["kill", &project.containers()[0]]);

    let job = run.finish().exits(0).says(&["taken back"]).job();
    let counts = workers(&job);
    assert!(counts[0] == 2 && counts.as_array().unwrap().contains(&1.into()), "{counts}");
    assert!(job["metrics"]["accuracy"].as_f64().unwrap() > 0.95 && job["cost_usd"] == 0.0);
    world.assert_nothing_left();
    project.assert_nothing_left();
}

#[test]
fn the_projects_own_compose_file_gives_the_workers() {
    let Some(image) = docker::base_image("jobs in containers") else { return };
    let world = World::new();
    let service = |n| format!("  worker-{n}:\n    image: {image}\n    environment: [WHO=w{n}]\n");
    world.write("docker-compose.yml", &format!("services:\n{}{}", service(0), service(1)));
    let run = world.start(&["run", "--compose", "--nodes", "2", "--", "sh", "-c", "echo is $WHO"]);
    run.await_stderr("compose-2 is being rented");
    let project = project_of(&world.job("1"));
    crate::world::assert_contains(&run.finish().exits(0).stdout, &["is w0", "is w1"]);
    let rentals = world.job("1")["rentals"].clone();
    assert_eq!(each(rentals.as_array().unwrap(), "state"), serde_json::json!(["ended", "ended"]));
    wait::until("the scheduler has left", || world.processes().is_empty());
    project.assert_nothing_left();
}
