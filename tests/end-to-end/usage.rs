//! Tests the samples of what jobs use, and the report of a job that was killed for memory.

use std::{
    fs,
    path::{Path, PathBuf},
};

use schedhost_test_support::{suite, wait};
use serde_json::{Value, json};

use crate::{
    gpus::with_gpus,
    renting::{Provider, Rig, TOTAL},
    world::{GATE, Outcome, Running, World, assert_contains, each},
};

/// Sets what the stand-in for `nvidia-smi` says about the use of its GPUs.
fn set_gpu_use(world: &World, table: &str) {
    fs::write(world.out("use.new"), table).unwrap();
    fs::rename(world.out("use.new"), world.out("use")).unwrap();
}

/// Waits for a sample of the job's first member for which `condition` holds.
fn await_sample(world: &World, job: &str, condition: impl Fn(&Value) -> bool) -> Value {
    wait::for_value("the job has the expected sample", || {
        let sample = world.job(job)["members"][0]["usage"]["now"].clone();
        (!sample.is_null() && condition(&sample)).then_some(sample)
    })
}

#[test]
fn gpu_use_is_shown_while_a_job_runs_and_its_summary_outlasts_the_scheduler() {
    let world = with_gpus();
    world.add_local("cpus = 8");
    set_gpu_use(&world, "0, 100, 2048\n1, 80, 1024\n2, 7, 7\n");
    let job = world.detach(&["--gpus", "2", "--gpu", "rtx_4090"], GATE);
    let sample = await_sample(&world, &job, |_| true);
    assert_eq!([&sample["gpu_percent"], &sample["gpu_memory_mib"]], [90, 3072]);
    assert_contains(&world.ok(&["ps"]), &["USAGE", "GPU 90%, VRAM 3.0 GiB"]);
    assert_contains(&world.ok(&["show", &job]), &["now  GPU 90%", "peak GPU 90%"]);
    assert_contains(&world.ok(&["machines"]), &["ours (GPU 80%, VRAM 1.0 GiB)", "RAM "]);
    let machines = world.run(&["machines", "--json"]).exits(0).json();
    let gpus = machines["machines"][0]["gpus"].as_array().unwrap();
    assert_eq!(each(gpus, "used_percent"), json!([100, 80, null]));

    world.ok(&["stop"]);
    set_gpu_use(&world, "0, 10, 8192\n1, 10, 0\n");
    let scheduler = world.serve();
    await_sample(&world, &job, |sample| sample["gpu_percent"] == 10);
    // The scheduler stores its first sample at once, and this later one only as the job ends.
    set_gpu_use(&world, "0, 10, 9216\n1, 10, 0\n");
    await_sample(&world, &job, |sample| sample["gpu_memory_mib"] == 9216);
    world.open_gate();
    world.ok(&["wait", &job]);
    scheduler.kill();

    let usage = &world.job(&job)["members"][0]["usage"];
    assert_eq!(usage["now"], Value::Null);
    assert_eq!([&usage["peak"]["gpu_percent"], &usage["peak"]["gpu_memory_mib"]], [90, 9216]);
    assert!((11..90).contains(&usage["mean"]["gpu_percent"].as_u64().unwrap()), "{usage}");
    world.ok(&["report", &job, "--output", "@OUT@/report.html"]);
    assert_contains(&world.read("report.html"), &["peak VRAM", "<td>90%</td>", "<td>9.0 GiB</td>"]);
}

