//! Tests what is particular to vast.ai: its image's layout, and the unusable offers in its market.

use std::{env, fs, fs::File};

use schedhost_test_support::{
    cloud::FakeCloud,
    docker::{self, docker},
    wait,
};
use serde_json::json;

use super::{Provider, Rig, TOTAL};
use crate::world::{assert_contains, each, output};

/// A script that recreates the layout of `vastai/base-image`, in which the system has `python3` but
/// no `python`.
const LAYOUT: &str = r#"
apt-get update -qq
apt-get install -qq --no-install-recommends curl tmux
mkdir -p /run/sshd /opt/miniforge3/bin /opt/instance-tools/bin
python3 -m venv /venv/main
packages=$(/venv/main/bin/python -c 'import site; print(site.getsitepackages()[0])')
echo 'NAME = "from the image"' >"$packages/image_package.py"
"#;
const IMAGE_VARIABLES: [&str; 2] = [
    "--change=ENV PATH=/opt/instance-tools/bin:/usr/local/cuda/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "--change=ENV WORKSPACE=/workspace LD_LIBRARY_PATH=/usr/local/nvidia/lib64",
];

const TRAIN: &str = "\
import os, sys, image_package
print(sys.executable, image_package.NAME)
for name, value in os.environ.items():
    print(f'{name}={value}')
";

/// Returns a rig whose instances are containers with [`LAYOUT`]. The image is built once and kept.
fn rig_with_containers() -> Option<Rig> {
    const IMAGE: &str = "schedhost-test-vast";
    let base = docker::base_image("vast.ai's image")?;
    let lock = File::create(env::temp_dir().join("schedhost-test-vast.lock")).unwrap();
    lock.lock().unwrap();
    if docker(&["images", "--quiet", IMAGE]).is_empty() {
        let container = docker(&["create", base, "sh", "-ec", LAYOUT]);
        docker(&["start", "--attach", &container]);
        docker(&[&["commit"], &IMAGE_VARIABLES[..], &[&container, IMAGE]].concat());
        docker(&["rm", &container]);
    }
    let rig = Rig::new(Provider::Vast)?;
    rig.cloud.set(json!({ "docker_image": IMAGE }));
    Some(rig)
}

#[test]
fn python_is_the_images_own_and_the_instances_key_stays_hidden() {
    let Some(rig) = rig_with_containers() else { return };
    // The first logins come before `onstart`, and land in tmux.
    rig.cloud.set(json!({ "onstart_delay": 3 }));
    rig.add_cloud("", Some(TOTAL));
    rig.write("train.py", TRAIN);
    let run = rig.run(&["run", "--cloud", "sky", "--gpu", "RTX 4090", "--", "python", "train.py"]);
    let shown = run.exits(0).stdout;
    let expected = ["/venv/main/bin/python from the image", "WORKSPACE=/workspace", "nvidia/lib64"];
    assert_contains(&shown, &expected);
    let [instance] = &rig.instances()[..] else { panic!("more than one machine was rented") };
    for secret in ["CONTAINER_API_KEY", instance["key"].as_str().unwrap(), "jupyter-token"] {
        assert!(!shown.contains(secret), "{shown}");
    }
    rig.assert_cleaned_up(TOTAL);
}

/// Starts a job that ends once the file `gate` is in its home folder, and kills the host.
fn abandon_a_job(rig: &Rig) {
    let command = "touch ~/up; until [ -e ~/gate ]; do sleep 0.1; done; python -V > result";
    rig.add_job(&format!("command = '{command}'\noutputs = ['result']"));
    let run = rig.start(&["run"]);
    let home = rig.await_instance("running")["home"].as_str().unwrap().to_owned();
    wait::until("the job runs", || fs::exists(format!("{home}/up")).unwrap());
    run.kill();
    fs::write(format!("{home}/gate"), "").unwrap();
}

#[test]
fn the_watchdog_stops_its_container_which_is_started_again_for_the_results() {
    let Some(rig) = rig_with_containers() else { return };
    rig.add_cloud("unattended = '4s'", Some(TOTAL));
    abandon_a_job(&rig);
    rig.await_instance("stopped");
    assert_eq!(rig.request_count("self_stop"), 1);
    let job = rig.run(&["wait", "--json"]).exits(0).job();
    assert!(fs::read_to_string(output(&job, "result")).unwrap().starts_with("Python 3"));
    assert_eq!(each(&rig.instances(), "boots"), json!([2]));
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn the_watchdog_destroys_its_container_if_the_host_never_comes() {
    let Some(rig) = rig_with_containers() else { return };
    rig.cloud.fault(json!({ "call": "create", "kind": "hold_after" }));
    rig.add_cloud("expiry = '25s'\nunattended = '30s'", Some(TOTAL));
    rig.add_job("command = 'true'");
    let run = rig.start(&["run"]);
    rig.await_instance("running");
    run.kill();
    rig.await_instance("gone");
    assert_eq!((rig.request_count("self_destroy"), rig.request_count("destroy")), (1, 0));
}

#[test]
fn a_job_gets_past_every_unusable_offer_of_the_default_market() {
    let rig = rig!(Vast);
    let defaults = FakeCloud::vast().post("set", json!({}));
    rig.cloud.set(json!({ "offers": defaults["offers"] }));
    rig.add_cloud("", Some(TOTAL));
    let run = rig.run(&["run", "--cloud", "sky", "--gpus", "1", "--", "python", "-V"]);
    run.exits(0).says(&["unexpected EOF"]);
    assert_eq!(each(&rig.instances(), "offer"), json!([119, 120, 121, 122, 102]));
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_setting_that_rules_out_every_offer_is_named() {
    let rig = rig!(Vast);
    rig.cloud.set(json!({ "offers": [{ "id": 1, "cuda_max_good": 12.4 }] }));
    rig.add_cloud("", Some(TOTAL));
    rig.sh(&["--cloud", "sky", "--gpus", "1"], "true").exits(2).says(&["min_cuda = 13.0"]);
    rig.add_job("command = 'true'\ngpus = 1\ncuda = 12");
    rig.run(&["run"]).exits(0);
    rig.assert_cleaned_up(TOTAL);
}
