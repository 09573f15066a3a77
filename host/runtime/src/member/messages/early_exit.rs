//! Handles workers that stop training before the job's last round.

use schedhost_core::{Input, Level};
use schedhost_rounds::WeightsFile;
use tokio::task::spawn_blocking;

use super::{
    Inbox, MemberRunner,
    reader::{Exiting, Summary},
};

/// A metric that does not describe the saved model is repeated with this suffix on its name.
const UNSAVED_SUFFIX: &str = "_unsaved_weights";

/// The job's final model, as it is announced to one worker.
#[derive(Clone)]
pub(in crate::member) struct FinalModel {
    pub round: u32,
    pub weights: std::path::PathBuf,
    /// Whether the model is the plain mean of this worker's result alone.
    pub is_own_result: bool,
}

impl MemberRunner {
    /// Tells the core that the worker sends no result after `work`, or after its latest result if
    /// `work` is `None`.
    pub(super) fn leave(&self, work: Option<Summary>, inbox: &Inbox) {
        let answered = inbox.trained.borrow().as_ref().map_or(0, |trained| trained.round);
        // The core must know that the worker lacks samples before it receives the result.
        self.services.input(Input::WorkerLeft {
            member: self.member.id,
            last_round: work.as_ref().map_or(answered, |work| work.round),
            lacks_samples: work.as_ref().is_some_and(|work| work.lacks_samples),
        });
        if let Some(work) = work {
            inbox.take_result(work);
        }
    }

    /// Accepts the last training steps of a program that exited successfully in mid-round.
    ///
    /// This returns once the job has its final model. Until then the exit is not reported to the
    /// core, so the worker's files stay in place, and a restarted daemon finds them again.
    pub(super) async fn leave_after_exit(&self, exiting: Exiting, inbox: &Inbox) {
        let Exiting { work, crc32, metrics } = exiting;
        let last_round = work.as_ref().map(|work| work.round);
        self.leave(work, inbox);

        let mut finals = inbox.final_model.subscribe();
        let model = finals.wait_for(Option::is_some).await.ok().and_then(|model| model.clone());
        let Some(FinalModel { round, weights, is_own_result }) = model else { return };
        if metrics.is_empty() || (is_own_result && last_round == Some(round)) {
            return;
        }
        let checksum = spawn_blocking(move || WeightsFile::open(&weights)?.checksum()).await;
        if !checksum.is_ok_and(|checksum| checksum.is_ok_and(|checksum| Some(checksum) == crc32)) {
            self.mark_as_unsaved(&metrics, inbox);
        }
    }

    fn mark_as_unsaved(&self, names: &[String], inbox: &Inbox) {
        inbox.reported.send_modify(|known| {
            for name in names {
                if let Some(&value) = known.get(name) {
                    known.insert(format!("{name}{UNSAVED_SUFFIX}"), value);
                }
            }
        });
        let note = format!(
            "{} reported metrics of its own weights and not of the saved model, so they are \
             repeated as NAME{UNSAVED_SUFFIX}; before evaluating, call finish() on the Stepper, or leave \
             the loop over rounds() with `break`",
            self.member
        );
        self.note(Level::Warning, note);
    }
}
