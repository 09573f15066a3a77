//! Launchers that submit a job to an external scheduler, such as Slurm.
//!
//! ```
//! use schedhost_sdk::delegation::*;
//! use schedhost_sdk::launcher::{Launch, Member, Plan};
//!
//! #[derive(serde::Deserialize)]
//! struct Queue {}
//!
//! impl Delegator for Queue {
//!     const SHARES_FILES: bool = true;
//!
//!     fn delegate(&self, _: &Launch, plan: Plan, job: &Handover) -> Result<Commands, String> {
//!         let [process] = plan.processes.as_slice() else { return Err("one node only".into()) };
//!         let line = exec_line(process, &[]);
//!         let name = job.name.as_str();
//!         Ok(Commands::new(["q", "add", name, &line], ["q", "list"], ["q", "drop", name]))
//!     }
//!
//!     fn read_status(&self, name: &str, output: &Output) -> Result<Status, String> {
//!         let list = output.text()?;
//!         let word = list.lines().find_map(|line| line.strip_prefix(name));
//!         Ok(Status::new(match word.map(str::trim) {
//!             None => Phase::Absent,
//!             Some("queued") => Phase::Waiting,
//!             Some("running") => Phase::Running,
//!             Some("done") => Phase::Succeeded,
//!             Some(_) => Phase::Failed,
//!         }))
//!     }
//! }
//!
//! let launch = Launch::example([Member::example(0).running(["echo", "$5"])]);
//! let commands = Queue {}.delegate(&launch, launch.plain_plan(), &Handover::example()).unwrap();
//! assert_eq!(commands.submit[3], "exec echo '$5'");
//! assert!(Queue {}.read_status("train", &Output::failure("no reply")).is_err());
//! ```

mod shell;

use std::borrow::Cow;

use serde::de::DeserializeOwned;
pub use shell::{exec_line, quote};

pub use crate::acquisition::Span;
pub use crate::glue::delegation::api::{
    Commands, Excerpt, Handover, Output, Phase, Receipt, Status,
};
use crate::launcher::{Launch, Plan};

/// A launcher for an external scheduler. Export it with
/// [`export_delegator!`](crate::export_delegator).
pub trait Delegator: DeserializeOwned {
    /// Whether the scheduler's nodes see the submit host's files at the same paths. If so, the host
    /// handles the project, its environment, the logs and the exit codes.
    const SHARES_FILES: bool;

    /// Plans the commands that make the scheduler run `plan`, with each member on a node of its
    /// own. With several members, their addresses are placeholders: see [`exec_line`].
    fn delegate(
        &self,
        launch: &Launch,
        plan: Plan,
        handover: &Handover,
    ) -> Result<Commands, String>;

    /// Parses the output of `submit`. By default a failure is [`Receipt::Unsure`], so the host
    /// queries the status to learn whether a job was created.
    fn read_receipt(&self, output: &Output) -> Receipt {
        output.text().map_or_else(Receipt::Unsure, |_| Receipt::Accepted(None))
    }

    /// Parses the output of `status` or `history`. An error means that the status is unknown.
    fn read_status(&self, name: &str, output: &Output) -> Result<Status, String>;

    /// Reads the output of `logs`. By default that is the whole log each time, and the cursor
    /// counts its bytes.
    fn read_logs(&self, cursor: &str, output: &Output) -> Result<Excerpt, String> {
        output.text()?;
        let seen = cursor.parse().unwrap_or(0);
        let text = output.stdout.get(seen..).unwrap_or_default().to_vec();
        Ok(Excerpt { cursor: (seen + text.len()).to_string(), text })
    }
}

/// Collects words into a command's argv.
pub fn argv(words: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    words.into_iter().map(Into::into).collect()
}

impl Commands {
    /// Creates the commands that every scheduler has, with up to 30 seconds between status queries.
    pub fn new(
        submit: impl IntoIterator<Item = impl Into<String>>,
        status: impl IntoIterator<Item = impl Into<String>>,
        cancel: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            files: Vec::new(),
            submit: argv(submit),
            status: argv(status),
            history: None,
            logs: None,
            cancel: argv(cancel),
            signal: None,
            clean_up: None,
            pause: 30_000,
            labels: Vec::new(),
        }
    }
}

impl Status {
    /// Creates a status that has only a phase.
    pub fn new(phase: Phase) -> Self {
        let detail = String::new();
        let labels = Vec::new();
        Self { phase, detail, id: None, exit_code: None, ran: None, labels }
    }
}

impl Output {
    /// Returns the command's standard output, or its last error lines if it failed.
    pub fn text(&self) -> Result<Cow<'_, str>, String> {
        let printed = String::from_utf8_lossy(&self.stdout);
        if self.code == 0 {
            return Ok(printed);
        }
        // A command that is misused may print its whole help first.
        let error_text = if self.stderr.trim().is_empty() { &*printed } else { &self.stderr };
        let lines: Vec<_> =
            error_text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        Err(match &lines[lines.len().saturating_sub(3)..] {
            [] => format!("it ended with code {}", self.code),
            last => last.join("; "),
        })
    }

    /// Creates the output of a command that printed `stdout` and succeeded, for a test.
    pub fn success(stdout: &str) -> Self {
        Self { code: 0, stdout: stdout.into(), stderr: String::new() }
    }

    /// Creates the output of a command that failed with this error, for a test.
    pub fn failure(stderr: &str) -> Self {
        Self { code: 1, stdout: Vec::new(), stderr: stderr.into() }
    }
}

impl Handover {
    /// Creates the submission options of a job with no image and no time limit, for a test.
    pub fn example() -> Self {
        Self {
            name: "train-0123456789ab".into(),
            folder: "/members/0/outside".into(),
            log: "/members/0/outside/log".into(),
            image: None,
            max_run: None,
            may_restart: true,
            labels: Vec::new(),
        }
    }
}

/// Exports a [`Delegator`] as the crate's plugin.
#[macro_export]
macro_rules! export_delegator {
    ($delegator:ty) => {
        #[cfg_attr(not(target_family = "wasm"), allow(dead_code))]
        const _: () = {
            use $crate::{
                delegation::{Commands, Delegator, Excerpt, Handover, Output, Receipt, Status},
                glue::delegation::api::{Guest, Traits},
                launcher::{Launch, Plan},
            };

            $crate::export_plugin!($delegator, ::std::convert::identity);

            fn configured<T>(call: impl FnOnce(&$delegator) -> T) -> T {
                STATE.with_borrow(|it| call(it.as_ref().expect("the host configures first")))
            }

            impl Guest for Exported {
                fn get_traits() -> Traits {
                    let shares_files = <$delegator as Delegator>::SHARES_FILES;
                    Traits { shares_files, labels: Vec::new() }
                }

                fn delegate(launch: Launch, plan: Plan, job: Handover) -> Result<Commands, String> {
                    configured(|it| Delegator::delegate(it, &launch, plan, &job))
                }

                fn read_receipt(output: Output) -> Receipt {
                    configured(|it| Delegator::read_receipt(it, &output))
                }

                fn read_status(name: String, output: Output) -> Result<Status, String> {
                    configured(|it| Delegator::read_status(it, &name, &output))
                }

                fn read_logs(cursor: String, output: Output) -> Result<Excerpt, String> {
                    configured(|it| Delegator::read_logs(it, &cursor, &output))
                }
            }

            #[cfg(target_family = "wasm")]
            $crate::glue::delegation::export_delegation_half!(Exported);
        };
    };
}
