//! What the daemon tells clients about jobs, machines and rentals. A view has all that is needed to
//! display its subject, so no client reads the scheduler's own records.

mod file;
mod history;
mod job;
mod machine;
mod member;
mod rental;

pub use file::{FileView, LogKind, LogView, OutputStream};
pub use history::{EventDetail, EventView, RoundView};
pub use job::{
    Activity, AttemptView, EndingView, ExternalJobView, JobFiles, JobView, RoleView, TrainingView,
};
pub use machine::{GpuView, MachineView};
pub use member::{MemberView, ProcessView};
pub use rental::RentalView;
