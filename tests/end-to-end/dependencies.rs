//! Tests that a job starts with the outputs of the jobs that it depends on.

use std::fs;

use crate::world::{World, output, require_ssh};

#[test]
fn a_job_reads_the_outputs_of_earlier_jobs_and_not_the_projects_old_copy() {
    require_ssh!();
    let world = World::new();
    let _server = world.add_machine("lab", "");
    world.write("out/model.txt", "stale ");
    world.configure(
        r#"[jobs.prepare]
        command = 'printf "tokens " >tokens; printf "first " >out/model.txt'
        [jobs.train]
        after = 'prepare'
        command = 'printf "trained " >out/model.txt; ln -s model.txt out/best; mkdir ckpt; head -c 17000000 /dev/zero >ckpt/a'
        outputs = 'out/'
        checkpoint = 'ckpt'
        [jobs.eval]
        after = 'train'
        command = 'cat tokens out/model.txt out/best >score; wc -c <ckpt/a >>score'"#,
    );
    world.ok(&["run"]);
    let eval = world.job("eval");
    let score = fs::read_to_string(output(&eval, "score")).unwrap();
    assert_eq!(score, "tokens trained trained 17000000\n");
    assert!(!output(&eval, "out").exists(), "its inputs are not its outputs");

    fs::remove_dir_all(output(&world.job("train"), "")).unwrap();
    world.run(&["run", "--job", "eval"]).exits(1).says(&["results of job 2", "is gone"]);
}

#[test]
fn the_jobs_of_a_sweep_and_jobs_that_wrote_one_path_get_a_folder_each() {
    let world = World::new();
    world.write("model", "stale");
    world.configure(
        "[jobs.train]\ncommand = 'echo {lr} | tee model >log-{lr}'\nmatrix = { lr = [1, 2] }\n\
         [jobs.a]\ncommand = 'echo a >same'\n[jobs.b]\ncommand = 'echo b >same'\n\
         [jobs.pick]\nafter = ['train', 'a', 'b']\ncommand = 'grep -r . --exclude=*.toml . | LC_ALL=C sort'",
    );
    world.ok(&["run"]);
    let expected = [
        "./inputs/a/same:a",
        "./inputs/b/same:b",
        "./inputs/train[lr=1]/log-1:1",
        "./inputs/train[lr=1]/model:1",
        "./inputs/train[lr=2]/log-2:2",
        "./inputs/train[lr=2]/model:2",
        "./log-1:1",
        "./log-2:2",
    ];
    assert_eq!(Vec::from_iter(world.ok(&["logs", "pick"]).lines()), expected);
}

#[test]
fn an_input_is_never_written_through_a_link_that_leaves_the_project() {
    let world = World::new();
    world.write(world.out("elsewhere/model"), "precious");
    std::os::unix::fs::symlink(world.out("elsewhere"), world.project().join("out")).unwrap();
    world.configure(
        "[jobs.a]\ncommand = 'rm out; mkdir out; echo new >out/model'\n\
         [jobs.b]\nafter = 'a'\ncommand = 'grep new out/model'",
    );
    world.ok(&["run"]);
    assert_eq!(world.read("elsewhere/model"), "precious");
}

#[test]
fn neither_a_job_nor_its_setup_finds_a_step_of_an_older_run() {
    let world = World::new();
    for file in ["store/step-900/model", "store/step-900/extra", "store/vocabulary"] {
        world.write(file, "old");
    }
    std::os::unix::fs::symlink("store", world.project().join("link")).unwrap();
    world.configure(
        "[jobs.train]\noutputs = ['store/', 'link/more']\n\
         command = 'mkdir store/step-100; echo $SCHEDHOST_JOB_ID | tee link/more >store/step-100/model'\n\
         [jobs.eval]\nafter = 'train'\nsetup = 'cat store/step-*/model >converted'\n\
         command = 'cat converted store/step-*/* link/more link/vocabulary'",
    );
    for id in [1, 3] {
        world.ok(&["run"]);
        assert_eq!(world.ok(&["logs", "eval"]), format!("{id}\n{id}\n{id}\nold"));
    }
}

#[test]
fn an_input_that_is_overwritten_with_its_size_and_time_kept_is_an_output() {
    let world = World::new();
    world.configure(
        "[jobs.a]\ncommand = 'echo 1 >best; echo 2 >model'\n\
         [jobs.b]\nafter = 'a'\ncommand = 'cp -p best model'",
    );
    world.ok(&["run"]);
    assert_eq!(fs::read_to_string(output(&world.job("b"), "model")).unwrap(), "1\n");
}
