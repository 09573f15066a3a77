//! A launcher that submits jobs to a Slurm cluster.

mod batch;
mod settings;
mod status;
#[cfg(test)]
mod tests;

use batch::Batch;
use schedhost_sdk::{
    delegation::{Commands, Delegator, Handover, Output, Receipt, Status, argv},
    launcher::{Launch, Plan},
};
use settings::Slurm;

/// A script that unsets the user's defaults for squeue and scancel, which could hide the job.
const UNFILTERED: &str = r#"for name in $(env | sed -n -E 's/^((SQUEUE|SCANCEL)_[A-Z_]*)=.*/\1/p')
do unset "$name"; done; exec "$@""#;
/// A script that queries sacct by job id, or else for the last week. It prints nothing if there is
/// no sacct, because many clusters keep no accounts and some do not install it.
const QUERY_HISTORY: &str = r#"command -v sacct >/dev/null || exit 0
[ -z "$SCHEDHOST_OUTSIDE_ID" ] || exec "$@" --jobs="$SCHEDHOST_OUTSIDE_ID"
exec "$@" --starttime=now-7days"#;
/// A script that limits a command to the user's jobs. scancel lacks `--me` before Slurm 22.05.
const OWN_JOBS: &str = r#"exec "$@" --user="$(id -un)""#;
const SIGNAL: &str = r#"exec scancel --user="$(id -un)" "$0" --signal="$1""#;

impl Delegator for Slurm {
    const SHARES_FILES: bool = true;

    fn delegate(
        &self,
        launch: &Launch,
        plan: Plan,
        handover: &Handover,
    ) -> Result<Commands, String> {
        let batch = Batch::new(self, launch, &plan, handover)?;
        let name = format!("--name={}", handover.name);
        let unfiltered = |words: &[&str]| argv([&["sh", "-c", UNFILTERED, "sh"], words].concat());
        let own_jobs =
            |words: &[&str]| unfiltered(&[&["sh", "-c", OWN_JOBS, "sh"], words].concat());
        // One list serves all of a user's jobs.
        let squeue = ["squeue", "--all", "--states=all", "--noheader", status::SQUEUE];
        let sacct = ["sacct", "--allocations", "--noheader", "--parsable2", status::SACCT, &name];
        let cancel = own_jobs(&["scancel", &name]);
        Ok(Commands {
            files: vec![(Batch::FILE.into(), batch.script())],
            history: Some(argv([&["sh", "-c", QUERY_HISTORY, "sh"], &sacct[..]].concat())),
            signal: Some(unfiltered(&["sh", "-c", SIGNAL, &name])),
            pause: self.poll.0,
            ..Commands::new(batch.submit()?, own_jobs(&squeue), cancel)
        })
    }

    fn read_receipt(&self, output: &Output) -> Receipt {
        status::receipt(output)
    }

    fn read_status(&self, name: &str, output: &Output) -> Result<Status, String> {
        status::read(name, output)
    }
}

schedhost_sdk::export_delegator!(Slurm);
