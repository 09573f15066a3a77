//! Connects to a state folder's daemon, and starts one when there is none.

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
    Client, Closed, Daemon, DaemonMode, ShutdownOutcome, StateFolder, current_environment,
    is_disk_full,
    protocol::{Configuration, JobStatus, MachineStatus, Selection, SessionCredentials, Submitter},
};
use schedhost_ssh::Question;
use tokio::time::{sleep, timeout};

use crate::output::terminal::{self, say, warn};

const POLL: Duration = Duration::from_millis(20);
const FREE_SPACE_POLL: Duration = Duration::from_secs(1);
/// How long another process may hold the lock without answering.
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a run that has one machine up waits for the other machines' login prompts.
const PROMPT_TIMEOUT: Duration = Duration::from_secs(3);

/// Where to start a daemon if none is running.
#[derive(Clone, Copy, PartialEq)]
pub enum DaemonLocation {
    Here(DaemonMode),
    /// The daemon runs in a new background process.
    Spawned,
}

pub struct Session {
    pub state: StateFolder,
    client: Client,
    daemon: Option<Daemon>,
    location: DaemonLocation,
    /// The credentials that are sent to each daemon that this session connects to.
    credentials: SessionCredentials,
}

impl Session {
    pub async fn open(
        state: &StateFolder,
        location: DaemonLocation,
        mut credentials: SessionCredentials,
    ) -> Result<Self> {
        credentials.environments.push(current_environment().into());
        let (client, daemon) = attach(state, location, &credentials).await?;
        Ok(Self { state: state.clone(), client, daemon, location, credentials })
    }

    /// Sends a request to the daemon, and repeats it to the next daemon if the connection closes.
    pub async fn request<T>(&mut self, request: impl AsyncFn(&Client) -> Result<T>) -> Result<T> {
        loop {
            match request(&self.client).await {
                Err(error) if error.is::<Closed>() => self.reattach().await?,
                outcome => return outcome,
            }
        }
    }

    pub async fn reattach(&mut self) -> Result<()> {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.request_shutdown();
            daemon.shutdown_outcome().await?;
        }
        // The process that made the last daemon stop gets a head start on taking the lock.
        sleep(POLL * 5).await;
        (self.client, self.daemon) = attach(&self.state, self.location, &self.credentials).await?;
        Ok(())
    }

    pub async fn configure(&mut self, configuration: &Configuration) -> Result<()> {
        let warnings =
            self.request(async |client| client.configure(configuration.clone()).await).await?;
        for warning in warnings {
            warn(warning);
        }
        Ok(())
    }

    pub async fn statuses(
        &mut self,
        ids: impl IntoIterator<Item = JobId>,
    ) -> Result<Vec<JobStatus>> {
        let selection = Selection::of(ids);
        self.request(async |client| client.jobs(selection.clone()).await).await
    }

    /// Adds this terminal's environment to the session credentials, and returns them. A scheduler
    /// uses the environment for those of `jobs` that have none.
    pub fn offer_environment(&mut self, jobs: &[JobStatus]) -> SessionCredentials {
        let jobs = jobs.iter().map(|status| status.job.id).collect();
        self.credentials
            .submitters
            .push(Submitter { jobs, environment: current_environment().into() });
        self.credentials.clone()
    }

    /// Connects to the machines, and on a terminal asks the user their login prompts. Unless
    /// `wait_for_all` is set, it soon stops waiting for a slow machine if another is up.
    pub async fn connect_machines(&mut self, wait_for_all: bool) -> Result<Vec<MachineStatus>> {
        let mut machines = self.request(async |client| client.machines(true).await).await?;
        let mut since = Instant::now();
        let mut asked = Vec::new();
        loop {
            let mut questions = machines.iter().filter_map(|machine| machine.question.clone());
            let may_ask =
                |question: &Question| asked.iter().filter(|known| *known == question).count() < 3;
            if let Some(question) =
                questions.find(|question| terminal::is_interactive() && may_ask(question))
            {
                if asked.contains(&question) {
                    say("That did not work.");
                }
                match prompt(&question)? {
                    Some(answer) => self.credentials.answers.insert(question.clone(), answer),
                    None => asked.extend([question.clone(), question.clone()]),
                }
                asked.push(question);
                let credentials = self.credentials.clone();
                self.request(async |client| client.add_credentials(credentials.clone()).await)
                    .await?;
                since = Instant::now();
            } else {
                let any = |link| machines.iter().any(|machine| machine.view.link == link);
                if !any(Link::Untried)
                    || (!wait_for_all && any(Link::Up) && since.elapsed() > PROMPT_TIMEOUT)
                {
                    return Ok(machines);
                }
                sleep(POLL).await;
            }
            machines = self.request(async |client| client.machines(false).await).await?;
        }
    }

    /// Waits until this process's own daemon stops, by itself or when `stop_requested` completes.
    /// A daemon that a full disk has halted is restarted when there is free space.
    pub async fn serve(self, stop_requested: impl Future<Output = ()>) -> Result<()> {
        let Self { state, client, mut daemon, location, credentials } = self;
        drop(client);
        let mut stop_requested = pin!(stop_requested);
        while let Some(mut current) = daemon.take() {
            let mut outcome = tokio::select! {
                shutdown_outcome = current.shutdown_outcome() => shutdown_outcome.map(drop),
                () = &mut stop_requested => {
                    current.request_shutdown();
                    return current.shutdown_outcome().await.map(drop);
                }
            };
            if let Err(error) = &outcome
                && is_disk_full(error)
            {
                warn(error);
            }
            while outcome.as_ref().is_err_and(is_disk_full) {
                if timeout(FREE_SPACE_POLL, &mut stop_requested).await.is_ok() {
                    return Ok(());
                }
                outcome = match attach(&state, location, &credentials).await {
                    Ok((_, next)) => {
                        daemon = next;
                        Ok(())
                    }
                    Err(error) => Err(error),
                };
            }
            outcome?;
        }
        Ok(())
    }

    /// Runs `work`, then closes the session even if the work failed, so that jobs are not left
    /// without a scheduler.
    pub async fn close_after<T>(
        mut self,
        work: impl AsyncFnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let outcome = work(&mut self).await;
        self.close().await.and(outcome)
    }

    pub async fn close(mut self) -> Result<()> {
        self.hand_over().await
    }

    /// Stops this process's own daemon, if it has one. A background daemon takes over any jobs that
    /// are left.
    pub async fn hand_over(&mut self) -> Result<()> {
        let Some(mut daemon) = self.daemon.take() else { return Ok(()) };
        daemon.request_shutdown();
        if let ShutdownOutcome::Unfinished(credentials) = daemon.shutdown_outcome().await? {
            attach(&self.state, DaemonLocation::Spawned, &credentials).await?;
        }
        Ok(())
    }
}

