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

const MUTANTS: [Mutant; 21] = [
    Mutant {
        bug: "a new job is not recorded until it changes",
        invariant: "no acknowledged job is lost",
        file: "host/core/src/scheduler/mod.rs",
        original: "driver.context.jobs.changes.mark(job.id);",
        mutated: "",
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
        file: "host/core/src/scheduler/attempts/unreachable.rs",
        original: "since + after <= context.now()",
        mutated: "since <= context.now()",
    },
    Mutant {
        bug: "a slot that is not to be refilled is started again",
        invariant: "no attempt starts twice",
        file: "host/core/src/job.rs",
        original: "self.spec.on_loss(member.slot()) == OnLoss::Replace",
        mutated: "true",
    },
    Mutant {
        bug: "a lost member's report is taken",
        invariant: "no replaced attempt's result is accepted",
        file: "host/core/src/scheduler/attempts/reports.rs",
        original: "job.member(id).filter(|member| member.is_present())",
        mutated: "job.member(id)",
    },
    Mutant {
        bug: "a lost member's checkpoint is taken",
        invariant: "no replaced attempt's result is accepted",
        file: "host/core/src/scheduler/attempts/reports.rs",
        original: "if job.member(id).is_some_and(Member::is_present)\n        && let",
        mutated: "if let",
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
        file: "host/core/src/scheduler/cluster.rs",
        original: "self.ledger.claim(needs, &member.placement);",
        mutated: "",
    },
    Mutant {
        bug: "a restarted host sends an order again",
        invariant: "no rental is unaccounted for",
        file: "host/core/src/provisioner/live_rental/mod.rs",
        original: "self.provider.seek_order(&mut self.lifecycle);",
        mutated: "",
    },
    Mutant {
        bug: "a machine is taken for gone once it is to be destroyed",
        invariant: "no rental is unaccounted for",
        file: "host/core/src/provisioner/live_rental/provider.rs",
        original: "self.last_call = LastCall::AcceptedDestroy;\n                lifecycle.calls_mut().call_at(now);",
        mutated: "lifecycle.finish();",
    },
    Mutant {
        bug: "a policy's price is not checked",
        invariant: "the budget holds",
        file: "host/core/src/scheduler/policies/acquisition.rs",
        original: " || price > allowance.per_hour + EPSILON",
        mutated: "",
    },
    Mutant {
        bug: "a restarted host forgets what is spent",
        invariant: "the budget holds",
        file: "host/core/src/provisioner/rentals.rs",
        original: "self.ended.add(rental, now);\n        } else",
        mutated: "self.ended.add(Rental { price: 0.0, ..rental }, now);\n        } else",
    },
    Mutant {
        bug: "a stopped disk is promised for longer than is paid for",
        invariant: "the budget holds",
        file: "host/core/src/lease/funding.rs",
        original: "keep_time(rental, rules).mul_f64(self.disk_share),",
        mutated: "keep_time(rental, rules),",
    },
    Mutant {
        bug: "a machine that stops at its expiry is taken for revoked",
        invariant: "no result is destroyed that could be downloaded",
        file: "host/core/src/provisioner/live_rental/status.rs",
        original: "has_expired || last_contact",
        mutated: "!has_expired && last_contact",
    },
    Mutant {
        bug: "a machine is destroyed at its expiry while it downloads",
        invariant: "no result is destroyed that could be downloaded",
        file: "host/core/src/provisioner/live_rental/limits.rs",
        original: "if !can_stop && self.has_passed(",
        mutated: "if self.has_passed(",
    },
    Mutant {
        bug: "a restarted host trusts the submit host's folder over its own record",
        invariant: "no external job is submitted twice",
        file: "host/core/src/scheduler/execution/external.rs",
        original: "if external.is_accepted {",
        mutated: "if false {",
    },
    Mutant {
        bug: "a job whose submit host is unreachable is started again",
        invariant: "no external job is submitted twice",
        file: "host/core/src/scheduler/attempts/unreachable.rs",
        original: "if attempt.external.is_some() {",
        mutated: "if false {",
    },
    Mutant {
        bug: "a job is taken for ended once the cancel command has succeeded",
        invariant: "no external job is left running",
        file: "host/core/src/scheduler/execution/external/cancellation.rs",
        original: "Ok(phase) if phase.has_ended() =>",
        mutated: "Ok(_) if self.cancel_error.is_none() =>",
    },
    Mutant {
        bug: "a submission with no clear answer is not cancelled",
        invariant: "no external job is left running",
        file: "host/core/src/scheduler/execution/external.rs",
        original: "None | Some(Receipt::Refused(_))",
        mutated: "None | Some(Receipt::Refused(_) | Receipt::Unsure(_))",
    },
    Mutant {
        bug: "a job that is listed late is taken for lost",
        invariant: "an external job's recorded result is true",
        file: "host/core/src/scheduler/execution/external/follower.rs",
        original: "self.absences < POLLS_TO_CONFIRM",
        mutated: "false",
    },
    Mutant {
        bug: "a forgotten job with unfinished exit markers is taken for a success",
        invariant: "an external job's recorded result is true",
        file: "host/core/src/scheduler/execution/external/status.rs",
        original: "(Some(ExitMarkers::AllSucceeded), _)",
        mutated: "(Some(ExitMarkers::AllSucceeded | ExitMarkers::Unfinished), _)",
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
