//! Tests GPU handling with a stand-in for `nvidia-smi`, which answers the queries in the
//! documented format.

use std::fs;

use serde_json::json;

use crate::world::{
    GATE, Running, World, assert_contains, each, has_root, require_ssh, require_torch,
};

const NVIDIA_SMI: &str = r#"#!/bin/sh
[ "$2" = --format=csv,noheader,nounits ] || exit 2
case $1 in
--query-gpu=index,uuid,memory.total,name)
    echo '0, GPU-aaaa, 24564, NVIDIA GeForce RTX 4090'
    echo '1, GPU-bbbb, 24564, NVIDIA GeForce RTX 4090'
    echo '2, GPU-cccc, 81559, NVIDIA H100 80GB HBM3' ;;
--query-compute-apps=gpu_uuid,pid,used_memory,process_name)
    [ ! -e @OUT@/broken ] || exit 9; cat @OUT@/apps 2>/dev/null || : ;;
--query-gpu=index,utilization.gpu,memory.used)
    touch @OUT@/use-was-read; cat @OUT@/use ;;
*) exit 2 ;;
esac
"#;

pub fn with_gpus() -> World {
    let world = World::new();
    let bin = world.out("bin");
    world.write(bin.join("nvidia-smi"), NVIDIA_SMI);
    world.with_programs(&bin)
}

const PRINT_DEVICES: &str = "echo \"$CUDA_VISIBLE_DEVICES\"";

#[test]
fn each_member_gets_devices_of_its_own_that_suit_it() {
    require_ssh!();
    let world = with_gpus();
    let _server = world.add_machine("lab", "cpus = 8");
    let machines = world.run(&["machines", "--json"]).exits(0).json();
    assert_eq!(
        each(machines["machines"][0]["gpus"].as_array().unwrap(), "memory_mib"),
        json!([24564, 24564, 81559])
    );

    let memory = fs::read_to_string("/proc/meminfo")
        .unwrap()
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<u64>();
    assert_eq!(machines["machines"][0]["memory_mib"], memory.unwrap() / 1024);

    let devices = |flags: &[&str]| {
        let id = world.sh(&[flags, &["--json"]].concat(), PRINT_DEVICES).exits(0).job()["id"]
            .to_string();
        world.ok(&["logs", &id])
    };
    assert_eq!(devices(&["--nodes", "3", "--gpus", "1"]), "[0] 0\n[1] 1\n[2] 2\n");
    assert_eq!(devices(&["--gpus", "2", "--gpu", "rtx_4090"]), "0,1\n");
    assert_eq!(devices(&["--vram", "80"]), "2\n");
    assert_eq!(devices(&["--nodes", "2", "--gpus", "0.5"]), "[0] 0\n[1] 0\n");
    assert_eq!(devices(&[]), "\n");
    world
        .sh(&["--gpu", "RTX 4090 Ti"], PRINT_DEVICES)
        .exits(2)
        .says(&["2 x NVIDIA GeForce RTX 4090"]);
}

#[test]
fn a_gpu_that_somebody_else_uses_is_skipped_until_they_leave() {
    let world = with_gpus();
    world.add_local("cpus = 8\ndevices = [0, 1]");
    let other_pid = std::process::id();
    fs::write(world.out("apps"), format!("GPU-aaaa, {other_pid}, 9000, python\n")).unwrap();
    let in_use = format!("GPU 0 of here is in use by process {other_pid}");

    let both = world.detach(&["--gpus", "2"], PRINT_DEVICES);
    world.await_shown(&both, &in_use);
    assert_eq!(
        world.sh(&["--gpus", "1"], PRINT_DEVICES).exits(0).stdout,
        "1\n",
        "and the first holds up no other"
    );
    assert_contains(&world.ok(&["show", "2"]), &[&in_use, "skipped"]);

    fs::write(world.out("broken"), "").unwrap();
    fs::remove_file(world.out("apps")).unwrap();
    assert_eq!(
        world.sh(&["--gpus", "1"], PRINT_DEVICES).exits(0).stdout,
        "1\n",
        "no answer is not an empty one"
    );
    fs::remove_file(world.out("broken")).unwrap();
    world.ok(&["wait", &both]);
    assert_eq!(world.ok(&["logs", &both]), "0,1\n");
}

