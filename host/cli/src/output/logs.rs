//! Reads jobs' logs from the daemon as they grow, and prints them.

mod line_printer;

use std::{collections::BTreeMap, io, pin::pin};

use anyhow::Result;
use futures::TryStreamExt;
use line_printer::LinePrinter;
use schedhost_api::{
    ApiError, Client, ClientError, ErrorCode,
    requests::{ListLogs, ReadFile},
    views::{JobView, LogKind, LogView, MemberView, OutputStream},
};
use schedhost_core::JobId;
use schedhost_daemon::Address;

use crate::{connection::Connection, follow::Observer};

/// Which logs to print, and how.
#[derive(Clone, Default)]
pub struct LogOptions {
    pub rank: Option<u32>,
    /// The only attempt to print. With `None`, each job is printed from `first_attempts` on.
    pub attempt: Option<usize>,
    pub first_attempts: BTreeMap<JobId, usize>,
    /// Whether the set-up commands' logs are printed in place of the processes'.
    pub setup: bool,
    /// How many of the existing lines to print. With `None`, all are printed.
    pub tail: Option<usize>,
    /// Whether lines say which job they are from.
    pub shows_job_ids: bool,
    /// Whether stdout is needed for something else.
    pub stderr_only: bool,
}

pub struct LogPrinter {
    connection: Connection,
    options: LogOptions,
    /// The jobs whose logs have not been printed to their end.
    jobs: BTreeMap<JobId, JobLogs>,
    is_pipe_closed: bool,
}

struct JobLogs {
    job: JobView,
    /// The logs that are being printed, by path.
    logs: BTreeMap<String, Log>,
}

struct Log {
    /// How many of the log's bytes have been printed or skipped.
    offset: u64,
    printer: LinePrinter,
}

impl LogPrinter {
    pub fn new(address: &Address, options: LogOptions) -> Self {
        let connection = Connection::new(address);
        Self { connection, options, jobs: BTreeMap::new(), is_pipe_closed: false }
    }

    /// Returns whether the job's bytes pass unchanged, so that nothing else may be drawn among
    /// them.
    pub fn is_raw(&self, job: &JobView) -> bool {
        self.options.is_raw(job)
    }

    /// Begins to print some jobs, with what their logs have so far.
    pub async fn add(&mut self, jobs: &[JobView]) -> Result<()> {
        for job in jobs {
            self.jobs.insert(job.id, JobLogs { job: job.clone(), logs: BTreeMap::new() });
        }
        let ids = jobs.iter().map(|job| job.id).collect();
        self.print(ListLogs { jobs: ids, tail: self.options.tail }).await
    }

    /// Prints the output that has arrived, including each log's unfinished last line.
    pub async fn finish(mut self) -> Result<()> {
        self.tick().await?;
        for job in self.jobs.into_values() {
            job.finish().ok();
        }
        Ok(())
    }

    /// Returns the text of a progress bar that one of the job's processes is redrawing.
    pub fn redrawn_line(&self, id: JobId) -> Option<String> {
        self.jobs.get(&id)?.logs.values().find_map(|log| log.printer.redrawn_line())
    }

    /// Prints what is new in some jobs' logs, and forgets those of the jobs that have ended.
    async fn print(&mut self, mut request: ListLogs) -> Result<()> {
        let Self { connection, options, jobs, .. } = self;
        request.jobs.retain(|id| jobs.get(id).is_some_and(|known| !known.job.members.is_empty()));
        if request.jobs.is_empty() {
            return Ok(());
        }
        let print = async |client: &mut Client| {
            let views = client.call(&request).await?;
            for views in views.chunk_by(|one, next| one.job == next.job) {
                if let Some(job) = jobs.get_mut(&views[0].job) {
                    job.print(client, views, options).await?;
                }
            }
            Ok(())
        };
        let printed = connection.with_client(print).await;
        for id in &request.jobs {
            if jobs.get(id).is_some_and(|known| known.job.has_ended()) {
                jobs.remove(id);
            }
        }
        match printed.map_err(anyhow::Error::downcast::<io::Error>) {
            Ok(()) => {}
            // A terminal that has gone must not end a run, but a closed pipe ends the following.
            Err(Ok(error)) => self.is_pipe_closed |= error.kind() == io::ErrorKind::BrokenPipe,
            Err(Err(error)) => return Err(error),
        }
        Ok(())
    }
}

