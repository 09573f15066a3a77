//! Configures the daemon and its machines, and stops it.

use std::{process, sync::Arc};

use schedhost_api::{
    ApiError, SessionCredentials,
    requests::{
        AddCredentials, Configure, ConnectMachines, ListMachines, SetBudget, Stop, SwapPolicy,
        TakeOver,
    },
    views::MachineView,
};
use schedhost_runtime::DaemonMode;

use crate::{error::Result, scheduler::RunningScheduler, views::machine};

pub(crate) async fn configure(
    scheduler: Arc<RunningScheduler>,
    Configure(configuration): Configure,
) -> Result<Vec<String>> {
    Ok(scheduler.engine.configure(configuration).await?)
}

pub(crate) async fn set_budget(
    scheduler: Arc<RunningScheduler>,
    SetBudget { project, budget }: SetBudget,
) -> Result<()> {
    Ok(scheduler.engine.set_budget(project, budget).await?)
}

pub(crate) async fn add_credentials(
    scheduler: Arc<RunningScheduler>,
    AddCredentials(credentials): AddCredentials,
) -> Result<()> {
    Ok(scheduler.engine.add_credentials(credentials).await?)
}

pub(crate) async fn list_machines(
    scheduler: Arc<RunningScheduler>,
    _: ListMachines,
) -> Result<Vec<MachineView>> {
    Ok(scheduler.engine.machines().await?.into_iter().map(machine::view).collect())
}

pub(crate) async fn connect_machines(
    scheduler: Arc<RunningScheduler>,
    _: ConnectMachines,
) -> Result<Vec<MachineView>> {
    Ok(scheduler.engine.connect_machines().await?.into_iter().map(machine::view).collect())
}

pub(crate) async fn swap_policy(
    scheduler: Arc<RunningScheduler>,
    SwapPolicy(policy): SwapPolicy,
) -> Result<String> {
    Ok(scheduler.engine.swap_policy(policy).await?)
}

pub(crate) async fn stop(scheduler: Arc<RunningScheduler>, _: Stop) -> Result<u32> {
    scheduler.engine.halt("the scheduler was stopped".into()).await?;
    scheduler.stop_for_client();
    Ok(process::id())
}

pub(crate) async fn take_over(
    scheduler: Arc<RunningScheduler>,
    _: TakeOver,
) -> Result<SessionCredentials> {
    if scheduler.mode == DaemonMode::Serving {
        let message =
            format!("process {} is serving already; `schedhost stop` ends it", process::id());
        return Err(ApiError::invalid(message).into());
    }
    let credentials = scheduler.engine.session_credentials().await?;
    scheduler.stop_for_client();
    Ok(credentials)
}
