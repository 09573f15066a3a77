//! Tests what a job gets from its machine: the variables in `~/.schedhost-environment`, and a
//! `python`.

use std::{fs, os::unix::fs::symlink, path::Path};

use schedhost_test_support::suite;

use crate::world::{Running, World, has_root, require_ssh};

const ENVIRONMENT_FILE: &str = ".schedhost-environment";

/// Saves variables as an image's boot script would. The stand-ins for `nvidia-smi` and `micromamba`
/// can be found only through the saved PATH.
fn save_image_variables(world: &World, home: &Path) {
    world.write(
        world.out("image/nvidia-smi"),
        "#!/bin/sh\ncase $1 in --query-gpu=*) echo '0, GPU-a, 9, T4'; echo '1, GPU-b, 9, L4' ;; esac\n",
    );
    world.write(
        world.out("image/micromamba"),
        "#!/bin/sh\nmkdir -p \"$5/bin\"; echo \"$FROM_IMAGE\" >@OUT@/installer\n",
    );
    world.write(
        home.join(ENVIRONMENT_FILE),
        "export PATH=@OUT@/image:$PATH\n\
         export FROM_IMAGE='two\nlines'\n\
         export OWN=image SECRET=image CUDA_VISIBLE_DEVICES=0,1\n",
    );
}

fn assert_the_file_applies_and_the_job_outranks_it(world: &World) {
    world.write("environment.yml", "dependencies: []\n");
    world.configure(
        "[jobs.show]\ngpu = 'L4'\nenv = { OWN = 'job' }\nsecrets = ['SECRET']\n\
         setup = 'echo \"$FROM_IMAGE\" >made'\n\
         command = 'echo $FROM_IMAGE, $(cat made), $OWN $CUDA_VISIBLE_DEVICES ${#SECRET}'",
    );
    let run = Running::start(world.command(&["run"]).env("SECRET", "ten-digits"));
    assert_eq!(run.finish().exits(0).stdout, "two lines, two lines, job 1 10\n");
    assert_eq!(world.read("installer"), "two\nlines\n");
}

#[test]
fn the_environment_file_applies_over_ssh() {
    require_ssh!();
    let world = World::new();
    let server = world.add_machine("lab", "");
    save_image_variables(&world, &server.home());
    assert_the_file_applies_and_the_job_outranks_it(&world);
}

#[test]
fn the_environment_file_applies_on_this_machine() {
    let world = World::new();
    save_image_variables(&world, &world.home());
    assert_the_file_applies_and_the_job_outranks_it(&world);
}

#[test]
fn a_file_that_appears_after_the_login_counts_and_a_broken_one_is_named() {
    require_ssh!();
    let world = World::new();
    let server = world.add_machine("lab", "");
    let _scheduler = world.serve();
    let show = || world.sh(&[], "echo ${LATE-unset}");
    assert_eq!(show().exits(0).stdout, "unset\n");
    world.write(server.home().join(ENVIRONMENT_FILE), "export LATE=set\n");
    assert_eq!(show().exits(0).stdout, "set\n");
    world.write(server.home().join(ENVIRONMENT_FILE), "export LATE='set\n");
    show().exits(1).says(&[ENVIRONMENT_FILE, "correct that file"]);
}

/// Limits the machine's PATH to a folder with all of the system's programs except `python*` and
/// `pip*`, and returns that folder.
fn hide_python_and_pip(world: &World, home: &Path) -> std::path::PathBuf {
    let folder = world.out("programs");
    fs::create_dir(&folder).unwrap();
    for program in ["/usr/bin", "/bin"].into_iter().flat_map(fs::read_dir).flatten().flatten() {
        let name = program.file_name().into_string().unwrap();
        if !name.starts_with("python") && !name.starts_with("pip") {
            symlink(program.path(), folder.join(name)).ok();
        }
    }
    world.write(home.join(ENVIRONMENT_FILE), "export PATH=@OUT@/programs\n");
    folder
}

#[test]
fn python_and_pip_mean_python3_and_pip3_only_where_they_are_missing() {
    let world = World::new();
    let programs = hide_python_and_pip(&world, &world.home());
    let add = |name| world.write(programs.join(name), &format!("#!/bin/sh\necho {name} \"$1\"\n"));
    assert_eq!(world.sh(&[], "command -v python pip || echo none").exits(0).stdout, "none\n");

    add("python3");
    add("pip3");
    assert_eq!(world.ok(&["run", "--", "python", "a b"]), "python3 a b\n");
    world.write("train.py", "#!/usr/bin/env python\n");
    world
        .configure("[jobs.all]\nsetup = 'python a >made'\ncommand = 'cat made; ./train.py; pip b'");
    assert_eq!(world.ok(&["run"]), "python3 a\npython3 ./train.py\npip3 b\n");

    add("python");
    assert_eq!(world.sh(&[], "python a; pip b").exits(0).stdout, "python a\npip3 b\n");
}

#[test]
fn conda_is_found_under_opt() {
    if !has_root("conda under /opt") {
        return;
    }
    if !World::new()
        .program("unshare")
        .args(["-m", "true"])
        .status()
        .is_ok_and(|exit| exit.success())
    {
        return suite::skip("conda under /opt", "a mount namespace");
    }
    for folder in ["miniforge3", "anaconda3"] {
        let world = World::new();
        let programs = hide_python_and_pip(&world, &world.home());
        fs::remove_file(programs.join("conda")).ok();
        let conda = format!("#!/bin/sh\necho 'conda() {{ export ACTIVE={folder}; }}'\n");
        world.write(world.out(&format!("opt/{folder}/bin/conda")), &conda);
        let script = r#"mount --bind "$1" /opt &&
            exec "$0" run --activate 'conda activate base' -- printenv ACTIVE"#;
        let mut command = world.program("unshare");
        command.args(["-m", "sh", "-c", script, env!("CARGO_BIN_EXE_schedhost")]);
        let run = Running::start(command.arg(world.out("opt"))).finish();
        assert_eq!(run.exits(0).stdout.trim(), folder);
    }
}
