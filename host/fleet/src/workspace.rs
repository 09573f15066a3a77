//! Offers everything that the runtime does with one member on its machine.

use std::{path::Path, sync::Arc, time::Duration};

use schedhost_core::{
    JobId, JobSpec, Limits, MemberId, PlannedProcess, Signal, Timestamp, WorkspaceInfo,
};
use schedhost_protocol::{
    checkpoint::SnapshotPlan, gpu_claims::ClaimGpus, process::TimeLimit, usage::Target,
};
use schedhost_snapshot::BlobStore;

use crate::{
    Error, IgnoredGpuProcesses, Machine, Preparation, Process, Sampling, SamplingRequest, Secrets,
    Status, Variables,
    member::{Control, MemberFolder, Spawner},
    outputs::OutputDownload,
    prepare,
};

/// Says when and how the machine stops a member by itself.
#[derive(Clone, Copy)]
pub struct RunLimit {
    /// The limit, from the start of the member's processes.
    pub after: Duration,
    pub grace: Duration,
    /// How long a connected host may hold back the signal, to copy the checkpoint first.
    pub host_timeout: Duration,
}

/// One member's folder on its machine, and the processes that the member starts there.
#[derive(Clone)]
pub struct Workspace {
    folder: MemberFolder,
    inherited: Option<Arc<Variables>>,
    limits: Limits,
}

impl Workspace {
    /// Waits for the machine, and creates nothing. `submitted` distinguishes the job from one that
    /// has the same id in a copy of the state folder.
    pub async fn open(machine: Arc<Machine>, member: MemberId, submitted: Timestamp) -> Self {
        Self {
            folder: MemberFolder::open(machine, member, submitted).await,
            inherited: None,
            limits: Limits::default(),
        }
    }

    /// Uses the folder that is named after `first`, the first member in its slot. All members of a
    /// slot then have the same path, so absolute paths in a checkpoint stay valid.
    pub fn in_slot_of(self, first: MemberId, submitted: Timestamp) -> Self {
        Self { folder: self.folder.in_slot_of(first, submitted), ..self }
    }

    /// Uses the folder that the member was given when it was prepared.
    pub fn at(self, workspace_info: &WorkspaceInfo) -> Self {
        match workspace_info.folder.strip_suffix("/project") {
            Some(path) => Self { folder: self.folder.at(path.to_owned()), ..self },
            None => self,
        }
    }

    /// Makes processes that would start from the scheduler's environment start from that of the
    /// command that submitted the job, if that is known.
    pub fn inheriting(self, submitter: Option<Arc<Variables>>) -> Self {
        let shares_environment = self.folder.machine().capabilities().shares_environment;
        let inherited = submitter.filter(|_| shares_environment);
        Self { inherited, ..self }
    }

