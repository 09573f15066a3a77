//! Tests lock files, index settings and the project's own packages, with the real installers.

use std::{fs, path::Path};

use schedhost_test_support::{require, suite};

use crate::world::{GATE, Running, World, assert_contains, require_numpy, require_ssh};

const PRINT_SIX_VERSION: [&str; 5] =
    ["run", "--", "python", "-c", "import six; print(six.__version__)"];
const SETUPTOOLS: &str =
    "[build-system]\nrequires = ['setuptools']\nbuild-backend = 'setuptools.build_meta'\n";

/// Returns a world whose machines have uv, or skips the test if uv is unavailable.
macro_rules! world_with_uv {
    () => {{
        let uv = require_numpy!().join("uv");
        let world = World::new();
        let bin = world.out("bin");
        fs::create_dir(&bin).unwrap();
        std::os::unix::fs::symlink(uv, bin.join("uv")).unwrap();
        world.with_programs(&bin)
    }};
}

fn project(name: &str, more: &str) -> String {
    format!("[project]\nname = '{name}'\nversion = '1.2'\nrequires-python = '>=3.9'\n{more}\n")
}

#[track_caller]
fn uv(world: &World, arguments: &[&str]) {
    Running::start(world.program("uv").args(arguments)).finish().exits(0);
}

#[track_caller]
fn python(world: &World, code: &str) -> String {
    world.ok(&["run", "--", "python", "-c", code]).trim().to_owned()
}

