//! Reaching a state folder's scheduler, and being it when there is none.

use std::{
    env,
    pin::pin,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use dialoguer::{Confirm, Password};
use schedhost_core::{JobId, Link};
use schedhost_runtime::{
    Client, Closed, Daemon, DaemonMode, ShutdownOutcome, StateFolder, environment_here,
    is_disk_full,
    protocol::{Configuration, JobStatus, MachineStatus, Selection, SessionCredentials, Submitter},
};
use schedhost_ssh::Question;
use tokio::time::{sleep, timeout};

use crate::output::terminal::{self, say, warn};

const POLL: Duration = Duration::from_millis(20);
const ROOM_POLL: Duration = Duration::from_secs(1);
/// How long another process may have the lock and yet not answer.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);
/// How long a run that has one machine waits for the others' questions.
const QUESTION_PATIENCE: Duration = Duration::from_secs(3);

/// Who is to be the holder, if there is none.
#[derive(Clone, Copy, PartialEq)]
pub enum Hosting {
    Here(DaemonMode),
    /// A background process.
    Spawned,
}

pub struct Session {
    pub state: StateFolder,
    client: Client,
    daemon: Option<Daemon>,
    hosting: Hosting,
    /// For any holder that it meets.
    memory: SessionCredentials,
}

impl Session {
    pub async fn open(
        state: &StateFolder,
        hosting: Hosting,
        mut memory: SessionCredentials,
    ) -> Result<Self> {
        memory.environments.push(environment_here().into());
        let (client, daemon) = attach(state, hosting, &memory).await?;
        Ok(Self { state: state.clone(), client, daemon, hosting, memory })
    }

    /// Puts a request to the holder, or to its successor if it goes first.
    pub async fn ask<T>(&mut self, request: impl AsyncFn(&Client) -> Result<T>) -> Result<T> {
        loop {
            match request(&self.client).await {
                Err(error) if error.is::<Closed>() => self.reattach().await?,
                outcome => return outcome,
            }
        }
    }

    pub async fn reattach(&mut self) -> Result<()> {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.dismiss();
            daemon.shutdown_outcome().await?;
        }
        // A head start for whoever made the last holder leave.
        sleep(POLL * 5).await;
        (self.client, self.daemon) = attach(&self.state, self.hosting, &self.memory).await?;
        Ok(())
    }

    pub async fn configure(&mut self, configuration: &Configuration) -> Result<()> {
        let warning =
            self.ask(async |client| client.configure(configuration.clone()).await).await?;
        warning.into_iter().for_each(warn);
        Ok(())
    }

    pub async fn statuses(
        &mut self,
        ids: impl IntoIterator<Item = JobId>,
    ) -> Result<Vec<JobStatus>> {
        let selection = Selection::of(ids);
        self.ask(async |client| client.jobs(selection.clone()).await).await
    }

    /// Offers this terminal's environment to those of the jobs that a scheduler has none for.
    pub fn offer_environment(&mut self, jobs: &[JobStatus]) -> SessionCredentials {
        let jobs = jobs.iter().map(|status| status.job.id).collect();
        self.memory.submitters.push(Submitter { jobs, environment: environment_here().into() });
        self.memory.clone()
    }

    /// Connects the machines, and on a terminal asks what they want to know. Unless `patient`, it
    /// soon stops waiting for a slow machine if another is up.
    pub async fn meet_machines(&mut self, patient: bool) -> Result<Vec<MachineStatus>> {
        let mut machines = self.ask(async |client| client.machines(true).await).await?;
        let (mut since, mut asked) = (Instant::now(), Vec::new());
        loop {
            let mut questions = machines.iter().filter_map(|machine| machine.question.clone());
            let is_open =
                |question: &Question| asked.iter().filter(|known| *known == question).count() < 3;
            if let Some(question) =
                questions.find(|question| terminal::is_interactive() && is_open(question))
            {
                if asked.contains(&question) {
                    say("That did not work.");
                }
                match prompt(&question)? {
                    Some(answer) => self.memory.answers.insert(question.clone(), answer),
                    None => asked.extend([question.clone(), question.clone()]),
                }
                asked.push(question);
                let memory = self.memory.clone();
                self.ask(async |client| client.remember(memory.clone()).await).await?;
                since = Instant::now();
            } else {
                let any = |link| machines.iter().any(|machine| machine.view.link == link);
                if !any(Link::Untried)
                    || (!patient && any(Link::Up) && since.elapsed() > QUESTION_PATIENCE)
                {
                    return Ok(machines);
                }
                sleep(POLL).await;
            }
            machines = self.ask(async |client| client.machines(false).await).await?;
        }
    }

    /// Waits until this process's own holder leaves, of its own accord or when `dismissed`.
    /// One that a full disk has halted comes back when there is room.
    pub async fn serve(self, dismissed: impl Future<Output = ()>) -> Result<()> {
        let Self { state, client, mut daemon, hosting, memory } = self;
        drop(client);
        let mut dismissed = pin!(dismissed);
        while let Some(mut current) = daemon.take() {
            let mut outcome = tokio::select! {
                shutdown_outcome = current.shutdown_outcome() => shutdown_outcome.map(drop),
                () = &mut dismissed => {
                    current.dismiss();
                    return current.shutdown_outcome().await.map(drop);
                }
            };
            if let Err(error) = &outcome
                && is_disk_full(error)
            {
                warn(error);
            }
            while outcome.as_ref().is_err_and(is_disk_full) {
                if timeout(ROOM_POLL, &mut dismissed).await.is_ok() {
                    return Ok(());
                }
                outcome = attach(&state, hosting, &memory).await.map(|(_, next)| daemon = next);
            }
            outcome?;
        }
        Ok(())
    }

    /// Closes it whatever comes of `work`, so that jobs are not left without a scheduler.
    pub async fn close_after<T>(
        mut self,
        work: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outcome = work(&mut self).await;
        self.close().await.and(outcome)
    }

    pub async fn close(mut self) -> Result<()> {
        self.step_aside().await
    }

    /// If this process is the holder and jobs are left, a background holder takes them on.
    pub async fn step_aside(&mut self) -> Result<()> {
        let Some(mut daemon) = self.daemon.take() else { return Ok(()) };
        daemon.dismiss();
        if let ShutdownOutcome::Unfinished(memory) = daemon.shutdown_outcome().await? {
            attach(&self.state, Hosting::Spawned, &memory).await?;
        }
        Ok(())
    }
}

