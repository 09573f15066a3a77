//! Tests how data sets are uploaded, fetched, cached and protected from changes.

use std::{fs, os::unix::fs::symlink};

use schedhost_test_support::wait;

use crate::{
    recovery::add_relayed,
    sync::noise,
    world::{GATE, World, assert_contains, output, require_ssh},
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

/// Adds a sparse file that makes a data set too large to be copied for each job.
fn make_large(folder: &std::path::Path) {
    fs::File::create(folder.join("large")).unwrap().set_len(257 << 20).unwrap();
}

#[test]
fn what_a_job_writes_to_a_data_set_reaches_no_other_job() {
    require_ssh!();
    let world = World::new();
    world.add_local("");
    let _server = world.add_machine("lab", "");
    world.write(world.out("set/lines"), "one\n");
    world.configure(
        "[jobs.a]\ncommand = 'ls sent; cat sent/lines got/lines; echo more | tee -a sent/lines sent/new >>got/lines'\n\
         data = { sent = { path = '@OUT@/set' }, got = { fetch = 'echo two >got/lines' } }",
    );
    for machine in ["here", "here", "lab", "lab"] {
        assert_eq!(world.ok(&["run", "--on", machine]), "lines\none\ntwo\n");
    }
    assert_eq!(world.read("set/lines"), "one\n");
    assert_eq!(fs::read_to_string(output(&world.job("4"), "sent/new")).unwrap(), "more\n");
}

#[test]
fn a_write_to_a_large_data_set_fails_the_job_and_reaches_no_later_one() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    world.write(world.out("set/lines"), "one\n");
    make_large(&world.out("set"));
    world.write("job.sh", "cat data/lines; ls data; touch data/new; eval \"$ALSO\"");
    world.configure("[jobs.a]\ncommand = 'sh job.sh'\ndata.data = { path = '@OUT@/set' }");
    let as_submitted = "one\nlarge\nlines\n";
    assert_eq!(world.ok(&["run"]), as_submitted);
    let append = "ALSO=chmod u+w data/lines; echo more >>data/lines";
    let run = world.run(&["run", "--env", append]).exits(1).says(&["data/lines was changed"]);
    assert_eq!(run.stdout, as_submitted);
    assert_eq!(world.ok(&["run"]), as_submitted);
}

#[test]
fn editing_the_source_gives_no_job_other_data_than_was_submitted() {
    for is_large in [false, true] {
        let world = World::new();
        world.add_local("cpus = 1");
        world.write(world.out("set/text"), "old");
        if is_large {
            make_large(&world.out("set"));
        }
        world.write("job.sh", &format!("touch @OUT@/begun; {GATE}; cat data/text"));
        world.configure(
            "[jobs.a]\ncommand = 'sh job.sh {n}'\nmatrix = { n = [1, 2] }\n\
             data.data = { path = '@OUT@/set' }",
        );
        world.ok(&["run", "--detach"]);
        world.await_file("begun");
        let modified = fs::metadata(world.out("set/text")).unwrap().modified().unwrap();
        world.write(world.out("set/text"), "new");
        fs::File::open(world.out("set/text")).unwrap().set_modified(modified).unwrap();
        world.open_gate();
        if is_large {
            let changes =
                ["data/text was changed while", "text changed after the job was submitted"];
            world.run(&["wait"]).exits(1).says(&changes);
        } else {
            world.ok(&["wait"]);
            assert_eq!([world.ok(&["logs", "1"]), world.ok(&["logs", "2"])], ["old", "old"]);
            assert_contains(&world.ok(&["run"]), &["new"]);
        }
    }
}

#[test]
fn data_is_fetched_again_when_a_module_of_its_script_changes() {
    let world = World::new();
    world.write("get.py", "import urls\nopen('data/text', 'w').write(urls.TEXT)");
    world.configure(
        "[jobs.a]\ncommand = 'cat data/text'\ndata.data = { fetch = 'echo >>@OUT@/fetches; python3 get.py' }",
    );
    for (text, train, fetches) in [("old", "", 1), ("old", "edited", 1), ("new", "edited", 2)] {
        world.write("urls.py", &format!("TEXT = '{text}'"));
        world.write("train.py", train);
        assert_eq!(world.ok(&["run"]), text);
        assert_eq!(world.read("fetches").lines().count(), fetches);
    }
}

#[test]
fn data_is_fetched_again_when_the_files_that_it_is_made_from_change() {
    for fetch in ["cp raw/* data", "cp -R raw/. data", "python3 get.py"] {
        let world = World::new();
        world.write("get.py", "import shutil\nshutil.copytree('raw', 'data', dirs_exist_ok=True)");
        world.configure(&format!(
            "[jobs.a]\ncommand = 'cat data/text; ln data/text data/own; touch data/new; chmod 444 data/new'\n\
             data.data = {{ fetch = '{fetch}' }}"
        ));
        for text in ["old", "new"] {
            world.write("raw/text", text);
            assert_eq!(world.ok(&["run"]), text, "{fetch}");
        }
    }
}
