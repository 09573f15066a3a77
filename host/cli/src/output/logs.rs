//! Reads jobs' logs from the daemon as they grow, and prints them.

mod line_printer;

use std::collections::BTreeMap;

use anyhow::Result;
use futures::TryStreamExt;
use indexmap::IndexMap;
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
    /// The logs of each job that has not been seen to end, by path, in the order of their arrival.
    jobs: BTreeMap<JobId, IndexMap<String, Log>>,
    is_pipe_closed: bool,
}

struct Log {
    view: LogView,
    /// How many of the log's bytes have been printed or skipped. It is kept here and not in the
    /// daemon, so that no byte is lost or repeated when another daemon takes over.
    offset: u64,
    /// This is `None` until the log is known to be one of the chosen logs.
    printer: Option<LinePrinter>,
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

    /// Prints what some jobs' logs have so far, or the last lines of that.
    pub async fn print_existing(&mut self, jobs: &[JobView]) -> Result<()> {
        let Self { connection, options, jobs: known, is_pipe_closed } = self;
        let placed = jobs.iter().filter(|job| !job.members.is_empty());
        let placed: BTreeMap<_, _> = placed.map(|job| (job.id, job)).collect();
        if placed.is_empty() {
            return Ok(());
        }
        let request = ListLogs { jobs: placed.keys().copied().collect(), tail: options.tail };
        let print = async |client: &mut Client| {
            for view in client.call(&request).await? {
                let Some(&job) = placed.get(&view.job) else { continue };
                let log = Log::update(known.entry(job.id).or_default(), view);
                log.choose(job, options);
                *is_pipe_closed |= log.print(client).await? == Pipe::Closed;
                if job.has_ended() {
                    log.finish();
                }
            }
            Ok(())
        };
        connection.with_client(print).await
    }

    /// Prints each log's unfinished last line.
    pub fn finish(mut self) {
        self.jobs.values_mut().flat_map(IndexMap::values_mut).for_each(Log::finish);
    }

    /// Returns the text of a progress bar that one of the job's processes is redrawing.
    pub fn redrawn_line(&self, id: JobId) -> Option<String> {
        self.jobs.get(&id)?.values().find_map(|log| log.printer.as_ref()?.redrawn_line())
    }
}

impl Observer for LogPrinter {
    async fn job(&mut self, job: &JobView) -> Result<()> {
        let Some(logs) = self.jobs.get_mut(&job.id) else { return Ok(()) };
        // A log may have arrived before the view that has its process.
        for log in logs.values_mut() {
            log.choose(job, &self.options);
            self.is_pipe_closed |= log.catch_up(&mut self.connection).await? == Pipe::Closed;
            if job.has_ended() {
                log.finish();
            }
        }
        if job.has_ended() {
            self.jobs.remove(&job.id);
        }
        Ok(())
    }

    fn should_stop(&self) -> bool {
        self.is_pipe_closed
    }

    fn wants_logs(&self) -> bool {
        true
    }

    async fn log(&mut self, job: &JobView, view: LogView) -> Result<()> {
        let log = Log::update(self.jobs.entry(job.id).or_default(), view);
        log.choose(job, &self.options);
        self.is_pipe_closed |= log.catch_up(&mut self.connection).await? == Pipe::Closed;
        Ok(())
    }
}

impl Log {
    /// Records a log's size among a job's `logs`, and returns the log.
    fn update(logs: &mut IndexMap<String, Self>, view: LogView) -> &mut Self {
        let size = view.size;
        let entry = logs.entry(view.path.clone());
        let log = entry.or_insert(Self { offset: view.tail_offset, view, printer: None });
        log.view.size = log.view.size.max(size);
        log
    }

    /// Gives the log a printer, if this view of its job shows that it is one of the chosen logs.
    fn choose(&mut self, job: &JobView, options: &LogOptions) {
        if self.printer.is_none()
            && let Some((member, rank)) = options.choose(job, &self.view)
        {
            let target = if options.stderr_only { OutputStream::Stderr } else { self.view.stream };
            self.printer = Some(LinePrinter::new(target, options.prefix(job, member, rank)));
        }
    }

    /// Prints the log's new bytes. It uses the connection only if there are any.
    async fn catch_up(&mut self, connection: &mut Connection) -> Result<Pipe> {
        if self.printer.is_none() || self.offset >= self.view.size {
            return Ok(Pipe::Open);
        }
        connection.with_client(async |client| Ok(self.print(client).await?)).await
    }

    async fn print(&mut self, client: &mut Client) -> Result<Pipe, ClientError> {
        let Self { view, offset, printer: Some(printer) } = self else { return Ok(Pipe::Open) };
        while *offset < view.size && printer.pipe() == Pipe::Open {
            // This reads past the known size, so that a client that has fallen behind needs no
            // request for each of the updates that wait for it.
            let length = Some(MAX_READ_BYTES);
            let request =
                ReadFile { job: view.job, path: view.path.clone(), offset: *offset, length };
            // Each piece is read whole before it is printed, so that a pager which stops reading
            // leaves no request open.
            let chunks: Vec<_> = match client.download(&request).await {
                Ok(chunks) => chunks.try_collect().await?,
                // A log that has been removed or cannot be read must not keep the others from the user.
                Err(ClientError::Refused(_)) => break,
                Err(error) => return Err(error),
            };
            if chunks.is_empty() {
                break;
            }
            for chunk in chunks {
                *offset += chunk.len() as u64;
                printer.print(&chunk);
            }
        }
        Ok(printer.pipe())
    }

    fn finish(&mut self) {
        if let Some(printer) = &mut self.printer {
            printer.finish();
        }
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
