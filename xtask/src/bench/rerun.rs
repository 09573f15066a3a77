//! Measures how soon an unchanged project's job starts over SSH, compared with `rsync` and `ssh`.

use std::{
    fs,
    path::Path,
    process::Command,
    thread,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::Result;
use schedhost_test_support::sshd::Sshd;

use super::{
    harness::{self, Harness},
    project::{Project, machine},
    row::{Figure, Row, Target},
};

const FILES: usize = 5000;
const FILES_PER_FOLDER: usize = 50;
const RUNS: usize = 7;
/// The job, which prints when it started.
const JOB: &str = "date +%s.%N";
/// The pause between runs, as a person would leave. A file younger than this is always read again.
const PAUSE: Duration = Duration::from_secs(3);

pub fn run(harness: &mut Harness) -> Result<()> {
    let server = Sshd::start();
    let project = Project::new(&harness.binary()?, &machine("lab", Some(&server), 2))?;
    fill(&project.folder())?;

    let mut ours = project.command(&format!("run -- {JOB}"))?;
    let mut peer = Command::new("sh");
    let script = r#"ssh="ssh -F none -o BatchMode=yes -o IdentityAgent=none -p $1 -i $2 -o UserKnownHostsFile=$3"
        rsync -a --delete --exclude /.schedhost -e "$ssh" ./ "$4:$5" && $ssh "$4" "cd $5 && $6""#;
    peer.args(["-c", script, "peer", &server.port().to_string()]).current_dir(project.folder());
    peer.args([server.key(), server.known_hosts()]).arg(format!("{}@127.0.0.1", server.user()));
    peer.arg(server.home().join("copy")).arg(JOB);

    delay(&mut ours)?;
    delay(&mut peer)?;
    let [ours, peer] =
        harness::medians(RUNS, [&mut || delay(&mut ours), &mut || delay(&mut peer)])?;
    let work = format!("Starting an unchanged project of {FILES} files");
    let peer = ("rsync + ssh", Figure::Time(peer));
    harness.record(Row::new(work, Figure::Time(ours), peer, Target::AtMost(1.0)));
    Ok(())
}

/// Fills the project with distinct files of about 4 kB.
fn fill(project: &Path) -> Result<()> {
    for number in 0..FILES {
        let folder = project.join(format!("package{}", number / FILES_PER_FOLDER));
        fs::create_dir_all(&folder)?;
        fs::write(
            folder.join(format!("module{number}.py")),
            format!("x = {number}\n").repeat(450),
        )?;
    }
    Ok(())
}

/// Returns the time from starting `command` to the start of its job.
fn delay(command: &mut Command) -> Result<Duration> {
    thread::sleep(PAUSE);
    let began = SystemTime::now();
    let started = UNIX_EPOCH + Duration::from_secs_f64(harness::json(command)?);
    Ok(started.duration_since(began)?)
}
