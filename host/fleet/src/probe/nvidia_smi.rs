//! Asks nvidia-smi which GPUs a machine has.

use schedhost_core::Device;
use schedhost_protocol::command::{BaseEnvironment, Command, Output};

use crate::{
    Error,
    error::{TryError, sanitize},
    link::{MAX_TEXT_BYTES, quick_run, stdout_of},
    session::Session,
};

/// What nvidia-smi printed.
#[derive(Default)]
pub(super) enum GpuReport {
    #[default]
    NotInstalled,
    Failed(String),
    Listed {
        /// This has one line for each GPU, which [`parse_gpu`] reads.
        table: String,
        /// The output of `nvidia-smi -L`, which also has the MIG instances.
        listing: String,
    },
}

pub(super) async fn list_gpus(session: &Session) -> Result<GpuReport, TryError> {
    let query = ["--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits"];
    let output = run(session, &query).await?;
    let table = stdout_of(&output);
    Ok(match output.code {
        _ if output.has_timed_out => return Err(Error::on_machine("nvidia-smi hangs").into()),
        Output::NOT_FOUND => GpuReport::NotInstalled,
        // A program whose output is cut off dies of that, and its list is long enough.
        code if code == 0 || output.stdout.len() >= MAX_TEXT_BYTES => {
            GpuReport::Listed { table, listing: stdout_of(&run(session, &["-L"]).await?) }
        }
        _ => {
            let printed = table + &String::from_utf8_lossy(&output.stderr);
            let first_line = sanitize(printed.lines().next().unwrap_or_default().as_bytes());
            GpuReport::Failed(format!("nvidia-smi failed: {first_line}"))
        }
    })
}

pub(super) async fn run(session: &Session, arguments: &[&str]) -> Result<Output, TryError> {
    let command = Command::new(["nvidia-smi"]).arguments(arguments.iter().copied());
    session.call(quick_run(BaseEnvironment::default(), command)).await
}

/// Parses `0, GPU-1a2b, 24564, NVIDIA GeForce RTX 4090`.
pub(super) fn parse_gpu(line: &str, machine_memory_mib: u64) -> Option<(&str, Device)> {
    let mut fields = line.splitn(4, ',').map(str::trim);
    let index = fields.next()?.parse().ok()?;
    let uuid = fields.next().filter(|uuid| uuid.len() <= 256)?;
    let memory_mib = match fields.next()?.trim_matches(['[', ']']) {
        // A GPU with unified memory, such as a GB10 or a Jetson, has none but the machine's.
        "N/A" | "Not Supported" => machine_memory_mib,
        amount => amount.parse().unwrap_or(0),
    };
    Some((uuid, Device { index, model: sanitize(fields.next()?.as_bytes()), memory_mib }))
}
