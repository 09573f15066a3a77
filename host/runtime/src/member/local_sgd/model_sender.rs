//! Sends a worker each model with its command, and no more of the model than the worker lacks.

use std::{convert::Infallible, path::PathBuf};

use anyhow::Result;
use parking_lot::Mutex;
use schedhost_fleet::{Exchange, GrowingFile};
use serde_json::Value;

use super::request::{RoundRequest, Transfer};
use crate::{
    member::{messages::Inbox, record::MemberRecord, reporter::Reporter},
    models::Seat,
    tasks::run_blocking,
};

pub(super) struct ModelSender<'a> {
    record: &'a MemberRecord,
    exchange: &'a Exchange,
    inbox: &'a Inbox,
    reporter: &'a Reporter,
    last_sent: Mutex<Option<SentModel>>,
}

#[derive(Clone, Copy, PartialEq)]
struct SentModel {
    round: u32,
    is_whole: bool,
}

impl<'a> ModelSender<'a> {
    pub fn new(
        record: &'a MemberRecord,
        exchange: &'a Exchange,
        inbox: &'a Inbox,
        reporter: &'a Reporter,
    ) -> Self {
        Self { record, exchange, inbox, reporter, last_sent: Mutex::default() }
    }

    /// Sends the frozen tensors named in `patch`, the model and the command. Returns the bytes that
    /// crossed the link.
    pub async fn send(&self, request: &RoundRequest, patch: &[String]) -> Result<u64> {
        let mut bytes = 0;
        if !self.was_posted_before_restart(request).await? {
            if let Some(frozen) = request.models.frozen().filter(|_| !patch.is_empty()) {
                let cache = request.cache.clone();
                let round = request.committed();
                let names = patch.to_vec();
                let path = run_blocking(move || cache.select(round, &frozen, &names)).await??;
                bytes += self.exchange.send(&path, "patch.safetensors", None).await?;
            }
            let (transfer, path) = self.smallest_form(request).await?;
            bytes += self.send_as(request, transfer, path).await?;
        }
        Ok(bytes)
    }

    /// Uploads the round's new model while it is being averaged. A failure does not matter, since
    /// the model is then sent with the next command.
    pub async fn send_ahead(&self, request: &RoundRequest, seat: &Seat) {
        if self.exchange.shares_files() {
            return;
        }
        let output = seat.output().await;
        let Ok(file) = output.file.try_clone() else { return };
        let size = output.size;
        let wait_for = Box::new(move |bytes| output.progress.wait_for(bytes));
        let has_codec = request.models.codec.is_some();
        let name = if has_codec { Transfer::Update } else { Transfer::Weights }.file_name();
        if let Err(error) =
            self.exchange.send_ahead(GrowingFile { file, size, wait_for }, name).await
        {
            tracing::debug!("the model could not be sent ahead: {error}");
        }
    }

    /// Sends the full weights, once, if the worker could not make the model from what it was sent.
    /// This returns only if it fails.
    pub async fn resend_on_mismatch(&self, request: &RoundRequest) -> Result<Infallible> {
        let round = request.committed();
        // A restarted daemon reads the worker's old complaint again.
        if *self.last_sent.lock() == Some(SentModel { round, is_whole: true }) {
            return std::future::pending().await;
        }
        self.inbox.wait_for_checksum_mismatch(round).await;
        // A worker that was left out may simply have skipped a model.
        if request.is_counted() {
            self.reporter.warn(format!(
                "{} could not reproduce the weights of round {round} from their update, so the \
                 full weights are sent",
                self.record
            ));
        }
        self.send_as(request, Transfer::Weights, request.models.after(round).weights).await?;
        std::future::pending().await
    }

    async fn send_as(&self, request: &RoundRequest, form: Transfer, path: PathBuf) -> Result<u64> {
        let command = request.to_json(form).to_string();
        let bytes = self.exchange.send(&path, form.file_name(), Some(&command)).await?;
        self.record_sent(request, form == Transfer::Weights);
        Ok(bytes)
    }

    fn record_sent(&self, request: &RoundRequest, is_whole: bool) {
        *self.last_sent.lock() = Some(SentModel { round: request.committed(), is_whole });
    }

    /// A command is posted only once its files are in place, so those need not be sent again.
    async fn was_posted_before_restart(&self, request: &RoundRequest) -> Result<bool> {
        if !self.record.member().joined || self.last_sent.lock().is_some() {
            return Ok(false);
        }
        let posted = self.exchange.last_command().await?.unwrap_or_default();
        let posted: Value = serde_json::from_slice(&posted).unwrap_or_default();
        let command = request.to_json(Transfer::Weights);
        if posted["type"] == "train" {
            // The worker has loaded a model since it took these hashes.
            self.inbox.take_initial_hashes();
        }
        let was_posted = ["type", "round", "leader"].iter().all(|key| posted[key] == command[key]);
        if was_posted {
            self.record_sent(request, posted["update"].is_null() && posted["differing"].is_null());
        }
        Ok(was_posted)
    }

    async fn smallest_form(&self, request: &RoundRequest) -> Result<(Transfer, PathBuf)> {
        let round = request.committed();
        let model = request.models.after(round);
        let last_sent = *self.last_sent.lock();
        let has_previous =
            request.is_counted() || last_sent.is_some_and(|last| last.round + 1 == round);
        let hashes = self.inbox.take_initial_hashes();
        if has_previous && request.models.codec.is_some() {
            return Ok((Transfer::Update, model.update));
        }
        if has_previous || hashes.is_empty() || self.exchange.shares_files() {
            return Ok((Transfer::Weights, model.weights));
        }
        let cache = request.cache.clone();
        let weights = model.weights.clone();
        // Whatever goes wrong here, such as a full disk, the whole file can still be sent.
        Ok(match run_blocking(move || cache.select_lacking(round, &weights, &hashes)).await? {
            Ok(Some(path)) => (Transfer::Differing, path),
            Ok(None) | Err(_) => (Transfer::Weights, model.weights),
        })
    }
}
