//! Measures what `compress` and `overlap` gain on a slow link, and what they cost in accuracy.

use anyhow::{Context, Result};
use schedhost_test_support::{relay::Relay, sshd::Sshd};

use super::{
    sgd_job::{Location, SgdJob, servers},
    shaper::Shaper,
};
use crate::{
    bench::{
        harness::Harness,
        row::{Figure, Row, Target},
    },
    test,
};

const WORKERS: usize = 4;
const MEGABYTES: u64 = 25;
const COMPRESS_AND_OVERLAP: &str = "--compress int8 --overlap";

/// Measures a round's bytes in both directions, as a relay counts them over rounds two and three.
pub fn bytes(harness: &mut Harness) -> Result<()> {
    let servers = servers(WORKERS);
    let relays = Vec::from_iter(servers.iter().map(|server| Relay::to(server.port())));
    let locations =
        servers.iter().zip(&relays).map(|(server, relay)| Location::Remote(server, relay.port()));
    let sgd_job =
        SgdJob::with_idle_workers(&harness.binary()?, &Vec::from_iter(locations), MEGABYTES, 0.0)?;
    let total = || relays.iter().map(|relay| relay.bytes_up() + relay.bytes_down()).sum::<u64>();
    let job_bytes = |rounds: u32, compress: &str| {
        let before = total();
        sgd_job.run(&format!("--rounds {rounds} --compress {compress}")).map(|_| total() - before)
    };
    let round_bytes = |compress| {
        anyhow::Ok(Figure::Bytes((job_bytes(3, compress)? - job_bytes(1, compress)?) / 2))
    };
    // A machine's first job also uploads schedhost's own files, so that job is not measured.
    job_bytes(1, "int8")?;
    let whole = ("whole weights", round_bytes("none")?);
    for (compress, least) in [("bf16", 1.9), ("int8", 3.8)] {
        let work = format!("Bytes in a round of {WORKERS} x {MEGABYTES} MB, {compress}");
        harness.record(Row::new(work, round_bytes(compress)?, whole, Target::TimesLess(least)));
    }
    Ok(())
}

/// Measures the share of its time that the least busy worker spends in steps, from its first step
/// until it holds the final model.
pub fn training_share(harness: &mut Harness) -> Result<()> {
    let servers = servers(WORKERS);
    let sgd_job =
        SgdJob::with_idle_workers(&harness.binary()?, &shaped(&servers)?, MEGABYTES, 0.1)?;
    let share = |flags: &str| {
        let metrics = sgd_job.run(&format!("--local-steps 100 {flags}"))?;
        let mut shares = (0..WORKERS).map(|rank| metrics.get(&format!("share_{rank}")));
        shares.try_fold(100.0, |least: f64, share| share.map(|share| least.min(share * 100.0)))
    };
    // Without overlap every round is like every other, so two tell as much as ten.
    for flags in ["--compress none", "--compress int8"] {
        eprintln!("Time in training with {flags}: {:.1} %", share(&format!("--rounds 2 {flags}"))?);
    }
    let ours = Figure::Of(share(&format!("--rounds 10 {COMPRESS_AND_OVERLAP}"))?, "%");
    let work = "Time in training on a slow link";
    let least = ("least", Figure::Of(95.0, "%"));
    harness.record(Row::new(work, ours, least, Target::AtLeast(1.0)));
    Ok(())
}

/// Measures accuracy over the slow link, where an average takes much of a round to come back.
pub fn accuracy(harness: &mut Harness) -> Result<()> {
    let servers = servers(WORKERS);
    let torch = test::torch(true)?.context("PyTorch is missing")?;
    let job = format!(
        "script = 'mnist.py'\ngpus = 0\nrounds = 15\n\
         env = {{ MNIST_DIR = {:?}, OMP_NUM_THREADS = '1' }}",
        test::FASHION_MNIST
    );
    let script = "examples/mnist/jobs/mnist.py";
    let sgd_job = SgdJob::new(&harness.binary()?, &shaped(&servers)?, &torch, script, &job)?;
    let error =
        |flags| sgd_job.run(flags)?.get("accuracy").map(|accuracy| 100.0 * (1.0 - accuracy));
    let plain = error("")?;
    eprintln!("Fashion-MNIST error with neither: {plain:.2} %");
    for flags in ["--compress bf16", "--compress int8", "--overlap", COMPRESS_AND_OVERLAP] {
        let work = format!("Fashion-MNIST error with {flags}");
        let error = error(flags)?;
        eprintln!("{work}: {error:.2} %");
        harness.record(Row::within(work, Figure::Of(error, "%"), Figure::Of(plain + 0.5, "%")));
    }
    Ok(())
}

fn shaped(servers: &[Sshd]) -> Result<Vec<Location<'_>>> {
    let shaper = Shaper::default();
    servers.iter().map(|server| Ok(Location::Remote(server, shaper.to(server.port())?))).collect()
}