#[test]
fn machines_shows_what_is_used_on_a_rental() {
    let Some(rig) = Rig::new(Provider::Vast) else { return };
    rig.add_cloud("poll = '100ms'", Some(TOTAL));
    rig.add_job(&format!("command = '{GATE}'"));
    let run = rig.start(&["run"]);
    rig.await_instance("running");
    await_sample(&rig, "1", |_| true);
    let listed = rig.ok(&["machines"]);
    assert_contains(listed.split_once("RENTAL").unwrap().1, &["USAGE", "CPUs", "RAM"]);
    rig.open_gate();
    run.finish().exits(0);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_gpu_that_is_shared_or_gives_no_figures_is_unknown_and_not_zero() {
    let world = with_gpus();
    world.add_local("cpus = 8");
    set_gpu_use(&world, "0, 55, 2048\n1, 55, 2048\n2, [N/A], [Insufficient Permissions]\n");
    let shared = world.detach(&["--gpus", "0.5", "--gpu", "rtx_4090"], GATE);
    let silent = world.detach(&["--vram", "80"], GATE);
    for job in [shared, silent] {
        let sample = await_sample(&world, &job, |_| true);
        assert!(sample["gpu_percent"].is_null() && sample["gpu_memory_mib"].is_null(), "{sample}");
    }
    assert_contains(&world.ok(&["machines"]), &["50% free (GPU 55%, VRAM 2.0 GiB)"]);
}

/// Four forked workers share 200 MiB, while the work is done by children that soon end.
const FORKING_PROGRAM: &str = r#"
import os, time
shared = b"x" * (200 << 20)
for _ in range(4):
    if os.fork() == 0:
        time.sleep(600)
open("@OUT@/forked", "w").close()
while True:
    if os.fork() == 0:
        while time.process_time() < 0.02:
            pass
        os._exit(0)
    os.wait()
"#;

#[test]
fn ended_children_count_as_cpu_use_and_shared_memory_counts_once() {
    let world = with_gpus();
    world.add_local("cpus = 2");
    world.write("forking.py", FORKING_PROGRAM);
    let busy = world.detach(&[], "exec python3 forking.py");
    let quiet = world.detach(&[], "exec sleep 600");
    world.await_file("forked");
    let sample = await_sample(&world, &busy, |sample| {
        sample["cpus"].as_f64() > Some(0.15) && sample["memory_mib"].as_u64() >= Some(200)
    });
    assert!(sample["cpus"].as_f64() < Some(1.5), "{sample}");
    assert!(sample["memory_mib"].as_u64() < Some(400), "{sample}");
    let sample = await_sample(&world, &quiet, |sample| sample["cpus"] == 0.0);
    assert!(sample["memory_mib"].as_u64() < Some(50), "{sample}");
    assert!(!world.out("use-was-read").exists(), "jobs without GPUs need no nvidia-smi");
}

/// A real cgroup whose processes may use 1 GiB of memory in all.
struct MemoryCgroup(PathBuf);

impl MemoryCgroup {
    fn create() -> Option<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = memberships.lines().find_map(|line| line.split_once(":memory:"));
        let (parent, limit, swap) = match own {
            Some((_, own)) => {
                let parent = format!("/sys/fs/cgroup/memory{own}");
                (parent, "memory.limit_in_bytes", "memory.swappiness")
            }
            // In version 2, a cgroup that has processes cannot limit the memory of its children.
            None => ("/sys/fs/cgroup".into(), "memory.max", "memory.swap.max"),
        };
        let folder = Path::new(&parent).join(format!("schedhost-test-{}", std::process::id()));
        fs::create_dir(&folder).ok()?;
        let cgroup = Self(folder);
        fs::read(cgroup.0.join(limit)).ok()?;
        fs::write(cgroup.0.join(limit), "1G").ok()?;
        fs::write(cgroup.0.join(swap), "0").ok();
        Some(cgroup)
    }

    /// Runs a shell command as a job, with the scheduler and the agent in this cgroup too.
    fn run(&self, world: &World, flags: &[&str], line: &str) -> Outcome {
        let mut command = world.program("sh");
        command.args(["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#]).arg(&self.0);
        command.args([env!("CARGO_BIN_EXE_schedhost"), "run"]).args(flags);
        command.args(["--", "sh", "-c", line]);
        Running::start(&mut command).finish()
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        wait::until("the cgroup is empty", || fs::remove_dir(&self.0).is_ok());
    }
}

#[test]
fn a_job_that_was_killed_for_memory_says_so() {
    let Some(cgroup) = MemoryCgroup::create() else {
        return suite::skip("memory kills", "the right to create a memory cgroup");
    };
    let world = World::new();
    // `tail` keeps the endless line in memory, and the score makes it the kernel's first choice.
    let hog = "echo 1000 >/proc/self/oom_score_adj; exec tail /dev/zero";
    cgroup.run(&world, &[], hog).exits(137).says(&["was killed for lack of memory", "`memory`"]);
    assert_contains(&world.ok(&["show", "1"]), &["was killed for lack of memory"]);
    cgroup
        .run(&world, &[], &format!("({hog}); exit 3"))
        .exits(3)
        .says(&["exited with code 3", "killed a process for lack of memory"]);

    let killed = cgroup.run(&world, &[], "kill -9 $$").exits(137);
    assert!(!killed.stderr.contains("memory"), "an earlier job's kill counts: {}", killed.stderr);

    // The job survives the kernel's kill of its child, and is then killed at its time limit.
    let limit = ["--max-run", "8s", "--grace", "100ms"];
    cgroup
        .run(&world, &limit, &format!("trap '' TERM; ({hog}); exec sleep 600"))
        .says(&["timed out"]);
    let shown = world.ok(&["show", "4"]);
    assert!(shown.contains("signal 9") && !shown.contains("lack of memory"), "{shown}");
}
