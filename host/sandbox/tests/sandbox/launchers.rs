//! Tests of the built-in launchers.

use std::{process::Command, sync::Arc};

use schedhost_core::{
    Allocation, JobId, JobSpec, LocalSgd, MemberAllocation, MemberId, Placement, Plan,
    WorkspaceInfo,
};
use schedhost_sandbox::{Error, Launcher};
use serde_json::{Value, json};

use crate::{BUILTINS, spec, table};

/// Returns an allocation in which slot N has its own machine, at 10.0.0.N, with `gpus[N]` devices.
fn allocation(spec: JobSpec, gpus: &[u32]) -> Allocation {
    let member_allocation = |(slot, &gpus): (u32, &u32)| MemberAllocation {
        member: MemberId { job: JobId(1), index: slot as usize },
        placement: Placement { slot, machine: format!("m{slot}"), devices: (0..gpus).collect() },
        workspace_info: WorkspaceInfo {
            folder: "/job".into(),
            enter: vec!["echo".into(), format!("member {slot}:")],
            address: Some(format!("10.0.0.{slot}")),
            interface: Some(format!("eth{slot}")),
            ports: vec![4000 + slot as u16],
            ..WorkspaceInfo::default()
        },
        machine_cpus: 8000,
        sharers: 1,
        rented_cpus: None,
    };
    let member_allocations = (0..).zip(gpus).map(member_allocation).collect();
    Allocation {
        job: JobId(1),
        spec: Arc::new(spec),
        attempt: 1,
        member_allocations,
        peers: Vec::new(),
    }
}

fn revise(name: &str, settings: Value, allocation: &Allocation, plan: Plan) -> Result<Plan, Error> {
    Launcher::start(&BUILTINS[name], &table(settings))?.revise(allocation, "run-id", plan)
}

fn plain(allocation: &Allocation) -> Plan {
    revise("plain", json!({}), allocation, Plan::default()).unwrap()
}

fn launch(name: &str, settings: Value, allocation: &Allocation) -> Result<Plan, Error> {
    revise(name, settings, allocation, plain(allocation))
}

/// Returns each process's value of an environment variable, with `-` where it is not set.
fn values(plan: &Plan, name: &str) -> String {
    let values = plan.processes.iter().map(|p| p.env.get(name).map_or("-", String::as_str));
    values.collect::<Vec<_>>().join(" ")
}

fn spec_with_command(command: &[&str], slots: u32) -> JobSpec {
    let mut spec = spec(slots);
    spec.roles[0].command = command.iter().map(|word| word.to_string()).collect();
    spec
}

fn with_rounds(slots: u32) -> JobSpec {
    let local_sgd = Some(LocalSgd { rounds: 1, ..LocalSgd::default() });
    JobSpec { local_sgd, ..spec(slots) }
}

#[test]
fn plain_runs_the_command_unchanged_once_for_each_member() {
    let command = ["echo", "a b", "$HOME", "", "ü\n"];
    let spec =
        JobSpec { env: [("A".into(), "'1'".into())].into(), ..spec_with_command(&command, 2) };
    let plan = plain(&allocation(spec, &[2, 0]));
    assert_eq!(
        plan.processes.iter().map(|p| (p.slot, p.rank)).collect::<Vec<_>>(),
        [(0, 0), (1, 1)]
    );
    assert_eq!(plan.processes[1].argv, command);
    assert_eq!(values(&plan, "A"), "'1' '1'");
    assert!(!plan.needs_peers);
}

#[test]
fn plain_divides_the_cores_among_workers_that_share_a_machine() {
    let mut allocation = allocation(with_rounds(3), &[0, 0, 0]);
    allocation.member_allocations[0].sharers = 4;
    allocation.member_allocations[1].sharers = 16;
    assert_eq!(values(&plain(&allocation), "OMP_NUM_THREADS"), "2 1 -");
}

#[test]
fn an_unusable_plan_is_refused() {
    let answer =
        revise("plain", json!({}), &allocation(spec_with_command(&[], 1), &[0]), Plan::default());
    assert!(answer.unwrap_err().to_string().ends_with("its rank 0 has no command"));
}

#[test]
fn torch_env_starts_a_rank_for_each_gpu() {
    let plan = launch("torch-env", json!({}), &allocation(spec(2), &[2, 1])).unwrap();
    for (name, expected) in [
        ("RANK", "0 1 2"),
        ("NODE_RANK", "0 0 1"),
        ("LOCAL_RANK", "0 1 0"),
        ("WORLD_SIZE", "3 3 3"),
        ("LOCAL_WORLD_SIZE", "2 2 1"),
        ("MASTER_ADDR", "10.0.0.0 10.0.0.0 10.0.0.0"),
        ("MASTER_PORT", "4000 4000 4000"),
        ("RUN_UUID", "run-id run-id run-id"),
        ("OMP_NUM_THREADS", "1 1 -"),
        ("GLOO_SOCKET_IFNAME", "eth0 eth0 eth1"),
    ] {
        assert_eq!(values(&plan, name), expected, "{name}");
    }
    assert!(plan.needs_peers && plan.processes.iter().all(|p| p.argv == ["python", "train.py"]));
}

