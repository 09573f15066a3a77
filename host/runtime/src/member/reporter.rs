//! Tells the engine what happens to one member. Notes and errors are masked on their way.

use schedhost_core::{EventKind, Input, Level, MemberId, Phase, Span, Timestamp};
use schedhost_fleet::{Error, ErrorKind};

use super::secrets::JobSecrets;
use crate::reports::ReportSender;

#[derive(Clone)]
pub(super) struct Reporter {
    member: MemberId,
    secrets: JobSecrets,
    reports: ReportSender,
}

impl Reporter {
    pub fn new(member: MemberId, secrets: JobSecrets, reports: ReportSender) -> Self {
        Self { member, secrets, reports }
    }

    pub fn input(&self, input: Input) {
        self.reports.input(input);
    }

    /// Returns `text` as one line without the job's secrets, for use in an input.
    pub fn masked(&self, text: &str) -> String {
        self.secrets.masked_line(text)
    }

    pub fn note(&self, level: Level, text: String) {
        self.reports.event(self.member.job, EventKind::Note(level, self.masked(&text)));
    }

    pub fn info(&self, text: String) {
        self.note(Level::Info, text);
    }

    pub fn warn(&self, text: String) {
        self.note(Level::Warning, text);
    }

    /// Records a stretch of the member's time for the job's timeline.
    pub fn span(&self, phase: Phase, round: Option<u32>, start: Timestamp, end: Timestamp) {
        let span = Span { member: self.member, phase, round, start, end: end.max(start) };
        self.reports.event(self.member.job, EventKind::Span(span));
    }

    /// Reports that the member could not be prepared or run.
    pub fn fault(&self, error: &anyhow::Error) {
        let exit_code = match error.downcast_ref().map(Error::kind) {
            Some(ErrorKind::CommandFailed { code, .. }) => Some(*code),
            Some(ErrorKind::GpuTaken { index, owner }) => {
                let owner = owner.clone();
                return self.input(Input::GpuTaken { member: self.member, index: *index, owner });
            }
            _ => None,
        };
        let reason = self.masked(&format!("{error:#}"));
        self.input(Input::Faulted { member: self.member, reason, exit_code });
    }

    /// Reports that the member has been stopped, with an error if its results were not downloaded.
    pub fn released(&self, outcome: anyhow::Result<()>) {
        let outcome = outcome.map_err(|error| self.masked(&format!("{error:#}")));
        self.input(Input::Released(self.member, outcome));
    }
}
