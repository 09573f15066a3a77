//! The three ways in which a job runs. All that differs between them goes through [`Execution`].

pub(super) mod external;
pub(super) mod gang;
pub(super) mod local_sgd;

use local_sgd::LocalSgdRun;

use super::{
    job_handle::{JobHandle, Next},
    rentals::Rentals,
};
use crate::{
    Ending, Exit, Job, JobSpec, Member, MemberId, Outcome, Placement, Reason, ledger::Ledger,
};

/// How a job runs, with the state that its attempt needs beyond the stored record.
pub(super) enum Execution {
    /// The members start together, and each role has a rule for a member that is lost.
    Gang,
    /// Workers come and go, and the host averages their weights in rounds.
    LocalSgd(Box<LocalSgdRun>),
    /// An external scheduler runs the job, whose one member is on the submit host.
    External,
}

/// How the prepared members of a job are launched.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LaunchMode {
    /// All the members wait for each other, and share one plan.
    Together,
    /// Each member starts when it is ready, and is told of the members that run already.
    BesidePeers,
    /// Each member starts when it is ready, and knows of no other.
    Alone,
}

impl Execution {
    pub fn new(job: &Job) -> Self {
        match (&job.spec.delegation, job.spec.local_sgd) {
            (Some(_), _) => Self::External,
            (None, Some(settings)) => Self::LocalSgd(Box::new(LocalSgdRun::new(job, settings))),
            (None, None) => Self::Gang,
        }
    }

    /// Returns whether the policies see the job, and so may start and preempt it.
    pub fn is_placed_by_policy(spec: &JobSpec) -> bool {
        spec.delegation.is_none()
    }

    /// Returns where a job that no policy places can start now, if anywhere.
    pub fn own_placement(spec: &JobSpec, ledger: &Ledger) -> Option<Placement> {
        if Self::is_placed_by_policy(spec) { None } else { external::submit_host(spec, ledger) }
    }

    pub fn launch_mode(&self, job: &Job) -> LaunchMode {
        match self {
            Self::LocalSgd(_) => LaunchMode::Alone,
            Self::Gang | Self::External if job.has_launched() => LaunchMode::BesidePeers,
            Self::Gang | Self::External => LaunchMode::Together,
        }
    }

    /// Returns whether the attempt would go on after the loss of this member.
    pub fn can_survive_loss_of(&self, job: &Job, member: &Member) -> bool {
        match self {
            Self::Gang => gang::can_survive_loss_of(job, member),
            Self::LocalSgd(_) => true,
            Self::External => false,
        }
    }

    /// Returns whether the attempt must stay open although its members are gone.
    pub fn is_busy(&self) -> bool {
        matches!(self, Self::LocalSgd(run) if run.is_averaging())
    }

    /// Takes the steps that an attempt in progress is ready for.
    pub fn advance(&mut self, job: &mut JobHandle, rentals: &Rentals) -> Next {
        match self {
            Self::Gang => gang::advance(job, rentals),
            Self::LocalSgd(run) => run.advance(job),
            Self::External => Next::Wait,
        }
    }

    pub fn stop_member(&mut self, job: &mut JobHandle, id: MemberId) {
        match self {
            Self::Gang | Self::External => job.stop_member(id),
            Self::LocalSgd(run) => run.stop_worker(job, id),
        }
    }

    /// Records the exit of a member's process, unless the exit is known or comes too late.
    pub fn process_exited(
        &mut self,
        job: &mut JobHandle,
        rentals: &mut Rentals,
        id: MemberId,
        process: usize,
        exit: Exit,
    ) -> Next {
        let member = job.member(id).filter(|member| member.is_present());
        let known = member.and_then(|member| member.processes.get(process));
        let Some(rank) = known.filter(|it| it.exit.is_none()).map(|it| it.plan.rank) else {
            return Next::Wait;
        };
        job.edit().members[id.index].processes[process].exit = Some(exit.clone());
        match self {
            Self::Gang | Self::External => gang::process_exited(job, rentals, id, rank, exit),
            Self::LocalSgd(run) => run.process_exited(job, id, exit),
        }
    }

    /// Handles a member that could not be prepared or started.
    pub fn member_faulted(
        &mut self,
        job: &mut JobHandle,
        rentals: &mut Rentals,
        id: MemberId,
        ending: Ending,
    ) -> Next {
        match self {
            Self::Gang => gang::member_faulted(job, rentals, id, ending),
            Self::LocalSgd(run) => run.worker_crashed(job, id, ending),
            Self::External => job.end(ending),
        }
    }

    /// Handles a member whose machine has been unreachable for too long.
    pub fn member_lost(&mut self, job: &mut JobHandle, id: MemberId, reason: Reason) -> Next {
        let ending = Ending::failure(job.now(), reason);
        match self {
            Self::Gang => gang::machine_lost(job, id, ending),
            Self::LocalSgd(run) => run.worker_lost(job, id, ending),
            Self::External => job.end(ending),
        }
    }

    /// Handles a member whose rented machine is going away.
    pub fn member_evicted(&mut self, job: &mut JobHandle, id: MemberId, reason: Reason) -> Next {
        let ending = Ending::new(Outcome::Interrupted, job.now(), reason);
        match self {
            Self::Gang => gang::machine_lost(job, id, ending),
            Self::LocalSgd(run) => run.worker_evicted(job, id),
            Self::External => job.end(ending),
        }
    }
}
