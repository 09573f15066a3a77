use serde_json::{Value, json};

use super::*;

fn plan(settings: Value, command: &[&str], gpus: u32) -> Result<Process, String> {
    let params =
        json!({ "batch_size": 4, "iterations": 500, "job_id": 7, "antman_config": "a.json" });
    let member = Member::example(0).running(command.iter().copied()).with_gpus(0..gpus);
    let launch = Launch::example([member]).with_params(params);
    let tgs: Tgs = serde_json::from_value(settings).unwrap();
    Ok(tgs.revise(&launch, launch.plain_plan())?.processes.remove(0))
}

fn line(model: &str, gpus: u32) -> String {
    plan(json!({}), &[model], gpus).unwrap().argv.join(" ")
}

#[test]
fn an_image_model_reports_and_uses_horovod_on_several_gpus() {
    let arguments = "_imagenet_torchvision.py --iterations 500 --batch-size 4 --model resnet50 \
        --train-dir /cluster/datasets/tiny-imagenet-200/train \
        --scheduler_ip 127.0.0.1 --trainer_port 20000 --job_id 7";
    assert_eq!(line("resnet50", 1), format!("python /cluster/workloads/pytorch{arguments}"));
    assert_eq!(
        line("resnet50", 4),
        format!("horovodrun -np 4 -H localhost:4 python /cluster/workloads/horovod{arguments}")
    );
}

#[test]
fn a_family_is_told_its_variant() {
    let line = line("tf_benchmarks-mobilenet", 1);
    assert!(line.contains(" --model=mobilenet ") && !line.contains("--job_id"), "{line}");
}

#[test]
fn every_built_in_is_filled_in() {
    for name in catalogue::built_in().keys() {
        for gpus in 1..=2 {
            let argv = plan(json!({}), &[&name.replace('*', "x")], gpus).unwrap().argv;
            assert!(argv.iter().all(|word| !word.is_empty() && !word.contains('{')), "{argv:?}");
        }
    }
}

#[test]
fn settings_extend_the_catalogue_and_the_command_adds_arguments() {
    let settings = json!({ "workloads": { "dlrm-big": { "command": ["big", "-n{iterations}"] } } });
    assert_eq!(
        plan(settings.clone(), &["dlrm-big", "-v"], 1).unwrap().argv,
        ["big", "-n500", "-v"]
    );
    assert_eq!(plan(settings, &["sh", "-c", "dlrm-big"], 1).unwrap().argv, ["big", "-n500"]);
}

#[test]
fn the_checkout_and_the_antman_files_are_mounted() {
    assert_eq!(
        plan(json!({ "checkout": "/tgs" }), &["tf-gcn"], 1).unwrap().mounts,
        [Mount::writable("/tgs", "/cluster"), Mount::writable("/tgs/a.json", "/gpu_config.json")]
    );
}

#[test]
fn another_name_is_refused_with_the_known_ones() {
    for model in ["resnet18", "dlrm; true", ""] {
        let error = plan(json!({}), &[model], 1).unwrap_err();
        assert!(error.contains("no workload") && error.contains("resnet50"), "{error}");
    }
}

#[test]
fn a_variable_of_the_shell_is_not_filled_in() {
    let settings = json!({ "workloads": { "mine": { "command": ["run", "${gpus}/{gpus}"] } } });
    assert_eq!(plan(settings, &["mine"], 2).unwrap().argv, ["run", "${gpus}/2"]);
}
