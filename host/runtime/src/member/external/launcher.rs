//! Has a delegated job's launcher parse the output of the external scheduler's commands.

use std::sync::Arc;

use schedhost_core::{CommandOutput, ExternalStatus, JobSpec, Receipt};
use schedhost_sandbox::{DelegationPlugin, LogChunk};

use super::error::CommandError;
use crate::{
    Plugins,
    launch::start_delegation_plugin,
    member::{record::MemberRecord, secrets::JobSecrets},
    tasks::run_blocking,
};

pub(in crate::member) struct Launcher {
    plugins: Plugins,
    spec: Arc<JobSpec>,
    secrets: JobSecrets,
}

impl Launcher {
    pub fn new(plugins: Plugins, record: &MemberRecord, secrets: JobSecrets) -> Self {
        Self { plugins, spec: record.job().spec.clone(), secrets }
    }

    pub async fn read_receipt(&self, output: CommandOutput) -> Receipt {
        let receipt = self.call(|launcher| launcher.read_receipt(output).map(Ok)).await;
        receipt.unwrap_or_else(|error| Receipt::Unsure(error.to_string()))
    }

    pub async fn read_status(
        &self,
        name: String,
        output: CommandOutput,
    ) -> Result<ExternalStatus, CommandError> {
        self.call(move |launcher| launcher.read_status(&name, output)).await
    }

    /// Returns the next part of the log, with the job's secrets masked.
    pub async fn read_logs(
        &self,
        cursor: String,
        output: CommandOutput,
    ) -> Result<LogChunk, CommandError> {
        let mut chunk = self.call(move |launcher| launcher.read_logs(&cursor, output)).await?;
        if !self.spec.secrets.is_empty() {
            chunk.text = self.secrets.mask(&String::from_utf8_lossy(&chunk.text)).into();
        }
        Ok(chunk)
    }

    /// Calls a new instance of the launcher each time, so that a waiting job keeps none in memory.
    async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut DelegationPlugin) -> Result<Result<T, String>, schedhost_sandbox::Error>
        + Send
        + 'static,
    ) -> Result<T, CommandError> {
        let plugins = self.plugins.clone();
        let spec = self.spec.clone();
        let read = move || anyhow::Ok(call(&mut start_delegation_plugin(&plugins, &spec)?)?);
        match run_blocking(read).await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(refusal)) => Err(CommandError::Launcher(self.secrets.masked_line(&refusal))),
            Err(error) => Err(CommandError::Launcher(format!("{error:#}"))),
        }
    }
}
