//! Tests killing the host before, during and after each kind of call to a provider.

use schedhost_test_support::wait;
use serde_json::json;

use super::{Provider, Rig, TOTAL};

on_both_clouds!(before_each_call, during_each_call, after_each_call);

/// The provider never receives the call.
fn before_each_call(rig: Rig) {
    kill_at_each_call(rig, "hold_before", true);
}

/// The provider acts on the call once the host is dead.
fn during_each_call(rig: Rig) {
    kill_at_each_call(rig, "hold_before", false);
}

/// The provider has acted, and its reply is never read.
fn after_each_call(rig: Rig) {
    kill_at_each_call(rig, "hold_after", true);
}

fn kill_at_each_call(rig: Rig, kind: &str, is_dropped: bool) {
    let rig = rig.with_job("command = 'echo $SCHEDHOST_JOB_ID >> @OUT@/ran'");
    let calls: &[_] = match rig.provider {
        Provider::Vast => &["search", "create", "show", "attach", "destroy", "list"],
        Provider::Gce => &["token", "insert", "operation", "get", "hostkeys", "delete", "list"],
    };
    for call in calls {
        rig.cloud.fault(json!({ "call": call, "kind": kind }));
        let run = rig.start(&["run"]);
        wait::until(&format!("{call} is held"), || rig.cloud.ledger()["held"] != json!([]));
        run.kill();
        rig.cloud.post("release", json!({ "drop": is_dropped }));
        // A host that was killed while it was still asking for a price has queued nothing.
        if !rig.jobs().is_empty() {
            rig.run(&["wait"]).exits(0);
        }
        rig.assert_cleaned_up(TOTAL);
    }
    let jobs = rig.jobs();
    let each_once: String = jobs.iter().map(|job| format!("{}\n", job["id"])).collect();
    assert!(jobs.len() >= 4 && rig.instances().len() <= jobs.len(), "{:#?}", rig.instances());
    assert_eq!(rig.read("ran"), each_once);
}
