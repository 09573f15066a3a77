//! Runs the checks of `doctor --rent` on the rented machine.

use std::{path::Path, sync::Arc, time::Duration};

use schedhost_core::{JobId, JobSpec, MemberId, Timestamp, WorkspaceInfo};
use schedhost_protocol::{
    command::{BaseEnvironment, Command, Place},
    files::FileOperation,
    transfer::Source,
};
use schedhost_snapshot::BlobStore;

use crate::{
    Error, Inputs, Machine, Preparation, Workspace, download,
    error::sanitize,
    link::{quick_run, stdout_of},
    prepare,
    upload::{Contents, Upload, UploadEntry},
    watchdog::{compact, watchdog},
};

const DESCRIBE_PYTHON: &str = "import importlib.util, sys
has_venv = all(map(importlib.util.find_spec, ['venv', 'ensurepip']))
print(has_venv, sys.version.split()[0], 'at', sys.executable)";

/// Returns the [`watchdog`] script for a machine that also stops at [`Checkup::request_stop`].
pub fn checkup_watchdog(expiry: Option<Timestamp>, unattended: Duration) -> String {
    compact(include_str!("../boot/stop-on-request.sh")) + &watchdog(expiry, unattended)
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
            log_listener: None,
            note: &|_, _| {},
        };
        prepare::bare(workspace.folder(), &request).await?;
        let place = Place::Member(workspace.folder().path().into());
        let command = Command::new(["python", "-c", DESCRIBE_PYTHON]).at(place);
        let output = self.0.link().call(quick_run(BaseEnvironment::default(), command)).await?;
        if output.code != 0 {
            return Err(Error::on_machine(sanitize(&output.stderr)));
        }
        let output = stdout_of(&output);
        let answer = output.lines().next_back().and_then(|line| line.split_once(' '));
        let (has_venv, description) =
            answer.ok_or_else(|| Error::invalid_reply("it printed nothing"))?;
        Ok(Python { description: sanitize(description.as_bytes()), has_venv: has_venv == "True" })
    }

    /// Copies a file to the machine's disk.
    pub async fn upload(&self, path: &Path) -> Result<(), Error> {
        let folder = self.folder().await;
        let entries = vec![UploadEntry::new("sample", Contents::of(path)?)];
        let journal = format!("{folder}/upload");
        Upload { folder, journal, entries, ..Upload::default() }.send(self.0.link()).await
    }

    /// Downloads the file of `length` bytes that was uploaded.
    pub async fn download(&self, path: &Path, length: u64) -> Result<(), Error> {
        let source = Source::File(format!("{}/sample", self.folder().await).into());
        download::to_file(self.0.link(), &source, path, length).await.map(drop)
    }

    pub async fn request_stop(&self) -> Result<(), Error> {
        self.0.link().apply([FileOperation::Touch(".schedhost/stop".into())]).await
    }

    pub async fn stop_progress(&self) -> Result<StopProgress, Error> {
        let Some(log) = self.0.link().read_text(".schedhost/stop.log".into()).await? else {
            return Ok(StopProgress::Unnoticed);
        };
        let log = &log[log.ceil_char_boundary(log.len().saturating_sub(400))..];
        let ending = log.trim_end().rsplit_once('=');
        Ok(match ending.map(|(printed, status)| (printed, status.parse::<u8>())) {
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
