//! A lease says how long a machine may be kept, and what money is reserved for it.

mod funding;
pub(crate) mod term;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::funding::{Costs, Funding, download_lease, time_for, work_lease};
use crate::Timestamp;

/// The time that jobs get to save and to have their results downloaded before an expiry.
pub(crate) const WIND_DOWN: Duration = Duration::from_mins(5);
/// The running time that is reserved beyond an expiry, to start a stopped machine and download its
/// results.
const RESTART_TIME: Duration = Duration::from_mins(10);
/// The longest that a machine gets to stop itself before its provider deletes it.
const SHUTDOWN_TIME: Duration = Duration::from_mins(1);
/// When money is short, no reserve takes more than one part in this many, so that work gets done.
const RESERVE_PARTS: u32 = 4;

/// How long a machine that costs money may be kept, and what is reserved for it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// When the machine's jobs are stopped, to leave them time to save.
    pub wind_down: Timestamp,
    /// When the machine stops itself if it has results, and otherwise destroys itself.
    pub expiry: Timestamp,
    /// The machine's running cost is reserved up to this time, which pays for one more start.
    pub reserved_until: Timestamp,
    /// The cost of the stopped machine's disk is reserved up to this time.
    pub disk_until: Timestamp,
    /// The dollars that are reserved for traffic, including what has been counted already.
    pub traffic: f64,
    /// Whether the budget made the lease shorter than the rental's term.
    pub cut_by_budget: bool,
    pub purpose: Purpose,
    /// The expiry before the last extension. The machine obeys it until it is sent the new one.
    pub former_expiry: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Work,
    /// The machine runs only so that its results can be downloaded, and starts no job.
    Download,
    /// This is like `Download`, for a host that came back after the disk's reserve was spent. Its
    /// cost may exceed the budget's total.
    LateDownload,
}

impl Lease {
    /// Returns the latest time at which the machine runs. A provider is given this limit and not
    /// the expiry, so that the machine can stop first and keep its disk.
    pub fn cutoff(&self) -> Timestamp {
        self.expiry + SHUTDOWN_TIME.min(self.reserved_until.since(self.expiry) / 8)
    }

    /// Returns the time after which nothing is reserved for the machine.
    pub fn end(&self) -> Timestamp {
        self.disk_until.max(self.reserved_until)
    }

    /// Creates a lease that starts `now`. It runs for `term`, or less if `paid` is too short.
    fn new(now: Timestamp, paid: Duration, term: Duration) -> Self {
        let restart = RESTART_TIME.min(paid / RESERVE_PARTS);
        let life = term.min(paid - restart);
        let expiry = now + life;
        Self {
            wind_down: expiry.before(WIND_DOWN.min(life / 4)),
            expiry,
            reserved_until: expiry + restart,
            disk_until: expiry + restart,
            traffic: 0.0,
            cut_by_budget: life < term,
            purpose: Purpose::Work,
            former_expiry: None,
        }
    }

    /// Returns this lease with its end `span` later. The disk's reserve pays for the wait.
    pub(crate) fn postponed(self, span: Duration) -> Self {
        Self {
            wind_down: self.wind_down + span,
            expiry: self.expiry + span,
            reserved_until: self.reserved_until + span,
            ..self
        }
    }

    /// Returns this lease with its end `span` sooner, for lack of money.
    pub(crate) fn shortened(self, span: Duration) -> Self {
        Self {
            wind_down: self.wind_down.before(span),
            expiry: self.expiry.before(span),
            reserved_until: self.reserved_until.before(span),
            disk_until: self.disk_until.before(span),
            cut_by_budget: true,
            ..self
        }
    }
}
