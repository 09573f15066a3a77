//! The changes that an acquisition policy is sent, and the decisions that it returns.
//! `wit/acquisition.wit` explains each.

use std::sync::Arc;

use crate::{
    Cause, CloudOffer, JobId, JobView, MachineView, MarketId, Rental, RentalId, Timestamp,
};

#[derive(Clone, Debug, PartialEq)]
pub enum AcquisitionChange {
    Job(Demand),
    JobGone(JobId),
    Machine(MachineView),
    MachineGone(String),
    Offers { market: MarketId, cloud_offers: Arc<[CloudOffer]>, at: Timestamp },
    Rental(Box<RentalView>),
    RentalGone(RentalId, Cause),
}

/// A job that may rent.
#[derive(Clone, Debug, PartialEq)]
pub struct Demand {
    /// The job. Its `vacant` slots are those that have neither a member nor a rental.
    pub job: JobView,
    /// The market of each role.
    pub markets: Vec<MarketId>,
    /// The owned machines that the job may use.
    pub machines: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RentalView {
    pub rental: Rental,
    pub markets: Vec<MarketId>,
    /// The machine's capacity, with the needs of its assigned slots claimed.
    pub free_capacity: MachineView,
}

/// What the budget still allows. Where it sets no limit, the figure is infinity or `u32::MAX`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RemainingBudget {
    pub dollars: f64,
    pub now: Allowance,
    pub at_best: Allowance,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowance {
    pub per_hour: f64,
    pub machines: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AcquisitionDecision {
    Search(MarketId),
    Rent { cloud: String, offer: String, job: JobId, slots: Vec<u32>, bid: Option<f64> },
    Assign { rental: RentalId, job: JobId, slots: Vec<u32> },
    Release(RentalId),
    Explain(JobId, String),
    Warn(JobId, String),
    GiveUp(JobId, String),
    WakeAt(Timestamp),
}

/// Why the host would not act on an acquisition policy's decision.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum AcquisitionError {
    #[error("it named {0}, which is unknown or no longer exists")]
    UnknownId(String),
    #[error("it tried to assign slots {given:?} of job {job}, whose vacant slots are {vacant:?}")]
    WrongSlots { job: JobId, given: Vec<u32>, vacant: Vec<u32> },
    #[error("it tried to put job {job} on {machine}, which {problem}")]
    Unsuitable { job: JobId, machine: String, problem: Unsuitability },
    #[error("it tried to rent {0}, which the budget does not allow")]
    OverBudget(String),
}

/// Why a rental cannot take a job. Each phrase follows a machine's name and the word "which".
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Unsuitability {
    #[error("does not meet the job's requirements")]
    Requirements,
    #[error("has too little room")]
    TooLittleRoom,
    #[error("its other members could not reach")]
    UnreachableByPeers,
}
