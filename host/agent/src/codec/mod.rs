//! The codec process, which does a local-SGD worker's arithmetic on weights: it compresses results,
//! applies updates and merges averages. See docs/contributing/worker-protocol.md.
//!
//! The Python module starts it, and hands it tensors through stdin and stdout. What it holds is of
//! use only to that worker, so it ends when the worker closes its stdin.

mod compressor;
mod floats;
mod model;
mod stream;
mod update;
mod worker;

use std::{
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Write},
    os::fd::AsFd,
    path::PathBuf,
};

use serde::Deserialize;
use serde_json::json;
use stream::{BUFFER_BYTES, TensorReader};
use worker::{Settings, Worker};

use crate::failure::{Context, Result};

/// A request, as one line of JSON. Those that say so are followed by the worker's tensors.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Request {
    /// Takes the job's model from a file of whole weights.
    ReadWeights { path: PathBuf },
    /// Applies an update to the job's model. The reply says whether its checksum was met.
    ReadUpdate { path: PathBuf },
    /// Drops the residuals, which mean nothing if the host did not use the last result.
    DropResiduals,
    /// Replies with the weights from which the worker is to train, or with the job's exact model.
    GetWeights { is_final: bool },
    /// Is followed by tensors, and writes them as a result. With `keep`, they are held for `Merge`.
    WriteResult { path: PathBuf, keep: bool },
    /// Is followed by tensors. Replies with the weights of `GetWeights`, plus the tensors' change
    /// since the result that was kept.
    Merge,
    /// Is followed by tensors, and says how they differ from those at the start of the round. These
    /// are in the file `start`, if this process has never held them.
    Compare { start: PathBuf },
}

pub fn serve() -> Result {
    let duplicate = |stream: &dyn AsFd| stream.as_fd().try_clone_to_owned().map(File::from);
    let serve = || {
        let input = BufReader::with_capacity(BUFFER_BYTES, duplicate(&io::stdin())?);
        let output = BufWriter::with_capacity(BUFFER_BYTES, duplicate(&io::stdout())?);
        serve_requests(input, output)
    };
    match serve() {
        // The worker has ended in the middle of a request, and reports that itself.
        Err(error) if stream::is_closed(&error) => Ok(()),
        outcome => outcome.cannot("exchange", "the worker's weights"),
    }
}

fn serve_requests(mut input: impl BufRead, mut output: impl Write) -> io::Result<()> {
    let Some(settings) = read_line::<Settings>(&mut input)? else { return Ok(()) };
    let mut worker = Worker::new(settings);
    while let Some(request) = read_line(&mut input)? {
        match request {
            Request::ReadWeights { path } => worker.read_weights(stream::open(&path)?)?,
            Request::ReadUpdate { path } => {
                writeln!(output, "{}", json!({ "matches": worker.read_update(&path) }))?;
            }
            Request::DropResiduals => worker.drop_residuals(),
            Request::GetWeights { is_final } => worker.write_weights(is_final, &mut output)?,
            Request::WriteResult { path, keep } => {
                worker.write_result(TensorReader::new(&mut input)?, &path, keep)?;
                writeln!(output, "{}", json!({}))?;
            }
            Request::Merge => worker.merge(TensorReader::new(&mut input)?, &mut output)?,
            Request::Compare { start } => {
                let comparison = worker.compare(TensorReader::new(&mut input)?, &start)?;
                writeln!(output, "{}", json!(comparison))?;
            }
        }
        output.flush()?;
    }
    Ok(())
}

fn read_line<T: for<'a> Deserialize<'a>>(input: &mut impl BufRead) -> io::Result<Option<T>> {
    input.lines().next().map(|line| Ok(serde_json::from_str(&line?)?)).transpose()
}
