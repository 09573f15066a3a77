use serde_json::{Value, json};

use super::*;

fn revise(mut settings: Value, launch: &Launch) -> Result<Plan, String> {
    settings["image"] = "base".into();
    let docker: Docker = serde_json::from_value(settings).map_err(|error| error.to_string())?;
    docker.revise(launch, launch.plain_plan())
}

fn argv(settings: Value, launch: &Launch) -> Vec<String> {
    revise(settings, launch).unwrap().processes.remove(0).argv
}

fn values<'a>(argv: &'a [String], option: &str) -> Vec<&'a str> {
    argv.windows(2).filter(|pair| pair[0] == option).map(|pair| pair[1].as_str()).collect()
}

fn with_params(params: Value) -> Launch {
    Launch::example([Member::example(0).with_gpus([0])]).with_params(params)
}

#[test]
fn a_container_has_its_members_devices_under_numbers_of_its_own() {
    let mut member = Member::example(0).with_gpus([2, 3]);
    member.variables.push("CUDA_VISIBLE_DEVICES".into());
    let launch = Launch::example([member]);
    let real = argv(json!({}), &launch);
    assert_eq!(values(&real, "--gpus"), ["\"device=2,3\""]);
    assert!(!real.iter().any(|word| word.contains("VISIBLE_DEVICES")));

    let rehearsed = argv(json!({ "pass_gpus": false }), &launch);
    assert!(values(&rehearsed, "--gpus").is_empty());
    assert!(values(&rehearsed, "--env").contains(&"NVIDIA_VISIBLE_DEVICES=void"));
}

#[test]
fn secrets_and_the_users_variables_go_by_name() {
    let launch = with_params(json!({})).with_secret("TOKEN").with_env("KEY", "private");
    let process = revise(json!({}), &launch).unwrap().processes.remove(0);
    assert!(values(&process.argv, "--env").ends_with(&["SCHEDHOST_RANK", "TOKEN", "KEY"]));
    assert_eq!(process.variable("KEY"), Some("private"));
}

#[test]
fn a_replacement_does_not_take_its_predecessors_name() {
    let name = |number| {
        let launch = Launch::example([Member { number, ..Member::example(0) }]);
        values(&argv(json!({}), &launch), "--name")[0].to_owned()
    };
    assert_ne!(name(0), name(1));
}

#[test]
fn a_job_outranks_the_settings() {
    let launch = with_params(json!({ "image": "mine:1", "cpuset": "4-7" }));
    let argv = argv(json!({ "cpuset": "0-3", "limit_cpus": true }), &launch);
    assert_eq!(values(&argv, "--cpuset-cpus"), ["4-7"]);
    assert_eq!(values(&argv, "--cpus"), ["1"]);
    assert_eq!(values(&argv, "mine:1"), ["sh"]);
}

#[test]
fn the_library_is_mounted_only_for_its_classes_and_if_the_user_has_it() {
    let preload = |settings: Value, class: &str| {
        let argv = argv(settings, &with_params(json!({ "class": class })));
        argv.into_iter().find(|word| word.contains("ld.so.preload"))
    };
    let library = || json!({ "tgs_library": "/tgs" });
    assert_eq!(
        preload(library(), "low").unwrap(),
        "type=bind,source=/tgs/hijack/low-priority-lib/ld.so.preload,\
         target=/etc/ld.so.preload,readonly"
    );
    assert!(preload(library(), "HIGH").unwrap().contains("high-priority-lib"));
    assert_eq!(preload(library(), "Co-ex"), None);
    assert_eq!(preload(json!({}), "high"), None);
}

#[test]
fn settings_can_replace_the_options_of_a_class() {
    let launch = with_params(json!({ "class": "high" }));
    assert!(argv(json!({}), &launch).ends_with(&["nice", "-n", "-20", "true"].map(String::from)));
    let gentle = argv(json!({ "classes": { "High": { "nice": 5 } } }), &launch);
    assert_eq!(values(&gentle, "-n"), ["5"]);
    assert_eq!(values(&gentle, "--user"), ["1000:1000"]);
}

#[test]
fn an_mps_job_without_a_percentage_is_not_limited() {
    let limit = |params| {
        argv(json!({}), &with_params(params)).into_iter().find(|word| word.contains("PERCENTAGE"))
    };
    assert_eq!(limit(json!({ "class": "mps" })), None);
    assert_eq!(
        limit(json!({ "class": "mps", "thread_percentage": 30 })).unwrap(),
        "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=30"
    );
}

#[test]
fn a_path_cannot_add_options_to_its_mount() {
    let argv =
        argv(json!({ "mounts": ["/a,\"b\":/c", "/d:/c:ro", "/e,f"] }), &with_params(json!({})));
    assert_eq!(
        values(&argv, "--mount")[1..],
        ["type=bind,source=/d,target=/c,readonly", r#"type=bind,"source=/e,f","target=/e,f""#]
    );
}

#[test]
fn mistakes_are_named() {
    for (settings, params, expected) in [
        (json!({}), json!({ "image": "--privileged" }), "not the name of an image"),
        (json!({}), json!({ "image": 3 }), "params: image"),
        (json!({}), json!({ "class": "mps", "thread_percentage": 130 }), "up to 100"),
        (json!({ "mounts": ["data:/data"] }), json!({}), "absolute paths"),
    ] {
        let error = revise(settings, &with_params(params)).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}
