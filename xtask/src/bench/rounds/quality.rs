//! Measures what the codecs and the outer step do to the held-out loss of real training.

use anyhow::{Context, Result};
use schedhost_test_support::{relay::Relay, sshd::Sshd};

use super::sgd_job::{Location, Metrics, SgdJob, servers};
use crate::{
    bench::{
        harness::Harness,
        row::{Figure, Row, Target},
    },
    test,
};

const WORKERS: usize = 4;
const ROUNDS: u64 = 64;
const TARGET_LOSS: f64 = 2.4;
const SEEDS: [u32; 3] = [0, 1, 2];
/// Each model's name and files. The first file is the script.
const GPT: (&str, &[&str]) = ("a GPT", &["examples/gpt/train.py"]);
const FASHION: (&str, &[&str]) =
    ("Fashion-MNIST", &["tests/bench/fashion.py", "examples/mnist/jobs/mnist.py"]);

#[derive(clap::Parser)]
pub struct OuterOptions {
    /// The outer steps to compare with the plain mean, each as RATE/MOMENTUM
    #[arg(long, value_delimiter = ',', default_value = "0.7/0.9,1/0.5")]
    steps: Vec<String>,
    #[arg(long, default_value_t = ROUNDS)]
    rounds: u64,
    #[arg(long, default_value_t = 15)]
    local_steps: u64,
    #[arg(long, default_value_t = SEEDS.len())]
    seeds: usize,
}

/// A training job whose workers are each behind an SSH server and a relay that counts the bytes.
struct Training {
    sgd_job: SgdJob,
    script: String,
    relays: Vec<Relay>,
    _servers: Vec<Sshd>,
}

impl Training {
    fn new(harness: &mut Harness, files: &[&str], workers: usize) -> Result<Self> {
        let servers = servers(workers);
        let relays = Vec::from_iter(servers.iter().map(|server| Relay::to(server.port())));
        let locations =
            servers.iter().zip(&relays).map(|(it, relay)| Location::Remote(it, relay.port()));
        let torch = test::torch(true)?.context("PyTorch is missing")?;
        let script = files[0].rsplit('/').next().unwrap_or_default().to_owned();
        let keys = format!(
            "command = 'exec python {script} --seed $SEED --target $TARGET'\nrounds = {ROUNDS}\nlocal_steps = 15\n\
             env = {{ MNIST_DIR = {:?}, OMP_NUM_THREADS = '1', SEED = '0', TARGET = '0' }}",
            test::FASHION_MNIST
        );
        let sgd_job =
            SgdJob::new(&harness.binary()?, &Vec::from_iter(locations), &torch, files, &keys)?;
        Ok(Self { sgd_job, script, relays, _servers: servers })
    }

    /// Returns the job's metrics, and all the bytes that crossed the link in either direction.
    fn run(&self, flags: &str) -> Result<(Metrics, u64)> {
        let total = || self.relays.iter().map(|it| it.bytes_up() + it.bytes_down()).sum::<u64>();
        let before = total();
        let metrics = self.sgd_job.run(flags)?;
        Ok((metrics, total() - before))
    }

    /// Returns the mean held-out loss over the seeds, and the mean bytes of a job.
    fn mean_over(&self, seeds: &[u32], flags: &str) -> Result<(f64, u64)> {
        let mut losses = Vec::new();
        let mut all_bytes = 0;
        for seed in seeds {
            let (metrics, bytes) = self.run(&format!("{flags} --env SEED={seed}"))?;
            losses.push(metrics.get("held_out_loss")?);
            all_bytes += bytes;
        }
        let mean = losses.iter().sum::<f64>() / seeds.len() as f64;
        eprintln!("{} {flags}: held-out losses {losses:.4?}, mean {mean:.4}", self.script);
        Ok((mean, all_bytes / seeds.len() as u64))
    }
}

/// Compares the bytes and the loss of `int2` and `sparse` with those of the plain mean.
pub fn codecs(harness: &mut Harness) -> Result<()> {
    for (name, files) in [GPT, FASHION] {
        let training = Training::new(harness, files, WORKERS)?;
        // A machine's first job also uploads schedhost's own files, so that job is not measured.
        training.run("--rounds 1")?;
        let measure = |compress: &str| {
            let flags = format!("--compress {compress}");
            let (loss, job_bytes) = training.mean_over(&SEEDS, &flags)?;
            let (_, short_bytes) = training.run(&format!("{flags} --rounds 1"))?;
            eprintln!("{name} {flags}: {job_bytes} bytes in the whole job");
            anyhow::Ok((loss, Figure::Bytes((job_bytes - short_bytes) / (ROUNDS - 1))))
        };
        let (plain_loss, plain_bytes) = measure("none")?;
        for (compress, least_ratio, most_loss) in [("int2", 15.0, 1.01), ("sparse", 50.0, 1.03)] {
            let (loss, bytes) = measure(compress)?;
            let work = format!("Bytes in a round of {name}, {compress}");
            let whole = ("whole weights", plain_bytes);
            harness.record(Row::new(work, bytes, whole, Target::TimesLess(least_ratio)));
            let work = format!("Held-out loss of {name}, {compress}");
            let plain = ("the plain mean", Figure::Of(plain_loss, "nats"));
            harness.record(Row::new(
                work,
                Figure::Of(loss, "nats"),
                plain,
                Target::AtMost(most_loss),
            ));
        }
    }
    Ok(())
}

/// Prints the held-out loss with the plain mean, and with each outer step.
pub fn outer_step(harness: &mut Harness, options: &OuterOptions) -> Result<()> {
    let OuterOptions { steps, rounds, local_steps, seeds } = options;
    let seeds = Vec::from_iter(0..*seeds as u32);
    let length = format!("--rounds {rounds} --local-steps {local_steps}");
    for (_, files) in [GPT, FASHION] {
        let training = Training::new(harness, files, WORKERS)?;
        training.mean_over(&seeds, &length)?;
        for step in steps {
            let (rate, momentum) = step.split_once('/').context("give RATE/MOMENTUM")?;
            let outer = format!("--outer nesterov --outer-lr {rate} --outer-momentum {momentum}");
            training.mean_over(&seeds, &format!("{length} {outer}"))?;
        }
    }
    Ok(())
}

/// Compares the steps that each of four workers needs to reach a loss with those of a single one.
pub fn scaling(harness: &mut Harness) -> Result<()> {
    let mut steps = |workers| {
        let training = Training::new(harness, GPT.1, workers)?;
        let mut sum = 0.0;
        for seed in SEEDS {
            let (metrics, _) =
                training.run(&format!("--env SEED={seed} --env TARGET={TARGET_LOSS}"))?;
            let loss = metrics.get("held_out_loss")?;
            let steps = metrics.get("steps_to_target")?;
            eprintln!(
                "{workers} workers, seed {seed}: {steps} steps, and a final loss of {loss:.4}"
            );
            sum += steps;
        }
        anyhow::Ok(Figure::Of(sum / SEEDS.len() as f64, "steps"))
    };
    let alone = ("one worker", steps(1)?);
    let together = steps(WORKERS)?;
    let work = "Steps of each of four workers to the GPT example's target";
    harness.record(Row::new(work, together, alone, Target::TimesLess(1.0)));
    Ok(())
}