async fn attach(
    state: &StateFolder,
    location: DaemonLocation,
    credentials: &SessionCredentials,
) -> Result<(Client, Option<Daemon>)> {
    let began = Instant::now();
    let mut credentials = credentials.clone();
    let mut spawned: Option<Child> = None;
    loop {
        let join = async {
            let client = Client::connect(state).await?;
            client.add_credentials(credentials.clone()).await?;
            if location != DaemonLocation::Here(DaemonMode::Serving) {
                return Ok(client);
            }
            credentials = client.take_over().await?;
            Err(anyhow::Error::from(Closed))
        };
        match join.await {
            Err(error) if error.is::<Closed>() => {}
            joined => return Ok((joined?, None)),
        }
        match (location, &mut spawned) {
            (DaemonLocation::Here(daemon_mode), _) => {
                if let Some(lock) = state.try_lock()? {
                    let daemon =
                        Daemon::start(state.clone(), lock, daemon_mode, credentials).await?;
                    return Ok((Client::connect(state).await?, Some(daemon)));
                }
            }
            (DaemonLocation::Spawned, None) => spawned = Some(spawn_daemon(state, &credentials)?),
            (DaemonLocation::Spawned, Some(child)) => match child.try_wait()? {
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
        wait_before_retry(state, began).await?;
    }
}

fn spawn_daemon(state: &StateFolder, credentials: &SessionCredentials) -> Result<Child> {
    let spawn = || {
        let mut daemon = Command::new(env::current_exe()?);
        daemon.args(["serve", "--background"]).arg(state.path()).current_dir("/");
        let log = state.open_scheduler_log()?;
        let mut child = daemon.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(log).spawn()?;
        serde_json::to_writer(child.stdin.take().context("it has no stdin")?, credentials)?;
        anyhow::Ok(child)
    };
    spawn().context("cannot start a background scheduler")
}

/// Sleeps before another attempt to reach the daemon. Fails once the lock timeout has passed.
pub async fn wait_before_retry(state: &StateFolder, began: Instant) -> Result<()> {
    let folder = state.path().display();
    ensure!(
        began.elapsed() < LOCK_TIMEOUT,
        "another process holds {folder} and does not answer; \
         if the folder is shared, it may be on another machine"
    );
    sleep(POLL).await;
    Ok(())
}

/// Asks the user a login question. Returns `None` if the user does not trust the host.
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
