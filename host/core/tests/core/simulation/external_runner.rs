//! A model of the runtime's task for a delegated job, which only runs commands and reports.

use std::time::Duration;

use schedhost_core::{
    Commands, ExternalCommand, ExternalJob, ExternalJobEvent, Input, MemberId, Plan,
    PlannedProcess, Receipt,
};

use super::{host::HostEvent, world::World};

pub enum ExternalTask {
    BeginFollowing,
    BeginCancelling,
    AwaitCommand,
    Run(ExternalCommand),
}

impl ExternalTask {
    /// Returns how long the task waits before it does anything.
    pub fn pause(&self) -> Duration {
        match self {
            Self::Run(
                ExternalCommand::PollQueued { pause }
                | ExternalCommand::PollRunning { pause }
                | ExternalCommand::Cancel { pause }
                | ExternalCommand::PollCancelled { pause },
            ) => *pause,
            _ => Duration::ZERO,
        }
    }
}

impl World {
    pub fn plan_external_job(&mut self, id: MemberId) {
        let plan = Plan { processes: vec![PlannedProcess::default()], needs_peers: false };
        let pause = Duration::from_secs(self.pick(&[5, 30]));
        let commands = Commands { pause, ..Commands::default() };
        let external = ExternalJob { name: id.to_string(), commands, ..ExternalJob::default() };
        self.send_input(Input::External(id, ExternalJobEvent::Planned(plan, external.into())));
    }

    /// Runs a task as far as it can go. Returns `None` once the member is to be released.
    pub fn run_external_task(&mut self, id: MemberId, task: ExternalTask) -> Option<ExternalTask> {
        let event = match &task {
            ExternalTask::AwaitCommand => return Some(task),
            ExternalTask::BeginFollowing => ExternalJobEvent::ReadyToFollow,
            ExternalTask::BeginCancelling => {
                let (job, member) = self.record_of(id);
                let external = job.external_job(member).filter(|it| it.may_still_run())?;
                if external.is_accepted {
                    ExternalJobEvent::ReadyToCancel(Some(Receipt::Accepted(external.id.clone())))
                } else if self.external.submit_runs.contains_key(&id) {
                    let Some(receipt) = self.await_receipt(id) else { return Some(task) };
                    ExternalJobEvent::ReadyToCancel(Some(receipt))
                } else {
                    ExternalJobEvent::ReadyToCancel(None)
                }
            }
            ExternalTask::Run(ExternalCommand::Submit) => {
                if !self.external.submit_runs.contains_key(&id) {
                    self.start_submit_command(id);
                }
                let Some(receipt) = self.await_receipt(id) else { return Some(task) };
                ExternalJobEvent::Submitted(receipt)
            }
            ExternalTask::Run(
                ExternalCommand::PollQueued { .. } | ExternalCommand::PollRunning { .. },
            ) => ExternalJobEvent::Polled(self.poll_external_job(id)),
            ExternalTask::Run(ExternalCommand::Collect(status)) => {
                ExternalJobEvent::Collected(status.clone())
            }
            ExternalTask::Run(ExternalCommand::Cancel { .. }) => {
                let result = self.run_cancel_command(id);
                ExternalJobEvent::CancelSent(result, self.poll_external_job(id))
            }
            ExternalTask::Run(ExternalCommand::PollCancelled { .. }) => {
                ExternalJobEvent::PolledAfterCancel(self.poll_external_job(id))
            }
            ExternalTask::Run(
                ExternalCommand::FinishCancelling | ExternalCommand::SkipCancelling,
            ) => return None,
        };
        self.send_input(Input::External(id, event));
        Some(ExternalTask::AwaitCommand)
    }

    /// Returns the submit command's receipt, or has the task run again when that command ends.
    fn await_receipt(&mut self, id: MemberId) -> Option<Receipt> {
        let run = self.external.submit_runs[&id].clone();
        if run.ends_at <= self.now {
            return Some(run.receipt);
        }
        self.schedule_on_host(run.ends_at.since(self.now), HostEvent::RunTask(id));
        None
    }
}
