//! This crate makes all of schedhost's decisions, in synchronous state machines, and defines the
//! types that the other crates share.
//!
//! [`Scheduler`] is given [`Input`]s and the time, and answers with [`Effects`]: records to store,
//! then [`Action`]s to carry out. It does no I/O and reads no clock.
//!
//! [`Job`], [`Rental`], [`Event`] and [`Round`] are stored, through record types that the store
//! owns. The records are JSON, so every float in them must be finite.

pub mod access;
mod acquisition;
mod attempt;
mod cloud;
mod delegation;
mod dirty_set;
mod ending;
mod event;
// The SDK has the rule for GPU names, so that the host and its plugins cannot disagree.
#[path = "../../../sdk/rust/src/cloud/model.rs"]
mod gpu_name;
mod hardware;
mod id;
mod idle_gpus;
mod job;
mod launch;
mod lease;
mod ledger;
mod link_advice;
mod log_metric;
mod machine;
mod market;
mod member;
mod metric_point;
mod needs;
mod placement;
mod protocol;
mod provisioner;
mod reason;
mod rental;
mod rounds;
mod scheduler;
mod signal;
mod spec;
mod text;
mod time;
mod traffic;
mod training;
mod usage;
mod wait_reason;

pub use acquisition::{
    AcquisitionChange, AcquisitionDecision, AcquisitionError, Allowance, Demand, RemainingBudget,
    RentalView, Unsuitability,
};
pub use attempt::{Attempt, AttemptState, Results, UnconfirmedExit};
pub use cloud::{
    CloudCall, CloudReply, CloudRequest, CloudRules, CloudSpec, Contact, Fault, Instance,
    InstanceStatus, LABEL_PREFIX, Listing, Purchase, Route, Subject, boot_grace,
};
pub use delegation::{
    CommandOutput, Commands, CommandsError, ExternalJob, ExternalPhase, ExternalStatus, Handover,
    Receipt,
};
pub use ending::{Claims, Ending, Outcome, Retry, State};
pub use event::{Event, EventKind, Level, Phase, Span};
pub use hardware::{Defect, Hardware};
pub use id::{JobId, MemberId};
pub use idle_gpus::IdleGpus;
pub use job::{Job, Progress, Sweep};
pub use launch::{
    Allocation, MemberAllocation, Mount, Plan, PlanError, PlannedProcess, WorkspaceInfo,
    is_variable_name,
};
pub use lease::{Lease, Purpose};
pub use link_advice::LinkAdvice;
pub use log_metric::{LogMetric, MetricFormat};
pub use machine::{
    Capacity, Device, ForeignDevice, Link, MachineRules, MachineView, Misfit, Placement,
};
pub use market::{
    CloudOffer, Enforcer, MarketId, Objection, Offer, Query, RentalRequirements, dollars,
};
pub use member::{Exit, Member, Process, Stage};
pub use metric_point::MetricPoint;
pub use needs::{Needs, WHOLE, units};
pub use placement::{Change, Decision, JobView, PlacementError};
pub use protocol::{
    Action, Effects, ExitMarkers, ExternalCommand, ExternalJobEvent, Input, Observation, Trial,
    WorkerCommand,
};
pub use provisioner::Budget;
pub use reason::Reason;
pub use rental::{Cause, End, Pause, Rental, RentalId, RentalStage, RentalTimes, SlotAssignment};
pub use scheduler::{Accounts, Dependency, Scheduler, Submission};
pub use signal::Signal;
pub use spec::{
    Checkpoint, DataSource, Delegation, Environment, JobSpec, Limits, OnLoss, PluginRef, Port,
    Revision, Role, Setup,
};
pub use text::{counted, is_control, one_line};
pub use time::{Timestamp, format_duration};
pub use traffic::{ASSUMED_MODEL_BYTES, ExpectedTraffic, Traffic};
pub use training::{
    Base, Compression, Frozen, LinkUse, LocalSgd, Metrics, OuterStep, Round, Training, Work,
};
pub use usage::{Sample, Statistic, Usage, UsageSummary};
pub use wait_reason::{WaitReason, Waiting};
