//! Carrying orders and weights to a local-SGD worker, and its results home.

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

/// Lets a misshapen result come home, so that its tensor can be named.
const SPARE_RESULT_BYTES: u64 = 64 << 20;

pub(crate) struct RoundRequest {
    pub order: WorkerCommand,
    pub models: Models,
    /// The round whose model the worker is to load.
    pub committed: u32,
    /// Whether the worker's own result is in that model. If so, it holds the one before.
    pub is_counted: bool,
}

impl RoundRequest {
    fn can_update(&self) -> bool {
        self.is_counted && self.models.codec.is_some()
    }

    /// The order as the worker reads it.
    fn words(&self, sgd: LocalSgd, by_update: bool) -> Value {
        let budget = |parts: u32, seed: u32| {
            let steps = sgd.local_steps.map(|steps| steps.div_ceil(parts.into()));
            let seconds = sgd.round_time.map(|time| (time / parts).as_secs_f64());
            json!({ "steps": steps, "seconds": seconds, "seed": seed })
        };
        let (mut words, patch) = match &self.order {
            WorkerCommand::Share { frozen } => return json!({ "type": "share", "frozen": frozen }),
            WorkerCommand::Train { round, seed, patch, seed_ahead, catches_up } => {
                let mut words = budget(if *catches_up { 2 } else { 1 }, *seed);
                words["type"] = json!("train");
                (words["round"], words["rounds"]) = (json!(round), json!(sgd.rounds));
                words["ahead"] = json!(seed_ahead.map(|seed| budget(1, seed)));
                (words, patch)
            }
            WorkerCommand::Finish { leader, patch } => {
                (json!({ "type": "finish", "leader": leader }), patch)
            }
        };
        words["patch"] = json!(!patch.is_empty());
        words["counted"] = json!(self.is_counted);
        words["compress"] = json!(sgd.compress);
        words["update"] = json!(by_update.then_some(self.committed));
        words
    }
}

impl MemberRunner {
    pub(super) async fn run_errands(
        &self,
        exchange: &Exchange,
        inbox: &Inbox,
        mut errands: mpsc::UnboundedReceiver<RoundRequest>,
    ) -> Result<()> {
        let mut next = errands.recv().await;
        while let Some(errand) = next {
            // An order that comes during an errand means that the round has gone on without it.
            next = tokio::select! {
                biased;
                newer = errands.recv() => newer,
                outcome = self.run_errand(exchange, inbox, &errand) => {
                    outcome?;
                    errands.recv().await
                }
            };
        }
        Ok(())
    }

    async fn run_errand(
        &self,
        exchange: &Exchange,
        inbox: &Inbox,
        errand: &RoundRequest,
    ) -> Result<()> {
        let member = self.member.id;
        fs::create_dir_all(&errand.models.folder)?;
        match &errand.order {
            WorkerCommand::Share { frozen } => {
                exchange.post(&self.words(errand, false), None).await?;
                inbox.shared.subscribe().wait_for(|&shared| shared).await?;
                let began = now();
                let outcome = self.fetch_base(exchange, &errand.models, !frozen.is_empty()).await;
                self.span(Phase::Receive, None, began, now());
                self.services.input(Input::Shared(member, outcome));
            }
            &WorkerCommand::Train { round, ref patch, .. } => {
                self.hand_over(exchange, errand, patch, Some(round)).await?;
                let result = self.await_result(exchange, inbox, errand, round).await?;
                self.services.input(Input::Trained { member, round, result });
            }
            WorkerCommand::Finish { patch, .. } => {
                inbox.final_model.send_replace(Some(FinalModel {
                    round: errand.committed,
                    weights: errand.models.after(errand.committed).weights,
                    is_own_result: errand.is_counted && errand.models.is_one_result(),
                }));
                self.hand_over(exchange, errand, patch, None).await?;
                match self.stand_by(exchange, inbox, errand).await? {}
            }
        }
        Ok(())
    }

    /// Sends the model, and then the order that uses it.
    async fn hand_over(
        &self,
        exchange: &Exchange,
        errand: &RoundRequest,
        patch: &[String],
        round: Option<u32>,
    ) -> Result<()> {
        let began = now();
        if let Some(frozen) = errand.models.frozen().filter(|_| !patch.is_empty()) {
            let (names, path) = (patch.to_vec(), errand.models.of(self.member.id, "patch"));
            let select = move || {
                schedhost_rounds::select(&WeightsFile::open(&frozen)?, &names, &path).map(|()| path)
            };
            let path = spawn_blocking(select).await??;
            exchange.put(&path, "patch.safetensors").await?;
            fs::remove_file(path).ok();
        }
        self.send_model(exchange, errand, errand.can_update()).await?;
        self.span(Phase::Send, round, began, now());
        Ok(())
    }

