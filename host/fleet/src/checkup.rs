//! Runs the checks of `doctor --rent` on the rented machine.

use std::{path::Path, sync::Arc, time::Duration};

use schedhost_core::{JobId, JobSpec, MemberId, Timestamp, WorkspaceInfo};
use schedhost_snapshot::BlobStore;

use crate::{
    Error, Inputs, Machine, Preparation, Workspace, error::sanitize, prepare, quote::sh,
    session::Lane, watchdog,
};

/// Runs beside the watchdog, and calls the adapter's `stop_machine` once the host asks for that.
const STOP_ON_REQUEST: &str = r#"until f=$(login_home)/.schedhost/stop; rm "$f"; do sleep 1; done &&
{ (stop_machine); echo "=$?"; } >"$f.log" 2>&1 &"#;

const DESCRIBE_PYTHON: &str = "import importlib.util, sys
has_venv = all(map(importlib.util.find_spec, ['venv', 'ensurepip']))
print(has_venv, sys.version.split()[0], 'at', sys.executable)";

/// Returns the [`watchdog`] script for a machine that also stops at [`Checkup::request_stop`].
pub fn checkup_watchdog(expiry: Option<Timestamp>, unattended: Duration) -> String {
    format!("{STOP_ON_REQUEST}\n{}", watchdog(expiry, unattended))
}

/// The checks on one machine. Each waits for a connection indefinitely, so callers set a timeout.
pub struct Checkup(pub Arc<Machine>);

/// The `python` that a job finds.
pub struct Python {
    /// The version and path, such as `3.12.3 at /usr/bin/python3`.
    pub description: String,
    pub has_venv: bool,
}

/// What has become of a request to stop.
#[derive(Debug, PartialEq)]
pub enum StopProgress {
    Unnoticed,
    UnderWay,
    Accepted,
    /// `stop_machine` failed, and printed this.
    Failed(String),
}

impl Checkup {
    /// Runs `python` in the environment of a job that has no package list.
    pub async fn python(&self, blob_store: &BlobStore) -> Result<Python, Error> {
        // The folder is not under `members`, where the watchdog would take it for results to keep.
        let workspace_info = WorkspaceInfo {
            folder: format!("{}/project", self.folder().await),
            ..WorkspaceInfo::default()
        };
        let member = MemberId { job: JobId(0), index: 0 };
        let workspace =
            Workspace::open(self.0.clone(), member, Timestamp(0)).await.at(&workspace_info);
        let request = Preparation {
            spec: &JobSpec::default(),
            blob_store,
            variables: Default::default(),
            devices: &[],
            secrets: &Default::default(),
            inputs: &Inputs::default(),
            waits_for_host: false,
            logs: Path::new(""),
            note: &|_, _| {},
        };
        prepare::bare(workspace.folder(), &request).await?;
        let job = sh!(
            ". {}/prelude; extend_python_path; exec python -c {}",
            workspace.folder().path(),
            DESCRIBE_PYTHON
        );
        let output = self.0.link().run(Lane::Quick, &sh!("sh -c {}", job)).await?;
        let answer = output.lines().next_back().and_then(|line| line.split_once(' '));
        let (has_venv, description) =
            answer.ok_or_else(|| Error::invalid_reply("it printed nothing"))?;
        Ok(Python { description: sanitize(description.as_bytes()), has_venv: has_venv == "True" })
    }

    /// Copies a file to the machine's disk.
    pub async fn upload(&self, path: &Path) -> Result<(), Error> {
        let folder = self.folder().await;
        self.0.link().run(Lane::Quick, &sh!("mkdir -p {}", folder)).await?;
        self.0.link().upload(path, &format!("{folder}/sample")).await
    }

    /// Downloads the file of `length` bytes that was uploaded.
    pub async fn download(&self, path: &Path, length: u64) -> Result<(), Error> {
        self.0.link().download(&sh!("cat {}/sample", self.folder().await), path, length).await
    }

    pub async fn request_stop(&self) -> Result<(), Error> {
        self.0.link().run(Lane::Quick, "true >.schedhost/stop").await.map(drop)
    }

    pub async fn stop_progress(&self) -> Result<StopProgress, Error> {
        let script = "[ ! -e .schedhost/stop.log ] || { echo; tail -c 400 .schedhost/stop.log; }";
        let log = self.0.link().run(Lane::Quick, script).await?;
        let ending = log.trim_end().rsplit_once('=');
        Ok(match ending.map(|(printed, status)| (printed, status.parse::<u8>())) {
            _ if log.is_empty() => StopProgress::Unnoticed,
            Some((_, Ok(0))) => StopProgress::Accepted,
            Some((printed, Ok(status))) => {
                StopProgress::Failed(sanitize(format!("status {status} {printed}").as_bytes()))
            }
            _ => StopProgress::UnderWay,
        })
    }

    async fn folder(&self) -> String {
        format!("{}/checkup", self.0.link().facts().await.workdir)
    }
}
