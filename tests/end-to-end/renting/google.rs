//! Tests what is particular to Compute Engine: its credentials and its run limit.

use std::fs;

use serde_json::json;

use super::{Rig, TOTAL};
use crate::world::{Outcome, Running};

/// Saves one of the fake's credentials files where `gcloud auth application-default login` does.
fn log_in(rig: &Rig, kind: &str) {
    let file = rig.cloud.service_account_file().with_file_name(format!("{kind}.json"));
    let place = rig.home().join(".config/gcloud/application_default_credentials.json");
    rig.write(place, &fs::read_to_string(file).unwrap());
}

fn run(rig: &Rig, command: &str) -> Outcome {
    Running::start(rig.command(&[command]).env_remove("GOOGLE_APPLICATION_CREDENTIALS")).finish()
}

#[test]
fn a_users_login_needs_no_project_setting() {
    let rig = rig!(Gce).with_job("command = 'true'");
    log_in(&rig, "authorized_user");
    run(&rig, "run").exits(0);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn an_impersonated_service_account_rents_in_gclouds_project() {
    let rig = rig!(Gce).with_job("command = 'true'");
    log_in(&rig, "impersonated_service_account");
    assert_ne!(run(&rig, "offers").says(&["GOOGLE_CLOUD_PROJECT"]).code, Some(0));

    let configuration = rig.home().join(".config/gcloud/configurations/config_default");
    rig.write(configuration, &format!("[core]\nproject = {}\n", rig.cloud.project()));
    rig.cloud.set(json!({ "may_impersonate": false }));
    assert_ne!(run(&rig, "offers").says(&["serviceAccountTokenCreator"]).code, Some(0));

    rig.cloud.set(json!({ "may_impersonate": true }));
    run(&rig, "run").exits(0);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn an_expired_vm_without_results_stays_on_until_google_deletes_it() {
    let rig = rig!(Gce);
    rig.cloud.set(json!({ "termination_delay": 8 }));
    // With little money, Google's limit follows the expiry closely.
    rig.add_cloud("unattended = '40s'\nexpiry = '25s'", Some(0.7));
    rig.add_job("command = 'true'");
    // The host never logs in, so the machine has nothing to keep.
    rig.cloud.fault(json!({ "call": "insert", "kind": "never_admits" }));
    let run = rig.start(&["run"]);
    rig.await_instance("running");
    run.kill();
    rig.await_instance("gone");
}
