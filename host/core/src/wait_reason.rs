//! The reasons why a job is not running. `Display` gives a phrase that follows the job's name.

use std::fmt;

use itertools::Itertools;

use crate::{ForeignDevice, JobId, text::in_parentheses};

/// Why a job, or one of its slots, is not running.
#[derive(Clone, Debug, PartialEq)]
pub struct Waiting {
    pub reason: WaitReason,
    /// The GPUs that the job could use if another user's process were not on them.
    pub foreign_devices: Vec<ForeignDevice>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WaitReason {
    Dependencies(Vec<JobId>),
    Secrets {
        job: JobId,
        names: Vec<String>,
    },
    SweepCap {
        max_parallel: u32,
    },
    /// The reachable machines cannot hold the job. `fleet` describes those that it may use.
    Machines {
        fleet: String,
    },
    ForeignDevices,
    OtherJobs,
    /// A running job waits for room for these slots, which are given by name.
    Room {
        slots: Vec<String>,
    },
    Unreachable {
        machine: String,
        why: String,
    },
    /// A policy gave this explanation.
    Policy(String),
    /// These rentals have yet to start. Each comes with its current error, if it has one.
    Rentals(Vec<(String, Option<String>)>),
    Offers {
        why: String,
    },
    ExternalSubmission {
        scheduler: String,
    },
    ExternalQueue {
        scheduler: String,
        detail: String,
    },
    ExternalStatus {
        scheduler: String,
        why: String,
    },
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const REMEDY: &str =
            "a machine's `ignore_gpu_processes` lets jobs share a GPU with such a process";
        if self.foreign_devices.is_empty() {
            return self.reason.fmt(f);
        }
        write!(f, "{}; {}; {REMEDY}", self.reason, self.foreign_devices.iter().format("; "))
    }
}

impl fmt::Display for WaitReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dependencies(jobs) => {
                write!(f, "waits for job {} to succeed", jobs.iter().format(", "))
            }
            Self::Secrets { job, names } => {
                let names = names.join(", ");
                write!(f, "waits for the secret {names}; set it, and run `schedhost resume {job}`")
            }
            Self::SweepCap { max_parallel } => {
                write!(f, "waits its turn in a sweep that runs {max_parallel} at a time")
            }
            Self::Machines { fleet } => write!(f, "waits for a machine: {fleet}"),
            Self::ForeignDevices => f.write_str("waits for a GPU"),
            Self::OtherJobs => {
                f.write_str("waits behind other jobs; a higher priority would go first")
            }
            Self::Room { slots } => write!(f, "waits for room for {}", slots.join(", ")),
            Self::Unreachable { machine, why } => {
                write!(f, "waits for {machine}, which is unreachable: {why}")
            }
            Self::Policy(explanation) => f.write_str(explanation),
            Self::Rentals(rentals) => {
                let phrases = rentals.iter().map(|(machine, error)| match error {
                    Some(error) => format!("{machine} to start ({error})"),
                    None => format!("{machine} to start"),
                });
                write!(f, "waits for {}", phrases.format(", "))
            }
            Self::Offers { why } => write!(f, "waits for an offer; {why}"),
            Self::ExternalSubmission { scheduler } => write!(f, "is being handed to {scheduler}"),
            Self::ExternalQueue { scheduler, detail } => {
                write!(f, "waits in {scheduler}'s queue{}", in_parentheses(detail))
            }
            Self::ExternalStatus { scheduler, why } => {
                write!(f, "waits for a status from {scheduler}: {why}")
            }
        }
    }
}