async fn attach(
    state: &StateFolder,
    hosting: Hosting,
    memory: &SessionCredentials,
) -> Result<(Client, Option<Daemon>)> {
    let (began, mut memory, mut spawned) = (Instant::now(), memory.clone(), None::<Child>);
    loop {
        let join = async {
            let client = Client::connect(state).await?;
            client.remember(memory.clone()).await?;
            if hosting != Hosting::Here(DaemonMode::Serving) {
                return Ok(client);
            }
            memory = client.take_over().await?;
            Err(anyhow::Error::from(Closed))
        };
        match join.await {
            Err(error) if error.is::<Closed>() => {}
            joined => return Ok((joined?, None)),
        }
        match (hosting, &mut spawned) {
            (Hosting::Here(daemon_mode), _) => {
                if let Some(lock) = state.try_lock()? {
                    let daemon = Daemon::start(state.clone(), lock, daemon_mode, memory).await?;
                    return Ok((Client::connect(state).await?, Some(daemon)));
                }
            }
            (Hosting::Spawned, None) => spawned = Some(spawn_holder(state, &memory)?),
            (Hosting::Spawned, Some(child)) => match child.try_wait()? {
                Some(status) if status.success() => spawned = None,
                Some(_) => {
                    let log = std::fs::read_to_string(state.scheduler_log()).unwrap_or_default();
                    let last = log.lines().last().unwrap_or_default();
                    bail!(
                        "the background scheduler did not start: {}",
                        last.trim_start_matches("error: ")
                    );
                }
                None => {}
            },
        }
        pause(state, began).await?;
    }
}

fn spawn_holder(state: &StateFolder, memory: &SessionCredentials) -> Result<Child> {
    let spawn = || {
        let mut daemon = Command::new(env::current_exe()?);
        daemon.args(["serve", "--background"]).arg(state.path()).current_dir("/");
        let log = state.open_scheduler_log()?;
        let mut child = daemon.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(log).spawn()?;
        serde_json::to_writer(child.stdin.take().context("it has no stdin")?, memory)?;
        anyhow::Ok(child)
    };
    spawn().context("cannot start a background scheduler")
}

pub async fn pause(state: &StateFolder, began: Instant) -> Result<()> {
    let folder = state.path().display();
    ensure!(
        began.elapsed() < LOCK_PATIENCE,
        "another process holds {folder} and does not answer; \
         if the folder is shared, it may be on another machine"
    );
    sleep(POLL).await;
    Ok(())
}

/// None if the user will not trust the host.
fn prompt(question: &Question) -> Result<Option<String>> {
    Ok(match question {
        Question::TrustHost { .. } => {
            Confirm::new().with_prompt(question.to_string()).interact()?.then(String::new)
        }
        _ => Some(
            Password::new()
                .with_prompt(question.to_string())
                .allow_empty_password(true)
                .interact()?,
        ),
    })
}
