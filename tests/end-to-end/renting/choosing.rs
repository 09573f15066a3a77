//! Tests what is rented, what consent that needs, and what the user is shown.

use std::{fs, path::Path};

use schedhost_test_support::wait;
use serde_json::json;

use super::{PRICE, Provider, Rig, TOTAL};
use crate::world::{assert_contains, each, files, output};

on_both_clouds!(a_job_runs_on_a_rental_and_the_key_goes_nowhere);

fn contents(folder: &Path) -> Vec<Vec<u8>> {
    files(folder).into_iter().filter(|file| file.is_file()).flat_map(fs::read).collect()
}

fn a_job_runs_on_a_rental_and_the_key_goes_nowhere(rig: Rig) {
    let rig = rig.with_job(&format!(
        "command = 'env > seen; touch @OUT@/up; {}'\noutputs = ['seen']",
        crate::world::GATE
    ));
    // A key file inside the project must not be uploaded either.
    let (variable, file, secret) = match rig.provider {
        Provider::Vast => ("XDG_CONFIG_HOME", "vastai/vast_api_key", rig.cloud.key().to_owned()),
        Provider::Gce => {
            let account = fs::read_to_string(rig.cloud.service_account_file()).unwrap();
            ("GOOGLE_APPLICATION_CREDENTIALS", "account.json", account)
        }
    };
    rig.write(file, &secret);
    let mut run = rig.command(&["run", "--json", "--report", "@OUT@/report.html"]);
    let place = rig.project().join(if rig.provider == Provider::Gce { file } else { "" });
    run.env(variable, place).env("SCHEDHOST_LOG", "info,schedhost=trace,reqwest=trace");
    let run = crate::world::Running::start(&mut run);
    rig.await_file("up");

    assert_contains(&rig.ok(&["ps"]), &["sky-1", "$"]);
    assert_contains(&rig.ok(&["machines"]), &["sky-1", "ready", "expires in"]);
    let home = rig.await_instance("running")["home"].as_str().unwrap().to_owned();
    assert_eq!(rig.ok(&["ssh", "sky-1", "echo $HOME"]).trim(), home);
    let mut texts = contents(home.as_ref());
    rig.open_gate();
    let run =
        run.finish().exits(0).says(&["The plan is to rent", "EXPIRES IN", "awake", "billing"]);
    let run =
        run.says(&["no contact from the scheduler", "so that their results can be downloaded"]);
    rig.assert_cleaned_up(TOTAL);

    let job = run.job();
    let bill = rig.cloud.ledger()["bill"].as_f64().unwrap();
    let cost = job["cost_usd"].as_f64().unwrap();
    assert!(bill > 0.0 && cost > bill - 1e-9, "{cost} for a bill of {bill}");
    assert_contains(&fs::read_to_string(output(&job, "seen")).unwrap(), &["MACHINE=sky-1"]);
    assert_contains(&rig.read("report.html"), &["Rentals", "sky-1", "Cost"]);
    assert_contains(&rig.ok(&["rentals", "--csv"]), &["latency_ms", "\nsky-1,sky,schedhost-"]);

    let tokens = rig.cloud.ledger()["tokens"].as_array().cloned().unwrap_or_default();
    let tokens = tokens.iter().map(|token| token.as_str().unwrap());
    let key_line = secret.split("\\n").nth(2).unwrap_or(&secret);
    texts.extend(contents(&rig.project().join(".schedhost")));
    texts.extend([run.stdout, run.stderr, rig.read("report.html")].map(String::into_bytes));
    for secret in tokens.chain([key_line]) {
        assert!(texts.iter().all(|text| !String::from_utf8_lossy(text).contains(secret)));
    }
}