/// Writes a wheel of the package `schedhost_test_wheel`, whose module holds `value`.
fn write_wheel(folder: &Path, value: &str) {
    const SCRIPT: &str = r#"import sys, zipfile
with zipfile.ZipFile("schedhost_test_wheel-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("schedhost_test_wheel.py", f"VALUE = {sys.argv[1]!r}")
    wheel.writestr("schedhost_test_wheel-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: schedhost_test_wheel\nVersion: 1\n")
    wheel.writestr("schedhost_test_wheel-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    wheel.writestr("schedhost_test_wheel-1.dist-info/RECORD", "")
with open("index.html", "w") as page:
    page.write('<a href="schedhost_test_wheel-1-py3-none-any.whl">schedhost_test_wheel-1-py3-none-any.whl</a>')"#;
    fs::create_dir_all(folder).unwrap();
    let mut python = std::process::Command::new("python3");
    assert!(python.args(["-c", SCRIPT, value]).current_dir(folder).status().unwrap().success());
}

#[test]
fn a_member_of_a_uv_workspace_comes_from_the_jobs_snapshot() {
    let world = world_with_uv!();
    let root = "dependencies = ['nets']\n[tool.uv.workspace]\nmembers = ['packages/*']\n\
                [tool.uv.sources]\nnets = { workspace = true }";
    world.write("pyproject.toml", &project("app", root));
    world.write("packages/nets/pyproject.toml", &project("nets", SETUPTOOLS));
    world.write("packages/nets/src/nets/__init__.py", "");
    for (is_locked, width) in [(false, "8"), (false, "16"), (true, "64"), (true, "1024")] {
        if is_locked {
            uv(&world, &["lock"]);
        }
        world.write("packages/nets/src/nets/__init__.py", &format!("WIDTH = {width}"));
        assert_eq!(python(&world, "import nets; print(nets.WIDTH)"), width);
    }
}

#[test]
fn a_local_package_or_wheel_in_a_requirements_file_is_never_stale() {
    let world = world_with_uv!();
    world.write("requirements.txt", "-r more/local.txt\n");
    world.write("more/local.txt", "./libs/nets\n--find-links wheels\nschedhost_test_wheel\n");
    world.write("libs/nets/pyproject.toml", &project("nets", SETUPTOOLS));
    for (width, value) in [("64", "old"), ("1024", "old"), ("1024", "new")] {
        world.write("libs/nets/nets.py", &format!("WIDTH = {width}"));
        write_wheel(&world.project().join("wheels"), value);
        let printed = python(
            &world,
            "import nets, schedhost_test_wheel; print(nets.WIDTH, schedhost_test_wheel.VALUE)",
        );
        assert_eq!(printed, format!("{width} {value}"));
    }
}

#[test]
fn a_conda_environment_follows_its_pip_requirements_and_runs_its_hooks_in_bash() {
    require!("conda environments", "micromamba", "bash");
    let world = World::new();
    world.write(
        "environment.yml",
        "channels: [conda-forge, nodefaults]\ndependencies:\n- python=3.12\n- pip\n- pip: [-r pins.txt]\n",
    );
    world.write(
        "hook.sh",
        "words=(one two)\n[[ ${#words[@]} == 2 ]] && export FROM_HOOK=${words[1]}\n",
    );
    world.configure(
        "[jobs.a]\ncommand = 'python -c \"import six; print(six.__version__)\"; echo $FROM_HOOK'\n\
         setup = 'mkdir -p $CONDA_PREFIX/etc/conda/activate.d; cp hook.sh $CONDA_PREFIX/etc/conda/activate.d'",
    );
    for version in ["1.15.0", "1.16.0"] {
        world.write("pins.txt", &format!("six=={version}"));
        assert_eq!(world.ok(&["run"]), format!("{version}\ntwo\n"));
    }
}

#[test]
fn a_running_job_never_imports_a_later_submissions_code() {
    for keys in ["", "setup_inputs = 'pyproject.toml'", "activate = '. @OUT@/venv/bin/activate'"] {
        let world = world_with_uv!();
        world.add_local("cpus = 2");
        uv(&world, &["venv", "--seed", world.out("venv").to_str().unwrap()]);
        world.write("pyproject.toml", &project("mine", SETUPTOOLS));
        world.write(
            "job.sh",
            &format!("touch @OUT@/begun-$SCHEDHOST_JOB_ID; {GATE}; python -c 'import mine'"),
        );
        world.configure(&format!(
            "[jobs.a]\ncommand = 'sh job.sh'\nsetup = 'uv pip install -e .'\n{keys}"
        ));
        for id in ["1", "2"] {
            world.write("src/mine/__init__.py", &format!("print({id})"));
            world.ok(&["run", "--detach"]);
            world.await_file(&format!("begun-{id}"));
        }
        world.open_gate();
        world.ok(&["wait", "1", "2"]);
        assert_eq!([world.ok(&["logs", "1"]), world.ok(&["logs", "2"])], ["1\n", "2\n"], "{keys}");
    }
}

#[test]
fn a_project_with_a_build_system_has_its_scripts_metadata_and_extensions() {
    require!("C extensions", "cc");
    let world = world_with_uv!();
    let keys = "[project.scripts]\nhello = 'mine:main'\n[tool.setuptools]\npackage-dir = { mine = 'lib' }\npackages = ['mine']";
    world.write("pyproject.toml", &(project("mine", keys) + SETUPTOOLS));
    world.write(
        "setup.py",
        "import setuptools\nsetuptools.setup(ext_modules=[setuptools.Extension('mine.fast', ['fast.c'])])",
    );
    world.write(
        "lib/__init__.py",
        "import ctypes, importlib.metadata, importlib.util\ndef main():\n    \
         fast = ctypes.CDLL(importlib.util.find_spec('mine.fast').origin)\n    \
         print(importlib.metadata.version('mine'), fast.answer())",
    );
    for answer in [41, 42] {
        world.write("fast.c", &format!("int answer(void) {{ return {answer}; }}"));
        assert_eq!(world.ok(&["run", "--", "hello"]), format!("1.2 {answer}\n"));
    }
}

#[test]
fn a_build_system_that_fails_stops_only_a_job_whose_list_names_it() {
    let world = world_with_uv!();
    world.write("setup.py", "import setuptools\nraise SystemExit('Error: no CUDA here')");
    world.write("requirements.txt", "six==1.16.0");
    let run =
        world.run(&PRINT_SIX_VERSION).exits(0).says(&["warning", "installing the project failed"]);
    assert_eq!(run.stdout, "1.16.0\n");

    world.write("requirements.txt", "-e .");
    world.run(&PRINT_SIX_VERSION).exits(1).says(&["installing requirements.txt failed"]);
}

#[test]
fn what_a_job_does_to_its_environment_reaches_no_other_job() {
    let world = world_with_uv!();
    world.write("requirements.txt", "six==1.16.0");
    let upgrade = "pip install -q six==1.17.0 && python -c 'import six; print(six.__version__)'";
    assert_eq!(world.sh(&[], upgrade).exits(0).stdout, "1.17.0\n");
    let next = world.run(&PRINT_SIX_VERSION).exits(0);
    assert_eq!((next.stdout.as_str(), next.stderr.contains("installing")), ("1.16.0\n", false));

    python(&world, "import six; open(six.__file__, 'a').write('__version__ = 0')");
    assert_eq!(world.run(&PRINT_SIX_VERSION).exits(0).says(&["six.py"]).stdout, "1.16.0\n");
}

#[test]
fn the_locks_of_poetry_pdm_and_pep_751_are_honoured() {
    let locks: [(&str, &[&str]); 3] = [
        ("poetry.lock", &["tool", "run", "poetry", "lock"]),
        ("pdm.lock", &["tool", "run", "--with=hishel<2", "pdm", "lock"]),
        ("pylock.toml", &["pip", "compile", "pyproject.toml", "-o", "pylock.toml"]),
    ];
    for (lock, command) in locks {
        let world = world_with_uv!().with_variable("PDM_CHECK_UPDATE", "false");
        world.write("pyproject.toml", &project("mine", "dependencies = ['six==1.15.0']"));
        uv(&world, command);
        world.write("pyproject.toml", &project("mine", "dependencies = ['six>=1.15']"));
        // These commands keep the locked version, and record that it fits the looser requirement.
        match lock {
            "poetry.lock" => uv(&world, command),
            "pdm.lock" => uv(&world, &[command, &["--update-reuse"]].concat()),
            _ => {}
        }
        let run = world.run(&PRINT_SIX_VERSION).exits(0).says(&[&format!("installing {lock}")]);
        assert_eq!(run.stdout, "1.15.0\n", "{lock}");
    }
}

#[test]
fn a_pin_that_cannot_be_honoured_is_refused_by_name() {
    let world = world_with_uv!();
    world.write("pyproject.toml", &project("mine", "dependencies = ['six']"));
    world.write("pixi.lock", "version: 6");
    world.run(&PRINT_SIX_VERSION).exits(1).says(&["pixi.lock cannot be installed"]);

    fs::remove_file(world.project().join("pixi.lock")).unwrap();
    world.write(".python-version", "3.99\n");
    world.run(&PRINT_SIX_VERSION).exits(1).says(&["Python 3.99, which .python-version asks for"]);
}

#[test]
fn the_python_of_a_python_version_file_is_used() {
    let Some(other) = std::env::var_os("SCHEDHOST_TEST_TORCH") else {
        return suite::skip("a second Python", "PyTorch's environment");
    };
    let other = Path::new(&other).join("bin/python3");
    let world = world_with_uv!();
    let show = "import sys; print('%d.%d' % sys.version_info[:2])";
    let version = Running::start(world.program(&other).args(["-c", show])).finish().stdout;
    let version = version.trim();
    std::os::unix::fs::symlink(&other, world.out(&format!("bin/python{version}"))).unwrap();
    // Under pyenv, `python3` would follow the file by itself.
    let usual = require_numpy!().join("python3").canonicalize().unwrap();
    std::os::unix::fs::symlink(usual, world.out("bin/python3")).unwrap();
    world.write(".python-version", &format!("{version}\r\n"));
    assert_eq!(python(&world, show), version);
    world.write("requirements.txt", "six");
    assert_eq!(python(&world, show), version);
}

#[test]
fn the_index_in_pips_settings_is_used_by_uv_and_by_pip_where_uv_is_unavailable() {
    require_ssh!();
    for (world, installer) in [(world_with_uv!(), "uv"), (World::new(), "pip")] {
        if installer == "pip" && suite::program("uv").is_some() {
            continue;
        }
        let server = world.add_machine("lab", "");
        world.write("requirements.txt", "schedhost_test_wheel");
        for index in ["first", "second"] {
            write_wheel(&world.out(index).join("schedhost-test-wheel"), index);
            world.write(
                server.home().join(".config/pip/pip.conf"),
                &format!(
                    "[global]\nindex_url = file://@OUT@/{index}\nfind-links =\n  @OUT@/none\n"
                ),
            );
            let show =
                "cat $VIRTUAL_ENV/lib/*/site-packages/schedhost_test_wheel-1.dist-info/INSTALLER
                python -c 'import schedhost_test_wheel; print(schedhost_test_wheel.VALUE)'";
            let flags = ["--env", "PIP_INDEX_URL=", "--env", "PIP_FIND_LINKS="];
            assert_contains(&world.sh(&flags, show).exits(0).stdout, &[installer, index]);
        }
    }
}

#[test]
fn the_environment_stays_first_on_a_path_that_the_job_sets() {
    let world = world_with_uv!();
    world.write("requirements.txt", "six==1.16.0");
    world.write(world.out("tools/python"), "#!/bin/sh\necho hidden");
    world.write(world.out("tools/tool"), "#!/bin/sh\necho tool");
    world.write(world.out("active/python"), "#!/bin/sh\necho activated");
    let path = ["--env", "PATH=@OUT@/tools:/usr/bin:/bin"];
    let line = "tool; python -c 'import six; print(six.__version__)'";
    assert_eq!(world.sh(&path, line).exits(0).stdout, "tool\n1.16.0\n");
    let activated = [&path[..], &["--activate", "PATH=@OUT@/active:$PATH"]].concat();
    assert_eq!(world.sh(&activated, line).exits(0).stdout, "tool\nactivated\n");
}

#[test]
fn a_constraints_file_in_the_settings_counts_as_an_input() {
    let world = world_with_uv!();
    world.write("requirements.txt", "six");
    for version in ["1.15.0", "1.16.0"] {
        world.write("pins", &format!("six=={version}"));
        let run = [&["run", "--env", "PIP_CONSTRAINT=pins"], &PRINT_SIX_VERSION[1..]].concat();
        assert_eq!(world.ok(&run).trim(), version);
    }
}

#[test]
fn a_package_that_is_named_src_hides_no_other_module() {
    let world = world_with_uv!();
    world.write("setup.py", "import setuptools\nsetuptools.setup(name='mine', packages=['src'])");
    world.write("src/__init__.py", "");
    world.write("src/logging.py", "raise SystemExit(9)");
    for list in ["setup.py", "requirements.txt"] {
        assert_eq!(python(&world, "import logging, src; print(logging.INFO)"), "20", "{list}");
        world.write("requirements.txt", "six");
    }
}

#[test]
fn a_package_gets_its_version_from_git_and_its_dependencies_keep_theirs() {
    require!("versions from git", "git");
    let world = world_with_uv!();
    world.write(
        "pyproject.toml",
        "[project]\nname = 'mine'\ndynamic = ['version']\n[tool.setuptools_scm]\n\
         [build-system]\nrequires = ['setuptools', 'setuptools-scm']",
    );
    world.write("mine.py", "");
    world.write("requirements.txt", "--no-binary pluggy\npluggy==1.5.0");
    let tag = "git init -q && git add . && git -c user.name=t -c user.email=t@example.org commit -qm a && git tag v2.5";
    Running::start(world.program("sh").args(["-c", tag])).finish().exits(0);
    let versions =
        "from importlib.metadata import version; print(version('mine'), version('pluggy'))";
    assert_eq!(python(&world, versions), "2.5 1.5.0");
}

#[test]
fn a_library_that_setup_installs_in_the_users_environment_comes_from_the_jobs_snapshot() {
    let world = world_with_uv!();
    uv(&world, &["venv", world.out("venv").to_str().unwrap()]);
    world.write("libs/nets/pyproject.toml", &project("nets", SETUPTOOLS));
    world.write("libs/nets/src/nets.py", "");
    let flags =
        ["--activate", ". @OUT@/venv/bin/activate", "--setup", "uv pip install -e libs/nets"];
    let check = "python -c 'import nets, os; assert nets.__file__.startswith(os.getcwd())'";
    world.sh(&flags, check).exits(0);
}

#[test]
fn a_job_finds_the_modules_that_an_earlier_one_compiled() {
    let world = world_with_uv!().with_variable("PYTHONDONTWRITEBYTECODE", "1");
    world.write("requirements.txt", "six");
    let is_compiled =
        "import importlib.util, os; print(os.path.exists(importlib.util.find_spec('six').cached))";
    assert_eq!(python(&world, is_compiled), "False");
    python(&world, "import six");
    assert_eq!(python(&world, is_compiled), "True");
}
