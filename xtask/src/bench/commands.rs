//! Times the commands that only print, and compares them with SkyPilot's.

use anyhow::Result;

use super::{
    harness::{self, Harness},
    project::{Project, machine, sweep},
    row::{Figure, Row, Target},
};
use crate::tools;

const JOBS: usize = 10_000;
const RUNS: usize = 7;

pub fn run(harness: &mut Harness) -> Result<()> {
    let config = machine("here", None, 8) + &sweep(&["true"], JOBS);
    let project = Project::new(&harness.binary()?, &config)?;
    let mut sky = harness::offline(tools::venv("skypilot", &["skypilot==0.14.1"])?.join("bin/sky"));
    // SkyPilot's API server checks for updates, so it is disabled too.
    sky.envs([
        ("SKYPILOT_DISABLE_USAGE_COLLECTION", "1"),
        ("SKYPILOT_DISABLE_LOCAL_API_SERVER", "1"),
    ]);
    sky.arg("--help").env("HOME", project.home());
    project.run_all(JOBS)?;

    let ours = |arguments| harness::time(&mut project.command(arguments)?);
    let times = harness::medians(
        RUNS,
        [
            &mut || harness::time(&mut sky),
            &mut || ours("--help"),
            &mut || ours("ps --all"),
            &mut || ours("ps"),
        ],
    )?;
    let [sky, help, all, ps] = times.map(Figure::Time);
    eprintln!("`ps --all`, which lists them all: {all}");
    for (work, ours) in [("`--help`".into(), help), (format!("`ps` with {JOBS} finished jobs"), ps)]
    {
        harness.record(Row::new(work, ours, ("`sky --help`", sky), Target::TimesLess(50.0)));
    }
    Ok(())
}
