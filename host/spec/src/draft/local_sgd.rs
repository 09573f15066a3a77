//! Checks a job's local-SGD keys against each other, and builds its settings from them.

use std::{num::NonZero, time::Duration};

use schedhost_core::{Compression, LocalSgd, OuterStep};

use super::error::KeyProblem;
use crate::config::{
    Job,
    values::{Compress, Outer},
};

const SCRIPT_ROUNDS: u32 = 10;
const LOCAL_STEPS: u64 = 100;
/// These defaults for the outer step are DiLoCo's.
const NESTEROV: OuterStep = OuterStep { rate: 0.7, momentum: 0.9 };

/// Returns the job's local-SGD settings, or `None` if it has no rounds.
pub fn settings(job: &Job, nodes: u32) -> Result<Option<LocalSgd>, KeyProblem> {
    let is_nesterov = job.outer == Some(Outer::Nesterov);
    let rounds = job.rounds.map(NonZero::get).or(job.script.is_some().then_some(SCRIPT_ROUNDS));
    let overlap = job.overlap == Some(true);
    let compress = job.compress.and_then(|compress| match compress {
        Compress::None => None,
        Compress::Bf16 => Some(Compression::Bf16),
        Compress::Int8 => Some(Compression::Int8),
        Compress::Int2 => Some(Compression::Int2),
        Compress::Sparse => Some(Compression::Sparse),
    });
    let dependents = [
        ("local_steps", job.local_steps.is_some(), "`rounds`", rounds.is_some()),
        ("round_time", job.round_time.is_some(), "`rounds`", rounds.is_some()),
        ("min_nodes", job.min_nodes.is_some(), "`rounds`", rounds.is_some()),
        ("quorum", job.quorum.is_some(), "`rounds`", rounds.is_some()),
        ("outer", job.outer.is_some(), "`rounds`", rounds.is_some()),
        ("compress", compress.is_some(), "`rounds`", rounds.is_some()),
        ("save_frozen", job.save_frozen.is_some(), "`rounds`", rounds.is_some()),
        ("overlap", overlap, "`rounds`", rounds.is_some()),
        ("round_grace", job.round_grace.is_some(), "`quorum`", job.quorum.is_some()),
        ("outer_lr", job.outer_lr.is_some(), "outer = \"nesterov\"", is_nesterov),
        ("outer_momentum", job.outer_momentum.is_some(), "outer = \"nesterov\"", is_nesterov),
    ];
    let unmet = dependents.into_iter().find(|&(_, is_given, _, is_met)| is_given && !is_met);
    if let Some((key, _, other, _)) = unmet {
        return Err(KeyProblem::new(
            key,
            format!("`{key}` has no effect without {other}; give that too"),
        ));
    }
    let outer = OuterStep {
        rate: job.outer_lr.map_or(NESTEROV.rate, |rate| rate.0),
        momentum: job.outer_momentum.map_or(NESTEROV.momentum, |momentum| momentum.0),
    };
    let round_time = job.round_time.map(|period| period.0);
    let too_many =
        |count: Option<NonZero<u16>>| count.is_some_and(|count| u32::from(count.get()) > nodes);
    let mistakes = [
        ("quorum", too_many(job.quorum), "at most `nodes`"),
        ("min_nodes", too_many(job.min_nodes), "at most `nodes`"),
        ("round_time", round_time == Some(Duration::ZERO), "above zero"),
        ("outer_lr", outer.rate == 0.0, "above zero"),
        ("outer_momentum", outer.momentum >= 1.0, "below 1"),
    ];
    if let Some((key, _, bound)) = mistakes.into_iter().find(|(_, is_wrong, _)| *is_wrong) {
        return Err(KeyProblem::new(key, format!("`{key}` must be {bound}")));
    }
    Ok(rounds.map(|rounds| LocalSgd {
        rounds,
        local_steps: (job.local_steps.map(NonZero::get))
            .or(round_time.is_none().then_some(LOCAL_STEPS)),
        round_time,
        quorum: job.quorum.map(|count| count.get().into()),
        round_grace: job.round_grace.map(|period| period.0),
        outer: is_nesterov.then_some(outer),
        save_frozen: job.save_frozen,
        compress,
        overlap,
    }))
}
