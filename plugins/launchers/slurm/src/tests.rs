use schedhost_sdk::{
    delegation::Phase::{self, *},
    launcher::Member,
    parse_settings,
};
use schedhost_test_support::fuzz;

use super::*;

fn submit(settings: &str, launch: &Launch, handover: &Handover) -> Result<String, String> {
    let slurm: Slurm = parse_settings(settings)?;
    Ok(slurm.delegate(launch, launch.plain_plan(), handover)?.submit.join(" "))
}

fn status(line: &str) -> (Phase, String, Option<i32>, Option<u64>) {
    let list =
        format!("job-2|3|RUNNING|0|0:01|None\njob|4|{line}\nodd|name|5|FAILED|0|0:01|None\n");
    let status = status::read("job", &Output::success(&list)).unwrap();
    assert_eq!(status.id.as_deref(), Some("4"));
    (status.phase, status.detail, status.exit_code, status.ran)
}

#[test]
fn needs_and_settings_become_options() {
    let mut launch = Launch::example((0..3).map(|slot| Member::example(slot).with_gpus([0, 1])));
    let needs = &mut launch.roles[0].needs;
    needs.cpus = 7000;
    needs.memory_mib = 512;
    needs.gpu_models = Some(vec!["a100".into()]);
    let handover = Handover {
        max_run: Some(61_000),
        may_restart: false,
        log: "/100%/log".into(),
        ..Handover::example()
    };
    let settings =
        r#"{"partition": "p", "account": "a", "tasks_per_node": 2, "args": ["-x", "n1"]}"#;
    assert_eq!(
        submit(settings, &launch, &handover).unwrap(),
        "sbatch --parsable --job-name=train-0123456789ab --output=/100%%/log --open-mode=append \
         --export=ALL --nodes=3 --ntasks-per-node=2 --cpus-per-task=4 --mem=512M --gres=gpu:a100:2 \
         --time=2 --partition=p --account=a --no-requeue -x n1 /members/0/outside/job.sh"
    );
}

#[test]
fn options_that_would_lose_the_job_are_refused() {
    let launch = Launch::example([Member::example(0)]);
    let with =
        |option| submit(&format!(r#"{{"args": ["{option}"]}}"#), &launch, &Handover::example());
    for option in ["--job-name=x", "-Jx", "--array", "--wait", "--clusters=all"] {
        assert!(with(option).unwrap_err().contains(option));
    }
    assert!(with("--wait-all-nodes=1").is_ok());
}

#[test]
fn squeue_and_sacct_are_read_alike() {
    assert_eq!(status("PENDING|0|0:00|Priority"), (Waiting, "Priority".into(), None, None));
    assert_eq!(status("RUNNING|0|1-02:03:04|None"), (Running, "".into(), None, Some(93_784_000)));
    assert_eq!(
        status("FAILED|1792|0:02|NonZeroExitCode"),
        (Failed, "".into(), Some(7), Some(2000))
    );
    assert_eq!(status("FAILED|7:0|00:00:02|None"), (Failed, "".into(), Some(7), Some(2000)));
    assert_eq!(status("FAILED|9|0:02|None").2, Some(137));
    assert_eq!(status("TIMEOUT|0|1:00|TimeLimit"), (Failed, "TIMEOUT".into(), None, Some(60_000)));
    assert_eq!(status("OUT_OF_MEMORY|0:125|00:00:02|None").2, None);
    assert_eq!(status("NODE_FAIL|0|0:02|NodeDown").0, Failed);
    assert_eq!(status("EXPEDITING|0|0:00|None").0, Waiting);
    assert_eq!(status("REVOKED|0|0:00|None").0, Waiting);
    assert_eq!(status("RUNNING|0|0:01|None\njob|4|REVOKED|0|0:00|None").0, Running);
    assert_eq!(status("PREEMPTED|0|0:02|None").0, Preempted);
    assert_eq!(status("CANCELLED by 1000|0:15|00:00:02|None").0, Cancelled);
}

#[test]
fn only_an_answer_makes_a_job_absent() {
    let phase = |output| status::read("job", &output).map(|status| status.phase);
    assert_eq!(phase(Output::success("")), Ok(Absent));
    assert_eq!(phase(Output::failure("Slurm accounting storage is disabled")), Ok(Absent));
    assert!(phase(Output::failure("slurm_load_jobs error: Socket timed out")).is_err());
    assert!(phase(Output::success("job|4|UNHEARD_OF|0|0:00|None")).is_err());
    assert!(phase(Output::success("Welcome to the cluster")).is_err());
}

#[test]
fn a_submission_that_timed_out_may_have_been_accepted() {
    let id = status::receipt(&Output::success("Your quota is low\n42;north\n"));
    assert_eq!(id, Receipt::Accepted(Some("42".into())));
    let failure = |why| status::receipt(&Output::failure(why));
    assert!(matches!(failure("Socket timed out on send/recv operation"), Receipt::Unsure(_)));
    assert!(matches!(failure("Invalid partition name specified"), Receipt::Refused(_)));
}

#[test]
fn fuzz_lists_and_receipts() {
    let samples = ["job|4|FAILED|1792|1-02:03:04|None\n", "a|3|PENDING|0:9|0:00|Priority\n", ""];
    fuzz::run(3000, &samples, |printed| {
        let output = Output { stdout: printed.into(), ..Output::success("") };
        if let Receipt::Accepted(Some(id)) = status::receipt(&output) {
            assert!(id.parse::<u32>().is_ok(), "{id:?} is taken for an id");
        }
        let Ok(status) = status::read("job", &output) else { return false };
        assert_eq!(status.exit_code == Some(0), status.phase == Succeeded);
        true
    });
}
