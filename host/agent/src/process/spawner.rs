//! Hands new processes to supervisors.

use std::{
    fs,
    io::{ErrorKind, Read},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Child, Stdio},
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use schedhost_protocol::{
    Failure, encode,
    process::{Program, Spawn},
};

use super::{
    descendants::{self, MARK_VARIABLE, SUPERVISOR_NAME},
    record::{self, Claim},
    supervisor::{self, FREE, Launch},
    time_limit::Enforcement,
};
use crate::{
    environment::{
        base::{self, Environment},
        invocation::Invocation,
        job,
    },
    failure::{Context, Result, lock},
    files::basic,
    gpu_claims::folder::ClaimRequest,
    mode::Mode,
};

const MAX_FREE_SUPERVISORS: usize = 8;
/// How long another agent's supervisor may take to write the claim that it has created.
const CLAIM_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Spawner {
    supervisors: Mutex<Vec<Supervisor>>,
}

struct Supervisor {
    process: Child,
    socket: UnixStream,
    is_free: bool,
}

impl Spawner {
    pub fn spawn(
        &self,
        request: Spawn,
        gpu_claim: Option<ClaimRequest>,
        wake_fifo: &Path,
    ) -> Result {
        if let Some(claim) = Claim::read(&request.folder) {
            return take_over(&request, &claim, wake_fifo);
        }
        let launch = prepare(request, gpu_claim, wake_fifo)?;
        let mut outcome = match self.take_free() {
            Some(supervisor) => self.launch(supervisor, &launch),
            None => None,
        };
        // A free supervisor may have been killed. The claim keeps a process from starting twice.
        if outcome.is_none() {
            outcome = self.launch(Supervisor::start()?, &launch);
        }
        outcome.unwrap_or_else(|| Err(Failure::new("its supervisor was killed")))?;
        await_claim(&launch.folder)
    }

    /// Collects the supervisors that have ended, and ends those that are not needed.
    pub fn forget_ended_supervisors(&self) {
        let mut free = 0;
        lock(&self.supervisors).retain_mut(|supervisor| {
            free += usize::from(supervisor.check_free());
            if supervisor.is_free && free > MAX_FREE_SUPERVISORS {
                supervisor.socket.shutdown(std::net::Shutdown::Both).ok();
                supervisor.is_free = false;
            }
            supervisor.process.try_wait().is_ok_and(|status| status.is_none())
        });
    }

    fn take_free(&self) -> Option<Supervisor> {
        let mut supervisors = lock(&self.supervisors);
        let position = supervisors.iter_mut().rposition(Supervisor::check_free)?;
        Some(supervisors.remove(position))
    }

    /// Returns the supervisor's answer, or `None` if it has died.
    fn launch(&self, mut supervisor: Supervisor, launch: &Launch) -> Option<Result> {
        supervisor.is_free = false;
        let socket = &supervisor.socket;
        let answer = socket.set_nonblocking(false).and_then(|()| supervisor::send(socket, launch));
        let answer = answer.and_then(|()| supervisor::receive(socket));
        socket.set_nonblocking(true).ok();
        lock(&self.supervisors).push(supervisor);
        answer.ok()
    }
}

impl Supervisor {
    fn start() -> Result<Self> {
        let (socket, theirs) = UnixStream::pair().cannot("create", "a socket")?;
        let mut command = Mode::Supervise.command();
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        // Under this name, it is spared by a `pkill` that is meant for the agent.
        let process =
            command.arg0("schedhost-supervisor").spawn().cannot("start", "a supervisor")?;
        Ok(Self { process, socket, is_free: false })
    }

    fn check_free(&mut self) -> bool {
        let mut byte = [0];
        self.is_free =
            self.is_free || (self.socket.read_exact(&mut byte).is_ok() && byte == [FREE]);
        self.is_free
    }
}

fn prepare(request: Spawn, gpu_claim: Option<ClaimRequest>, wake_fifo: &Path) -> Result<Launch> {
    let Spawn { member, folder, base, program, secrets, time_limit, snapshots } = request;
    if !member.folder.is_dir() {
        return Err(Failure::new("its folder has been removed"));
    }
    base::check_environment_file()?;
    if let Program::Command(_) = program {
        job::require_description(&member.folder)?;
    }
    // The parent is made first, because it is usually missing too.
    if fs::create_dir(&folder.0).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        basic::create_folder(&folder)?;
    }
    basic::create_folder(&folder.join("exchange"))?;
    if folder.parent() != Some(&member.folder) || !record::is_numbered(&folder) {
        descendants::require_search(&member);
    }

    let mut environment = Environment::load(&base);
    environment.set(MARK_VARIABLE, member.mark.to_string());
    let (invocation, input) = match &program {
        Program::Command(command) => (job::resolve(command, environment), None),
        Program::Task(_) | Program::CheckPeers(_) => {
            let invocation =
                Invocation { argv: Mode::Program.argv(), folder: folder.clone(), environment };
            (invocation, Some(encode(&program).into()))
        }
    };
    let is_in_container = matches!(&program, Program::Command(command) if command.keeps_path);
    Ok(Launch {
        is_in_container,
        member,
        folder,
        wake_fifo: wake_fifo.into(),
        invocation,
        input,
        secrets,
        time_limit,
        gpu_claim,
        snapshots,
    })
}

/// Gives a process that release 0.1.0 started its time limit, of which its supervisor knows nothing.
fn take_over(request: &Spawn, claim: &Claim, wake_fifo: &Path) -> Result {
    let supervisor = claim.supervisor().filter(|_| !claim.are_logs_complete);
    let old =
        supervisor.filter(|it| it.start > 0 && it.name.as_bytes() != SUPERVISOR_NAME.to_bytes());
    let Some((supervisor, limit)) = old.zip(request.time_limit.as_ref()) else { return Ok(()) };
    let enforcement = Enforcement::since_start_of(&supervisor, limit, &request.folder, wake_fifo);
    let mut process = enforcement.start()?;
    thread::spawn(move || process.wait());
    Ok(())
}

fn await_claim(folder: &Path) -> Result {
    let began = Instant::now();
    while !fs::metadata(folder.join("pid")).is_ok_and(|claim| claim.len() > 0) {
        if began.elapsed() > CLAIM_TIMEOUT {
            return Err(Failure::new(format!("a crash left {} half claimed", folder.display())));
        }
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
