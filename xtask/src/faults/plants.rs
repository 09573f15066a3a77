//! Bugs that the simulation must find. They are planted in a copy, so the product has no switches.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use super::{SIMULATION, SIMULATION_TEST_ARGS};
use crate::tools;

/// Seeds are tried in batches until one fails. Some bugs show in only one seed of a thousand.
const BATCH: usize = 250;
const MOST_SEEDS: usize = 5000;

struct Plant {
    bug: &'static str,
    /// As the simulation names it.
    invariant: &'static str,
    file: &'static str,
    sound: &'static str,
    broken: &'static str,
}

const PLANTS: [Plant; 15] = [
    Plant {
        bug: "a new job is not recorded until it changes",
        invariant: "no acknowledged job is lost",
        file: "host/core/src/scheduler/queue.rs",
        sound: "self.unsaved.insert(id);\n                self.admit(job, &settled);",
        broken: "self.admit(job, &settled);",
    },
    Plant {
        bug: "the store does not flush a job",
        invariant: "no acknowledged job is lost",
        file: "host/store/src/lib.rs",
        sound: "!changed_jobs.is_empty() || ",
        broken: "",
    },
    Plant {
        bug: "a silent member is given up before lost_after",
        invariant: "no attempt starts twice",
        file: "host/core/src/scheduler/losses.rs",
        sound: "*since + limit <= self.now",
        broken: "*since <= self.now",
    },
    Plant {
        bug: "a slot that is not to be refilled is started again",
        invariant: "no attempt starts twice",
        file: "host/core/src/scheduler/roles.rs",
        sound: "self.spec.on_loss(member.slot()) == OnLoss::Replace",
        broken: "true",
    },
    Plant {
        bug: "a lost member's report is taken",
        invariant: "no replaced attempt's result is accepted",
        file: "host/core/src/scheduler/attempts.rs",
        sound: "if self.member(id).is_some_and(Member::is_present)\n            && let Some(Entry",
        broken: "if let Some(Entry",
    },
    Plant {
        bug: "a lost member's checkpoint is taken",
        invariant: "no replaced attempt's result is accepted",
        file: "host/core/src/scheduler/attempts.rs",
        sound: "if self.member(id).is_some_and(Member::is_present)\n            && let Some(attempt)",
        broken: "if let Some(attempt)",
    },
    Plant {
        bug: "a policy's choice of device is not checked",
        invariant: "no device is overcommitted",
        file: "host/core/src/ledger.rs",
        sound: "&& machine.free_share(*index) >= needs.gpu_share",
        broken: "",
    },
    Plant {
        bug: "a restarted host forgets what is claimed",
        invariant: "no device is overcommitted",
        file: "host/core/src/scheduler/mod.rs",
        sound: "self.ledger.claim(&role.needs, &member.placement);",
        broken: "",
    },
    Plant {
        bug: "a restarted host sends an order again",
        invariant: "no rental is unaccounted for",
        file: "host/core/src/provisioner/mod.rs",
        sound: "let unanswered = rental.stage == RentalStage::Ordering;",
        broken: "let unanswered = false;",
    },
    Plant {
        bug: "a machine is taken for gone once it is to be destroyed",
        invariant: "no rental is unaccounted for",
        file: "host/core/src/provisioner/answers.rs",
        sound: "(tracked.destroyed, tracked.due) = (true, Some(now))",
        broken: "self.finish(id)",
    },
    Plant {
        bug: "a policy's price is not checked",
        invariant: "the budget holds",
        file: "host/core/src/scheduler/acquiring.rs",
        sound: " || price > allowance.per_hour + EPSILON",
        broken: "",
    },
    Plant {
        bug: "a restarted host forgets what is spent",
        invariant: "the budget holds",
        file: "host/core/src/provisioner/mod.rs",
        sound: "self.spent += rental.cost(self.now);\n            return",
        broken: "return",
    },
    Plant {
        bug: "a stopped disk is promised for longer than is paid for",
        invariant: "the budget holds",
        file: "host/core/src/lease.rs",
        sound: "keep_time(rental, rules).mul_f64(self.disk_share),",
        broken: "keep_time(rental, rules),",
    },
    Plant {
        bug: "a machine that stops at its expiry is taken for revoked",
        invariant: "no result is destroyed that could be downloaded",
        file: "host/core/src/provisioner/leases.rs",
        sound: "has_expired || attended",
        broken: "!has_expired && attended",
    },
    Plant {
        bug: "a machine is destroyed at its expiry while it downloads",
        invariant: "no result is destroyed that could be downloaded",
        file: "host/core/src/provisioner/calls.rs",
        sound: "if !can_stop && has_passed(",
        broken: "if has_passed(",
    },
];

