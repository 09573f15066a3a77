//! Tests when `setup` runs, and when it counts as failed.

use crate::world::{Running, World, assert_contains};

#[test]
fn setup_runs_once_a_machine_and_again_when_it_or_its_inputs_change() {
    let world = World::new();
    world.configure("[jobs.a]\nsetup = 'sh make.sh'\nsetup_inputs = 'input'\ncommand = 'cat made'\nnodes = 2\ncpus = 0.1");
    world.write("make.sh", "echo ran >>@OUT@/setups; cp input made");
    for (file, text, made, setups) in [
        ("input", "one", "one", 1),
        ("train.py", "", "one", 1),
        ("input", "two", "two", 2),
        ("input", "one", "one", 3),
        ("make.sh", "echo ran >>@OUT@/setups; echo three >made", "three", 4),
    ] {
        world.write(file, text);
        assert_contains(&world.ok(&["run"]), &[&format!("[0] {made}\n"), &format!("[1] {made}\n")]);
        assert_eq!(world.read("setups").lines().count(), setups);
    }
    let config = std::fs::read_to_string(world.project().join("schedhost.toml")).unwrap();
    world.write("schedhost.toml", &config.replace("'input'", "'.'"));
    for setups in [5, 6] {
        world.write("train.py", &setups.to_string());
        world.ok(&["run"]);
        assert_eq!(world.read("setups").lines().count(), setups);
    }
    world.write("make.sh", "echo 'no rule to make it' >&2; exit 4");
    world.run(&["run"]).exits(4).says(&["running setup failed with code 4: no rule to make it"]);
}

#[test]
fn setup_depends_on_the_variables_that_it_mentions() {
    let world = World::new();
    world.write("make.sh", "echo ran >>@OUT@/setups; echo $SIZE >made");
    world.configure(
        "[jobs.a]\nsetup = 'sh make.sh'\ncommand = 'test $(cat made) = {size}'\nmax_parallel = 1\n\
         env = { SIZE = '{size}', LR = '{lr}' }\nmatrix = { size = [1, 2], lr = [1, 2] }",
    );
    world.ok(&["run"]);
    assert_eq!(world.read("setups").lines().count(), 2);
}

#[test]
fn setup_runs_again_from_a_clean_copy_after_any_change() {
    let world = World::new();
    world.configure("[jobs.a]\nsetup = 'python3 prep.py'\ncommand = 'cat shard*'");
    world.write(
        "prep.py",
        "import glob, sizes\nfor n in range(sizes.SHARDS):\n    \
         open(f'shard{n}', 'w').write(open(glob.glob('raw/*')[0]).read())",
    );
    for (shards, text, expected) in [(3, "a", "aaa"), (1, "a", "a"), (1, "b", "b")] {
        world.write("sizes.py", &format!("SHARDS = {shards}"));
        world.write("raw/text", text);
        assert_eq!(world.ok(&["run"]), expected);
    }
}

#[test]
fn setup_runs_again_for_a_variable_that_an_imported_module_reads() {
    let world = World::new();
    world.write(
        "prep.py",
        "from lib import (\n    settings,\n)\nopen('made', 'w').write(settings.TEXT)",
    );
    world.write(
        "lib/settings.py",
        "import os\nTEXT = os.environ['SIZE'] + os.environ['FROM_TERMINAL']",
    );
    world.configure(
        "[jobs.a]\nsetup = 'python3 prep.py'\ncommand = 'test $(cat made) = {size}$FROM_TERMINAL'\n\
         env = { SIZE = '{size}' }\nmatrix = { size = [1, 2] }",
    );
    for value in ["a", "b"] {
        Running::start(world.command(&["run"]).env("FROM_TERMINAL", value)).finish().exits(0);
    }
}

#[test]
fn a_job_gets_its_own_copy_of_what_setup_points_to_by_absolute_paths() {
    let world = World::new();
    world.configure(
        "[jobs.a]\nsetup = 'echo made >file; ln -s $PWD/file link; yes $PWD/file | head -n 20000 >manifest'\n\
         command = 'cat file; echo once >>link; echo twice >>$(tail -n 1 manifest); cat file'",
    );
    for _ in 0..2 {
        assert_eq!(world.ok(&["run"]), "made\nmade\nonce\ntwice\n");
    }
}

#[test]
fn setup_fails_at_its_first_failing_line_and_is_not_cached() {
    let world = World::new();
    for line in [
        "cp missing here",
        "cp missing here && echo copied # why",
        "cat missing | sort",
        "cat missing&&ls",
    ] {
        let setup = format!("{line}\nmkdir made");
        for _ in 0..2 {
            world
                .sh(&["--setup", &setup], "true")
                .exits(1)
                .says(&["running setup failed", "missing"]);
        }
    }
    let harmless = "yes | head -n 1 && yes | head -n 1\ncat missing | sort || true\ncase a in\na|b)\n;;\nesac\n\
                    [ -d absent ] && rm -r absent\ncat >made <<EOF\na && b\nEOF\n\
                    echo 'c &&\nd && e' >>made\nif false && true\nthen exit 1\nfi";
    let run = world.sh(&["--setup", harmless], "cat made").exits(0);
    assert_eq!(run.stdout, "a && b\nc &&\nd && e\n");
}
