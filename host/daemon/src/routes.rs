//! The table of routes, grouped by what their handlers need.

use std::sync::Arc;

use axum::{
    Router,
    routing::{post, put},
};
use schedhost_api::paths;

use crate::{
    handlers::{control, events, files, jobs, logs, rentals, reports, submission, uploads},
    records::Records,
    routing::{TypedRoutes, with_checks},
    scheduler::RunningScheduler,
};

pub(crate) fn with_scheduler(scheduler: &Arc<RunningScheduler>) -> Router {
    let routes = Router::new()
        .handle(jobs::list)
        .handle(jobs::signal)
        .handle(jobs::resume)
        .handle(submission::quote)
        .handle(submission::submit)
        .handle(rentals::list)
        .handle(rentals::accounts)
        .handle(rentals::release)
        .handle(control::configure)
        .handle(control::set_budget)
        .handle(control::add_credentials)
        .handle(control::list_machines)
        .handle(control::connect_machines)
        .handle(control::swap_policy)
        .handle(control::stop)
        .handle(control::take_over)
        .route(paths::EVENTS, post(events::watch))
        .with_state(scheduler.clone());
    with_checks(routes.merge(common_routes(&scheduler.records)))
}

pub(crate) fn without_scheduler(records: &Records) -> Router {
    let routes = Router::new()
        .handle(jobs::list_offline)
        .handle(rentals::list_offline)
        .with_state(Arc::new(records.clone()));
    with_checks(routes.merge(common_routes(records)))
}

fn common_routes(records: &Records) -> Router {
    let on_records = Router::new()
        .handle(reports::error_output)
        .handle(reports::html)
        .handle(reports::trace)
        .with_state(Arc::new(records.clone()));
    // These routes touch only files, so they need neither the store nor the state folder's lock.
    let on_files = Router::new()
        .handle(logs::list)
        .handle(files::list)
        .route(paths::FILE, post(files::read))
        .route(paths::BLOBS, put(uploads::blob))
        .route(paths::LAST_CAPTURE, post(uploads::last_capture))
        .route(paths::SNAPSHOTS, put(uploads::snapshot))
        .with_state(Arc::new(records.state().clone()));
    on_records.merge(on_files)
}
