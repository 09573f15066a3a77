//! Handles a worker whose program exits successfully before the job's last round.

use std::path::PathBuf;

use schedhost_rounds::WeightsFile;
use tokio::sync::watch;

use crate::{
    member::{
        messages::{Exiting, Inbox},
        record::MemberRecord,
        reporter::Reporter,
    },
    tasks::run_blocking,
};

/// A metric that does not describe the saved model is repeated with this suffix on its name.
const UNSAVED_SUFFIX: &str = "_unsaved_weights";

/// The job's final model, as it is announced to one worker.
#[derive(Clone)]
pub(super) struct FinalModel {
    pub round: u32,
    pub weights: PathBuf,
    /// Whether the model is the plain mean of this worker's result alone.
    pub is_own_result: bool,
}

pub(super) struct EarlyExit<'a> {
    record: &'a MemberRecord,
    reporter: &'a Reporter,
    final_model: watch::Sender<Option<FinalModel>>,
}

impl<'a> EarlyExit<'a> {
    pub fn new(record: &'a MemberRecord, reporter: &'a Reporter) -> Self {
        Self { record, reporter, final_model: watch::Sender::new(None) }
    }

    pub fn set_final_model(&self, model: FinalModel) {
        self.final_model.send_replace(Some(model));
    }

    /// Accepts the last training steps of a program that exited successfully in mid-round.
    ///
    /// This returns once the job has its final model. Until then the exit is not reported to the
    /// core, so the worker's files stay in place, and a restarted daemon finds them again.
    pub async fn accept(&self, exiting: Exiting, inbox: &Inbox) {
        let Exiting { work, crc32, metrics } = exiting;
        let last_round = work.as_ref().map(|work| work.round);
        inbox.leave(work);

        let mut models = self.final_model.subscribe();
        let model = models.wait_for(Option::is_some).await.ok().and_then(|model| model.clone());
        let Some(FinalModel { round, weights, is_own_result }) = model else { return };
        if metrics.is_empty() || (is_own_result && last_round == Some(round)) {
            return;
        }
        let checksum = run_blocking(move || WeightsFile::open(&weights)?.checksum()).await;
        let has_saved_weights = matches!(checksum, Ok(Ok(checksum)) if Some(checksum) == crc32);
        if !has_saved_weights {
            inbox.repeat_metrics(&metrics, UNSAVED_SUFFIX);
            self.reporter.warn(format!(
                "{} reported metrics of its own weights and not of the saved model, so they are \
                 repeated as NAME{UNSAVED_SUFFIX}; before evaluating, call finish() on the \
                 Stepper, or leave the loop over rounds() with `break`",
                self.record
            ));
        }
    }
}
