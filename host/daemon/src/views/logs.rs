//! Makes the views of the daemon's copies of a job's logs.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use itertools::Itertools;
use schedhost_api::views::{LogKind, LogView};
use schedhost_core::{JobId, MemberId};
use schedhost_runtime::JobFolder;

const CHUNK_BYTES: u64 = 256 << 10;

/// Lists a job's logs, with the offset of each one's last `tail` lines.
pub(crate) fn of_job(job: JobId, folder: &JobFolder, tail: Option<usize>) -> Vec<LogView> {
    let mut views = Vec::new();
    for index in numbered_entries(&folder.all_logs()) {
        let member = MemberId { job, index };
        let setup = folder.setup_logs(member).into_iter().map(|logs| (LogKind::Setup, logs));
        let processes = numbered_entries(&folder.member_logs(member));
        let processes =
            processes.map(|index| (LogKind::Process(index), folder.logs(member, index)));
        for (kind, logs) in setup.chain(processes) {
            let view = |file: &Path| {
                // The size is read last, so that it is never below the offset.
                let tail_offset = tail.and_then(|lines| start_of_last_lines(file, lines).ok());
                let view = JobFolder::log_view(member, kind, file, file.metadata().ok()?.len())?;
                Some(LogView { tail_offset: tail_offset.unwrap_or(0), ..view })
            };
            views.extend(view(&logs.stdout));
            views.extend(view(&logs.stderr));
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