#[test]
fn a_device_is_handed_on_only_when_every_process_of_the_last_job_has_gone() {
    let world = with_gpus();
    world.add_local("cpus = 8\ndevices = [2]");
    let stubborn =
        "setsid sh -c 'trap \"\" TERM; echo $$ >@OUT@/pid; touch @OUT@/begun; exec sleep 600' &";
    world.detach(&["--gpus", "1", "--grace", "500ms"], &format!("{stubborn} {GATE}"));
    world.await_file("begun");
    let next =
        world.detach(&["--gpus", "1"], "! grep -qs 'State:.[^Z]' /proc/$(cat @OUT@/pid)/status");
    world.open_gate();
    world.ok(&["wait", &next]);
}

#[test]
fn auto_shares_gpus_or_does_without() {
    for (devices, expected) in
        [("[0, 1]", "[0] 0\n[1] 1\n"), ("[1]", "[0] 1\n[1] 1\n"), ("[]", "[0] \n[1] \n")]
    {
        let world = with_gpus();
        world.add_local(&format!("cpus = 2\ndevices = {devices}"));
        world.sh(&["--nodes", "2", "--gpus", "auto"], PRINT_DEVICES).exits(0);
        assert_eq!(world.ok(&["logs"]), expected);
    }
}

#[test]
fn auto_puts_as_few_members_on_each_gpu_as_it_can() {
    let world = with_gpus();
    world.add_local("cpus = 6");
    world.sh(&["--nodes", "6", "--gpus", "auto"], PRINT_DEVICES).exits(0);
    let logs = world.ok(&["logs"]);
    let mut devices: Vec<_> = logs.lines().map(|line| line.split_once(' ').unwrap().1).collect();
    devices.sort_unstable();
    assert_eq!(devices, ["0", "0", "1", "1", "2", "2"]);
}

#[test]
fn a_broken_driver_is_named() {
    let world = with_gpus();
    world.write(
        world.out("bin/nvidia-smi"),
        "#!/bin/sh\necho 'Driver/library version mismatch'; exit 18",
    );
    world
        .sh(&["--gpus", "1"], PRINT_DEVICES)
        .exits(2)
        .says(&["nvidia-smi failed: Driver/library version mismatch"]);
    world.sh(&[], PRINT_DEVICES).exits(0);
}

/// Makes `nvidia-smi` list this process on the first GPU, and returns whether that GPU then counts
/// as in use.
fn gpu_is_busy_with(world: &World, memory_and_name: &str) -> bool {
    fs::write(world.out("apps"), format!("GPU-aaaa, 1, {memory_and_name}\n")).unwrap();
    let machines = world.run(&["machines", "--json"]).exits(0).json();
    !machines["machines"][0]["gpus"][0]["used_by"].is_null()
}

#[test]
fn a_desktops_helpers_leave_a_gpu_free_and_a_job_that_is_starting_does_not() {
    let world = with_gpus();
    world.add_local("devices = [0]");
    for (process, expected) in [
        ("467, /usr/libexec/gnome-remote-desktop-daemon", false),
        ("1500, /usr/NX/bin/nxnode.bin", false),
        ("90, /opt/google/chrome/chrome --type=gpu-process --enable-features=A,B", false),
        ("[N/A], /Xwayland", false),
        ("200, /usr/bin/some-applet", false),
        ("20000, /usr/local/bin/ollama", true),
        ("260, /usr/bin/python3.12", true),
        ("260, /home/kim/code experiments/venv/bin/python", true),
        ("20000, /home/kim/code", true),
        ("260, ./train", true),
        ("260, ray::Worker", true),
        ("[N/A], [Not Found]", true),
    ] {
        assert_eq!(gpu_is_busy_with(&world, process), expected, "{process}");
    }
    let job = world.detach(&["--gpus", "1"], PRINT_DEVICES);
    world.await_shown(&job, "ignore_gpu_processes");
    fs::write(world.out("apps"), "GPU-aaaa, 1, 251, /usr/NX/bin/nxnode.bin\n").unwrap();
    assert_eq!(world.sh(&["--gpus", "1"], PRINT_DEVICES).exits(0).stdout, "0\n");
    world.ok(&["wait", &job]);
}

