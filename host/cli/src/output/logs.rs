//! Prints the host's copies of logs as they grow.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
};

use schedhost_core::{Job, JobId, Member};
use schedhost_fleet::Logs;
use schedhost_runtime::StateFolder;

use super::terminal::{Stderr, Stdout, sanitize};

const CHUNK: u64 = 256 << 10;

/// Which logs to print, and how.
#[derive(Clone, Default)]
pub struct LogOptions {
    pub rank: Option<u32>,
    /// The only attempt to print. With `None`, each job is printed from `first_attempts` on.
    pub attempt: Option<usize>,
    pub first_attempts: BTreeMap<JobId, usize>,
    pub setup: bool,
    /// How many of the existing lines to print. With `None`, all are printed.
    pub tail: Option<usize>,
    /// Whether lines say which job they are from.
    pub shows_job_ids: bool,
    /// Whether stdout is needed for something else.
    pub stderr_only: bool,
}

pub struct LogPrinter {
    state: StateFolder,
    options: LogOptions,
    /// The jobs that have not ended, each with its log streams by path.
    jobs: BTreeMap<JobId, (Job, BTreeMap<PathBuf, Stream>)>,
    pub is_pipe_closed: bool,
}

struct Stream {
    is_stderr: bool,
    /// The text put before each line. With `None`, the bytes pass unchanged.
    prefix: Option<String>,
    offset: u64,
    /// The current line, whose end has not arrived yet.
    partial: Vec<u8>,
}

impl LogPrinter {
    pub fn new(state: &StateFolder, options: LogOptions) -> Self {
        Self { state: state.clone(), options, jobs: BTreeMap::new(), is_pipe_closed: false }
    }

    /// Returns whether the job's bytes pass unchanged, so that nothing else may be drawn among
    /// them.
    pub fn is_raw(&self, job: &Job) -> bool {
        let processes = job.latest_members().map(|member| member.processes.len()).sum::<usize>();
        let may_grow = job.spec.local_sgd.is_some() || job.spec.takes_late_members();
        let is_single = job.spec.slot_count() == 1 || (!may_grow && processes == 1);
        !self.options.shows_job_ids
            && (self.options.rank.is_some()
                || (is_single && job.latest_members().all(|m| m.processes.len() <= 1)))
    }

    /// Stores a job's latest record. If the job has ended, its logs are printed to their end.
    pub fn update(&mut self, job: &Job) {
        let streams = self.jobs.remove(&job.id).map(|(_, streams)| streams);
        let is_new = streams.is_none();
        let mut streams = streams.unwrap_or_default();
        self.discover(job, &mut streams, self.options.tail.filter(|_| is_new));
        if job.ending.is_some() {
            self.print(&mut streams, true);
        } else if !job.members.is_empty() || self.options.tail.is_some() {
            self.jobs.insert(job.id, (job.clone(), streams));
        }
    }

    /// Prints the output that has arrived. If `end` is set, unfinished lines are printed too.
    pub fn print_new_output(&mut self, end: bool) {
        let mut jobs = std::mem::take(&mut self.jobs);
        for (job, streams) in jobs.values_mut() {
            if self.options.setup {
                self.discover(job, streams, None);
            }
            self.print(streams, end);
        }
        self.jobs = jobs;
    }

    /// Returns the text of a progress bar that one of the job's processes is redrawing.
    pub fn redrawn_line(&self, id: JobId) -> Option<String> {
        let redrawn =
            self.jobs.get(&id)?.1.values().find(|stream| stream.partial.contains(&b'\r'))?;
        Some(sanitize(&console::strip_ansi_codes(&String::from_utf8_lossy(last_drawn(
            &redrawn.partial,
        )))))
    }

    fn discover(&self, job: &Job, streams: &mut BTreeMap<PathBuf, Stream>, tail: Option<usize>) {
        let options = &self.options;
        let first = options.first_attempts.get(&job.id).copied().unwrap_or(1);
        let is_chosen = |member: &&Member| {
            options.attempt.map_or(member.attempt >= first, |n| member.attempt == n)
        };
        for member in job.members.iter().filter(is_chosen) {
            for (rank, logs) in self.logs_of(member) {
                if options.rank.is_some_and(|wanted| wanted != rank) {
                    continue;
                }
                for (path, is_stderr) in [(logs.stdout, options.stderr_only), (logs.stderr, true)] {
                    streams.entry(path).or_insert_with_key(|path| Stream {
                        is_stderr,
                        prefix: self.prefix(job, member, rank),
                        offset: tail.and_then(|lines| start_of_last(path, lines).ok()).unwrap_or(0),
                        partial: Vec::new(),
                    });
                }
            }
        }
    }

