//! Measures what `compress` and `overlap` gain on a slow link, and what they cost in accuracy.

use std::time::Duration;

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
/// The rates of a link in Mbit/s, from the host and to it.
const OFFICE_LINK: [f64; 2] = [200.0, 200.0];
const HOME_LINK: [f64; 2] = [20.0, 200.0];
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
        sgd_job
            .run(&format!("--rounds {rounds} --compress {compress} --env LOSSY=1"))
            .map(|_| total() - before)
    };
    let round_bytes = |compress| {
        anyhow::Ok(Figure::Bytes((job_bytes(3, compress)? - job_bytes(1, compress)?) / 2))
    };
    // A machine's first job also uploads schedhost's own files, so that job is not measured.
    job_bytes(1, "int8")?;
    let whole = ("whole weights", round_bytes("none")?);
    for (compress, least) in [("bf16", 1.9), ("int8", 3.8), ("int2", 15.0), ("sparse", 50.0)] {
        let work = format!("Bytes in a round of {WORKERS} x {MEGABYTES} MB, {compress}");
        harness.record(Row::new(work, round_bytes(compress)?, whole, Target::TimesLess(least)));
    }
    Ok(())
}

/// Compares a round on a slow link with the least that it would take without streaming.
pub fn streaming(harness: &mut Harness) -> Result<()> {
    let servers = servers(WORKERS);
    let locations = shaped(&servers, OFFICE_LINK)?;
    let sgd_job = SgdJob::with_idle_workers(&harness.binary()?, &locations, MEGABYTES, 0.0)?;
    let round = Duration::from_secs_f64(sgd_job.run("--rounds 4")?.get("round_seconds")?);
    let one_way = Duration::from_secs_f64((WORKERS as u64 * MEGABYTES * 8) as f64 / OFFICE_LINK[0]);
    let work = format!("A round of {WORKERS} x {MEGABYTES} MB on a slow link");
    let in_turn = ("one direction after the other", Figure::Time(2 * one_way));
    harness.record(Row::new(work, Figure::Time(round), in_turn, Target::TimesLess(1.0)));
    Ok(())
}

/// Measures the share of its time that the least busy worker spends in steps, from its first step
/// until it holds the final model.
pub fn training_share(harness: &mut Harness) -> Result<()> {
    let servers = servers(WORKERS);
    let locations = shaped(&servers, HOME_LINK)?;
    let sgd_job = SgdJob::with_idle_workers(&harness.binary()?, &locations, 100, 0.1)?;
    let metrics =
        sgd_job.run("--rounds 10 --local-steps 100 --compress sparse --overlap --env LOSSY=1")?;
    let mut shares = (0..WORKERS).map(|rank| metrics.get(&format!("share_{rank}")));
    let share = shares.try_fold(1.0, |least: f64, share| share.map(|share| least.min(share)))?;
    let work = format!("Time in training, {WORKERS} x 100 MB through a home link");
    let least = ("least", Figure::Of(95.0, "%"));
    harness.record(Row::new(work, Figure::Of(share * 100.0, "%"), least, Target::AtLeast(1.0)));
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
    let files = ["examples/mnist/jobs/mnist.py"];
    let locations = shaped(&servers, OFFICE_LINK)?;
    let sgd_job = SgdJob::new(&harness.binary()?, &locations, &torch, &files, &job)?;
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

fn shaped(servers: &[Sshd], rates: [f64; 2]) -> Result<Vec<Location<'_>>> {
    let shaper = Shaper::new(rates);
    servers.iter().map(|server| Ok(Location::Remote(server, shaper.to(server.port())?))).collect()
}
