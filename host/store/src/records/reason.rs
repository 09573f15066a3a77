//! The record of why a job, an attempt or a member ended.

use std::time::Duration;

use schedhost_core as domain;

use super::{Record, member::Exit};

// Plain text is stored as a JSON string, as format 1 stores every reason. So that no text can be
// mistaken for a variant's name, a variant without fields has braces and is stored as an object.
record! {
    #[serde(rename_all = "snake_case")]
    enum Reason for domain::Reason {
        DependencyFailed { job: u64 },
        DependencyCancelled { job: u64 },
        NoReachableMachine { needs: String, fleet: String },
        NoSuitableMachine { needs: String, fleet: String },
        WaitLimit { limit: Duration, why: String },
        RunLimit { limit: Duration },
        Preempted {},
        ProcessExited { process: String, exit: Exit },
        CouldNotStart { machine: String, problem: String },
        GpuTaken { machine: String, index: u32, owner: String },
        NoRoom { machine: String },
        MemberUnreachable { member: String },
        MemberLost { member: String, after: Duration, why: String },
        OutputsUnreachable { cause: Box<Reason> },
        RentalEnded { machine: String, why: String },
        RentalRestarted { machine: String },
        CancelledAndLost { cause: Box<Reason> },
        TooManyFailedStarts { last: Box<Reason> },
        TooManyLosses { count: u32, last: Box<Reason> },
        RentingHalted { clouds: Vec<(String, String)> },
        BudgetExhausted {},
        SetupOverBudget { need: String, left: f64 },
        UnusableInitialWeights { worker: String, why: String },
        FrozenTensorDiffers { tensor: String, slot: u32 },
        NoUsableResult { round: u32, left_out: Vec<(String, String)> },
        RoundNotStored { round: u32, why: String },
        LeftBeforeTraining {},
        NoRoundFinished {},
        NoWorkerLeft { round: u32 },
        StoppedEarly { round: u32, rounds: u32 },
        ExternalRefused { scheduler: String, why: String },
        ExternalPreempted { title: String },
        ExternalCancelled { title: String },
        ExternalAbsent { scheduler: String, detail: String, job: u64 },
        ExternalFailed { title: String, detail: String, rank: Option<u32>, exit: Exit },
        #[serde(untagged)]
        Text(text: String),
    }
}
