//! Routes each input to the part that handles it.

use super::{
    attempts::{Driver, reports, run_limit},
    execution::{Execution, external::ExternalJobs, local_sgd::LocalSgdRun},
    job_handle::{JobHandle, Next},
    machines,
    rentals::inspections::{Inspection, Inspections},
};
use crate::{Capacity, Input, JobId};

pub(super) fn route(
    driver: &mut Driver,
    inspections: &mut Inspections,
    external_jobs: &mut ExternalJobs,
    input: Input,
) {
    let provisioner = &mut driver.rentals.provisioner;
    match input {
        Input::MachineUp(name, capacity) => machines::came_up(driver, &name, capacity),
        Input::MachineInspected(name, hardware) => {
            let inspection = inspections.inspect(driver.context, provisioner, &name, &hardware);
            if inspection == Inspection::Passed {
                // A rental's capacity is taken from its offer.
                machines::came_up(driver, &name, Capacity::default());
            }
        }
        Input::MachineDown(name, why) => machines::went_down(driver, &name, why),
        Input::MachineRetried(name) => machines::retried(driver.context, &name),
        Input::MachineChanged(name) => machines::changed(driver, &name),
        Input::DevicesInUse(name, users) => machines::devices_in_use(driver, &name, users),
        Input::Contact(name, contact) => {
            if let Some(rental) = provisioner.named(&name) {
                provisioner.record_contact(rental.id, contact);
            }
        }
        Input::CloudAnswered { cloud, subject, answer } => {
            provisioner.answered(&cloud, subject, answer);
        }
        Input::SecretsMissing(id, names) => {
            driver.queue.set_missing_secrets(driver.context, id, names);
        }

        Input::Prepared(id, workspace_info) => {
            driver.update(id.job, |job| reports::prepared(job, id, workspace_info));
        }
        Input::RestoredOnTrial(id, trial) => {
            driver.update(id.job, |job| reports::restored_on_trial(job, id, trial));
        }
        Input::Faulted { member, reason, exit_code } => {
            driver.execute(member.job, |execution, job, rentals| {
                match reports::fault_ending(job, member, reason, exit_code) {
                    Some(ending) => execution.member_faulted(job, rentals, member, ending),
                    None => Next::Wait,
                }
            });
        }
        Input::GpuTaken { member, index, owner } => {
            machines::gpu_taken(driver, member, index, owner);
        }
        Input::Planned(members, plan) => driver.planned(&members, plan),
        Input::Reported { member, rank, metrics } => {
            driver.update(member.job, |job| reports::metrics_reported(job, member, rank, metrics));
        }
        Input::MetricAmbiguous(id, name) => driver.metric_ambiguous(id.job, name),
        Input::UsageMeasured(id, summary) => {
            driver.update(id.job, |job| reports::usage_measured(job, id, summary));
        }
        Input::Checkpointed(id, at) => {
            driver.update(id.job, |job| reports::checkpointed(job, id, at));
        }
        Input::Exited { member, process, exit } => {
            driver.execute(member.job, |execution, job, rentals| {
                execution.process_exited(job, rentals, member, process, exit)
            });
        }
        Input::TimedOut(id, at) => driver.update(id.job, |job| run_limit::reached(job, id, at)),
        Input::Released(id, download) => {
            external_jobs.forget(id);
            driver.released(id, download);
        }
        Input::Gathered(id, result) => driver.gathered(id, result),

        Input::External(id, event) => driver.execute(id.job, |execution, job, _| match execution {
            Execution::External => external_jobs.handle(job, id, event),
            Execution::Gang | Execution::LocalSgd(_) => Next::Wait,
        }),
        Input::WorkerReady(id, frozen) => {
            route_to_rounds(driver, id.job, |run, job| run.worker_ready(job, id, frozen));
        }
        Input::Shared(id, result) => {
            route_to_rounds(driver, id.job, |run, job| run.shared(job, id, result));
        }
        Input::Trained { member, round, result } => {
            route_to_rounds(driver, member.job, |run, job| run.trained(job, member, round, result));
        }
        Input::WorkerLeft { member, last_round, lacks_samples } => {
            route_to_rounds(driver, member.job, |run, _| {
                run.worker_left(member, last_round, lacks_samples)
            });
        }
        Input::Averaged { job: id, round, left_out } => {
            route_to_rounds(driver, id, |run, job| run.averaged(job, round, left_out));
        }
    }
}

/// Runs a handler on a local-SGD job. Any other job ignores the input.
fn route_to_rounds(
    driver: &mut Driver,
    id: JobId,
    handler: impl FnOnce(&mut LocalSgdRun, &mut JobHandle) -> Next,
) {
    driver.execute(id, |execution, job, _| match execution {
        Execution::LocalSgd(run) => handler(run, job),
        Execution::Gang | Execution::External => Next::Wait,
    });
}
