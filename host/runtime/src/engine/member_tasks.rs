//! The tasks that work for members. A member has one task at a time.

use std::collections::HashMap;

use schedhost_core::{ExternalCommand, MemberId};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    debug_log,
    member::RoundRequest,
    tasks::{Panic, TaskGroup},
};

pub(super) struct MemberTasks {
    group: TaskGroup,
    tasks: HashMap<MemberId, MemberTask>,
}

struct MemberTask {
    handle: AbortOnDropHandle<()>,
    round_requests: Option<mpsc::UnboundedSender<RoundRequest>>,
    external_commands: Option<mpsc::UnboundedSender<ExternalCommand>>,
}

impl MemberTasks {
    pub fn new(group: TaskGroup) -> Self {
        Self { group, tasks: HashMap::new() }
    }

    /// Cancels a member's task, and starts `work` once that task has completely ended.
    pub fn replace(
        &mut self,
        id: MemberId,
        on_panic: impl FnOnce(Panic) + Send + 'static,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        let previous = self.tasks.remove(&id).map(|previous| previous.handle);
        let work = Box::pin(work);
        let task = async move {
            if let Some(previous) = previous {
                previous.abort();
                previous.await.ok();
            }
            work.await;
        };
        let handle = debug_log::member_span(id).in_scope(|| self.group.spawn(task, on_panic));
        let task = MemberTask {
            handle: AbortOnDropHandle::new(handle),
            round_requests: None,
            external_commands: None,
        };
        self.tasks.insert(id, task);
    }

    pub fn cancel(&mut self, id: MemberId) {
        self.tasks.remove(&id);
    }

    /// Sends the member's round requests to `sender`, until its task is replaced.
    pub fn route_round_requests(
        &mut self,
        id: MemberId,
        sender: mpsc::UnboundedSender<RoundRequest>,
    ) {
        if let Some(task) = self.tasks.get_mut(&id) {
            task.round_requests = Some(sender);
        }
    }

    /// Sends the commands for the member's external job to `sender`, until its task is replaced.
    pub fn route_external_commands(
        &mut self,
        id: MemberId,
        sender: mpsc::UnboundedSender<ExternalCommand>,
    ) {
        if let Some(task) = self.tasks.get_mut(&id) {
            task.external_commands = Some(sender);
        }
    }

    /// Returns `None` if the member has no task that waits for such commands.
    pub fn send_external_command(&self, id: MemberId, command: ExternalCommand) -> Option<()> {
        self.tasks.get(&id)?.external_commands.as_ref()?.send(command).ok()
    }

    /// Returns `None` if the member is not running.
    pub fn send_round_request(&self, id: MemberId, request: RoundRequest) -> Option<()> {
        self.tasks.get(&id)?.round_requests.as_ref()?.send(request).ok()
    }
}
