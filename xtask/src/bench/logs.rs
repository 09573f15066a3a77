//! Measures how long a line takes from a job's write to the stdout of `logs -f`.
//!
//! The job is `cat` of a FIFO, into which the benchmark writes. So one clock times both ends.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use schedhost_test_support::{sshd::Sshd, wait};

use super::{
    harness::{self, Harness},
    project::{Background, Project, machine},
    row::{Figure, Row},
};

const LIMIT: Duration = Duration::from_millis(50);

#[derive(clap::Parser)]
pub struct Options {
    /// How many lines to time for each figure
    #[arg(long, default_value_t = 200)]
    lines: usize,
    /// The size of the upload, which is repeated until enough lines are timed
    #[arg(long, default_value_t = 1000)]
    megabytes: u64,
}

/// A job that prints what it is given, and a `logs -f` of it. The job ends when this is dropped.
struct FollowedJob {
    input: File,
    /// Each line that `logs -f` prints, and the time at which it was read.
    printed: mpsc::Receiver<(String, Instant)>,
    lines_sent: u64,
    _follower: Background,
}

pub fn run(harness: &mut Harness, options: &Options) -> Result<()> {
    ensure!(options.lines > 0, "it takes at least one line");
    let binary = harness.binary()?;
    let server = Sshd::start();
    for (place, server) in [("on this machine", None), ("over SSH", Some(&server))] {
        let config = machine("lab", server, 2);
        let project = Project::new(&binary, &config)?;
        let _scheduler = project.serve()?;
        let mut job = FollowedJob::start(&project)?;
        let delays = (0..options.lines).map(|_| job.time_line()).collect::<Result<_>>()?;
        record(harness, place, delays);
        // A local machine uses a large data set in place, so it has no upload.
        if server.is_some() {
            let delays = time_during_uploads(&project, &config, &mut job, options)?;
            record(harness, &format!("{place} during a {} MB upload", options.megabytes), delays);
        }
        drop(job);
        harness::output(&mut project.command("wait 1")?)?;
    }
    Ok(())
}

/// Times lines from the submission of a job with a new data set until that job starts.
fn time_during_uploads(
    project: &Project,
    config: &str,
    job: &mut FollowedJob,
    &Options { lines, megabytes }: &Options,
) -> Result<Vec<Duration>> {
    let data = project.home().join("data");
    let begun = project.home().join("begun");
    fs::create_dir(&data)?;
    let upload = format!(
        "[jobs.upload]\ncommand = [\"touch\", {begun:?}]\ndata = {{ data = {{ path = {data:?} }} }}\n"
    );
    fs::write(project.folder().join("schedhost.toml"), format!("{config}{upload}"))?;

    let mut delays = Vec::new();
    while delays.len() < lines {
        harness::write_random_file(&data.join("large.bin"), megabytes * 1_000_000)?;
        rustix::fs::sync();
        let id: u64 = harness::json(&mut project.command("run --detach")?)?;
        let deadline = Instant::now() + wait::TIMEOUT;
        let timed_before = delays.len();
        while !begun.exists() && Instant::now() < deadline {
            delays.push(job.time_line()?);
        }
        harness::output(&mut project.command(&format!("wait {id}"))?)?;
        ensure!(delays.len() > timed_before, "the upload ended at once; raise --megabytes");
        fs::remove_file(&begun)?;
    }
    Ok(delays)
}

fn record(harness: &mut Harness, place: &str, mut delays: Vec<Duration>) {
    delays.sort();
    for (name, percent) in [("median", 50), ("95th percentile", 95)] {
        let delay = delays[(delays.len() * percent).div_ceil(100) - 1];
        let work = format!("A log line {place}: {name}");
        harness.record(Row::within(work, Figure::Time(delay), Figure::Time(LIMIT)));
    }
}

impl FollowedJob {
    fn start(project: &Project) -> Result<Self> {
        let fifo = project.home().join("lines");
        let input = create_fifo(&fifo)?;
        harness::output(project.command("run --detach -- cat")?.arg(&fifo))?;
        let mut logs = project.command("logs -f 1")?;
        let mut follower = Background(logs.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?);
        let stdout = follower.0.stdout.take().context("`logs -f` has no stdout")?;
        let (sender, printed) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(stdout).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send((line, Instant::now()))).ok();
        });
        let mut job = Self { input, printed, lines_sent: 0, _follower: follower };
        // The first line also waits for the job and the follower to start.
        job.time_line()?;
        Ok(job)
    }

    fn time_line(&mut self) -> Result<Duration> {
        self.lines_sent += 1;
        let line = format!("line {}", self.lines_sent);
        let written = Instant::now();
        self.input.write_all(format!("{line}\n").as_bytes())?;
        let (printed, read) =
            self.printed.recv_timeout(wait::TIMEOUT).context("`logs -f` printed no line")?;
        ensure!(printed == line, "`logs -f` printed {printed:?} in place of {line:?}");
        // The pauses vary, so that the lines do not fall in step with any timer on their way.
        thread::sleep(Duration::from_millis(5 + self.lines_sent * 17 % 40));
        Ok(read - written)
    }
}

/// Creates a FIFO and opens it for writing. It is opened for reading too, so that this does not
/// wait for the job.
fn create_fifo(path: &Path) -> Result<File> {
    harness::output(Command::new("mkfifo").arg(path))?;
    Ok(File::options().read(true).write(true).open(path)?)
}
