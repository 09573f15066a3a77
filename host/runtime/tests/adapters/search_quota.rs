//! Tests that a day of waiting uses little of a provider's search quota, and that a spent quota
//! fails no job.

mod sweep;

use std::{fs, path::Path, time::Duration};

use schedhost_core::{Fault, JobSpec, PluginRef};
use schedhost_sandbox::{Limits, Plugin, Sandbox};
use schedhost_test_support::require;
use serde_json::{Value, json};

use self::sweep::{BOOT, Sweep, job, offers};
use crate::{harness::PLUGINS, vast};

/// A quarter of the rows that vast.ai allows a key in a day.
const MAX_ROWS: usize = 5000;
const SHORT: Duration = Duration::from_mins(5);
const LONG: Duration = Duration::from_hours(5);
const MINUTE: Duration = Duration::from_mins(1);
const REFUSAL: &str = "the daily search quota is spent";
const POLICIES: [&str; 4] = ["cheapest", "spot-train", "deadline", "released"];

/// Loads a built-in policy, or the template as it was released in 0.1.0, which searches whenever it
/// waits.
fn policy(name: &str) -> Plugin {
    if name != "released" {
        return PLUGINS.load(&PluginRef::builtin(name)).unwrap();
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let bytes = fs::read(root.join("tests/released/0.1.0/acquisition.wasm")).unwrap();
    Sandbox::new(None, Limits::default()).unwrap().load(name, &bytes).unwrap()
}

/// Returns the hours of work that four machines finish in a day, if each job waits for a new
/// machine to boot.
fn full_day(work: Duration) -> f64 {
    let rounds = Duration::from_hours(24).as_secs() / (work + BOOT).as_secs();
    4.0 * rounds as f64 * work.as_secs_f64() / 3600.0
}

/// Keeps the sweep busy for a day, and revokes all spot machines every two hours.
fn run_a_day(sweep: &mut Sweep, spec: &JobSpec) {
    for _ in 0..12 {
        sweep.keep_busy(spec, 2);
        sweep.revoke();
    }
}

#[test]
fn a_day_behind_a_machine_limit_uses_under_a_quarter_of_the_quota() {
    for name in POLICIES {
        let policy = policy(name);
        for (work, spot) in [(LONG, false), (LONG, true), (SHORT, false), (SHORT, true)] {
            let mut sweep = Sweep::new(&policy);
            run_a_day(&mut sweep, &job(work, spot));
            let rows = sweep.rows();
            let hours = sweep.finished_hours();
            let case = format!("{name}, {work:?}, spot {spot}: {rows} rows, {hours:.1} hours done");
            println!("{case}");
            assert!(rows < MAX_ROWS, "{case}");
            assert!(hours > 0.9 * full_day(work), "{case}");
        }
    }
}

#[test]
fn vast_counts_under_a_quarter_of_its_quota_even_for_jobs_that_need_further_requests() {
    require!("vast.ai's search quota", "sshd");
    // `spot-train` rents anew for each job, so it searches as often as the host allows.
    for (name, work) in [("cheapest", LONG), ("spot-train", SHORT)] {
        // The offers' memory is ambiguous and their traffic is costly, so each search takes as many
        // requests as it ever does.
        let offer = |id: u32| {
            json!({
                "id": id, "machine_id": id, "dph_base": 0.3 + f64::from(id) / 100.0,
                "cpu_ram": 40_000 * (1 + id / 8), "inet_down_cost": 0.04 / f64::from(1 + id / 30 * 9),
            })
        };
        let harness = vast::harness(json!({ "offers": (1..=100).map(offer).collect::<Value>() }));
        let mut spec = job(work, true);
        spec.roles[0].needs.memory_mib = 32 << 10;
        spec.upload_bytes = 20_000_000_000;
        let mut sweep = Sweep::new(&policy(name));
        sweep.search = Box::new(|query| harness.offers(query));
        run_a_day(&mut sweep, &spec);
        let rows = harness.fake.ledger()["search_rows"].as_u64().unwrap() as usize;
        let case = format!("{name}: {rows} rows in {} searches", sweep.searches.len());
        println!("{case}");
        assert!(rows < MAX_ROWS && rows > sweep.rows(), "{case}");
        assert!(sweep.finished_hours() > 0.8 * full_day(work), "{case}");
    }
}

#[test]
fn built_in_policies_do_not_search_while_only_the_machine_limit_is_in_the_way() {
    for name in ["cheapest", "spot-train", "deadline"] {
        let mut sweep = Sweep::new(&policy(name));
        sweep.keep_busy(&job(Duration::from_hours(30), false), 24);
        assert_eq!((sweep.searches.len(), sweep.provider.running().count()), (1, 4), "{name}");
    }
}

#[test]
fn a_quota_that_is_spent_all_day_is_a_pause_that_fails_no_job() {
    for name in POLICIES {
        let mut sweep = Sweep::new(&policy(name));
        sweep.search = Box::new(|_| Err(Fault::Busy(REFUSAL.into())));
        let ids = sweep.submit(vec![job(SHORT, true); 10]);
        sweep.run_for(Duration::from_hours(24));
        println!("{name}: {} refusals", sweep.refusals);
        assert!(sweep.refusals < 110, "{name}: {} refusals", sweep.refusals);
        for id in ids {
            let why = sweep.world.scheduler.why_waiting(id).unwrap();
            assert!(why.contains(REFUSAL), "{name}: {why}");
        }

        sweep.search = Box::new(offers);
        sweep.run_for(16 * MINUTE);
        assert!(sweep.provider.sales().count() >= 4, "{name}");
        sweep.run_for(30 * MINUTE);
        assert_eq!(sweep.finished_hours(), 50.0 / 60.0, "{name}");
    }
}

#[test]
fn known_offers_are_still_ordered_once_the_quota_is_spent() {
    for name in POLICIES {
        let mut sweep = Sweep::new(&policy(name));
        sweep.submit([job(SHORT, true)]);
        sweep.run_for(MINUTE);
        sweep.search = Box::new(|_| Err(Fault::Busy(REFUSAL.into())));
        run_a_day(&mut sweep, &job(SHORT, true));
        assert!(sweep.finished_hours() > 0.9 * full_day(SHORT), "{name}");
        assert!(sweep.refusals < 150, "{name}: {} refusals", sweep.refusals);
    }
}

#[test]
fn a_market_with_no_offer_is_searched_every_few_minutes() {
    for name in POLICIES {
        let mut sweep = Sweep::new(&policy(name));
        sweep.search = Box::new(|_| Ok(Vec::new()));
        sweep.submit([job(LONG, false)]);
        sweep.run_for(Duration::from_hours(24));
        assert!((155..200).contains(&sweep.searches.len()), "{name}: {}", sweep.searches.len());
        sweep.search = Box::new(offers);
        sweep.run_for(10 * MINUTE);
        assert_eq!(sweep.provider.running().count(), 1, "{name}");
    }
}

#[test]
fn many_markets_share_the_searches_and_hold_up_neither_a_new_job_nor_a_replacement() {
    let with_memory = |memory_mib| {
        let mut spec = job(LONG, true);
        spec.roles[0].needs.memory_mib = memory_mib;
        spec
    };
    for name in POLICIES {
        // No machine has this much memory, so each of these markets wants searches all day.
        let mut sweep = Sweep::new(&policy(name));
        sweep.submit((0..70).map(|index| with_memory((1 << 20) + index)));
        sweep.run_for(Duration::from_hours(24) + MINUTE);
        println!("{name}: {} rows for 70 markets", sweep.rows());
        assert!(sweep.rows() < MAX_ROWS, "{name}: {} rows", sweep.rows());
        for index in 0..70 {
            let searches = sweep.searches.iter();
            let own = searches.filter(|(_, query)| query.needs.memory_mib == (1 << 20) + index);
            assert!(own.count() >= 2, "{name}: market {index} was starved");
        }

        sweep.submit([with_memory(1)]);
        sweep.run_for(Duration::from_secs(1));
        assert_eq!(sweep.provider.running().count(), 1, "{name}");

        // Only a new search can find the replacement.
        sweep.run_for(10 * MINUTE);
        sweep.search = Box::new(|query| {
            let mut offers = offers(query)?;
            offers.iter_mut().for_each(|offer| offer.id.push_str("-new"));
            Ok(offers)
        });
        sweep.found.clear();
        sweep.revoke();
        sweep.run_for(2 * MINUTE);
        let running: Vec<_> = sweep.provider.running().map(|sale| &sale.offer.id).collect();
        assert_eq!(running, ["0-true-new"], "{name}");
    }
}
