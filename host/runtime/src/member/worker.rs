//! Carrying orders and weights to a local-SGD worker, and its results home.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::Result;
use schedhost_core::{Input, Order, Phase, Work};
use schedhost_fleet::Process;
use schedhost_rounds::Checkpoint;
use serde_json::{Value, json};
use tokio::{sync::mpsc, task::spawn_blocking};

use super::{Duty, messages::Inbox};
use crate::{models::Models, now};

/// The most initial weights that are believed.
const MAX_MODEL_BYTES: u64 = 1 << 40;
/// Lets a misshapen result come home, so that its tensor can be named.
const SPARE_RESULT_BYTES: u64 = 64 << 20;

pub(crate) struct Errand {
    pub order: Order,
    pub models: Models,
    /// The round whose model the worker is to load.
    pub committed: u32,
}

impl Duty {
    pub(super) async fn run_errands(
        &self,
        process: &Process,
        inbox: &Inbox,
        mut errands: mpsc::UnboundedReceiver<Errand>,
    ) -> Result<()> {
        let mut next = errands.recv().await;
        while let Some(errand) = next {
            // An order that comes during an errand means that the round has gone on without it.
            next = tokio::select! {
                biased;
                newer = errands.recv() => newer,
                outcome = self.run_errand(process, inbox, &errand) => {
                    outcome?;
                    errands.recv().await
                }
            };
        }
        Ok(())
    }

    async fn run_errand(&self, process: &Process, inbox: &Inbox, errand: &Errand) -> Result<()> {
        let member = self.member.id;
        fs::create_dir_all(&errand.models.folder)?;
        match &errand.order {
            Order::Share { frozen } => {
                give_order(process, json!({ "type": "share", "frozen": frozen })).await?;
                inbox.shared.subscribe().wait_for(|&shared| shared).await?;
                let began = now();
                let outcome = self.fetch_base(process, &errand.models, !frozen.is_empty()).await;
                self.span(Phase::Receive, None, began, now());
                self.services.input(Input::Shared(member, outcome));
            }
            &Order::Train { round, seed, ref patch } => {
                let result = self.train(process, inbox, errand, round, seed, patch).await?;
                self.services.input(Input::Trained { member, round, result });
            }
            Order::Finish { leader, patch } => {
                self.send_model(process, errand, patch, None).await?;
                let order =
                    json!({ "type": "finish", "leader": leader, "patch": !patch.is_empty() });
                give_order(process, order).await?;
            }
        }
        Ok(())
    }

    /// The inner error is why its result must be left out.
    async fn train(
        &self,
        process: &Process,
        inbox: &Inbox,
        errand: &Errand,
        round: u32,
        seed: u32,
        patch: &[String],
    ) -> Result<Result<Work, String>> {
        let sgd = self.job.spec.local_sgd.unwrap_or_default();
        self.send_model(process, errand, patch, Some(round)).await?;
        let ordered = now();
        let order = json!({
            "type": "train", "round": round, "rounds": sgd.rounds,
            "steps": sgd.local_steps, "seconds": sgd.round_time.map(|time| time.as_secs_f64()),
            "seed": seed, "patch": !patch.is_empty(),
        });
        give_order(process, order).await?;

        let mut answers = inbox.trained.subscribe();
        let answer = answers
            .wait_for(|answer| answer.as_ref().is_some_and(|a| a.round == round))
            .await?
            .clone();
        let Some(trained) = answer else { return Ok(Err("it did not answer".into())) };
        let seconds = Duration::try_from_secs_f64(trained.work.seconds).unwrap_or_default();
        self.span(
            Phase::Train,
            Some(round),
            trained.heard.before(seconds).max(ordered),
            trained.heard,
        );

        let (began, base) =
            (now(), Checkpoint::open(&errand.models.after(errand.committed).weights)?);
        let limit = base.bytes().saturating_mul(2).saturating_add(SPARE_RESULT_BYTES);
        let path = errand.models.of(self.member.id, "result");
        let fetched = fetch(process, "result.safetensors", path, limit, move |result| {
            result.check_matches(&base)
        })
        .await;
        self.span(Phase::Receive, Some(round), began, now());
        Ok(fetched.map(|()| trained.work))
    }

    async fn send_model(
        &self,
        process: &Process,
        errand: &Errand,
        patch: &[String],
        round: Option<u32>,
    ) -> Result<()> {
        let began = now();
        if let Some(frozen) = errand.models.frozen().filter(|_| !patch.is_empty()) {
            let (names, path) = (patch.to_vec(), errand.models.of(self.member.id, "patch"));
            let select = move || {
                schedhost_rounds::select(&Checkpoint::open(&frozen)?, &names, &path).map(|()| path)
            };
            let path = spawn_blocking(select).await??;
            process.put(&path, "patch.safetensors").await?;
            fs::remove_file(path).ok();
        }
        process.put(&errand.models.after(errand.committed).weights, "weights.safetensors").await?;
        self.span(Phase::Send, round, began, now());
        Ok(())
    }

    async fn fetch_base(
        &self,
        process: &Process,
        models: &Models,
        with_frozen: bool,
    ) -> Result<(), String> {
        let files = [("result.safetensors", "initial"), ("frozen.safetensors", "frozen")];
        for (name, purpose) in files.into_iter().take(if with_frozen { 2 } else { 1 }) {
            let path = models.of(self.member.id, purpose);
            fetch(process, name, path.clone(), MAX_MODEL_BYTES, Checkpoint::check_numbers).await?;
            // The record that names them is flushed next, and must not outlive them.
            let flush = async { tokio::fs::File::open(&path).await?.sync_all().await };
            flush.await.map_err(|error| format!("cannot store {}: {error}", path.display()))?;
        }
        Ok(())
    }
}

async fn give_order(process: &Process, order: Value) -> Result<()> {
    Ok(process.put_text(&order.to_string(), "order.json").await?)
}

async fn fetch(
    process: &Process,
    name: &str,
    path: PathBuf,
    limit: u64,
    check: impl FnOnce(&Checkpoint) -> Result<(), schedhost_rounds::Error> + Send + 'static,
) -> Result<(), String> {
    process.get(name, &path, limit).await.map_err(|error| error.to_string())?;
    let checked = spawn_blocking(move || check(&Checkpoint::open(&path)?)).await;
    checked.map_err(|error| error.to_string())?.map_err(|error| error.problem())
}
