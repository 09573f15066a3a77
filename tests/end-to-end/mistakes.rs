//! Tests that each user mistake fails promptly, names its cause, and leaves no process behind.

use std::{ffi::OsStr, fs, net::TcpListener, os::unix::ffi::OsStrExt};

use crate::{
    averaging::counter_world,
    world::{Running, World, require_numpy},
};

#[test]
fn a_folder_with_no_project_says_how_to_make_one() {
    let world = World::new();
    world.run(&["run"]).exits(2).says(&["no schedhost.toml", "schedhost init"]);
    world.run(&["run", "nowhere"]).exits(2).says(&["schedhost init nowhere"]);
    world.run(&["run", "python", "x.py"]).exits(2).says(&["put `--` before"]);
    world.run(&["show", "1"]).exits(2).says(&["no job has been run here"]);
    assert_eq!(fs::read_dir(world.project()).unwrap().count(), 0);
}

#[test]
fn a_config_error_names_the_file_the_line_and_the_key() {
    let job = "[jobs.a]\ncommand = 'true'\n";
    for (text, expected) in [
        (
            "\n[jobs.a]\ncomand = 'true'",
            &["schedhost.toml:3", "jobs.a.comand", "did you mean `command`?"][..],
        ),
        ("[job.a]\ncommand = 'true'", &["schedhost.toml:1", "did you mean `jobs`?"]),
        (&format!("{job}nodes = 0"), &["schedhost.toml:3", "jobs.a.nodes", "from 1"]),
        (&format!("{job}gpus = 1.5"), &["schedhost.toml:3", "jobs.a.gpus", "whole number"]),
        (&format!("{job}max_run = 'soon'"), &["schedhost.toml:3", "jobs.a.max_run", "30m"]),
        (
            &format!("{job}env = {{ 'A-B' = 1 }}"),
            &["schedhost.toml:3", "not a valid variable name"],
        ),
        (
            &format!("{job}outputs = ['../x']"),
            &["schedhost.toml:3", "jobs.a.outputs", "below the project"],
        ),
        (
            &format!("{job}data = {{ d = {{ pth = 'x' }} }}"),
            &["schedhost.toml:3", "did you mean `path`?"],
        ),
        (&format!("{job}launcher = 'torchrn'"), &["schedhost.toml:3", "did you mean `torchrun`?"]),
        (&format!("{job}launcher = 'fifo'"), &["schedhost.toml:3", "is a placement policy"]),
        (
            &format!("{job}launcher = {{ plugin = 'mpi', settings = {{ np = 2 }} }}"),
            &["schedhost.toml:3", "`np`"],
        ),
        (&format!("{job}matrix = {{ lr = [] }}"), &["schedhost.toml:3", "`lr` has no values"]),
        (&format!("{job}gpu = '2'"), &["schedhost.toml:3", "`gpus` is their number"]),
        (
            "[jobs.a]\ncommand = ['python x.py']",
            &["schedhost.toml:2", "each argument as its own string"],
        ),
        (&format!("{job}on = 'lab'"), &["no such machine", "local"]),
        (
            &format!("{job}after = 'b'\n[jobs.b]\ncommand = 'true'\nafter = 'a'"),
            &["wait for each other"],
        ),
        (&format!("{job}secrets = 'NOT_SET_ANYWHERE'"), &["needs the secret NOT_SET_ANYWHERE"]),
        (
            &format!("{job}[machines.m]\ncpus = 2"),
            &["schedhost.toml:3", "machines.m", "local = true"],
        ),
        (
            &format!("{job}[machines.m]\nlocal = true\nkey = 'k'"),
            &["schedhost.toml:5", "machines.m.key", "a machine with `ssh`"],
        ),
        (
            &format!("{job}[machines.'']\nlocal = true"),
            &["schedhost.toml:3", "not a valid machine name"],
        ),
        (&format!("{job}setup_inputs = 'x'"), &["schedhost.toml:3", "without `setup`"]),
        (
            &format!("{job}outputs = '{{to}}'\nmatrix = {{ to = ['../x'] }}"),
            &["schedhost.toml:3", "jobs.a.outputs", "below the project"],
        ),
        (&format!("{job}save_frozen = true"), &["schedhost.toml:3", "without `rounds`"]),
        ("[jobs.a]\ncommand = \"true", &["schedhost.toml:2", "not valid TOML"]),
        ("[jobs.a]\nscript = 'gone.py'", &["schedhost.toml:2", "gone.py does not exist"]),
    ] {
        let world = World::new();
        world.configure(text);
        world.run(&["run"]).exits(2).says(expected);
        assert!(world.jobs().is_empty());
    }
}