    pub fn limited(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Returns the path of the member's copy of the project.
    pub fn project_folder(&self) -> String {
        self.folder.project()
    }

    /// Claims these devices on the machine until the member is stopped. If another scheduler holds
    /// one of them, this fails with [`GpuTaken`](crate::ErrorKind::GpuTaken), and so may
    /// [`start`](Self::start).
    pub async fn claim_gpus(&self, job: JobId, devices: &[u32]) -> Result<(), Error> {
        let machine = self.folder.machine();
        // No other scheduler uses a rented machine.
        if devices.is_empty() || machine.spec().access.is_rented() {
            return Ok(());
        }
        let request = ClaimGpus {
            member: self.folder.identity(),
            scheduler_id: machine.scheduler_id().to_owned(),
            job: job.0,
            gpus: devices.iter().map(|&index| self.folder.facts().gpu(index)).collect(),
            ignores_others: machine.spec().ignored_gpu_processes == IgnoredGpuProcesses::All,
        };
        machine.gpu_claims().take(machine.link(), request).await
    }

    /// Gives up the claim of a member that has been stopped.
    pub async fn release_gpus(&self) {
        let machine = self.folder.machine();
        machine.gpu_claims().release(machine.link(), self.folder.mark()).await;
    }

    /// Takes the slot's folder for this member, once `predecessors` have ended. They are the
    /// earlier members of the slot on this machine.
    pub async fn take_over(&self, predecessors: &[Self]) -> Result<(), Error> {
        for predecessor in predecessors {
            predecessor.discard().await?;
        }
        self.folder.claim().await
    }

    /// Fills the member's folder with the project, its packages and its data.
    pub async fn prepare(&self, request: &Preparation<'_>) -> Result<WorkspaceInfo, Error> {
        if request.spec.has_files() {
            prepare::with_project(self.spawner(), request).await
        } else {
            prepare::bare(&self.folder, request).await
        }
    }

    pub fn process(&self, index: usize) -> Process {
        self.spawner().process_in(self.folder.process_folder(index))
    }

    /// Starts a planned process, unless it has ever been started.
    pub async fn start(
        &self,
        index: usize,
        plans: &[&PlannedProcess],
        secrets: &Secrets,
        limit: Option<RunLimit>,
        snapshots: Option<SnapshotPlan>,
    ) -> Result<(), Error> {
        let time_limit = limit.map(|RunLimit { after, grace, host_timeout }| {
            let stop = self.control(plans).stop_request(Signal::Term, grace);
            TimeLimit { after, host_timeout, snapshot: snapshots.clone(), stop }
        });
        // The processes share one checkpoint, so one supervisor is enough to follow it.
        let snapshots = snapshots.filter(|_| index == 0);
        self.spawner().start(index, plans[index], secrets, time_limit, snapshots).await
    }

    /// Has the machine sample what the member uses.
    pub fn sample(&self, request: SamplingRequest) -> Sampling {
        let target = Target { member: self.folder.identity(), gpus: request.gpus.clone() };
        self.folder.machine().samplings().start(request, target)
    }

    /// Passes on a signal that is not meant to end the member.
    pub async fn notify(&self, plans: &[&PlannedProcess], signal: Signal) -> Result<(), Error> {
        self.control(plans).notify(signal).await
    }

    /// Signals the member's programs, and kills whatever outlasts `grace`. Once none is
    /// left and the clean-up commands have run, returns the last status of each process. Nothing
    /// can be started in the workspace afterwards.
    pub async fn stop(
        &self,
        plans: &[&PlannedProcess],
        signal: Signal,
        grace: Duration,
    ) -> Result<Vec<Status>, Error> {
        self.control(plans).stop(signal, grace).await
    }

    /// Fails if data that the member shared was changed while it ran, since it may then have read
    /// something other than what was submitted.
    pub async fn check_data(&self, spec: &JobSpec, blob_store: &BlobStore) -> Result<(), Error> {
        prepare::check_data(&self.folder, spec, blob_store).await
    }

    /// Replaces the folder `into` with what the member wrote, and returns warnings. After an error,
    /// the folder has as much as could be downloaded, unless the host's disk is full.
    pub async fn fetch_outputs(&self, spec: &JobSpec, into: &Path) -> Result<Vec<String>, Error> {
        OutputDownload::new(&self.folder, into, self.max_download_bytes()).run(spec).await
    }

    /// Moves the member's folder among the ended ones, of which only the newest are kept.
    pub async fn discard(&self) -> Result<(), Error> {
        self.folder.retire().await
    }

    /// Exempts the member's folder from all clean-up, because some of it was not downloaded.
    pub async fn keep(&self) -> Result<(), Error> {
        self.folder.keep().await
    }

    pub(crate) fn folder(&self) -> &MemberFolder {
        &self.folder
    }

    pub(crate) fn spawner(&self) -> Spawner<'_> {
        Spawner {
            member: &self.folder,
            inherited: self.inherited.as_ref(),
            max_log: self.limits.log_bytes,
        }
    }

    fn control<'a>(&'a self, plans: &'a [&'a PlannedProcess]) -> Control<'a> {
        Control { member: &self.folder, spawner: self.spawner(), plans }
    }

    pub(crate) fn max_download_bytes(&self) -> u64 {
        self.limits.download_bytes
    }
}
