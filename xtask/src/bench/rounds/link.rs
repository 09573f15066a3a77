//! What `compress` and `overlap` gain on a slow link, and what they cost in accuracy.

use anyhow::{Context, Result};
use schedhost_test_support::{relay::Relay, sshd::Sshd};

use super::{
    crew::{Crew, Seat, servers},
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
const BOTH: &str = "--compress int8 --overlap";

/// Those of the second and third rounds, both ways, as a relay counts them.
pub fn bytes(harness: &mut Harness) -> Result<()> {
    let servers = servers(WORKERS);
    let relays = Vec::from_iter(servers.iter().map(|server| Relay::to(server.port())));
    let seats = servers.iter().zip(&relays).map(|(server, relay)| Seat::Far(server, relay.port()));
    let crew = Crew::idlers(&harness.binary()?, &Vec::from_iter(seats), MEGABYTES, 0.0)?;
    let total = || relays.iter().map(|relay| relay.bytes_up() + relay.bytes_down()).sum::<u64>();
    let of_job = |rounds: u32, compress: &str| {
        let before = total();
        crew.run(&format!("--rounds {rounds} --compress {compress}")).map(|_| total() - before)
    };
    let of_round =
        |compress| anyhow::Ok(Figure::Bytes((of_job(3, compress)? - of_job(1, compress)?) / 2));
    // A machine's first job also brings it our own files.
    of_job(1, "int8")?;
    let whole = ("whole weights", of_round("none")?);
    for (compress, least) in [("bf16", 1.9), ("int8", 3.8)] {
        let work = format!("Bytes in a round of {WORKERS} x {MEGABYTES} MB, {compress}");
        harness.record(Row::new(work, of_round(compress)?, whole, Target::TimesLess(least)));
    }
    Ok(())
}

/// The share of its time that the worst-off worker spends in steps, from its first step until it
/// holds the final model.
pub fn busy(harness: &mut Harness) -> Result<()> {
    let servers = servers(WORKERS);
    let crew = Crew::idlers(&harness.binary()?, &shaped(&servers)?, MEGABYTES, 0.1)?;
    let share = |flags: &str| {
        let metrics = crew.run(&format!("--local-steps 100 {flags}"))?;
        let mut shares = (0..WORKERS).map(|rank| metrics.get(&format!("share_{rank}")));
        shares.try_fold(100.0, |least: f64, share| share.map(|share| least.min(share * 100.0)))
    };
    // Without overlap every round is like every other, so two tell as much as ten.
    for flags in ["--compress none", "--compress int8"] {
        eprintln!("Time in training with {flags}: {:.1} %", share(&format!("--rounds 2 {flags}"))?);
    }
    let ours = Figure::Of(share(&format!("--rounds 10 {BOTH}"))?, "%");
    let (work, least) = ("Time in training on a slow link", ("least", Figure::Of(95.0, "%")));
    harness.record(Row::new(work, ours, least, Target::AtLeast(1.0)));
    Ok(())
}

/// Over the slow link, where an average takes a good part of a round to come back.
pub fn accuracy(harness: &mut Harness) -> Result<()> {
    let (servers, torch) = (servers(WORKERS), test::torch(true)?.context("PyTorch is missing")?);
    let job = format!(
        "script = 'mnist.py'\ngpus = 0\nrounds = 15\n\
         env = {{ MNIST_DIR = {:?}, OMP_NUM_THREADS = '1' }}",
        test::FASHION_MNIST
    );
    let script = "examples/mnist/jobs/mnist.py";
    let crew = Crew::new(&harness.binary()?, &shaped(&servers)?, &torch, script, &job)?;
    let error = |flags| crew.run(flags)?.get("accuracy").map(|accuracy| 100.0 * (1.0 - accuracy));
    let plain = error("")?;
    eprintln!("Fashion-MNIST error with neither: {plain:.2} %");
    for flags in ["--compress bf16", "--compress int8", "--overlap", BOTH] {
        let (work, error) = (format!("Fashion-MNIST error with {flags}"), error(flags)?);
        eprintln!("{work}: {error:.2} %");
        harness.record(Row::within(work, Figure::Of(error, "%"), Figure::Of(plain + 0.5, "%")));
    }
    Ok(())
}

fn shaped(servers: &[Sshd]) -> Result<Vec<Seat<'_>>> {
    let shaper = Shaper::default();
    servers.iter().map(|server| Ok(Seat::Far(server, shaper.to(server.port())?))).collect()
}
