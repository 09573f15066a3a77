//! Sends commands and weights to a local-SGD worker, and downloads its results.

use std::{convert::Infallible, fs, path::Path, time::Duration};

use anyhow::Result;
use schedhost_core::{Input, Level, LocalSgd, Phase, Work, WorkerCommand};
use schedhost_fleet::{Attachment, Exchange};
use schedhost_rounds::WeightsFile;
use serde_json::{Value, json};
use tokio::{sync::mpsc, task::spawn_blocking};

use super::{
    MemberRunner,
    messages::{FinalModel, Inbox},
};
use crate::{models::Models, now};

/// The margin in a result's size limit. It lets a result with a wrong shape be downloaded, so that
/// the error can name the tensor.
const RESULT_MARGIN_BYTES: u64 = 64 << 20;

pub(crate) struct RoundRequest {
    pub command: WorkerCommand,
    pub models: Models,
    /// The round whose model the worker is to load.
    pub committed: u32,
    /// Whether the worker's own result is part of that model. If so, the worker has the previous
    /// model.
    pub is_counted: bool,
}

impl RoundRequest {
    fn can_update(&self) -> bool {
        self.is_counted && self.models.codec.is_some()
    }

    /// Returns the command as the JSON that the worker reads.
    fn to_json(&self, sgd: LocalSgd, by_update: bool) -> Value {
        let budget = |parts: u32, seed: u32| {
            let steps = sgd.local_steps.map(|steps| steps.div_ceil(parts.into()));
            let seconds = sgd.round_time.map(|time| (time / parts).as_secs_f64());
            json!({ "steps": steps, "seconds": seconds, "seed": seed })
        };
        let (mut message, patch) = match &self.command {
            WorkerCommand::Share { frozen } => return json!({ "type": "share", "frozen": frozen }),
            WorkerCommand::Train { round, seed, patch, seed_ahead, catches_up } => {
                let mut message = budget(if *catches_up { 2 } else { 1 }, *seed);
                message["type"] = json!("train");
                message["round"] = json!(round);
                message["rounds"] = json!(sgd.rounds);
                message["ahead"] = json!(seed_ahead.map(|seed| budget(1, seed)));
                (message, patch)
            }
            WorkerCommand::Finish { leader, patch } => {
                (json!({ "type": "finish", "leader": leader }), patch)
            }
        };
        message["patch"] = json!(!patch.is_empty());
        message["counted"] = json!(self.is_counted);
        message["compress"] = json!(sgd.compress);
        message["update"] = json!(by_update.then_some(self.committed));
        message
    }
}

impl MemberRunner {
    pub(super) async fn serve_round_requests(
        &self,
        exchange: &Exchange,
        inbox: &Inbox,
        mut round_requests: mpsc::UnboundedReceiver<RoundRequest>,
    ) -> Result<()> {
        let mut next = round_requests.recv().await;
        while let Some(request) = next {
            // A newer request means that the round has gone on without the one in progress.
            next = tokio::select! {
                biased;
                newer = round_requests.recv() => newer,
                outcome = self.serve_round_request(exchange, inbox, &request) => {
                    outcome?;
                    round_requests.recv().await
                }
            };
        }
        Ok(())
    }

    async fn serve_round_request(
        &self,
        exchange: &Exchange,
        inbox: &Inbox,
        request: &RoundRequest,
    ) -> Result<()> {
        let member = self.member.id;
        fs::create_dir_all(&request.models.folder)?;
        match &request.command {
            WorkerCommand::Share { frozen } => {
                exchange.post(&self.command_text(request, false), None).await?;
                inbox.shared.subscribe().wait_for(|&shared| shared).await?;
                let began = now();
                let outcome = self.fetch_base(exchange, &request.models, !frozen.is_empty()).await;
                self.span(Phase::Receive, None, began, now());
                self.services.input(Input::Shared(member, outcome));
            }
            &WorkerCommand::Train { round, ref patch, .. } => {
                self.send_model_and_command(exchange, request, patch, Some(round)).await?;
                let result = self.await_result(exchange, inbox, request, round).await?;
                self.services.input(Input::Trained { member, round, result });
            }
            WorkerCommand::Finish { patch, .. } => {
                inbox.final_model.send_replace(Some(FinalModel {
                    round: request.committed,
                    weights: request.models.after(request.committed).weights,
                    is_own_result: request.is_counted && request.models.is_one_result(),
                }));
                self.send_model_and_command(exchange, request, patch, None).await?;
                match self.resend_weights_on_mismatch(exchange, inbox, request).await? {}
            }
        }
        Ok(())
    }

    /// Sends the model, and then the command that uses it.
    async fn send_model_and_command(
        &self,
        exchange: &Exchange,
        request: &RoundRequest,
        patch: &[String],
        round: Option<u32>,
    ) -> Result<()> {
        let began = now();
        if let Some(frozen) = request.models.frozen().filter(|_| !patch.is_empty()) {
            let names = patch.to_vec();
            let path = request.models.of(self.member.id, "patch");
            let select = move || {
                schedhost_rounds::select(&WeightsFile::open(&frozen)?, &names, &path).map(|()| path)
            };
            let path = spawn_blocking(select).await??;
            exchange.put(&path, "patch.safetensors").await?;
            fs::remove_file(path).ok();
        }
        self.send_model(exchange, request, request.can_update()).await?;
        self.span(Phase::Send, round, began, now());
        Ok(())
    }

