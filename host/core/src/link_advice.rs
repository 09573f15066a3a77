//! Notices when a local-SGD job spends most of its time on the link, and says what would help.

use std::{fmt, time::Duration};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Compression, LocalSgd, Round, format_duration};

/// Less time on the link than this is not worth a change of settings.
const MIN_LINK_TIME: Duration = Duration::from_secs(2);

/// The codecs that may be advised, each with the rounds that its error feedback needs. `bf16` is not
/// among them, since it would save nothing on a 16-bit model.
const ADVISED: [(Compression, u32); 3] =
    [(Compression::Int8, 0), (Compression::Int2, 30), (Compression::Sparse, 60)];

/// Adds up where one attempt's rounds spend their time.
#[derive(Default)]
pub(crate) struct LinkWatcher {
    rounds: u32,
    link_time: Duration,
    training_time: Duration,
    has_seen_a_round: bool,
    has_advised: bool,
}

impl LinkWatcher {
    /// Counts a round, and returns advice the first time that it is due.
    pub fn observe(&mut self, round: &Round, sgd: LocalSgd) -> Option<LinkAdvice> {
        // The first round may carry whole weights, whatever the settings are.
        if !std::mem::replace(&mut self.has_seen_a_round, true) || self.has_advised {
            return None;
        }
        let seconds = round.work.values().map(|work| work.seconds).fold(0.0, f64::max);
        let training_time = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        self.rounds += 1;
        self.link_time = self.link_time.saturating_add(round.link().time);
        self.training_time = self.training_time.saturating_add(training_time);

        let hidden = if sgd.overlap { self.training_time } else { Duration::ZERO };
        let waited = self.link_time.saturating_sub(hidden);
        self.has_advised = waited >= MIN_LINK_TIME && waited > self.training_time;
        self.has_advised.then(|| LinkAdvice {
            link_time: self.link_time / self.rounds,
            training_time: self.training_time / self.rounds,
            compress: sgd.compress,
            overlap: sgd.overlap,
            rounds: sgd.rounds,
        })
    }
}

/// The mean times of a round whose workers mostly wait for the link, and the job's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkAdvice {
    pub link_time: Duration,
    pub training_time: Duration,
    pub compress: Option<Compression>,
    pub overlap: bool,
    pub rounds: u32,
}

impl LinkAdvice {
    fn link_time_with(&self, compress: Compression) -> Duration {
        self.link_time / compress.ratio() * self.compress.map_or(1, Compression::ratio)
    }

    /// Returns the mildest compression with which overlap could hide the link, or else the
    /// strongest that suits the job. Returns `None` if the job has that already.
    fn better_compression(&self) -> Option<Compression> {
        let own_ratio = self.compress.map_or(1, Compression::ratio);
        let suits = |&(it, min_rounds): &(Compression, u32)| {
            it.ratio() > own_ratio && self.rounds >= min_rounds
        };
        let stronger = ADVISED.into_iter().filter(suits).map(|(compress, _)| compress);
        stronger.find_or_last(|&it| self.link_time_with(it) <= self.training_time)
    }
}

impl fmt::Display for LinkAdvice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut remedies = Vec::new();
        let mut link_time = self.link_time;
        if let Some(compress) = self.better_compression() {
            link_time = self.link_time_with(compress);
            let time = format_duration(link_time);
            remedies.push(format!(
                "`--compress {compress}` would cut that to about {time} for f32 weights"
            ));
        }
        if !self.overlap {
            remedies.push("`--overlap` would let the workers train during the transfers".into());
        }
        if link_time > self.training_time {
            remedies
                .push("a larger `--local-steps` or `--round-time` would make them rarer".into());
        }
        write!(
            f,
            "the link takes most of the time: a round trains for {}, and transfers weights for {}. {}",
            format_duration(self.training_time),
            format_duration(self.link_time),
            remedies.join(", and ")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{LinkUse, Timestamp, Work};

    /// Returns the advice that five equal rounds lead to.
    fn advice(link_seconds: u64, training_seconds: f64, sgd: LocalSgd) -> Vec<String> {
        let link = LinkUse { time: Duration::from_secs(link_seconds), ..LinkUse::default() };
        let work = [(0, Work { seconds: training_seconds, link, ..Work::default() })].into();
        let round = Round { number: 1, started: Timestamp(0), ended: Timestamp(0), work };
        let mut watcher = LinkWatcher::default();
        (0..5).filter_map(|_| watcher.observe(&round, sgd)).map(|it| it.to_string()).collect()
    }

    #[test]
    fn the_mildest_compression_that_is_enough_is_advised_once() {
        for (link_seconds, expected) in [(15, "int8"), (40, "int8"), (41, "int2"), (900, "sparse")]
        {
            let [advice] =
                &advice(link_seconds, 10.0, LocalSgd { rounds: 60, ..LocalSgd::default() })[..]
            else {
                panic!()
            };
            assert!(advice.contains(&format!("`--compress {expected}`")), "{advice}");
            assert!(advice.contains("--overlap"), "{advice}");
            assert_eq!(advice.contains("--local-steps"), link_seconds == 900, "{advice}");
        }
    }

    #[test]
    fn settings_that_the_job_has_are_not_advised() {
        let compress = Some(Compression::Sparse);
        let sgd = LocalSgd { compress, overlap: true, ..LocalSgd::default() };
        let [advice] = &advice(30, 10.0, sgd)[..] else { panic!() };
        assert!(advice.contains("--local-steps"), "{advice}");
        assert!(!advice.contains("--compress") && !advice.contains("--overlap"), "{advice}");
    }

    #[test]
    fn a_short_job_is_not_advised_a_codec_that_needs_many_rounds() {
        let [advice] = &advice(900, 10.0, LocalSgd { rounds: 29, ..LocalSgd::default() })[..]
        else {
            panic!()
        };
        assert!(advice.contains("--compress int8"), "{advice}");
    }

    #[test]
    fn a_job_that_mostly_trains_gets_no_advice() {
        assert!(advice(9, 10.0, LocalSgd::default()).is_empty());
        assert!(advice(19, 10.0, LocalSgd { overlap: true, ..LocalSgd::default() }).is_empty());
    }
}