#[test]
fn nothing_is_rented_without_a_cloud_and_consent() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    assert_eq!(rig.sh(&[], "echo $SCHEDHOST_MACHINE").exits(0).stdout, "local\n");
    rig.sh(&["--cloud", "sky", "--dry-run"], "true").exits(0);
    rig.sh(&["--cloud", "sky"], "true").exits(2).says(&["$36.0", "--yes", "[budget]"]);
    rig.sh(&["--cloud", "skyy"], "true").exits(2).says(&["did you mean `sky`"]);
    assert_eq!((rig.request_count("create"), rig.jobs().len()), (0, 1));

    let run = rig.sh(&["--cloud", "sky", "--yes"], "echo $SCHEDHOST_MACHINE").exits(0);
    assert_eq!(run.stdout.lines().next(), Some("sky-1"));
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn the_cheapest_offer_that_meets_every_term_is_taken() {
    let rig = rig!(Vast);
    let offer = |id: u32, price: f64, overrides: serde_json::Value| {
        let mut offer = json!({ "id": id, "dph_base": price, "gpu_name": "RTX 3090" });
        offer.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
        offer
    };
    // The server ignores the filters, so the host's own checks are what is tested.
    rig.cloud.set(json!({ "search": "sloppy", "offers": [
        offer(1, 0.10, json!({ "gpu_name": "RTX 3090 Ti" })),
        offer(2, 0.11, json!({ "reliability2": 0.7 })),
        offer(3, 0.12, json!({ "inet_down": 9.0 })),
        offer(4, 0.13, json!({ "cuda_max_good": 11.4 })),
        offer(5, 0.14, json!({ "disk_space": 20 })),
        offer(6, 0.15, json!({ "storage_cost": 9 })),
        offer(7, 0.16, json!({ "inet_down_cost": 0.04 })),
        offer(8, 0.25, json!({})),
        offer(9, 0.26, json!({})),
    ]}));
    let data = rig.out("data");
    fs::File::create(&data).unwrap().set_len(50 << 20).unwrap();
    let rig = rig.with_job(&format!(
        "command = 'true'\ngpu = 'rtx_3090'\ncuda = 12\ndisk = 40\ndata.set = {{ path = {data:?} }}"
    ));
    let offers = rig.run(&["offers", "--job", "work", "--json"]).exits(0).json();
    assert_eq!(offers["offers"].as_array().unwrap().len(), 4, "{offers:#}");
    assert_contains(&rig.ok(&["offers"]), &["AN HOUR", "RTX 3090 Ti", "spot", "on demand"]);

    rig.run(&["run", "--gpu", "RTX 3009"]).exits(2).says(&["nothing was rented", "RTX 3090"]);
    rig.run(&["run", "--max-price", "0.05"]).exits(2).says(&["max_price"]);
    rig.run(&["run"]).exits(0);
    assert_eq!(each(&rig.instances(), "offer"), json!([8]));
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn costly_traffic_outweighs_a_lower_hourly_price() {
    for policy in ["cheapest", "spot-train", "deadline"] {
        let rig = rig!(Vast);
        let offer = |id: u32, hourly: f64, traffic: f64| {
            json!({
                "id": id, "dph_base": hourly, "inet_down_cost": traffic, "inet_up_cost": traffic,
            })
        };
        rig.cloud.set(json!({ "offers": [offer(1, 0.30, 0.90), offer(2, 0.35, 0.004)] }));
        // The adapter's settings and the budget allow either offer, so the ranking decides.
        rig.add_cloud("", None);
        rig.configure("max_traffic_price = 1.0");
        rig.configure(&format!("[budget]\ntotal = 5000\n[acquisition]\nplugin = '{policy}'"));
        rig.add_job("command = 'sleep 600'\ngpus = 1");

        let offers = rig.run(&["offers", "--job", "work", "--json"]).exits(0).json();
        let offers = offers["offers"].as_array().unwrap();
        assert_eq!(each(offers, "inbound_usd_per_gb"), json!([0.004, 0.9]));
        assert!(offers[1]["whole_cost_usd"].as_f64().unwrap() > 7.5, "{offers:#?}");
        assert_contains(&rig.ok(&["offers"]), &["A GB OUT", "$0.004", "$0.90", "EST. TOTAL"]);

        let more = [
            offer(1, 0.30, 0.9),
            offer(2, 0.35, 0.004),
            offer(3, 0.30, 0.9),
            offer(4, 0.35, 0.004),
        ];
        rig.cloud.set(json!({ "offers": more }));
        let run = rig.start(&["run", "--rounds", "500", "--nodes", "2"]);
        wait::until("two machines are rented", || rig.instances().len() == 2);
        let mut rented = each(&rig.instances(), "offer").as_array().unwrap().clone();
        rented.sort_by_key(serde_json::Value::as_u64);
        assert_eq!(rented, [2, 4], "{policy}");
        rig.run(&["kill", "1"]).exits(0);
        run.finish();
        rig.assert_cleaned_up(TOTAL);
    }
}

#[test]
fn a_spent_search_quota_makes_a_job_wait_and_says_why() {
    let rig = rig!(Vast).with_job("command = 'true'");
    rig.cloud.set(json!({ "search_quota": 0 }));
    let run = rig.start(&["run"]);
    run.await_stderr("cannot be searched for now");
    wait::until("the reason is shown", || {
        rig.run(&["show", "1"]).stdout.contains("Daily search quota exceeded")
    });
    rig.cloud.set(json!({ "search_quota": 20_000 }));
    run.finish().exits(0);
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn members_that_must_reach_each_other_are_refused_on_vast() {
    let rig = rig!(Vast).with_job("command = ['python', '-V']\nnodes = 2\nlauncher = 'torchrun'");
    rig.run(&["run"]).exits(2).says(&["must reach each other", "sky", "local SGD"]);
    assert_eq!(rig.cloud.ledger()["requests"], json!([]));
}

#[test]
fn one_job_mixes_owned_and_rented_machines() {
    let rig = rig!(Vast).with_job("command = 'true'\nnodes = 3");
    let _lab = rig.add_machine("lab", "cpus = 2");
    let job = rig.run(&["run", "--json"]).exits(0).says(&["used first"]).job();
    assert_eq!(each(job["members"].as_array().unwrap(), "machine"), json!(["lab", "lab", "sky-1"]));
    rig.assert_cleaned_up(TOTAL);
}

#[test]
fn a_sweep_shares_its_machines_and_their_cost() {
    let rig = rig!(Vast);
    rig.add_cloud("", None);
    rig.configure(&format!("[budget]\nmachines = 2\nper_hour = {}", PRICE * 3.0));
    rig.add_job("command = 'echo {n}'\ngpus = 1\nmatrix.n = [1, 2, 3, 4, 5]");
    // Neither limit says how much may be spent, so neither stands for consent.
    rig.run(&["run"]).exits(2).says(&["nothing was rented", "--yes", "`total`"]);
    let jobs = rig.run(&["run", "--json", "--yes"]).exits(0).jobs();
    assert_eq!(rig.instances().len(), 2);

    let rentals = rig.run(&["rentals", "--json"]).exits(0).json();
    let sum = |items: &[serde_json::Value]| -> f64 {
        items.iter().map(|item| item["cost_usd"].as_f64().unwrap()).sum()
    };
    assert!((sum(&jobs) - sum(rentals["rentals"].as_array().unwrap())).abs() < 1e-9);
    rig.assert_cleaned_up(TOTAL);
}