    /// Returns a member's logs, each with its rank.
    fn logs_of(&self, member: &Member) -> Vec<(u32, Logs)> {
        let folder = self.state.job(member.id.job);
        if self.options.setup {
            return folder.setup_logs(member.id).into_iter().map(|l| (member.slot(), l)).collect();
        }
        let ranks = member.processes.iter().map(|process| process.plan.rank);
        ranks.zip((0..).map(|index| folder.logs(member.id, index))).collect()
    }

    fn prefix(&self, job: &Job, member: &Member, rank: u32) -> Option<String> {
        let is_single = job.spec.slot_count() == 1 && member.processes.len() <= 1;
        let rank = match job.spec.slot_name(member.slot()) {
            _ if job.spec.roles.len() == 1 => rank.to_string(),
            name if member.processes.len() > 1 => format!("{name}, rank {rank}"),
            name => name,
        };
        (!self.is_raw(job)).then(|| match (self.options.shows_job_ids, is_single) {
            (false, _) => format!("[{rank}] "),
            (true, true) => format!("[job {}] ", job.id),
            (true, false) => format!("[job {}.{rank}] ", job.id),
        })
    }

    fn print(&mut self, streams: &mut BTreeMap<PathBuf, Stream>, end: bool) {
        // The logs are sorted by member, which is the order of time. Comparing lengths first puts
        // `10` after `9`.
        let mut streams: Vec<_> = streams.iter_mut().collect();
        streams.sort_by_key(|(path, stream)| {
            (path.as_os_str().len(), path.parent(), stream.is_stderr)
        });
        for (path, stream) in streams {
            let written = stream.print(path, end);
            self.is_pipe_closed |=
                written.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
        }
    }
}

impl Stream {
    fn print(&mut self, path: &Path, end: bool) -> io::Result<()> {
        let size = path.metadata().map_or(0, |file| file.len());
        while self.offset < size {
            let chunk = read(path, self.offset, CHUNK.min(size - self.offset))?;
            self.offset += chunk.len() as u64;
            self.print_chunk(&chunk)?;
        }
        if end && !self.partial.is_empty() { self.print_chunk(b"\n") } else { Ok(()) }
    }

    fn print_chunk(&mut self, bytes: &[u8]) -> io::Result<()> {
        let Some(prefix) = &self.prefix else { return self.write(bytes) };
        let mut text = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.partial.extend(piece.strip_suffix(b"\n").unwrap_or(piece));
            if self.partial.len() as u64 > CHUNK {
                let line = self.partial.trim_ascii_end();
                let last_redraw = line.iter().rposition(|&byte| byte == b'\r').unwrap_or(0);
                self.partial.drain(..last_redraw);
            }
            if piece.ends_with(b"\n") || self.partial.len() as u64 > CHUNK {
                text.extend([prefix.as_bytes(), last_drawn(&self.partial), b"\n"].concat());
                self.partial.clear();
            }
        }
        self.write(&text)
    }

    fn write(&self, bytes: &[u8]) -> io::Result<()> {
        if self.is_stderr { Stderr.write_all(bytes) } else { Stdout.write_all(bytes) }
    }
}

/// Returns the last version of a line that was redrawn with carriage returns.
fn last_drawn(line: &[u8]) -> &[u8] {
    line.rsplit(|&byte| byte == b'\r').find(|text| !text.is_empty()).unwrap_or_default()
}

fn read(path: &Path, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let (mut file, mut bytes) = (File::open(path)?, vec![0; length as usize]);
    file.seek(SeekFrom::Start(offset))?;
    file.read_exact(&mut bytes).map(|()| bytes)
}

/// Returns the offset of a file's last `lines` lines, searching from its end. Each redraw of a line
/// counts as a line.
fn start_of_last(path: &Path, mut lines: usize) -> io::Result<u64> {
    let size = path.metadata()?.len();
    let mut end = size;
    let mut following = None;
    while end > 0 && lines > 0 {
        let start = end.saturating_sub(CHUNK);
        for (index, &byte) in read(path, start, end - start)?.iter().enumerate().rev() {
            let ends_line = byte == b'\n' || (byte == b'\r' && following != Some(b'\n'));
            lines -= usize::from(ends_line && following.is_some());
            if lines == 0 {
                return Ok(start + index as u64 + 1);
            }
            following = Some(byte);
        }
        end = start;
    }
    Ok(end)
}
