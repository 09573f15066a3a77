//! Python environments, built for real from the package index, and `setup`.

use schedhost_test_support::require;

use crate::world::{Running, World, assert_contains, require_numpy, require_ssh};

const PROBE: [&str; 5] =
    ["run", "--", "python", "-c", "import six, sys; print(six.__version__, sys.prefix)"];
const PYPROJECT: &str = "[project]\nname = 'mine'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['six==1.16.0']\n";

#[test]
fn requirements_are_installed_once_for_their_content() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    world.write("requirements.txt", "-r more/base.txt  # the real list\n");
    world.write("more/base.txt", "six==1.16.0\n");
    let first = world.run(&PROBE).exits(0).says(&["installing requirements.txt"]).stdout;
    assert!(first.starts_with("1.16.0 "));

    world.write("train.py", "# an edit to something else");
    let again = world.run(&PROBE).exits(0);
    assert_eq!((again.stdout, again.stderr.contains("installing")), (first, false));

    world.write("more/base.txt", "six==0.0.0.1\n");
    world
        .run(&PROBE)
        .exits(1)
        .says(&["installing requirements.txt failed", "No matching distribution"]);
    assert_contains(&world.run(&["logs"]).exits(0).stderr, &["six==0.0.0.1"]);
    world.assert_nothing_left();
}

#[test]
fn a_pyproject_gives_its_dependencies_and_the_job_imports_its_own_copy() {
    let world = World::new();
    world.write("pyproject.toml", PYPROJECT);
    for version in ["1", "2"] {
        world.write(
            "src/mine/__init__.py",
            &format!("import six; print(six.__version__, {version})"),
        );
        assert_eq!(
            world.ok(&["run", "--", "python", "-c", "import mine"]),
            format!("1.16.0 {version}\n")
        );
    }
}

#[test]
fn a_uv_lock_outranks_its_pyproject() {
    let world = World::new().with_programs(&require_numpy!());
    world.write("pyproject.toml", PYPROJECT);
    Running::start(world.program("uv").arg("lock").env("UV_PYTHON_DOWNLOADS", "never"))
        .finish()
        .exits(0);
    world.write("pyproject.toml", &PYPROJECT.replace("==1.16.0", ""));
    let run = Running::start(world.command(&PROBE).env("UV_PYTHON_DOWNLOADS", "never")).finish();
    assert!(run.exits(0).says(&["installing uv.lock"]).stdout.starts_with("1.16.0 "));
}

#[test]
fn an_environment_yml_is_built_by_conda_and_can_be_activated_by_name() {
    require!("conda environments", "micromamba");
    let world = World::new();
    world.write(
        "environment.yml",
        "name: unused\nchannels: [conda-forge, nodefaults]\ndependencies: [zstd]\n",
    );
    let find = "command -v zstd; echo $CONDA_PREFIX";
    let found = world.sh(&[], find).exits(0).stdout;
    let (program, prefix) = found.trim().split_once('\n').unwrap();
    assert_eq!(program, format!("{prefix}/bin/zstd"));
    assert_eq!(
        world.sh(&["--activate", &format!("micromamba activate {prefix}")], find).exits(0).stdout,
        found
    );
}

#[test]
fn activate_uses_what_exists_and_installs_nothing() {
    require_ssh!();
    let world = World::new();
    let server = world.add_machine("lab", "activate = 'source ~/env/activate'");
    world.write(
        server.home().join("env/activate"),
        "[[ $# = 0 ]] && echo noise && export WHICH=machine",
    );
    world.write("requirements.txt", "this would not install");
    assert_eq!(world.ok(&["run", "--", "printenv", "WHICH"]), "machine\n");
    assert_eq!(
        world.ok(&["run", "--activate", "export WHICH=job", "--", "printenv", "WHICH"]),
        "job\n"
    );
    world
        .sh(&["--activate", "source nowhere"], "touch @OUT@/ran")
        .exits(1)
        .says(&["`activate` command failed"]);
    assert!(!world.out("ran").exists());
}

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
fn a_local_job_has_the_environment_of_the_terminal_that_submitted_it() {
    let world = World::new();
    let mut first =
        world.command(&["run", "-d", "--secret", "TOKEN", "--cpus", "0", "--", "sleep", "600"]);
    Running::start(first.env("TOKEN", "t").env("WHO", "first")).finish().exits(0);
    let mut second = world.command(&["run", "--", "echo ${TOKEN-unset} $WHO"]);
    assert_eq!(
        Running::start(second.env("WHO", "second")).finish().exits(0).stdout,
        "unset second\n"
    );
}
