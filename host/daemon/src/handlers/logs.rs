//! Lists the daemon's copies of jobs' logs. Their bytes are read like those of any other file.

use std::sync::Arc;

use itertools::Itertools;
use schedhost_api::{requests::ListLogs, views::LogView};
use schedhost_runtime::StateFolder;
use tokio::task::spawn_blocking;

use crate::{error::Result, views::logs};

pub(crate) async fn list(state: Arc<StateFolder>, request: ListLogs) -> Result<Vec<LogView>> {
    let list = move || {
        let views = request.jobs.iter().map(|&id| logs::of_job(id, &state.job(id), request.tail));
        views.concat()
    };
    Ok(spawn_blocking(list).await?)
}
