//! The identifier of a rental.

use serde::{Deserialize, Serialize};

/// A rental's number within its state folder, counted from 1 and never reused.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub struct RentalId(pub u64);
