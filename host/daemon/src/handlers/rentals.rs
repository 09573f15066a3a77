//! Lists and releases rented machines.

use std::{collections::BTreeSet, sync::Arc};

use schedhost_api::{
    Scope, Selection,
    requests::{
        AccountsView, GetAccounts, ListRentals, LiveRental, ReleaseRentals, RentalList, Teardown,
    },
};
use schedhost_core::{Accounts, Rental};
use schedhost_runtime::{StateFolder, now};
use schedhost_store::{Filter, Store};

use crate::{
    error::Result,
    records::Records,
    scheduler::RunningScheduler,
    selection::{filter_of, newest_match, select, unended},
    views::{rental, usage},
};

pub(crate) async fn list(
    scheduler: Arc<RunningScheduler>,
    ListRentals(selection): ListRentals,
) -> Result<RentalList> {
    let mut list = read_list(&scheduler.records, selection).await?;
    if list.rentals.iter().any(|rental| !rental.current_jobs.is_empty()) {
        let sampled = scheduler.engine.usage().await?;
        for rental in &mut list.rentals {
            if let Some(sampled) = sampled.get(&rental.name) {
                usage::add_to_rental(rental, sampled);
            }
        }
    }
    Ok(list)
}

pub(crate) async fn list_offline(
    records: Arc<Records>,
    ListRentals(selection): ListRentals,
) -> Result<RentalList> {
    read_list(&records, selection).await
}

async fn read_list(records: &Records, selection: Selection) -> Result<RentalList> {
    let has_scheduler = records.has_scheduler();
    let read = move |store: &Store, state: &StateFolder| {
        let (rentals, has_unended_jobs) = rentals_of(store, &selection)?;
        let rentals = rentals.iter().map(|rental| rental::view(rental, state, now())).collect();
        Ok(RentalList { rentals, is_stale: has_unended_jobs && !has_scheduler })
    };
    records.read(read).await
}

/// Returns the selected jobs' rentals, and whether any of those jobs has not ended.
fn rentals_of(store: &Store, selection: &Selection) -> Result<(Vec<Rental>, bool)> {
    let mut rentals = store.rentals()?;
    if selection.names.is_empty() && selection.scope == Scope::All {
        // There are far fewer rentals than jobs, so the search begins with the rentals.
        let filter = filter_of(store, selection)?;
        let mut selected = Vec::new();
        for rental in rentals {
            if serves_a_match(store, &rental, &filter)? {
                selected.push(rental);
            }
        }
        return Ok((selected, newest_match(store, &unended(&filter))?.is_some()));
    }
    let jobs = select(store, selection, None, usize::MAX)?.jobs;
    let ids: BTreeSet<_> = jobs.iter().map(|job| job.id).collect();
    rentals.retain(|rental| rental.assignments.iter().any(|slot| ids.contains(&slot.job)));
    Ok((rentals, jobs.iter().any(|job| job.ending.is_none())))
}

fn serves_a_match(store: &Store, rental: &Rental, filter: &Filter) -> Result<bool> {
    for slot in &rental.assignments {
        if store.job(slot.job)?.is_some_and(|job| filter.matches(&job)) {
            return Ok(true);
        }
    }
    Ok(false)
}

pub(crate) async fn accounts(
    scheduler: Arc<RunningScheduler>,
    _: GetAccounts,
) -> Result<AccountsView> {
    let Accounts { spent, rentals, is_checking, unlisted, .. } =
        scheduler.engine.accounts().await?;
    let state = scheduler.records.state();
    let view =
        |(live, last_error)| LiveRental { rental: rental::view(&live, state, now()), last_error };
    let rentals = rentals.into_iter().map(view).collect();
    Ok(AccountsView { spent, rentals, is_checking, unlisted_clouds: unlisted })
}

pub(crate) async fn release(
    scheduler: Arc<RunningScheduler>,
    ReleaseRentals { project }: ReleaseRentals,
) -> Result<Teardown> {
    Ok(scheduler.engine.down(project).await?)
}
