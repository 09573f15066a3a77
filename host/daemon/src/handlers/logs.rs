//! Lists the daemon's copies of jobs' logs. Their bytes are read like those of any other file.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use itertools::Itertools;
use schedhost_api::{
    requests::ListLogs,
    views::{LogKind, LogView, OutputStream},
};
use schedhost_core::{JobId, MemberId};
use schedhost_runtime::{JobFolder, StateFolder};
use tokio::task::spawn_blocking;

use crate::error::Result;

const CHUNK_BYTES: u64 = 256 << 10;

pub(crate) async fn list(state: Arc<StateFolder>, request: ListLogs) -> Result<Vec<LogView>> {
    let list = move || {
        let logs = request.jobs.iter().map(|&id| logs_of_job(id, &state.job(id), request.tail));
        logs.concat()
    };
    Ok(spawn_blocking(list).await?)
}

fn logs_of_job(job: JobId, folder: &JobFolder, tail: Option<usize>) -> Vec<LogView> {
    let mut views = Vec::new();
    for index in numbered_entries(&folder.all_logs()) {
        let member = MemberId { job, index };
        let setup = folder.setup_logs(member).into_iter().map(|logs| (LogKind::Setup, logs));
        let processes = numbered_entries(&folder.member_logs(member));
        let processes =
            processes.map(|index| (LogKind::Process(index), folder.logs(member, index)));
        for (kind, logs) in setup.chain(processes) {
            let view = |stream, file: PathBuf| {
                let tail_offset = tail.and_then(|lines| start_of_last_lines(&file, lines).ok());
                Some(LogView {
                    job,
                    member: index,
                    kind,
                    stream,
                    path: file.strip_prefix(folder.path()).ok()?.to_str()?.to_owned(),
                    size: file.metadata().ok()?.len(),
                    tail_offset: tail_offset.unwrap_or(0),
                })
            };
            views.extend(view(OutputStream::Stdout, logs.stdout));
            views.extend(view(OutputStream::Stderr, logs.stderr));
        }
    }
    views
}

/// Returns the numbers that name a folder's entries, apart from their extensions, in rising order.
fn numbered_entries(folder: &Path) -> impl Iterator<Item = usize> + use<> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.path().file_stem()?.to_str()?.parse().ok());
    numbers.sorted().dedup()
}

/// Returns the offset of a file's last `lines` lines, searching from its end. Each redraw of a line
/// counts as a line.
fn start_of_last_lines(path: &Path, mut lines: usize) -> io::Result<u64> {
    let file = File::open(path)?;
    let mut end = file.metadata()?.len();
    let mut next_byte = None;
    while end > 0 && lines > 0 {
        let start = end.saturating_sub(CHUNK_BYTES);
        let mut chunk = vec![0; (end - start) as usize];
        file.read_exact_at(&mut chunk, start)?;
        for (index, &byte) in chunk.iter().enumerate().rev() {
            let ends_line = byte == b'\n' || (byte == b'\r' && next_byte != Some(b'\n'));
            // A line ending that is the file's last byte begins no further line.
            if ends_line && next_byte.is_some() {
                lines -= 1;
            }
            if lines == 0 {
                return Ok(start + index as u64 + 1);
            }
            next_byte = Some(byte);
        }
        end = start;
    }
    Ok(end)
}
