//! Runs the launchers that hand jobs to an external scheduler, and checks what they return.

use std::time::Duration;

use schedhost_core::{
    Allocation, CommandOutput, Commands, ExternalPhase, ExternalStatus, Handover, Plan, Receipt,
    one_line,
};
use serde_json::{Map, Value};

use crate::{
    Error, Plugin, Problem,
    bindings::{delegation as wit, millis},
    guest::Guest,
    plans::{wit_launch, wit_plan},
    text::sanitize,
};

const MAX_ID_CHARS: usize = 200;
const MAX_CURSOR_BYTES: usize = 4 << 10;

/// A configured launcher for an external scheduler. After an error, start a new instance.
pub struct DelegationPlugin(Guest<wit::DelegationPlugin>);

/// The next part of a log, and the cursor at which the following part begins.
#[derive(Debug, PartialEq)]
pub struct LogChunk {
    pub text: Vec<u8>,
    pub cursor: String,
}

impl DelegationPlugin {
    pub fn start(plugin: &Plugin, settings: &Map<String, Value>) -> Result<Self, Error> {
        plugin.start(settings).map(Self)
    }

    pub fn shares_files(&mut self) -> Result<bool, Error> {
        let traits = self.0.call(|world, store| api(world).call_get_traits(store))?;
        Ok(traits.shares_files)
    }

    /// Asks the launcher for the commands that submit and manage the job, and validates them.
    pub fn delegate(
        &mut self,
        nodes: &Allocation,
        run_id: &str,
        plan: Plan,
        Handover { name, folder, log, image, max_run, may_restart }: Handover,
    ) -> Result<Commands, Error> {
        let launch = wit_launch(nodes, run_id);
        let plan = wit_plan(plan);
        let max_run = max_run.map(millis);
        let labels = Vec::new();
        let handover = wit::Handover { name, folder, log, image, max_run, may_restart, labels };
        let answer = (self.0)
            .call(|world, store| api(world).call_delegate(store, &launch, &plan, &handover))?;
        let answer = answer.map_err(|why| self.0.error(Problem::Refused(sanitize(&why))))?;
        let commands = Commands {
            files: answer.files.into_iter().collect(),
            submit: answer.submit,
            status: answer.status,
            history: answer.history,
            logs: answer.logs,
            cancel: answer.cancel,
            signal: answer.signal,
            clean_up: answer.clean_up,
            pause: Duration::from_millis(answer.pause),
        };
        commands.check(self.shares_files()?).map_err(|why| self.invalid_reply(&why.to_string()))?;
        Ok(commands)
    }

    pub fn read_receipt(&mut self, output: CommandOutput) -> Result<Receipt, Error> {
        let output = output.into();
        Ok(match self.0.call(|world, store| api(world).call_read_receipt(store, &output))? {
            wit::Receipt::Accepted(external_id) => Receipt::Accepted(sanitize_id(external_id)),
            wit::Receipt::Refused(why) => Receipt::Refused(sanitize(&why)),
            wit::Receipt::Unsure(why) => Receipt::Unsure(sanitize(&why)),
        })
    }

    /// Parses the output of a status command. The inner error says why the launcher could not
    /// determine the status.
    pub fn read_status(
        &mut self,
        name: &str,
        output: CommandOutput,
    ) -> Result<Result<ExternalStatus, String>, Error> {
        let output = output.into();
        let answer =
            self.0.call(|world, store| api(world).call_read_status(store, name, &output))?;
        Ok(answer.map_err(|why| sanitize(&why)).map(|status| ExternalStatus {
            phase: match status.phase {
                wit::Phase::Waiting => ExternalPhase::Waiting,
                wit::Phase::Running => ExternalPhase::Running,
                wit::Phase::Succeeded => ExternalPhase::Succeeded,
                wit::Phase::Failed => ExternalPhase::Failed,
                wit::Phase::Cancelled => ExternalPhase::Cancelled,
                wit::Phase::Preempted => ExternalPhase::Preempted,
                wit::Phase::Absent => ExternalPhase::Absent,
            },
            detail: sanitize(&status.detail),
            id: sanitize_id(status.id),
            // An exit code is meaningful only for a failure, and 0 is not a failure's code.
            exit_code: status
                .exit_code
                .filter(|&code| code != 0 && status.phase == wit::Phase::Failed),
            ran: status.ran.map(Duration::from_millis),
            ..ExternalStatus::default()
        }))
    }

    pub fn read_logs(
        &mut self,
        cursor: &str,
        output: CommandOutput,
    ) -> Result<Result<LogChunk, String>, Error> {
        let output = output.into();
        match self.0.call(|world, store| api(world).call_read_logs(store, cursor, &output))? {
            Ok(excerpt)
                if excerpt.cursor.len() > MAX_CURSOR_BYTES || excerpt.cursor.contains('\0') =>
            {
                Err(self.invalid_reply("its cursor is too long, or has a NUL byte"))
            }
            Ok(wit::Excerpt { text, cursor }) => Ok(Ok(LogChunk { text, cursor })),
            Err(why) => Ok(Err(sanitize(&why))),
        }
    }

    fn invalid_reply(&self, why: &str) -> Error {
        self.0.error(Problem::InvalidReply(sanitize(why)))
    }
}

fn api(world: &wit::DelegationPlugin) -> &wit::Guest {
    world.schedhost_plugin_delegation()
}

fn sanitize_id(id: Option<String>) -> Option<String> {
    id.filter(|id| !id.is_empty()).map(|id| one_line(&id, MAX_ID_CHARS))
}

impl From<CommandOutput> for wit::Output {
    fn from(CommandOutput { code, stdout, stderr }: CommandOutput) -> Self {
        Self { code, stdout, stderr }
    }
}
