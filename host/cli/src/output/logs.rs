//! Reads jobs' logs from the daemon as they grow, and prints them.

mod line_printer;

use std::collections::BTreeMap;

use anyhow::Result;
use futures::TryStreamExt;
use line_printer::{LinePrinter, Pipe};
use schedhost_api::{
    Client, ClientError,
    requests::{ListLogs, ReadFile},
    views::{JobView, LogKind, LogView, MemberView, OutputStream},
};
use schedhost_core::JobId;
use schedhost_daemon::Address;

use crate::{connection::Connection, follow::Observer};

const MAX_READ_BYTES: u64 = 4 << 20;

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
        for mut log in self.jobs.into_values().flat_map(|job| job.logs.into_values()) {
            log.printer.finish();
        }
        Ok(())
    }

    /// Returns the text of a progress bar that one of the job's processes is redrawing.
    pub fn redrawn_line(&self, id: JobId) -> Option<String> {
        self.jobs.get(&id)?.logs.values().find_map(|log| log.printer.redrawn_line())
    }

    /// Prints what is new in some jobs' logs, and forgets those of the jobs that have ended.
    async fn print(&mut self, mut request: ListLogs) -> Result<()> {
        let Self { connection, options, jobs, is_pipe_closed } = self;
        request.jobs.retain(|id| jobs.get(id).is_some_and(|known| !known.job.members.is_empty()));
        if request.jobs.is_empty() {
            return Ok(());
        }
        let print = async |client: &mut Client| {
            for view in client.call(&request).await? {
                if let Some(job) = jobs.get_mut(&view.job) {
                    *is_pipe_closed |= job.print(client, &view, options).await? == Pipe::Closed;
                }
            }
            Ok(())
        };
        connection.with_client(print).await?;
        for id in &request.jobs {
            if jobs.get(id).is_some_and(|known| known.job.has_ended()) {
                jobs.remove(id);
            }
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
    /// Prints a log's new bytes, if it is one of the chosen logs.
    async fn print(
        &mut self,
        client: &mut Client,
        view: &LogView,
        options: &LogOptions,
    ) -> Result<Pipe, ClientError> {
        let Some((member, rank)) = options.choose(&self.job, view) else { return Ok(Pipe::Open) };
        let log = self.logs.entry(view.path.clone()).or_insert_with(|| {
            let target = if options.stderr_only { OutputStream::Stderr } else { view.stream };
            let printer = LinePrinter::new(target, options.prefix(&self.job, member, rank));
            Log { offset: view.tail_offset, printer }
        });
        match log.print_up_to_size(client, view).await {
            // A log that has been removed or cannot be read must not keep the others from the user.
            Ok(()) | Err(ClientError::Refused(_)) => {}
            Err(error) => return Err(error),
        }
        if self.job.has_ended() {
            log.printer.finish();
        }
        Ok(log.printer.pipe())
    }
}

impl Log {
    async fn print_up_to_size(
        &mut self,
        client: &mut Client,
        view: &LogView,
    ) -> Result<(), ClientError> {
        while self.offset < view.size && self.printer.pipe() == Pipe::Open {
            let length = Some(MAX_READ_BYTES.min(view.size - self.offset));
            let request =
                ReadFile { job: view.job, path: view.path.clone(), offset: self.offset, length };
            // Each piece is read whole before it is printed, so that a pager which stops reading
            // leaves no request open.
            let chunks: Vec<_> = client.download(&request).await?.try_collect().await?;
            if chunks.is_empty() {
                break;
            }
            for chunk in chunks {
                self.offset += chunk.len() as u64;
                self.printer.print(&chunk);
            }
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
