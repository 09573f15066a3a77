//! The handlers of the API's requests, by subject.

pub(crate) mod control;
pub(crate) mod events;
pub(crate) mod files;
pub(crate) mod jobs;
pub(crate) mod logs;
pub(crate) mod rentals;
pub(crate) mod reports;
pub(crate) mod submission;
pub(crate) mod uploads;