#[test]
fn a_config_saved_on_windows_reads_as_the_clean_one() {
    let text = "\u{feff}[jobs.a]\r\ncommand = '''\r\necho é\r\necho two\r\n'''\r\n";
    for bytes in
        [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()]
    {
        let world = World::new();
        fs::write(world.project().join("schedhost.toml"), bytes).unwrap();
        assert_eq!(world.ok(&["run"]), "é\ntwo\n");
    }
}

#[test]
fn a_missing_or_ignored_script_is_named() {
    let world = World::new();
    world
        .run(&["run", "--script", "jobs/gone.py", "--mock"])
        .exits(2)
        .says(&["jobs/gone.py does not exist"]);
    world.run(&["run", "--", "no-such-program"]).exits(127).says(&["no-such-program", "not found"]);
    world.write("hidden.py", "");
    world.write(".gitignore", "hidden.py");
    world
        .run(&["run", "--script", "hidden.py", "--mock"])
        .exits(2)
        .says(&["hidden.py", "not among the files"]);
    world.assert_nothing_left();
}

#[test]
fn a_python_exception_shows_its_traceback() {
    let world =
        counter_world(&require_numpy!(), 2, 5, "if rnd.number == 2: raise ValueError('bad batch')");
    let traceback = ["Traceback (most recent call last)", "counter.py", "ValueError: bad batch"];
    world.run(&["run", "--report", "@OUT@/report.html"]).exits(1).says(&traceback);
    world.assert_nothing_left();
    world.run(&["wait"]).exits(1).says(&traceback);
    assert!(world.read("report.html").contains("Traceback"));
}

#[test]
fn a_program_that_never_calls_rounds_is_told_so() {
    World::new().sh(&["--rounds", "3"], "true").exits(1).says(&["schedhost.rounds("]);
}

#[test]
fn a_file_that_is_no_plugin_is_refused() {
    let world = World::new();
    world.write("notes.wasm", "not a plugin");
    world.sh(&["--plugin", "notes.wasm"], "true").exits(2).says(&["notes.wasm is not WebAssembly"]);
    world.sh(&["--plugin", "policies/fofo.wasm"], "true").exits(2).says(&["did you mean `fifo`?"]);
    world.assert_nothing_left();
}

#[test]
fn an_unreachable_host_is_named() {
    let world = World::new();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    world.configure(&format!("[machines.lab]\nssh = 'me@127.0.0.1:{port}'"));
    world.sh(&[], "true").exits(1).says(&["needs 1 CPU, which", "lab is unreachable: ", "refused"]);
    world.assert_nothing_left();
}

#[test]
fn a_job_that_no_machine_could_hold_fails_at_once() {
    let world = World::new();
    world.add_local("cpus = 2\ngpus = 0");
    world.sh(&["--gpus", "8"], "true").exits(2).says(&[
        "the job needs 1 CPU and 8 GPUs, which the machines cannot provide",
        "here has 2 CPUs",
    ]);
    world.sh(&["--nodes", "3", "--detach"], "true").exits(2).says(&["3 members, each with 1 CPU"]);
    world.assert_nothing_left();
}

#[test]
fn a_folder_whose_name_is_not_text_is_named() {
    let world = World::new();
    let folder = world.project().join(OsStr::from_bytes(b"caf\xe9"));
    fs::create_dir(&folder).unwrap();
    let run = Running::start(world.command(&["run", "--", "true"]).current_dir(folder));
    run.finish().exits(2).says(&["project/caf\u{fffd} is not UTF-8", "rename"]);
}

#[test]
fn a_store_with_damaged_settings_is_not_blamed_on_an_old_version() {
    let world = World::new();
    world.sh(&[], "true").exits(0);
    for name in ["conf", "db"] {
        fs::write(world.project().join(".schedhost/db").join(name), [0xff; 4096]).unwrap();
    }
    let run = world.run(&["ps", "--all"]).exits(2).says(&["is damaged", "moving it aside"]);
    assert!(!run.stderr.contains("sled"), "{}", run.stderr);
}

#[test]
fn a_damaged_store_is_reported_and_kept() {
    let world = World::new();
    world.sh(&[], "true").exits(0);
    let database = world.project().join(".schedhost/db/db");
    let garbage = vec![0x5a; fs::read(&database).unwrap().len()];
    fs::write(&database, &garbage).unwrap();
    world.run(&["ps", "--all"]).exits(2).says(&["damaged"]);
    world.sh(&[], "true").exits(2).says(&["damaged"]);
    assert!(fs::read(world.project().join(".schedhost/db.damaged/db")).unwrap() == garbage);
}