    async fn send_model(
        &self,
        exchange: &Exchange,
        request: &RoundRequest,
        by_update: bool,
    ) -> Result<()> {
        let model = request.models.after(request.committed);
        let (path, name) = if by_update {
            (model.update.as_path(), "update.safetensors")
        } else {
            (model.weights.as_path(), "weights.safetensors")
        };
        let attachment = Attachment { path, name, is_awaited: request.is_counted };
        Ok(exchange.post(&self.command_text(request, by_update), Some(attachment)).await?)
    }

    fn command_text(&self, request: &RoundRequest, by_update: bool) -> String {
        request.to_json(self.job.spec.local_sgd.unwrap_or_default(), by_update).to_string()
    }

    /// Sends the full weights, once, if the worker reports a checksum mismatch after applying the
    /// update. This returns only if it fails.
    async fn resend_weights_on_mismatch(
        &self,
        exchange: &Exchange,
        inbox: &Inbox,
        request: &RoundRequest,
    ) -> Result<Infallible> {
        if request.can_update() {
            let round = request.committed;
            inbox.checksum_mismatch.subscribe().wait_for(|&update| update == Some(round)).await?;
            let note = format!(
                "{} could not reproduce the weights of round {round} from their update, so the \
                 full weights are sent",
                self.member
            );
            self.note(Level::Warning, note);
            self.send_model(exchange, request, false).await?;
        }
        std::future::pending().await
    }

    /// Waits for a round's result and downloads it. The inner error says why the result must be
    /// left out of the round.
    async fn await_result(
        &self,
        exchange: &Exchange,
        inbox: &Inbox,
        request: &RoundRequest,
        round: u32,
    ) -> Result<Result<Work, String>> {
        let commanded_at = now();
        let mut answers = inbox.trained.subscribe();
        let answered = async {
            let answer = answers
                .wait_for(|latest| latest.as_ref().is_some_and(|trained| trained.round == round));
            answer.await.map(|answer| answer.clone())
        };
        let answer = tokio::select! {
            biased;
            answer = answered => answer?,
            failed = self.resend_weights_on_mismatch(exchange, inbox, request) => match failed? {},
        };
        let Some(trained) = answer else { return Ok(Err("it did not answer".into())) };
        let seconds = Duration::try_from_secs_f64(trained.work.seconds).unwrap_or_default();
        let overlaps = self.job.spec.local_sgd.is_some_and(|sgd| sgd.overlap);
        let earliest = if overlaps && request.is_counted { self.launched() } else { commanded_at };
        let start = trained.received_at.before(seconds).max(earliest);
        self.span(Phase::Train, Some(round), start, trained.received_at);

        let began = now();
        let base = WeightsFile::open(&request.models.after(request.committed).weights)?;
        // A frozen tensor comes with the result once it has changed.
        let frozen = request.models.frozen_names();
        let frozen_bytes = request.models.frozen_bytes().min(self.job.spec.limits.download_bytes);
        let margin = RESULT_MARGIN_BYTES.saturating_add(frozen_bytes);
        let limit = base.bytes().saturating_mul(2).saturating_add(margin);
        let path = request.models.of(self.member.id, "result");
        let codec = request.models.codec;
        let fetch = || exchange.borrow("result.safetensors", &path, limit);
        let fetched = self
            .fetch_weights(fetch, &path, move |result| match codec {
                Some(codec) => result.applied_to(&base, codec).check_result(&base, &frozen),
                None => result.check_result(&base, &frozen),
            })
            .await;
        self.span(Phase::Receive, Some(round), began, now());
        Ok(fetched.map(|()| trained.work))
    }

    async fn fetch_base(
        &self,
        exchange: &Exchange,
        models: &Models,
        with_frozen: bool,
    ) -> Result<(), String> {
        let files = [("result.safetensors", "initial"), ("frozen.safetensors", "frozen")];
        for (name, purpose) in files.into_iter().take(if with_frozen { 2 } else { 1 }) {
            let path = models.of(self.member.id, purpose);
            let limit = self.job.spec.limits.download_bytes;
            self.fetch_weights(
                || exchange.get(name, &path, limit),
                &path,
                WeightsFile::check_no_nan,
            )
            .await?;
            // The record that names these files is flushed next, so they must be durable first.
            let flush = async { tokio::fs::File::open(&path).await?.sync_all().await };
            flush.await.map_err(|error| format!("cannot store {}: {error}", path.display()))?;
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
    ) -> Result<(), String> {
        let fetched = self.retry_when_disk_has_space(fetch).await;
        let path = path.to_owned();
        fetched.map_err(|error| self.masked(&error.to_string()))?;
        let checked = spawn_blocking(move || check(&WeightsFile::open(&path)?)).await;
        checked.map_err(|error| error.to_string())?.map_err(|error| self.masked(&error.problem()))
    }
}
