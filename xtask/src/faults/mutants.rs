//! Mutants: bugs that the simulation must find. They are planted in a copy of the sources, so that
//! the product needs no switches for them.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use super::{SIMULATION, SIMULATION_TEST_ARGS};
use crate::tools;

/// Seeds are tried in batches until one fails. Some bugs show in only one seed of a thousand.
const BATCH: usize = 250;
const MAX_SEEDS: usize = 5000;

struct Mutant {
    bug: &'static str,
    /// The invariant that the bug must break, as the simulation names it.
    invariant: &'static str,
    file: &'static str,
    original: &'static str,
    mutated: &'static str,
}

const MUTANTS: [Mutant; 15] = [
    Mutant {
        bug: "a new job is not recorded until it changes",
        invariant: "no acknowledged job is lost",
        file: "host/core/src/scheduler/queue.rs",
        original: "self.unsaved.insert(id);\n                self.add_job(job, &finalized_state);",
        mutated: "self.add_job(job, &finalized_state);",
    },
    Mutant {
        bug: "the store does not flush a job",
        invariant: "no acknowledged job is lost",
        file: "host/store/src/lib.rs",
        original: "!changed_jobs.is_empty() || ",
        mutated: "",
    },
    Mutant {
        bug: "a silent member is given up before lost_after",
        invariant: "no attempt starts twice",
        file: "host/core/src/scheduler/losses.rs",
        original: "*since + limit <= self.now",
        mutated: "*since <= self.now",
    },
    Mutant {
        bug: "a slot that is not to be refilled is started again",
        invariant: "no attempt starts twice",
        file: "host/core/src/scheduler/roles.rs",
        original: "self.spec.on_loss(member.slot()) == OnLoss::Replace",
        mutated: "true",
    },
    Mutant {
        bug: "a lost member's report is taken",
        invariant: "no replaced attempt's result is accepted",
        file: "host/core/src/scheduler/attempts.rs",
        original: "if self.member(id).is_some_and(Member::is_present)\n            && let Some(JobEntry",
        mutated: "if let Some(JobEntry",
    },
    Mutant {
        bug: "a lost member's checkpoint is taken",
        invariant: "no replaced attempt's result is accepted",
        file: "host/core/src/scheduler/attempts.rs",
        original: "if self.member(id).is_some_and(Member::is_present)\n            && let Some(attempt)",
        mutated: "if let Some(attempt)",
    },
    Mutant {
        bug: "a policy's choice of device is not checked",
        invariant: "no device is overcommitted",
        file: "host/core/src/ledger.rs",
        original: "&& machine.free_share(*index) >= needs.gpu_share",
        mutated: "",
    },
    Mutant {
        bug: "a restarted host forgets what is claimed",
        invariant: "no device is overcommitted",
        file: "host/core/src/scheduler/mod.rs",
        original: "self.ledger.claim(&role.needs, &member.placement);",
        mutated: "",
    },
    Mutant {
        bug: "a restarted host sends an order again",
        invariant: "no rental is unaccounted for",
        file: "host/core/src/provisioner/mod.rs",
        original: "let unanswered = rental.stage == RentalStage::Ordering;",
        mutated: "let unanswered = false;",
    },
    Mutant {
        bug: "a machine is taken for gone once it is to be destroyed",
        invariant: "no rental is unaccounted for",
        file: "host/core/src/provisioner/answers.rs",
        original: "entry.destroyed = true;\n                entry.due = Some(now);",
        mutated: "self.finish(id);",
    },
    Mutant {
        bug: "a policy's price is not checked",
        invariant: "the budget holds",
        file: "host/core/src/scheduler/acquiring.rs",
        original: " || price > allowance.per_hour + EPSILON",
        mutated: "",
    },
    Mutant {
        bug: "a restarted host forgets what is spent",
        invariant: "the budget holds",
        file: "host/core/src/provisioner/mod.rs",
        original: "self.spent += rental.cost(self.now);\n            return",
        mutated: "return",
    },
    Mutant {
        bug: "a stopped disk is promised for longer than is paid for",
        invariant: "the budget holds",
        file: "host/core/src/lease.rs",
        original: "keep_time(rental, rules).mul_f64(self.disk_share),",
        mutated: "keep_time(rental, rules),",
    },
    Mutant {
        bug: "a machine that stops at its expiry is taken for revoked",
        invariant: "no result is destroyed that could be downloaded",
        file: "host/core/src/provisioner/leases.rs",
        original: "has_expired || last_contact",
        mutated: "!has_expired && last_contact",
    },
    Mutant {
        bug: "a machine is destroyed at its expiry while it downloads",
        invariant: "no result is destroyed that could be downloaded",
        file: "host/core/src/provisioner/calls.rs",
        original: "if !can_stop && has_passed(",
        mutated: "if has_passed(",
    },
];

impl Mutant {
    /// Returns the file's text with the bug in it.
    fn apply(&self) -> Result<String> {
        let text = fs::read_to_string(tools::root().join(self.file))?;
        let Self { bug, file, original, .. } = self;
        ensure!(
            text.matches(original).count() == 1,
            "to plant that {bug}, {file} must have {original:?} once"
        );
        Ok(text.replace(original, self.mutated))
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
    let (holds, stderr) = simulate(0)?;
    ensure!(holds, "the simulation fails with no bug planted:\n{stderr}");

    let mut missed = 0;
    for mutant @ Mutant { bug, invariant, file, .. } in &MUTANTS {
        fs::write(sources.join(file), mutant.apply()?)?;
        let mut batches = (0..MAX_SEEDS).step_by(BATCH).map(simulate);
        let failure = batches.find(|outcome| !matches!(outcome, Ok((true, _))));
        let (_, stderr) = failure.transpose()?.unwrap_or_default();
        fs::write(sources.join(file), fs::read(tools::root().join(file))?)?;
        let verdict = format!(": broke \"{invariant}\"");
        let mut seeds = stderr.lines().filter_map(|line| line.split_once(&verdict));
        match seeds.next() {
            Some((seed, _)) => println!("{bug}: {seed} is the first to break \"{invariant}\""),
            None => {
                println!("{bug}: NOT FOUND by \"{invariant}\"\n{stderr}");
                missed += 1;
            }
        }
    }
    ensure!(missed == 0, "{missed} of {} bugs went unnoticed", MUTANTS.len());
    Ok(())
}

/// Copies only the files that differ, so that cargo builds no more than it must.
fn copy_sources(to: &Path) -> Result<()> {
    let list = ["ls-files", "-z", "--cached", "--others", "--exclude-standard"];
    let names = Command::new("git").args(list).current_dir(tools::root()).output()?.stdout;
    // A file that has been moved or removed must not stay in the copy.
    let earlier_names = to.with_extension("names");
    if fs::read(&earlier_names).ok().as_ref() != Some(&names) {
        fs::remove_dir_all(to).ok();
        fs::create_dir_all(to)?;
        fs::write(earlier_names, &names)?;
    }
    for name in String::from_utf8(names)?.split_terminator('\0') {
        let original = fs::read(tools::root().join(name));
        let copy = to.join(name);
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
    MUTANTS.iter().try_for_each(|mutant| mutant.apply().map(drop))
}