#[test]
fn torch_env_passes_the_local_rank_in_either_spelling() {
    for flag in ["--local-rank", "--local_rank"] {
        let second = |spec| {
            let settings = json!({ "nproc_per_node": 2, "local_rank_arg": flag });
            launch("torch-env", settings, &allocation(spec, &[0])).unwrap().processes.remove(1).argv
        };
        assert_eq!(second(spec(1)), ["python", "train.py", &format!("{flag}=1")]);
        assert_eq!(
            second(spec_with_command(&["sh", "-c", "./t\n"], 1))[2],
            format!("./t {flag}=1")
        );
    }
}

#[test]
fn the_users_environment_wins() {
    for (launcher, name) in [
        ("torch-env", "MASTER_PORT"),
        ("torchrun", "GLOO_SOCKET_IFNAME"),
        ("mpi", "OMPI_ALLOW_RUN_AS_ROOT"),
    ] {
        let spec = JobSpec { env: [(name.into(), "mine".into())].into(), ..spec(1) };
        let plan = launch(launcher, json!({}), &allocation(spec, &[0])).unwrap();
        assert_eq!(values(&plan, name), "mine", "{launcher}");
    }
}

#[test]
fn torchrun_is_called_to_suit_the_command() {
    let options = "--nnodes=2 --nproc_per_node=4 --node_rank=1 --master_addr=10.0.0.0 \
                   --master_port=29500 --rdzv_id=run-id --tee=3 --";
    for (command, runner, program) in [
        (&["python3", "t.py", "$x"][..], "python3 -m torch.distributed.run", "t.py $$x"),
        (&["python", "-m", "pkg"], "python -m torch.distributed.run --module", "pkg"),
        (&["t.py"], "torchrun", "t.py"),
        (&["./t", "--n"], "torchrun --no_python", "./t --n"),
    ] {
        let settings = json!({ "master_port": 29500, "args": ["--tee=3"] });
        let plan =
            launch("torchrun", settings, &allocation(spec_with_command(command, 2), &[1, 4]))
                .unwrap();
        assert_eq!(plan.processes[1].argv.join(" "), format!("{runner} {options} {program}"));
    }
}

#[test]
fn mpi_sends_each_rank_into_the_member_that_owns_it() {
    let spec =
        JobSpec { secrets: vec!["TOKEN".into()], ..spec_with_command(&["./t", "it's $x"], 3) };
    let mut allocation = allocation(spec, &[2, 1, 1]);
    allocation.member_allocations[2].workspace_info.address = Some("10.0.0.0".into());
    for (program, variable, options) in [
        ("mpirun", "OMPI_COMM_WORLD_RANK", " --map-by slot --bind-to none -x TOKEN"),
        ("horovodrun", "HOROVOD_RANK", ""),
    ] {
        let plan = launch("mpi", json!({ "program": program }), &allocation).unwrap();
        let [leader] = &plan.processes[..] else { panic!("{plan:?}") };
        let (launcher, each_rank) = leader.argv.split_at(leader.argv.len() - 3);
        let expected = format!("{program} -np 4 -H 10.0.0.0:3,10.0.0.1:1{options}");
        assert_eq!(launcher.join(" "), expected);
        for (rank, member) in [0, 0, 2, 1].into_iter().enumerate() {
            let mut command = Command::new(&each_rank[0]);
            let output = command.args(&each_rank[1..]).env(variable, rank.to_string()).output();
            let printed = String::from_utf8(output.unwrap().stdout).unwrap();
            assert_eq!(printed, format!("member {member}: ./t it's $x\n"));
        }
    }
}

#[test]
fn a_gang_launcher_says_why_it_cannot_launch() {
    let gang = allocation(spec(2), &[2, 2]);
    let mut unreachable = gang.clone();
    unreachable.member_allocations[0].workspace_info.address = None;
    for name in ["torch-env", "torchrun", "mpi"] {
        let ranks = launch("torch-env", json!({}), &gang).unwrap();
        for (answer, remedy) in [
            (launch(name, json!({}), &unreachable), "set `address` in [machines.m0]"),
            (revise(name, json!({}), &gang, ranks), "put it first among the launchers"),
        ] {
            let message = answer.unwrap_err().to_string();
            assert!(message.ends_with(remedy), "{message}");
        }
    }
    for name in ["torch-env", "mpi"] {
        let refusal = launch(name, json!({}), &allocation(with_rounds(1), &[0])).unwrap_err();
        assert!(refusal.to_string().ends_with("or the rounds"), "{refusal}");
    }
}

#[test]
fn torchrun_makes_each_local_sgd_worker_a_group_of_its_own() {
    let plan = launch("torchrun", json!({}), &allocation(with_rounds(2), &[2, 3])).unwrap();
    assert!(!plan.needs_peers);
    for (process, count) in plan.processes.iter().zip([2, 3]) {
        let options =
            format!("--nnodes=1 --nproc_per_node={count} --node_rank=0 --master_addr=127.0.0.1");
        assert!(process.argv.join(" ").contains(&options), "{:?}", process.argv);
    }
}
