//! The supervisor, which is the parent of a job's process and writes its logs and its exit code.
//!
//! It is a process of its own, so a job loses nothing when the agent dies. Once a job has left
//! nothing behind, its supervisor takes the next one, because starting a supervisor would double the
//! cost of a short job.

use std::{
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::{ffi::OsStrExt, net::UnixStream, process::CommandExt},
    },
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, test_kill_process_group};
use schedhost_protocol::{
    Failure, Mask, RawPath,
    checkpoint::SnapshotPlan,
    decode, encode,
    process::{Member, TimeLimit, marker},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    descendants::{self, SUPERVISOR_NAME},
    memory_kills::MemoryKills,
    record::{MEMORY_KILL, Recorder, STOPPED_CODE},
    running::{ChildSignals, Running},
    table,
    time_limit::Enforcement,
};
use crate::{
    environment::invocation::Invocation,
    failure::{Context, Result},
    files::basic,
    gpu_claims::folder::{self as claim_folder, ClaimRequest, HeldClaim, Outcome},
    offline_snapshot::schedule::Schedule,
};

/// The agent is told of a growing log at most this often.
const WAKE_INTERVAL: Duration = Duration::from_millis(10);
/// Without a subreaper, only polling shows that a process group is gone.
const GROUP_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const KILLED_CODE: i32 = 137;

/// What the agent asks of a supervisor. The answer is a `Result`, and then [`FREE`].
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub member: Member,
    pub folder: RawPath,
    pub wake_fifo: RawPath,
    pub invocation: Invocation,
    /// What the process reads on stdin.
    pub input: Option<Vec<u8>>,
    pub secrets: Vec<String>,
    pub time_limit: Option<TimeLimit>,
    pub gpu_claim: Option<ClaimRequest>,
    pub snapshots: Option<SnapshotPlan>,
    pub is_in_container: bool,
}

/// The byte with which a supervisor says that it can take another process.
pub const FREE: u8 = b'.';

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let message = encode(message);
    socket.write_all(&[&(message.len() as u32).to_le_bytes(), &message[..]].concat())
}

pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut message = vec![0; u32::from_le_bytes(length) as usize];
    socket.read_exact(&mut message)?;
    decode(&message).map_err(io::Error::other)
}

/// Supervises what the agent sends on stdin, until the agent is gone.
pub fn serve() -> Result {
    rustix::process::setsid().ok();
    table::set_own_name(SUPERVISOR_NAME);
    #[cfg(target_os = "linux")]
    let is_subreaper = rustix::process::set_child_subreaper(Some(Pid::INIT)).is_ok();
    #[cfg(not(target_os = "linux"))]
    let is_subreaper = false;
    let signals = ChildSignals::catch()?;
    let agent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().cannot("use", "stdin")?);
    while let Ok(launch) = receive::<Launch>(&agent) {
        descendants::set_own_mark(Some(launch.member.mark));
        let gpu_claim = hold_gpus(&launch);
        let memory_kills = MemoryKills::from_now(launch.is_in_container);
        let started =
            gpu_claim.as_ref().map_err(Failure::clone).and_then(|_| start(&launch, &signals));
        let gpu_claim = gpu_claim.ok().flatten();
        let (started, reply) = match started {
            Ok(started) => (started, Ok(())),
            Err(failure) => (None, Err(failure)),
        };
        // The process runs on whether or not the agent is still there.
        send(&agent, &reply).ok();
        if let Some((mut recorder, running)) = started {
            let _schedule = launch.snapshots.as_ref().map(|it| Schedule::start(&launch.member, it));
            supervise(&launch, &mut recorder, running, gpu_claim, memory_kills, is_subreaper);
            // Without a complete record, only this process's own end shows that the job has ended.
            if recorder.has_failed() {
                return Ok(());
            }
        } else {
            drop(gpu_claim);
        }
        descendants::set_own_mark(None);
        (&agent).write_all(&[FREE]).ok();
        basic::wake(&launch.wake_fifo, launch.folder.as_os_str().as_bytes());
    }
    Ok(())
}

/// Holds the member's GPUs, so that they stay claimed without the agent. They can have been taken
/// only if the agent has just died, and the host then asks its next agent to start the process.
fn hold_gpus(launch: &Launch) -> Result<Option<HeldClaim>> {
    match launch.gpu_claim.as_ref().map(claim_folder::take) {
        Some(Ok(Outcome::Held(held))) => Ok(Some(held)),
        Some(Ok(Outcome::Refused(_))) => Err(Failure::new("another project has taken its GPU")),
        // A claim that cannot be written is no reason to fail a job.
        Some(Err(_)) | None => Ok(None),
    }
}

