//! Times the first transfer of files to an SSH machine, and compares it with `rsync -a`.
//!
//! Our figure is a whole `run` of `true`, with a scheduler that is already serving and connected.
//! So it also includes the job's own copy of the files, and the job. rsync's includes its SSH login.
//! There is no local figure, because a local machine uses a data set over 256 MiB in place.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use schedhost_test_support::sshd::Sshd;
use tempfile::TempDir;

use super::{
    harness::{self, Harness},
    project::{Project, machine},
    row::{Figure, Row, Target},
};

const FILES_PER_FOLDER: usize = 100;
const SMALL_FILE_BYTES: u64 = 4000;

#[derive(clap::Parser)]
pub struct Options {
    /// How many small files to send
    #[arg(long, default_value_t = 50_000)]
    files: usize,
    /// The size of the large file
    #[arg(long, default_value_t = 1000)]
    megabytes: u64,
    #[arg(long, default_value_t = 3)]
    runs: usize,
}

/// A temporary folder of files with random bytes, all of one size.
struct Source {
    root: TempDir,
    total_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum SentAs {
    DataSet,
    Project,
}

pub fn run(harness: &mut Harness, &Options { files, megabytes, runs }: &Options) -> Result<()> {
    let binary = harness.binary()?;
    let server = Sshd::start();
    let cases = [
        (format!("{files} small files"), files, SMALL_FILE_BYTES),
        (format!("one {megabytes} MB file"), 1, megabytes * 1_000_000),
    ];
    for (name, count, bytes) in cases {
        let source = Source::new(count, bytes)?;
        let [rsync, data_set, project] = harness::medians(
            runs,
            [
                &mut || time_rsync(&server, &source),
                &mut || time_run(&binary, &server, &source, SentAs::DataSet),
                &mut || time_run(&binary, &server, &source, SentAs::Project),
            ],
        )?;
        for (sent_as, ours) in [("a data set", data_set), ("the project", project)] {
            let work = format!("First sync of {name} as {sent_as}, and a job");
            let peer = ("rsync -a, and its login", Figure::Time(rsync));
            harness.record(Row::new(work, Figure::Time(ours), peer, Target::AtMost(1.0)));
        }
    }
    Ok(())
}

impl Source {
    fn new(count: usize, bytes: u64) -> Result<Self> {
        let root = TempDir::with_prefix("bench-")?;
        let source = Self { root, total_bytes: count as u64 * bytes };
        for number in 0..count {
            let folder = source.folder().join(format!("part{}", number / FILES_PER_FOLDER));
            fs::create_dir_all(&folder)?;
            harness::write_random_file(&folder.join(format!("sample{number}.bin")), bytes)?;
        }
        Ok(source)
    }

    fn folder(&self) -> PathBuf {
        self.root.path().join("files")
    }
}

fn time_run(binary: &Path, server: &Sshd, source: &Source, sent_as: SentAs) -> Result<Duration> {
    // Each run has a new folder on the machine, so that it finds nothing in the machine's cache.
    let workdir = TempDir::new_in(server.home())?;
    let mut config = machine("lab", Some(server), 2) + &format!("workdir = {:?}\n", workdir.path());
    let data = match sent_as {
        SentAs::DataSet => format!("data = {{ files = {{ path = {:?} }} }}\n", source.folder()),
        SentAs::Project => String::new(),
    };
    config += &format!("[jobs.sync]\ncommand = [\"true\"]\n{data}");
    let count_bytes = "find -L files -type f -exec cat {} + | wc -c";
    config += &format!("[jobs.check]\ncommand = {count_bytes:?}\n{data}");
    let project = Project::new(binary, &config)?;
    let _scheduler = project.serve()?;
    // This job makes the scheduler connect, upload the agent and compile the plugins.
    harness::output(&mut project.command("run -- true")?)?;

    let in_project = project.folder().join("files");
    if sent_as == SentAs::Project {
        fs::rename(source.folder(), &in_project)?;
    }
    let time = time_after_flush(&mut project.command("run --job sync")?)?;
    let arrived: u64 = harness::json(&mut project.command("run --job check")?)?;
    ensure!(arrived == source.total_bytes, "{arrived} of {} bytes arrived", source.total_bytes);
    if sent_as == SentAs::Project {
        fs::rename(&in_project, source.folder())?;
    }
    Ok(time)
}

fn time_rsync(server: &Sshd, source: &Source) -> Result<Duration> {
    let target = TempDir::new_in(server.home())?;
    let ssh = format!(
        "ssh -F none -o BatchMode=yes -o IdentityAgent=none -p {} -i {:?} -o UserKnownHostsFile={:?}",
        server.port(),
        server.key(),
        server.known_hosts(),
    );
    let mut rsync = Command::new("rsync");
    rsync.args(["-a", "-e", &ssh]).arg(source.folder());
    rsync.arg(format!("{}@127.0.0.1:{}", server.user(), target.path().display()));
    time_after_flush(&mut rsync)
}

/// Times a command once the disk is idle, so that it does not pay for what the last one wrote.
fn time_after_flush(command: &mut Command) -> Result<Duration> {
    rustix::fs::sync();
    harness::time(command)
}
