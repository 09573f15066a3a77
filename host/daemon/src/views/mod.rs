//! Makes the API's views from the scheduler's records.

pub(crate) mod history;
pub(crate) mod job;
pub(crate) mod logs;
pub(crate) mod machine;
pub(crate) mod rental;
pub(crate) mod usage;