impl Plant {
    /// The file's text, with the bug.
    fn apply(&self) -> Result<String> {
        let text = fs::read_to_string(tools::root().join(self.file))?;
        let Self { bug, file, sound, .. } = self;
        ensure!(
            text.matches(sound).count() == 1,
            "to plant that {bug}, {file} must have {sound:?} once"
        );
        Ok(text.replace(sound, self.broken))
    }
}

pub fn try_each() -> Result<()> {
    let folder = tools::target_folder()?.join("planted");
    let sources = folder.join("sources");
    copy_sources(&sources)?;
    let simulate = |first: usize| -> Result<(bool, String)> {
        let mut test = tools::cargo(SIMULATION);
        test.arg("--manifest-path")
            .arg(sources.join("Cargo.toml"))
            .arg("--target-dir")
            .arg(&folder);
        let seeds = format!("{first}..{}", first + BATCH);
        let output = test
            .arg("--")
            .args(SIMULATION_TEST_ARGS)
            .env("SCHEDHOST_TEST_SEEDS", seeds)
            .output()?;
        Ok((output.status.success(), String::from_utf8_lossy(&output.stderr).into()))
    };
    let (holds, complaints) = simulate(0)?;
    ensure!(holds, "the simulation fails with no bug planted:\n{complaints}");

    let mut missed = 0;
    for plant @ Plant { bug, invariant, file, .. } in &PLANTS {
        fs::write(sources.join(file), plant.apply()?)?;
        let mut batches = (0..MOST_SEEDS).step_by(BATCH).map(simulate);
        let failure = batches.find(|outcome| !matches!(outcome, Ok((true, _))));
        let (_, complaints) = failure.transpose()?.unwrap_or_default();
        fs::write(sources.join(file), fs::read(tools::root().join(file))?)?;
        let verdict = format!(": broke \"{invariant}\"");
        let mut seeds = complaints.lines().filter_map(|line| line.split_once(&verdict));
        match seeds.next() {
            Some((seed, _)) => println!("{bug}: {seed} is the first to break \"{invariant}\""),
            None => {
                println!("{bug}: NOT FOUND by \"{invariant}\"\n{complaints}");
                missed += 1;
            }
        }
    }
    ensure!(missed == 0, "{missed} of {} bugs went unnoticed", PLANTS.len());
    Ok(())
}

/// Only what differs, so that cargo builds no more than it must.
fn copy_sources(to: &Path) -> Result<()> {
    let list = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"];
    let names = Command::new("git").args(list).current_dir(tools::root()).output()?.stdout;
    for name in String::from_utf8(names)?.split_terminator('\0') {
        let (original, copy) = (fs::read(tools::root().join(name)), to.join(name));
        if let Ok(bytes) = original
            && fs::read(&copy).ok().as_ref() != Some(&bytes)
        {
            fs::create_dir_all(copy.parent().context("a file is in no folder")?)?;
            fs::write(copy, bytes)?;
        }
    }
    Ok(())
}

#[test]
fn each_bug_can_still_be_planted() -> Result<()> {
    PLANTS.iter().try_for_each(|plant| plant.apply().map(drop))
}
