//! Carries out the core's commands for a local-SGD worker, and downloads the worker's results.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use schedhost_core::{Input, LinkUse, Phase, Work, WorkerCommand};
use schedhost_fleet::Exchange;
use schedhost_rounds::{ProgressWriter, WeightsFile};
use tokio::sync::mpsc;

use super::{
    early_exit::{EarlyExit, FinalModel},
    model_sender::ModelSender,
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
    pub exchange: &'a Exchange,
    pub sender: ModelSender<'a>,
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
        request.cache.prepare(&request.models, request.committed()).await?;
        match &request.command {
            WorkerCommand::Share { frozen } => {
                self.exchange.post(&request.to_json(Transfer::Weights).to_string()).await?;
                self.inbox.wait_until_shared().await;
                let began = now();
                let outcome = self.fetch_initial_weights(&request.models, frozen).await;
                self.reporter.span(Phase::Receive, None, began, now());
                let outcome = outcome.map_err(|error| self.reporter.masked(&error.to_string()));
                self.reporter.input(Input::Shared(member, outcome));
            }
            WorkerCommand::Train { round, patch, .. } => self.train(request, *round, patch).await?,
            WorkerCommand::Finish { patch, .. } => {
                self.early_exit.set_final_model(FinalModel {
                    round: request.committed(),
                    weights: request.models.after(request.committed()).weights,
                    is_own_result: request.is_counted() && request.models.is_one_result(),
                });
                let began = now();
                self.sender.send(request, patch).await?;
                self.reporter.span(Phase::Send, None, began, now());
                match self.sender.resend_on_mismatch(request).await? {}
            }
        }
        Ok(())
    }

    /// Has the worker train for a round, and reports its result or why that must be left out.
    async fn train(&self, request: &RoundRequest, round: u32, patch: &[String]) -> Result<()> {
        let seat = request.seat.as_ref().context("a command to train has no seat in its round")?;
        let began = now();
        let sent_bytes = self.sender.send(request, patch).await?;
        let sending_time = now().since(began);
        self.reporter.span(Phase::Send, Some(round), began, now());

        let mut work = self.wait_for_result(request, round).await?;
        let base = request.cache.open(&request.models, request.committed())?;
        let limit = self.result_limit(&request.models, &base);
        let arrival = seat.announce(&work, limit);
        let receive = async {
            let began = now();
            let received = self.fetch_result(&request.models, base, limit, arrival).await;
            self.reporter.span(Phase::Receive, Some(round), began, now());
            let result = received.map(|received_bytes| {
                if !self.exchange.shares_files() {
                    let time = sending_time + now().since(began);
                    work.link = LinkUse { sent_bytes, received_bytes, time };
                }
                work
            });
            let result = result.map_err(|error| self.reporter.masked(&error.to_string()));
            self.reporter.input(Input::Trained { member: self.record.id(), round, result });
        };
        tokio::join!(receive, self.sender.send_ahead(request, seat));
        Ok(())
    }

    async fn wait_for_result(&self, request: &RoundRequest, round: u32) -> Result<Work> {
        let commanded_at = now();
        let trained = tokio::select! {
            biased;
            answer = self.inbox.wait_until_trained(round) => answer.context("it did not answer")?,
            failed = self.sender.resend_on_mismatch(request) => match failed? {},
        };
        let seconds = Duration::try_from_secs_f64(trained.work.seconds).unwrap_or_default();
        let overlaps = self.record.spec().local_sgd.is_some_and(|sgd| sgd.overlap);
        let earliest =
            if overlaps && request.is_counted() { self.record.launched() } else { commanded_at };
        let start = trained.received_at.before(seconds).max(earliest);
        self.reporter.span(Phase::Train, Some(round), start, trained.received_at);
        Ok(trained.work)
    }

    fn result_limit(&self, models: &Models, base: &WeightsFile) -> u64 {
        // A frozen tensor comes with the result once it has changed.
        let frozen_bytes = models.frozen_bytes().min(self.record.spec().limits.download_bytes);
        let margin = RESULT_MARGIN_BYTES.saturating_add(frozen_bytes);
        base.bytes().saturating_mul(2).saturating_add(margin)
    }

    /// Downloads a round's result, and returns its size.
    async fn fetch_result(
        &self,
        models: &Models,
        base: Arc<WeightsFile>,
        limit: u64,
        arrival: ProgressWriter,
    ) -> Result<u64, WeightsError> {
        let frozen = models.frozen_names();
        let path = models.of(self.record.id(), "result");
        let codec = models.codec;
        let on_written = |range| arrival.add(range);
        let fetch = || self.exchange.borrow("result.safetensors", &path, limit, &on_written);
        let check = move |result: &WeightsFile| {
            result.as_result(&base, codec, &frozen).map(|_| result.bytes())
        };
        self.fetch_weights(fetch, &path, check).await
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
    async fn fetch_weights<
        T: Send + 'static,
        F: Future<Output = Result<(), schedhost_fleet::Error>>,
    >(
        &self,
        fetch: impl Fn() -> F,
        path: &Path,
        check: impl FnOnce(&WeightsFile) -> Result<T, schedhost_rounds::Error> + Send + 'static,
    ) -> Result<T, WeightsError> {
        self.free_space.retry(fetch).await?;
        let path = path.to_owned();
        Ok(run_blocking(move || check(&WeightsFile::open(&path)?)).await??)
    }
}