/// Claims the folder and starts the process. Returns `None` if there is nothing to supervise.
fn start<'a>(
    launch: &Launch,
    signals: &'a ChildSignals,
) -> Result<Option<(Recorder, Running<'a>)>> {
    let Launch { member, folder, invocation, input, secrets, .. } = launch;
    let Some(mut recorder) = Recorder::claim(folder, member.mark)? else { return Ok(None) };
    let end_at_once = |recorder: &mut Recorder, code| {
        recorder.record_exit(code);
        recorder.record_end_of_logs();
        recorder.record_end_of_descendants();
    };
    // Now that this process is marked, a stop either finds it or is seen here.
    if member.folder.join(marker::STOPPED).exists() || !member.folder.is_dir() {
        end_at_once(&mut recorder, STOPPED_CODE);
        return Ok(None);
    }
    let started = input.as_deref().map(feed).transpose().and_then(|stdin| {
        Running::start(invocation, folder, Mask::of(secrets), signals, |command| {
            let stdin = stdin.as_ref().and_then(|pipe| pipe.try_clone().ok());
            // In a group of its own, a job can run `kill 0` without ending its supervisor.
            command.process_group(0).stdin(stdin.map_or_else(Stdio::null, Stdio::from));
        })
    });
    let running = started.inspect_err(|_| end_at_once(&mut recorder, 1))?;
    if let Some(pid) = running.pid() {
        recorder.record_start(pid);
    }
    Ok(Some((recorder, running)))
}

fn feed(input: &[u8]) -> Result<io::PipeReader> {
    let (reader, mut writer) = io::pipe().cannot("create", "a pipe")?;
    let input = input.to_vec();
    thread::Builder::new().spawn(move || writer.write_all(&input)).cannot("start", "a thread")?;
    Ok(reader)
}

/// Returns once the process, its descendants and its logs have all ended.
fn supervise(
    launch: &Launch,
    recorder: &mut Recorder,
    mut running: Running,
    mut gpu_claim: Option<HeldClaim>,
    mut memory_kills: MemoryKills,
    is_subreaper: bool,
) {
    let mut limit_at =
        launch.time_limit.as_ref().and_then(|it| Instant::now().checked_add(it.after));
    let mut has_recorded_exit = false;
    let mut has_recorded_end_of_logs = false;
    let mut has_news = false;
    let mut next_wake = Instant::now();
    loop {
        let polls_group = !is_subreaper && running.code().is_some();
        let deadlines = [
            limit_at,
            Some(memory_kills.next_reading()),
            has_news.then_some(next_wake),
            polls_group.then(|| Instant::now() + GROUP_CHECK_INTERVAL),
        ];
        has_news |= running.advance(deadlines.into_iter().flatten().min());
        let now = Instant::now();

        if let Some(code) = running.code().filter(|_| !has_recorded_exit) {
            if code != 0 && memory_kills.has_recent() && !was_ended_by_us(&launch.member, code) {
                basic::touch(&launch.folder.join(MEMORY_KILL)).ok();
            }
            recorder.record_exit(code);
            has_recorded_exit = true;
            // A process that was left behind keeps a GPU only by using it.
            gpu_claim.take();
            has_news = true;
        }
        memory_kills.forget_old(now);
        if has_recorded_exit && !running.has_open_logs() && !has_recorded_end_of_logs {
            recorder.record_end_of_logs();
            has_recorded_end_of_logs = true;
            has_news = true;
        }
        let has_group = || {
            running
                .pid()
                .and_then(Pid::from_raw)
                .is_some_and(|id| test_kill_process_group(id).is_ok())
        };
        if has_recorded_end_of_logs && !running.has_children() && (is_subreaper || !has_group()) {
            return recorder.record_end_of_descendants();
        }
        if let Some(limit) =
            launch.time_limit.as_ref().filter(|_| limit_at.is_some_and(|at| at <= now))
        {
            // If no process can be started now, the next second may allow it.
            let started = Enforcement::now(limit, &launch.folder, &launch.wake_fifo).start();
            limit_at = started.is_err().then(|| now + Duration::from_secs(1));
        }
        if has_news && now >= next_wake {
            basic::wake(&launch.wake_fifo, launch.folder.as_os_str().as_bytes());
            has_news = false;
            next_wake = now + WAKE_INTERVAL;
        }
    }
}

/// Returns whether a stop explains this exit code.
fn was_ended_by_us(member: &Member, code: i32) -> bool {
    let marker = if code == KILLED_CODE { marker::KILLED } else { marker::STOPPED };
    member.folder.join(marker).exists()
}
