//! What a role asks of a rented machine.

use serde::{Deserialize, Serialize};

/// What a role asks of a rented machine, beyond its [`Needs`](crate::Needs).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RentalRequirements {
    /// The clouds on which the role may rent. It rents nothing if this is empty.
    pub clouds: Vec<String>,
    pub spot: bool,
    /// The highest price for one machine, in dollars an hour.
    pub max_price: Option<f64>,
    pub disk_gb: Option<u64>,
    pub image: Option<String>,
    pub cuda: Option<f64>,
}
