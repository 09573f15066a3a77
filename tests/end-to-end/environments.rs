//! Tests Python environments, which are really built from the package index.

use schedhost_test_support::require;

use crate::world::{Running, World, assert_contains, require_numpy, require_ssh};

const PROBE: [&str; 5] = ["run", "--", "python", "-c", "import six; print(six.__version__)"];
const PYPROJECT: &str = "[project]\nname = 'mine'\nversion = '1'\nrequires-python = '>=3.9'\ndependencies = ['six==1.16.0']\n";

#[test]
fn requirements_are_installed_once_for_their_content() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    world.write("requirements.txt", "-r more/base.txt  # the real list\n");
    world.write("more/base.txt", "six==1.16.0\n");
    let first = world.run(&PROBE).exits(0).says(&["installing requirements.txt"]).stdout;
    assert_eq!(first, "1.16.0\n");

    world.write("train.py", "# an edit to something else");
    let again = world.run(&PROBE).exits(0);
    assert_eq!((again.stdout, again.stderr.contains("installing")), (first, false));

    world.write("more/base.txt", "six==0.0.0.1\n");
    world.run(&PROBE).exits(1).says(&["installing requirements.txt failed", "No solution found"]);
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
    assert_eq!(run.exits(0).says(&["installing uv.lock"]).stdout, "1.16.0\n");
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

    let own = world.out("own").display().to_string();
    let create = ["create", "-q", "-y", "-f", "environment.yml", "-p", &own];
    Running::start(world.program("micromamba").args(create)).finish().exits(0);
    let activated = world.sh(&["--activate", &format!("micromamba activate {own}")], find);
    assert_eq!(activated.exits(0).stdout, format!("{own}/bin/zstd\n{own}\n"));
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