impl Observer for LogPrinter {
    async fn job(&mut self, job: &JobView) -> Result<()> {
        let Some(known) = self.jobs.get_mut(&job.id) else {
            return self.add(std::slice::from_ref(job)).await;
        };
        known.job = job.clone();
        if job.has_ended() {
            self.print(ListLogs { jobs: vec![job.id], tail: None }).await?;
        }
        Ok(())
    }

    async fn tick(&mut self) -> Result<()> {
        self.print(ListLogs { jobs: self.jobs.keys().copied().collect(), tail: None }).await
    }

    fn should_stop(&self) -> bool {
        self.is_pipe_closed
    }
}

impl JobLogs {
    /// Prints the new bytes of the chosen logs among `views`.
    async fn print(
        &mut self,
        client: &mut Client,
        views: &[LogView],
        options: &LogOptions,
    ) -> Result<()> {
        for view in views {
            let Some((member, rank)) = options.choose(&self.job, view) else { continue };
            let log = self.logs.entry(view.path.clone()).or_insert_with(|| {
                let is_stderr = options.stderr_only || view.stream == OutputStream::Stderr;
                let target = if is_stderr { OutputStream::Stderr } else { OutputStream::Stdout };
                let printer = LinePrinter::new(target, options.prefix(&self.job, member, rank));
                Log { offset: view.tail_offset, printer }
            });
            log.print_up_to_size(client, view).await?;
            if self.job.has_ended() {
                log.printer.finish()?;
            }
        }
        Ok(())
    }

    fn finish(self) -> io::Result<()> {
        self.logs.into_values().try_for_each(|mut log| log.printer.finish())
    }
}

impl Log {
    async fn print_up_to_size(&mut self, client: &mut Client, view: &LogView) -> Result<()> {
        if view.size <= self.offset {
            return Ok(());
        }
        let length = Some(view.size - self.offset);
        let request =
            ReadFile { job: view.job, path: view.path.clone(), offset: self.offset, length };
        let chunks = match client.download(&request).await {
            // The job's folder has just been removed.
            Err(ClientError::Refused(ApiError { code: ErrorCode::NotFound, .. })) => return Ok(()),
            chunks => chunks?,
        };
        let mut chunks = pin!(chunks);
        while let Some(chunk) = chunks.try_next().await? {
            self.offset += chunk.len() as u64;
            self.printer.print(&chunk)?;
        }
        Ok(())
    }
}

impl LogOptions {
    fn is_raw(&self, job: &JobView) -> bool {
        let processes = job.latest_members().map(|member| member.processes.len()).sum::<usize>();
        let is_single = job.slots == 1 || (!job.takes_late_members && processes == 1);
        !self.shows_job_ids
            && (self.rank.is_some()
                || (is_single && job.latest_members().all(|member| member.processes.len() <= 1)))
    }

    /// Returns the log's member and rank, if the log is to be printed. A log whose process is not in
    /// the job's view yet is left for a later view.
    fn choose<'a>(&self, job: &'a JobView, log: &LogView) -> Option<(&'a MemberView, u32)> {
        let member = job.members.get(log.member)?;
        let rank = match log.kind {
            LogKind::Setup if self.setup => member.slot,
            LogKind::Process(index) if !self.setup => member.processes.get(index)?.rank,
            _ => return None,
        };
        let is_chosen_attempt = match self.attempt {
            Some(attempt) => member.attempt == attempt,
            None => member.attempt >= self.first_attempts.get(&job.id).copied().unwrap_or(1),
        };
        let is_chosen_rank = self.rank.is_none_or(|wanted| wanted == rank);
        (is_chosen_attempt && is_chosen_rank).then_some((member, rank))
    }

    /// Returns the text to put before each line, or `None` if the bytes pass unchanged.
    fn prefix(&self, job: &JobView, member: &MemberView, rank: u32) -> Option<String> {
        if self.is_raw(job) {
            return None;
        }
        // A delegated job's one member stands for all of its roles.
        let source = if job.roles.len() == 1 || job.external.is_some() {
            rank.to_string()
        } else if member.processes.len() > 1 {
            format!("{}, rank {rank}", member.name)
        } else {
            member.name.clone()
        };
        let is_single = job.slots == 1 && member.processes.len() <= 1;
        Some(if !self.shows_job_ids {
            format!("[{source}] ")
        } else if is_single {
            format!("[job {}] ", job.id)
        } else {
            format!("[job {}.{source}] ", job.id)
        })
    }
}
