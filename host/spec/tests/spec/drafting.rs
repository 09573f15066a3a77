//! Tests drafting from JSON, with no project folder and no real plugins.

use schedhost_core::{JobSpec, PluginRef};
use schedhost_spec::draft::{
    Context, Draft, DraftError, Drafter, ExternalScheduler, KeyProblem, Launchers,
};
use serde_json::{Map, Value, json};

/// Accepts every launcher. Only the one named `container` declares settings.
struct FakeLaunchers;

impl Launchers for FakeLaunchers {
    fn plain(&self) -> PluginRef {
        PluginRef::builtin("plain")
    }

    fn takes_setting(&self, name: &str, _: &str) -> Result<bool, String> {
        Ok(name == "container")
    }

    fn resolve(&self, name: &str, settings: Map<String, Value>) -> Result<PluginRef, String> {
        Ok(PluginRef { settings, ..PluginRef::builtin(name) })
    }

    fn external_scheduler(&self, _: &PluginRef) -> Result<Option<ExternalScheduler>, String> {
        Ok(None)
    }

    fn check_delegated(&self, _: &JobSpec) -> Result<(), String> {
        Ok(())
    }
}

fn draft(request: Value) -> Result<(Draft, Vec<KeyProblem>), DraftError> {
    let context = Context {
        folder: "/no/such/project".as_ref(),
        machines: &[],
        mock_machine: "mock",
        launchers: &FakeLaunchers,
    };
    Drafter::new(context).draft(&serde_json::from_value(request).unwrap())
}

fn faulty_key(request: Value) -> String {
    match draft(request) {
        Err(DraftError::Key(problem)) => problem.path.join("."),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_sweep_is_expanded_and_its_warnings_are_returned() {
    let keys = json!({ "command": "train {a}", "matrix": { "a": [1, 2], "unused": [0] } });
    let (draft, warnings) = draft(json!({ "name": "job", "keys": keys })).unwrap();
    assert_eq!(draft.specs[1].roles[0].command, ["sh", "-c", "train 2"]);
    assert_eq!(warnings.len(), 1);
    assert_eq!(warnings[0].path, ["matrix"]);
    assert!(format!("{:?}", warnings[0]).contains("`params` or `resume_args`"));
}

#[test]
fn a_matrix_key_in_the_resume_args_of_a_role_counts_as_used() {
    let roles = json!({ "trainer": { "resume_args": ["--from={a}"] } });
    let matrix = json!({ "a": [1, 2] });
    let keys =
        json!({ "command": "train", "checkpoint": "ckpt", "roles": roles, "matrix": matrix });
    let (_, warnings) = draft(json!({ "name": "job", "keys": keys })).unwrap();
    assert!(warnings.is_empty(), "{warnings:?}");
}

#[test]
fn an_error_has_the_path_of_its_key() {
    let keys = json!({ "command": "true", "roles": { "ps": { "linger": 1 } } });
    assert_eq!(faulty_key(json!({ "name": "job", "keys": keys })), "roles.ps.linger");
    let keys = json!({ "command": "true", "data": { "set": { "path": "relative" } } });
    assert_eq!(faulty_key(json!({ "name": "job", "keys": keys })), "data");
    let keys = json!({ "script": "job.py" });
    let files = json!({ "missing": ["job.py"] });
    assert_eq!(faulty_key(json!({ "name": "job", "keys": keys, "files": files })), "script");
}

#[test]
fn the_image_goes_to_launchers_that_declare_it_unless_the_job_rents() {
    let images = |cloud: Value| {
        let launchers = ["other", "container"];
        let keys =
            json!({ "command": "true", "image": "a", "launcher": launchers, "cloud": cloud });
        let (draft, _) = draft(json!({ "name": "job", "keys": keys })).unwrap();
        let launchers = draft.specs[0].launchers.iter();
        launchers.map(|launcher| json!(launcher.settings.get("image"))).collect::<Value>()
    };
    assert_eq!(images(json!([])), json!([null, null, "a"]));
    assert_eq!(images(json!("vast")), json!([null, null, null]));
}
