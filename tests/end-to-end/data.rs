//! Data sets.

use std::{fs, os::unix::fs::symlink};

use schedhost_test_support::wait;

use crate::{
    recovery::add_relayed,
    sync::noise,
    world::{World, assert_contains, require_ssh},
};

#[test]
fn a_data_upload_resumes_and_is_cached() {
    require_ssh!();
    let world = World::new();
    let (_server, relay) = add_relayed(&world, "lab", "");
    const SIZE: u64 = 70 << 20;
    world.write("corpus/small/a b", "small");
    fs::write(world.project().join("corpus/big"), noise(SIZE as usize)).unwrap();
    let check =
        format!("test ! -e corpus && diff -r data/set/ {:?}", world.project().join("corpus"));
    world.configure(&format!(
        "[jobs.a]\ncommand = '{check}'\ndata = {{ 'data/set' = {{ path = 'corpus' }} }}"
    ));

    let run = world.start(&["run"]);
    wait::until("most is there", || relay.bytes_up() > SIZE * 3 / 4);
    run.kill();
    world.ok(&["wait"]);
    let sent = relay.bytes_up();
    assert!(sent < SIZE * 3 / 2, "{sent} bytes: it began again");

    world.ok(&["run"]);
    assert!(relay.bytes_up() - sent < 1 << 20);
    world.write("corpus/small/a b", "changed");
    world.ok(&["run"]);
}

#[test]
fn data_is_fetched_once_a_machine_or_found_there() {
    require_ssh!();
    let world = World::new();
    let server = world.add_machine("lab", "cpus = 4");
    world.write(server.home().join("shared/x"), "there ");
    world.configure(
        "[jobs.a]\ncommand = 'cat there/x fetched/y'\nnodes = 3\n[jobs.a.data]\nthere = { on_machine = '~/shared' }\n\
         fetched = { fetch = 'echo once >>@OUT@/fetches; echo fetched >fetched/y' }",
    );
    world.ok(&["prepare"]);
    assert_eq!(world.read("fetches"), "once\n");
    assert_contains(&world.ok(&["run"]), &["[2] there fetched\n"]);
    assert_eq!(world.read("fetches"), "once\n");

    fs::remove_dir_all(server.home().join("shared")).unwrap();
    world
        .run(&["run"])
        .exits(1)
        .says(&["providing the data there failed", "shared does not exist"]);
}

#[test]
fn a_data_link_never_removes_what_lies_outside_the_project() {
    let world = World::new();
    world.write(world.out("sets/owt/x"), "precious");
    symlink(world.out("sets"), world.project().join("data")).unwrap();
    world
        .configure("[jobs.a]\ncommand = 'cat data/owt/x'\ndata.'data/owt' = { path = 'data/owt' }");
    assert_eq!(world.ok(&["run"]), "precious");
    assert!(!world.out("sets/owt").is_symlink());

    world.configure("data.data = { on_machine = '@OUT@/sets' }");
    world.run(&["run"]).exits(2).says(&["data/owt lies within data"]);
}