#[test]
fn a_machine_says_which_other_processes_to_ignore() {
    let world = with_gpus();
    let choose = |value: &str| {
        let machine = format!("[machines.here]\nlocal = true\nignore_gpu_processes = {value}");
        world.write("schedhost.toml", &machine);
    };
    for (value, expected) in [
        ("true", [false, false]),
        ("'2 GB'", [false, true]),
        ("['ollama']", [true, false]),
        ("false", [true, true]),
    ] {
        choose(value);
        let processes = ["260, python", "20000, /usr/local/bin/ollama"];
        assert_eq!(processes.map(|process| gpu_is_busy_with(&world, process)), expected, "{value}");
    }
    choose("'some'");
    world.run(&["machines"]).exits(2).says(&["ignore_gpu_processes", "a list of programs"]);
}

#[test]
fn a_gpu_with_unified_memory_has_as_much_memory_as_its_machine() {
    let world = with_gpus();
    let listing = NVIDIA_SMI.replace("81559, NVIDIA H100 80GB HBM3", "[N/A], NVIDIA GB10");
    world.write(world.out("bin/nvidia-smi"), &listing);
    world.add_local("devices = [2]");
    let machines = world.run(&["machines", "--json"]).exits(0).json();
    let machine = &machines["machines"][0];
    assert_eq!(machine["gpus"][0]["memory_mib"], machine["memory_mib"]);
    assert_eq!(world.sh(&["--vram", "1"], PRINT_DEVICES).exits(0).stdout, "2\n");
}

#[test]
fn wsls_nvidia_smi_is_found_off_the_path() {
    let world = World::new();
    if !has_root("WSL's folders") {
        return;
    }
    world.write(world.out("lib/wsl/lib/nvidia-smi"), NVIDIA_SMI);
    world.write(world.out("apps"), "GPU-aaaa, 1, 9000, python\n");
    // The overlay exists only in this command's own mount namespace.
    let script = r#"mount -t overlay overlay -o "lowerdir=$1:/usr/lib" /usr/lib || exit 77
        exec "$0" run --gpu 4090 -- printenv CUDA_VISIBLE_DEVICES"#;
    let mut run = world.program("unshare");
    run.args(["-m", "sh", "-c", script, env!("CARGO_BIN_EXE_schedhost")]).arg(world.out("lib"));
    let run = Running::start(&mut run).finish();
    if run.code == Some(77) || run.stderr.starts_with("unshare:") {
        return schedhost_test_support::suite::skip("WSL's folders", "the right to mount");
    }
    assert_eq!(run.exits(0).stdout, "1\n");
}

#[test]
fn the_trainer_fails_on_a_gpu_that_it_cannot_use_and_trains_on_the_cpu_if_given_none() {
    let world = with_gpus().with_programs(&require_torch!());
    world.write(
        "job.py",
        "import torch\n\
         torch.cuda.is_available = lambda: False\n\
         def make_model(): return torch.nn.Linear(2, 2)\n\
         def make_batches(*_): return [(torch.ones(1, 2), torch.tensor([0]))]\n",
    );
    let run = |flags: &[&str]| {
        let short = ["run", "--script", "job.py", "--nodes=1", "--rounds=1", "--local-steps=1"];
        world.run(&[&short, flags].concat())
    };
    run(&[]).exits(1).says(&["was given a GPU, but PyTorch", "gpus = 0"]);
    run(&["--gpus", "0"]).exits(0);
    run(&["--mock"]).exits(0);
}
