//! Inspects a checkpoint on its machine, and takes snapshots of it there.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use schedhost_protocol::{
    checkpoint::{HOST_MARKER, ListCheckpoint, SnapshotCheckpoint, SnapshotKind, SurveyCheckpoint},
    files::FileOperation,
};
use tokio::time::sleep;

use super::{
    listing::{Listing, checkpoint_name},
    survey::Survey,
};
use crate::{Error, member::MemberFolder};

/// This is well below the delay after which a machine takes the host to be away.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);

/// A member's checkpoint on its machine.
pub(super) struct RemoteCheckpoint {
    pub member: MemberFolder,
    /// The checkpoint's path within the project.
    pub relative_path: PathBuf,
}

impl RemoteCheckpoint {
    /// Returns the checkpoint's path on the machine.
    pub fn path(&self) -> PathBuf {
        Path::new(&self.member.project()).join(&self.relative_path)
    }

    pub async fn survey(&self) -> Result<Survey, Error> {
        Survey::new(self.member.link().call(self.survey_request()).await?)
    }

    /// Keeps the machine from taking offline snapshots while a download delays the next survey.
    pub async fn send_heartbeats(&self) -> Infallible {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            let touch = FileOperation::Touch(self.member.file(HOST_MARKER).into());
            self.member.link().apply([touch]).await.ok();
        }
    }

    /// Replaces the snapshot, and returns the surveys from just before and just after.
    pub async fn take_snapshot(&self, kind: SnapshotKind) -> Result<[Survey; 2], Error> {
        let to = self.snapshot_path()?.into();
        let request = SnapshotCheckpoint { checkpoint: self.survey_request(), to, kind };
        let [before, after] = self.member.link().call(request).await?;
        Ok([Survey::new(before)?, Survey::new(after)?])
    }

    /// Frees the machine's disk. A failure is ignored, since the next snapshot or the member's
    /// clean-up also removes this one.
    pub async fn remove_snapshot(&self) {
        self.member.link().apply([FileOperation::Remove(self.snapshot_folder().into())]).await.ok();
    }

    pub fn snapshot_path(&self) -> Result<PathBuf, Error> {
        Ok(Path::new(&self.snapshot_folder()).join(checkpoint_name(&self.relative_path)?))
    }

    pub async fn list(&self, path: &Path) -> Result<Listing, Error> {
        Listing::from_machine(self.member.link().call(ListCheckpoint(path.into())).await?)
    }

    fn snapshot_folder(&self) -> String {
        self.member.file("checkpoint-snapshot")
    }

    fn survey_request(&self) -> SurveyCheckpoint {
        SurveyCheckpoint { path: self.path().into(), member_folder: self.member.path().into() }
    }
}
