//! Tests what a job finds around it: its folder, its commit, its thread counts and its script.

use schedhost_test_support::require;

use crate::world::{GATE, Running, World, assert_contains, require_numpy, require_ssh};

#[test]
fn a_jobs_folder_has_the_same_path_in_every_attempt() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "cpus = 4");
    world.write(
        "train.sh",
        r#"test ! -e litter || exit 9; touch litter
        [ ! -e ckpt/last ] || cat "$(cat ckpt/last)" || exit 8
        mkdir -p ckpt; step=$(pwd -P)/ckpt/step-$SCHEDHOST_ATTEMPT
        echo "saved $SCHEDHOST_ATTEMPT" >"$step"; echo "$step" >ckpt/last
        pwd -P >>@OUT@/folders-$SCHEDHOST_RANK
        until [ "$(cat @OUT@/folders-* | wc -l)" -ge $((2 * SCHEDHOST_ATTEMPT)) ]; do sleep 0.05; done
        [ "$SCHEDHOST_ATTEMPT" = 3 ]"#,
    );
    let flags = ["--nodes", "2", "--checkpoint", "ckpt", "--retries", "1"];
    world.sh(&flags, "sh train.sh").exits(1);
    world.ok(&["resume", "1"]);
    assert_contains(&world.ok(&["logs", "1"]), &["[0] saved 2", "[1] saved 2"]);
    for rank in ["0", "1"] {
        let folders = world.read(&format!("folders-{rank}"));
        let first = folders.lines().next().unwrap();
        assert_eq!(Vec::from_iter(folders.lines()), [first; 3]);
    }
}

#[test]
fn the_commit_is_recorded_and_given_to_the_job() {
    require!("git commits", "git");
    let world = World::new();
    let git = |arguments: &str| {
        let mut git = world.program("git");
        git.args(["-c", "user.name=t", "-c", "user.email=t@example.org"])
            .args(arguments.split(' '));
        Running::start(&mut git).finish().exits(0).stdout
    };
    let line = "echo ${SCHEDHOST_GIT_COMMIT-none} ${SCHEDHOST_GIT_DIRTY-none}";
    git("init -q");
    assert_eq!(world.sh(&[], line).exits(0).stdout, "none none\n");
    assert!(world.job("1")["commit"].is_null());

    git("commit -q --allow-empty -m first");
    let commit = git("rev-parse HEAD");
    let commit = commit.trim();
    assert_eq!(world.sh(&[], line).exits(0).stdout, format!("{commit} 0\n"));
    world.write("untracked.py", "");
    assert_eq!(world.sh(&[], line).exits(0).stdout, format!("{commit} 1\n"));
    let job = world.job("3");
    assert_eq!((job["commit"].as_str(), job["dirty"].as_bool()), (Some(commit), Some(true)));
    world.ok(&["report", "3", "--output", "@OUT@/report.html"]);
    for text in [world.ok(&["show", "3"]), world.read("report.html")] {
        assert_contains(&text, &[&format!("{commit} (dirty)")]);
    }
}

#[test]
fn only_an_explicit_cpus_limits_the_threads() {
    let world = World::new().with_programs(&require_numpy!());
    world.add_local("cpus = 8");
    let line = "python -c 'import numpy, threadpoolctl; print(threadpoolctl.threadpool_info()[0][\"num_threads\"])'";
    let by_hand = Running::start(world.program("sh").args(["-c", line])).finish().exits(0).stdout;
    assert_eq!(world.sh(&[], line).exits(0).stdout, by_hand);
    assert_eq!(world.sh(&["--cpus", "1"], line).exits(0).stdout, "1\n");

    let show = "echo $OMP_NUM_THREADS ${MKL_NUM_THREADS-unset}";
    assert_eq!(world.sh(&["--cpus", "3"], show).exits(0).stdout, "3 3\n");
    let own = ["--cpus", "3", "--env", "OMP_NUM_THREADS=5"];
    assert_eq!(world.sh(&own, show).exits(0).stdout, "5 unset\n");
}

#[test]
fn scripts_of_any_length_run() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    let shell = "count=$((count + 1))\n".repeat(30_000);
    let python = "count += 1\n".repeat(30_000);
    world.configure(&format!(
        "[jobs.shell]\nsetup = '''{shell}echo $count >made'''\ncommand = '''{shell}echo $count $(cat made)'''\n\
         [jobs.python]\ncommand = ['python3', '-c', '''count = 0\n{python}print(count)''']"
    ));
    assert_eq!(world.ok(&["run", "--job", "shell"]), "30000 30000\n");
    assert_eq!(world.ok(&["run", "--job", "python"]), "30000\n");
}

#[test]
fn a_scheduler_without_the_secret_downloads_no_log_that_may_hold_it() {
    const SECRET: &str = "hunter2-hunter2";
    for is_supplied in [false, true] {
        let world = World::new();
        let with_secret =
            |arguments: &[&str]| Running::start(world.command(arguments).env("TOKEN", SECRET));
        let line = format!(
            "touch @OUT@/begun; until [ -e @OUT@/print ]; do sleep 0.05; done
            echo is $TOKEN; echo Error: $TOKEN >&2; touch @OUT@/printed; {GATE}; exit 3"
        );
        with_secret(&["run", "--detach", "--secret", "TOKEN", "--", &line]).finish().exits(0);
        world.await_file("begun");
        world.ok(&["stop"]);
        world.write(world.out("print"), "");
        world.await_file("printed");

        let wait = world.start(&["wait"]);
        world.await_shown("1", "is not downloaded while the secret TOKEN is unknown");
        let resume = is_supplied.then(|| with_secret(&["resume", "1"]));
        if is_supplied {
            schedhost_test_support::wait::until("the log is masked", || {
                world.ok(&["logs", "1"]) == "is ***************\n"
            });
        }
        world.open_gate();
        let stderr = wait.finish().exits(3).stderr;
        if let Some(resume) = resume {
            resume.finish();
        }
        assert_eq!(stderr.contains("it stays in"), !is_supplied, "{stderr}");
        for file in crate::world::files(&world.project()) {
            let bytes = std::fs::read(&file).unwrap_or_default();
            assert!(!String::from_utf8_lossy(&bytes).contains(SECRET), "{}", file.display());
        }
    }
}
