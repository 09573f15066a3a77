//! Averages a round while its results are still arriving, so that the new model can be sent meanwhile.
//!
//! The core decides which results count only once they have arrived. So this is a guess that all of
//! them will, which begins when every worker has announced its result. Nothing is committed here.
//! If the core then asks for the same average, the work is done. Otherwise it is thrown away.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    thread::{self, JoinHandle},
};

use anyhow::Result;
use parking_lot::Mutex;
use schedhost_core::{MemberId, Work};
use schedhost_rounds::{GrowingFile, PendingRound, Progress, ProgressWriter, WeightsFile};
use tokio::sync::SetOnce;

use super::files::{Models, RoundResult};

pub(crate) struct RoundStream {
    round: u32,
    models: Models,
    state: Mutex<State>,
    /// The file that the workers will need, once it has been begun.
    output: Arc<SetOnce<Arc<GrowingFile>>>,
}

#[derive(Default)]
struct State {
    /// The workers that are still training.
    awaited: BTreeSet<MemberId>,
    /// The results that have been announced, by slot.
    announced: BTreeMap<u32, Arrival>,
    guess: Option<Guess>,
    /// Whether a guess has been made, or is too late.
    is_closed: bool,
}

/// A result that is being downloaded.
struct Arrival {
    result: RoundResult,
    progress: Progress,
    max_bytes: u64,
}

struct Guess {
    results: Vec<RoundResult>,
    average: JoinHandle<Result<PendingRound>>,
}

impl RoundStream {
    pub fn new(round: u32, models: Models) -> Arc<Self> {
        Arc::new(Self { round, models, state: Mutex::default(), output: Arc::default() })
    }

    /// Adds a worker to those whose results are awaited.
    pub fn seat(self: &Arc<Self>, member: MemberId, slot: u32) -> Seat {
        self.state.lock().awaited.insert(member);
        Seat { stream: self.clone(), member, slot }
    }

    /// Returns the average of exactly these results, if that is the one that was guessed and it has
    /// succeeded. This blocks until it is complete.
    pub fn take_average(&self, results: &[RoundResult]) -> Option<PendingRound> {
        let guess = {
            let mut state = self.state.lock();
            state.is_closed = true;
            state.guess.take()
        };
        guess.filter(|guess| guess.results == results)?.average.join().ok()?.ok()
    }

    fn stop_awaiting(&self, member: MemberId) {
        let mut state = self.state.lock();
        state.awaited.remove(&member);
        if state.awaited.is_empty() && !state.announced.is_empty() && !state.is_closed {
            state.is_closed = true;
            state.guess = self.start_guess(std::mem::take(&mut state.announced));
        }
    }

    fn start_guess(&self, announced: BTreeMap<u32, Arrival>) -> Option<Guess> {
        let results = Vec::from_iter(announced.values().map(|arrival| arrival.result));
        let arrivals: BTreeMap<_, _> =
            announced.into_values().map(|arrival| (arrival.result.member, arrival)).collect();
        let round = self.round;
        let models = self.models.clone();
        let output = self.output.clone();
        let guessed = results.clone();
        let average = move || {
            let open = |member, path: &_| {
                let Arrival { progress, max_bytes, .. } = &arrivals[&member];
                WeightsFile::open_growing(path, progress.clone(), *max_bytes)
            };
            models.average(round, &guessed, open, |file| _ = output.set(file.into()))
        };
        // The thread ends by itself, because a download that is given up fails its reads.
        let average = thread::Builder::new().name("average".into()).spawn(average).ok()?;
        Some(Guess { results, average })
    }
}

/// One worker's part in a [`RoundStream`]. Dropping it ends the wait for that worker.
pub(crate) struct Seat {
    stream: Arc<RoundStream>,
    member: MemberId,
    slot: u32,
}

impl Seat {
    /// Announces the worker's result. The caller must record the download in the returned writer,
    /// and end it at `max_bytes`.
    pub fn announce(&self, &Work { samples, steps, .. }: &Work, max_bytes: u64) -> ProgressWriter {
        let writer = ProgressWriter::default();
        let result = RoundResult { member: self.member, samples, steps };
        let arrival = Arrival { result, progress: writer.progress(), max_bytes };
        self.stream.state.lock().announced.insert(self.slot, arrival);
        self.stream.stop_awaiting(self.member);
        writer
    }

    /// Waits until the file that the workers will need has been begun, which may never happen.
    pub async fn output(&self) -> Arc<GrowingFile> {
        self.stream.output.wait().await.clone()
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.stream.stop_awaiting(self.member);
    }
}
