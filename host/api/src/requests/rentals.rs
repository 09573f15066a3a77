//! Requests about rented machines and what they cost.

use std::path::PathBuf;

use schedhost_core::{JobId, RentalId};
use serde::{Deserialize, Serialize};

use crate::{Selection, request::route, views::RentalView};

/// Lists every rental of the selected jobs, oldest first.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListRentals(pub Selection);
route!("/rentals/list": ListRentals => RentalList);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RentalList {
    pub rentals: Vec<RentalView>,
    /// Whether some of the jobs have not ended, and no scheduler is keeping them up to date.
    pub is_stale: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GetAccounts {}
route!("/rentals/accounts": GetAccounts => AccountsView);

#[derive(Debug, Serialize, Deserialize)]
pub struct AccountsView {
    /// The dollars spent on all that has ever been rented.
    pub spent: f64,
    pub rentals: Vec<LiveRental>,
    /// Whether a provider's list is being checked for machines that were left behind.
    pub is_checking: bool,
    /// Each cloud whose machines could not all be listed, with the reason.
    pub unlisted_clouds: Vec<String>,
}

/// A rental that has not ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct LiveRental {
    pub rental: RentalView,
    /// The error of the last call to its provider, if that failed.
    pub last_error: Option<String>,
}

/// Cancels the jobs that may rent, and begins to release their rentals.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReleaseRentals {
    /// The one project to do this for, or `None` for all.
    pub project: Option<PathBuf>,
}
route!("/rentals/release": ReleaseRentals => Teardown);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Teardown {
    pub cancelled: Vec<JobId>,
    /// These rentals are kept, because they belong to other projects.
    pub other_projects_rentals: Vec<RentalId>,
}