    async fn send_model(
        &self,
        exchange: &Exchange,
        errand: &RoundRequest,
        by_update: bool,
    ) -> Result<()> {
        let model = errand.models.after(errand.committed);
        let (path, name) = match by_update {
            true => (model.update.as_path(), "update.safetensors"),
            false => (model.weights.as_path(), "weights.safetensors"),
        };
        let parcel = Attachment { path, name, is_awaited: errand.is_counted };
        Ok(exchange.post(&self.words(errand, by_update), Some(parcel)).await?)
    }

    fn words(&self, errand: &RoundRequest, by_update: bool) -> String {
        errand.words(self.job.spec.local_sgd.unwrap_or_default(), by_update).to_string()
    }

    /// Sends the whole weights, once, if the worker says that the update led it elsewhere.
    async fn stand_by(
        &self,
        exchange: &Exchange,
        inbox: &Inbox,
        errand: &RoundRequest,
    ) -> Result<Infallible> {
        if errand.can_update() {
            let round = errand.committed;
            inbox.astray.subscribe().wait_for(|&update| update == Some(round)).await?;
            let note = format!(
                "{} did not arrive at the weights of round {round} by their update, \
                 and is sent them whole",
                self.member
            );
            self.note(Level::Warning, note);
            self.send_model(exchange, errand, false).await?;
        }
        std::future::pending().await
    }

    /// Waits for a round's result and brings it home. The inner error is why it must be left out.
    async fn await_result(
        &self,
        exchange: &Exchange,
        inbox: &Inbox,
        errand: &RoundRequest,
        round: u32,
    ) -> Result<Result<Work, String>> {
        let (ordered, mut answers) = (now(), inbox.trained.subscribe());
        let answered = async {
            let answer = answers.wait_for(|it| it.as_ref().is_some_and(|it| it.round == round));
            answer.await.map(|answer| answer.clone())
        };
        let answer = tokio::select! {
            biased;
            answer = answered => answer?,
            failed = self.stand_by(exchange, inbox, errand) => match failed? {},
        };
        let Some(trained) = answer else { return Ok(Err("it did not answer".into())) };
        let seconds = Duration::try_from_secs_f64(trained.work.seconds).unwrap_or_default();
        let overlaps = self.job.spec.local_sgd.is_some_and(|sgd| sgd.overlap);
        let earliest = if overlaps && errand.is_counted { self.launched() } else { ordered };
        let start = trained.heard.before(seconds).max(earliest);
        self.span(Phase::Train, Some(round), start, trained.heard);

        let (began, base) =
            (now(), WeightsFile::open(&errand.models.after(errand.committed).weights)?);
        // A frozen tensor comes with the result once it has changed.
        let frozen = errand.models.frozen_names();
        let frozen_bytes = errand.models.frozen_bytes().min(self.job.spec.limits.download_bytes);
        let spare = SPARE_RESULT_BYTES.saturating_add(frozen_bytes);
        let limit = base.bytes().saturating_mul(2).saturating_add(spare);
        let (path, codec) = (errand.models.of(self.member.id, "result"), errand.models.codec);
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
                WeightsFile::check_numbers,
            )
            .await?;
            // The record that names them is flushed next, and must not outlive them.
            let flush = async { tokio::fs::File::open(&path).await?.sync_all().await };
            flush.await.map_err(|error| format!("cannot store {}: {error}", path.display()))?;
        }
        Ok(())
    }

    /// `fetch` brings a file to `path`. The error is why that is of no use.
    async fn fetch_weights<F: Future<Output = Result<(), schedhost_fleet::Error>>>(
        &self,
        fetch: impl Fn() -> F,
        path: &Path,
        check: impl FnOnce(&WeightsFile) -> Result<(), schedhost_rounds::Error> + Send + 'static,
    ) -> Result<(), String> {
        let (fetched, path) = (self.with_room(fetch).await, path.to_owned());
        fetched.map_err(|error| self.masked(&error.to_string()))?;
        let checked = spawn_blocking(move || check(&WeightsFile::open(&path)?)).await;
        checked.map_err(|error| error.to_string())?.map_err(|error| self.masked(&error.problem()))
    }
}
