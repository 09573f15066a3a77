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
mod cloud;
mod delegation;
mod event;
// The SDK has the rule for GPU names, so that the host and its plugins cannot disagree.
mod dirty_set;
#[path = "../../../sdk/rust/src/cloud/model.rs"]
mod gpu_name;
mod hardware;
mod id;
mod job;
mod launch;
mod lease;
mod ledger;
mod log_metric;
mod machine;
mod market;
mod member;
mod placement;
mod protocol;
mod provisioner;
mod rental;
mod rounds;
mod scheduler;
mod spec;
mod text;
mod time;
mod traffic;

pub use acquisition::{
    AcquisitionChange, AcquisitionDecision, AcquisitionError, Allowance, Demand, RemainingBudget,
    RentalView,
};
pub use cloud::{
    CloudCall, CloudReply, CloudRequest, CloudRules, CloudSpec, Contact, Fault, Instance,
    InstanceStatus, LABEL_PREFIX, Listing, Purchase, Route, Subject, boot_grace,
};
pub use delegation::{
    CommandOutput, Commands, Delegation, ExternalJob, ExternalJobEvent, ExternalPhase,
    ExternalStatus, Handover, Receipt,
};
pub use event::{Event, EventKind, Level, Metrics, Phase, Round, Span, Work};
pub use hardware::{Defect, Hardware};
pub use id::{JobId, MemberId};
pub use job::{Attempt, Ending, Job, Progress, State, Sweep, Training, UnconfirmedExit};
pub use launch::{
    Allocation, MemberAllocation, Mount, Plan, PlannedProcess, WorkspaceInfo, is_variable_name,
};
pub use lease::{Lease, Purpose};
pub use log_metric::{LogMetric, MetricFormat};
pub use machine::{Capacity, Device, Link, MachineRules, MachineView};
pub use market::{
    CloudOffer, Enforcer, MarketId, Objection, Offer, Query, RentalRequirements, dollars,
};
pub use member::{Exit, Member, Process, Stage};
pub use placement::{Change, Decision, JobView, Placement, PlacementError};
pub use protocol::{Action, Effects, Input, Signal, Trial, WorkerCommand};
pub use provisioner::Budget;
pub use rental::{Cause, End, Pause, Rental, RentalId, RentalStage, RentalTimes, SlotAssignment};
pub use rounds::{Base, Frozen};
pub use scheduler::{Accounts, Dependency, Scheduler, Submission};
pub use spec::{
    Checkpoint, Compression, DataSource, Environment, JobSpec, Limits, LocalSgd, Needs, OnLoss,
    OuterStep, PluginRef, Port, Revision, Role, Setup, WHOLE, units,
};
pub use text::{counted, is_control, one_line};
pub use time::{Timestamp, format_duration};
pub use traffic::{ASSUMED_MODEL_BYTES, ExpectedTraffic, Traffic};
