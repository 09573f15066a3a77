//! Builds a job's records by hand. Times are in milliseconds.

use std::sync::Arc;

use schedhost_core::*;
use schedhost_report::History;

pub struct Run {
    pub job: Job,
    pub events: Vec<Event>,
    pub rounds: Vec<Round>,
    pub error_output: Option<String>,
}

impl Run {
    /// Creates a queued job, which uses local SGD if it has `rounds`.
    pub fn new(id: u64, name: &str, rounds: Option<u32>) -> Self {
        let command = vec!["python".into(), "train.py".into()];
        let spec = JobSpec {
            name: name.into(),
            roles: vec![Role { command, slots: 1, ..Role::default() }],
            local_sgd: rounds.map(|rounds| LocalSgd { rounds, ..LocalSgd::default() }),
            ..JobSpec::default()
        };
        let job = Job {
            batch: JobId(1),
            id: JobId(id),
            spec: Arc::new(spec),
            after: Vec::new(),
            sweep: None,
            submitted: Timestamp(0),
            queued: Timestamp(0),
            is_admitted: true,
            retries_used: 0,
            attempts: Vec::new(),
            members: Vec::new(),
            rentals: Vec::new(),
            training: Training::default(),
            metrics: Metrics::new(),
            reporters: Default::default(),
            ending: None,
        };
        Self { job, events: Vec::new(), rounds: Vec::new(), error_output: None }
    }

    pub fn spec(&mut self) -> &mut JobSpec {
        Arc::make_mut(&mut self.job.spec)
    }

    pub fn attempt(&mut self, at: u64) {
        self.job.attempts.push(Attempt { placed: Timestamp(at), ..Attempt::default() });
    }

    pub fn member(&mut self, slot: u32, machine: &str) -> MemberId {
        let id = MemberId { job: self.job.id, index: self.job.members.len() };
        self.job.members.push(Member {
            launched: None,
            id,
            attempt: self.job.attempts.len(),
            placement: Placement { slot, machine: machine.into(), devices: Vec::new() },
            stage: Stage::Released,
            workspace_info: None,
            processes: Vec::new(),
            joined: false,
            lost: false,
            usage: None,
        });
        id
    }

    pub fn span(&mut self, member: MemberId, phase: Phase, start: u64, end: u64) {
        let round = (phase != Phase::Setup).then_some(self.job.training.committed + 1);
        let span = Span { member, phase, round, start: Timestamp(start), end: Timestamp(end) };
        self.events.push(Event { at: span.end, what: EventKind::Span(span) });
    }

    pub fn note(&mut self, at: u64, level: Level, text: &str) {
        self.events.push(Event { at: Timestamp(at), what: EventKind::Note(level, text.into()) });
    }

    /// Commits a round with these workers' metrics.
    pub fn round(
        &mut self,
        start: u64,
        end: u64,
        workers: impl IntoIterator<Item = (u32, Metrics)>,
    ) {
        self.job.training.committed += 1;
        let work =
            |metrics| Work { samples: 320, steps: 10, seconds: 1.0, metrics, ..Work::default() };
        self.rounds.push(Round {
            number: self.job.training.committed,
            started: Timestamp(start),
            ended: Timestamp(end),
            work: workers.into_iter().map(|(slot, metrics)| (slot, work(metrics))).collect(),
        });
    }

    pub fn end(&mut self, at: u64, failure: Option<&str>) {
        let ending = Ending {
            outcome: if failure.is_some() { Outcome::Failed } else { Outcome::Succeeded },
            exit_code: None,
            reason: failure.map(|text| Reason::Text(text.into())),
            at: Timestamp(at),
        };
        for attempt in &mut self.job.attempts {
            attempt.state = AttemptState::Closed { ending: ending.clone(), at: ending.at };
        }
        self.job.ending = Some(ending);
    }

    pub fn history(&self) -> History<'_> {
        let error_output = self.error_output.as_deref();
        History {
            job: &self.job,
            events: &self.events,
            rounds: &self.rounds,
            rentals: &[],
            error_output,
            logged: None,
        }
    }
}

pub fn metric(name: &str, value: f64) -> Metrics {
    Metrics::from([(name.into(), value)])
}
