//! Sends commands and weights to a local-SGD worker, and downloads its results.

use std::{
    convert::Infallible,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use schedhost_core::{Input, Phase, Work, WorkerCommand};
use schedhost_fleet::{Attachment, Exchange};
use schedhost_rounds::WeightsFile;
use tokio::sync::mpsc;

use super::{
    early_exit::{EarlyExit, FinalModel},
    request::{RoundRequest, Transfer},
};
use crate::{
    member::{free_space::FreeSpace, messages::Inbox, record::MemberRecord, reporter::Reporter},
    models::Models,
    now,
    tasks::{Panic, run_blocking},
};

/// The margin in a result's size limit. It lets a result with a wrong shape be downloaded, so that
/// the error can name the tensor.
const RESULT_MARGIN_BYTES: u64 = 64 << 20;

/// Says why a worker's weights cannot be used.
#[derive(Debug, thiserror::Error)]
enum WeightsError {
    #[error("it did not answer")]
    NoAnswer,
    #[error(transparent)]
    Download(#[from] schedhost_fleet::Error),
    #[error("{}", .0.problem())]
    Invalid(#[from] schedhost_rounds::Error),
    #[error("cannot store {}: {}", .0.display(), .1)]
    NotStored(PathBuf, io::Error),
    #[error(transparent)]
    Panic(#[from] Panic),
}

pub(super) struct WorkerProtocol<'a> {
    pub record: &'a MemberRecord,
    pub exchange: Exchange,
    pub inbox: &'a Inbox,
    pub early_exit: &'a EarlyExit<'a>,
    pub free_space: &'a FreeSpace,
    pub reporter: &'a Reporter,
}

impl WorkerProtocol<'_> {
    pub async fn serve(
        &self,
        mut round_requests: mpsc::UnboundedReceiver<RoundRequest>,
    ) -> Result<()> {
        let mut next = round_requests.recv().await;
        while let Some(request) = next {
            // A newer request means that the round has gone on without the one in progress.
            next = tokio::select! {
                biased;
                newer = round_requests.recv() => newer,
                outcome = self.serve_request(&request) => {
                    outcome?;
                    round_requests.recv().await
                }
            };
        }
        Ok(())
    }

    async fn serve_request(&self, request: &RoundRequest) -> Result<()> {
        let member = self.record.id();
        fs::create_dir_all(&request.models.folder)?;
        match &request.command {
            WorkerCommand::Share { frozen } => {
                self.exchange.post(&self.command_text(request, Transfer::Weights), None).await?;
                self.inbox.wait_until_shared().await;
                let began = now();
                let outcome = self.fetch_initial_weights(&request.models, frozen).await;
                self.reporter.span(Phase::Receive, None, began, now());
                let outcome = outcome.map_err(|error| self.reporter.masked(&error.to_string()));
                self.reporter.input(Input::Shared(member, outcome));
            }
            &WorkerCommand::Train { round, ref patch, .. } => {
                self.send_model_and_command(request, patch, Some(round)).await?;
                let result = self.wait_for_result(request, round).await?;
                let result = result.map_err(|error| self.reporter.masked(&error.to_string()));
                self.reporter.input(Input::Trained { member, round, result });
            }
            WorkerCommand::Finish { patch, .. } => {
                self.early_exit.set_final_model(FinalModel {
                    round: request.committed,
                    weights: request.models.after(request.committed).weights,
                    is_own_result: request.is_counted && request.models.is_one_result(),
                });
                self.send_model_and_command(request, patch, None).await?;
                match self.resend_weights_on_mismatch(request).await? {}
            }
        }
        Ok(())
    }

    /// Sends the model, and then the command that uses it.
    async fn send_model_and_command(
        &self,
        request: &RoundRequest,
        patch: &[String],
        round: Option<u32>,
    ) -> Result<()> {
        let began = now();
        if let Some(frozen) = request.models.frozen().filter(|_| !patch.is_empty()) {
            let names = patch.to_vec();
            let path = request.models.of(self.record.id(), "patch");
            let select = move || {
                schedhost_rounds::select(&WeightsFile::open(&frozen)?, &names, &path).map(|()| path)
            };
            let path = run_blocking(select).await??;
            self.exchange.put(&path, "patch.safetensors").await?;
            fs::remove_file(path).ok();
        }
        self.send_model(request, request.transfer()).await?;
        self.reporter.span(Phase::Send, round, began, now());
        Ok(())
    }

    async fn send_model(&self, request: &RoundRequest, transfer: Transfer) -> Result<()> {
        let model = request.models.after(request.committed);
        let (path, name) = match transfer {
            Transfer::Update => (model.update.as_path(), "update.safetensors"),
            Transfer::Weights => (model.weights.as_path(), "weights.safetensors"),
        };
        let attachment = Attachment { path, name, is_awaited: request.is_counted };
        Ok(self.exchange.post(&self.command_text(request, transfer), Some(attachment)).await?)
    }

    fn command_text(&self, request: &RoundRequest, transfer: Transfer) -> String {
        request.to_json(self.record.spec().local_sgd.unwrap_or_default(), transfer).to_string()
    }

    /// Sends the full weights, once, if the worker reports a checksum mismatch after applying the
    /// update. This returns only if it fails.
    async fn resend_weights_on_mismatch(&self, request: &RoundRequest) -> Result<Infallible> {
        if request.transfer() == Transfer::Update {
            let round = request.committed;
            self.inbox.wait_for_checksum_mismatch(round).await;
            let note = format!(
                "{} could not reproduce the weights of round {round} from their update, so the \
                 full weights are sent",
                self.record
            );
            self.reporter.warn(note);
            self.send_model(request, Transfer::Weights).await?;
        }
        std::future::pending().await
    }

    /// Waits for a round's result and downloads it. The inner error says why the result must be
    /// left out of the round.
    async fn wait_for_result(
        &self,
        request: &RoundRequest,
        round: u32,
    ) -> Result<Result<Work, WeightsError>> {
        let commanded_at = now();
        let answer = tokio::select! {
            biased;
            answer = self.inbox.wait_until_trained(round) => answer,
            failed = self.resend_weights_on_mismatch(request) => match failed? {},
        };
        let Some(trained) = answer else { return Ok(Err(WeightsError::NoAnswer)) };
        let seconds = Duration::try_from_secs_f64(trained.work.seconds).unwrap_or_default();
        let overlaps = self.record.spec().local_sgd.is_some_and(|sgd| sgd.overlap);
        let earliest =
            if overlaps && request.is_counted { self.record.launched() } else { commanded_at };
        let start = trained.received_at.before(seconds).max(earliest);
        self.reporter.span(Phase::Train, Some(round), start, trained.received_at);

        let began = now();
        let base = WeightsFile::open(&request.models.after(request.committed).weights)?;
        // A frozen tensor comes with the result once it has changed.
        let frozen = request.models.frozen_names();
        let frozen_bytes =
            request.models.frozen_bytes().min(self.record.spec().limits.download_bytes);
        let margin = RESULT_MARGIN_BYTES.saturating_add(frozen_bytes);
        let limit = base.bytes().saturating_mul(2).saturating_add(margin);
        let path = request.models.of(self.record.id(), "result");
        let codec = request.models.codec;
        let fetch = || self.exchange.borrow("result.safetensors", &path, limit);
        let fetched = self
            .fetch_weights(fetch, &path, move |result| match codec {
                Some(codec) => result.applied_to(&base, codec).check_result(&base, &frozen),
                None => result.check_result(&base, &frozen),
            })
            .await;
        self.reporter.span(Phase::Receive, Some(round), began, now());
        Ok(fetched.map(|()| trained.work))
    }

    async fn fetch_initial_weights(
        &self,
        models: &Models,
        frozen: &[String],
    ) -> Result<(), WeightsError> {
        let mut files = vec![("result.safetensors", "initial")];
        if !frozen.is_empty() {
            files.push(("frozen.safetensors", "frozen"));
        }
        for (name, purpose) in files {
            let path = models.of(self.record.id(), purpose);
            let limit = self.record.spec().limits.download_bytes;
            self.fetch_weights(
                || self.exchange.get(name, &path, limit),
                &path,
                WeightsFile::check_no_nan,
            )
            .await?;
            // The record that names these files is flushed next, so they must be durable first.
            let flush = async { tokio::fs::File::open(&path).await?.sync_all().await };
            flush.await.map_err(|error| WeightsError::NotStored(path.clone(), error))?;
        }
        Ok(())
    }

    /// Downloads a file to `path` with `fetch`, and validates it with `check`. The error says why
    /// the file cannot be used.
    async fn fetch_weights<F: Future<Output = Result<(), schedhost_fleet::Error>>>(
        &self,
        fetch: impl Fn() -> F,
        path: &Path,
        check: impl FnOnce(&WeightsFile) -> Result<(), schedhost_rounds::Error> + Send + 'static,
    ) -> Result<(), WeightsError> {
        self.free_space.retry(fetch).await?;
        let path = path.to_owned();
        Ok(run_blocking(move || check(&WeightsFile::open(&path)?)).await??)
    }
}
