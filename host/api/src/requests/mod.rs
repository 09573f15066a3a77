//! The requests, by subject.

mod daemon;
mod files;
mod jobs;
mod machines;
mod rentals;
mod reports;
mod submission;

pub use daemon::{AddCredentials, Configure, SetBudget, Stop, SwapPolicy, TakeOver};
pub use files::{FilePage, LastCapture, ListFiles, ListLogs, ReadFile};
pub use jobs::{Detail, JobPage, ListJobs, PageCursor, ResumeJobs, SignalJobs, Watch};
pub use machines::{ConnectMachines, ListMachines};
pub use rentals::{
    AccountsView, GetAccounts, ListRentals, LiveRental, ReleaseRentals, RentalList, Teardown,
};
pub use reports::{GetErrorOutput, GetHtmlReport, GetTrace};
pub use submission::{
    Batch, PriceCap, PriceLimit, Quote, QuoteJobs, SubmitJobs, Submitted, Uploads,
};
