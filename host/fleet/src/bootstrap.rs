//! Turns a shell on a machine into a running agent: see `boot/start-agent.sh`.

use std::{borrow::Cow, env, fs, sync::LazyLock, time::Duration};

use schedhost_protocol::{GREETING, ProtocolError};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    time::timeout,
};

use crate::{
    Error, MachineSpec,
    error::{TryError, blocking, sanitize},
    quote::command_line,
    transport::Duplex,
};

/// The agents for Linux, each with the names that `uname -m` gives its processor.
pub(crate) static EMBEDDED: [(&[&str], &[u8]); 2] = [
    (&["x86_64"], include_bytes!("../agents/linux-x86_64")),
    (&["aarch64", "arm64"], include_bytes!("../agents/linux-aarch64")),
];
static EMBEDDED_HASHES: LazyLock<[String; 2]> =
    LazyLock::new(|| EMBEDDED.map(|(_, binary)| content_hash(binary)));

const STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// The limit on what a login script prints.
const MAX_NOISE_BYTES: u64 = 1 << 20;
const UPLOAD_CHUNK_BYTES: usize = 64 << 10;

pub(crate) type AgentStream = BufReader<Box<dyn Duplex>>;

/// Starts the agent, after uploading it if need be. The stream then carries frames.
pub(crate) async fn start_agent(
    shell: Box<dyn Duplex>,
    spec: &MachineSpec,
) -> Result<AgentStream, TryError> {
    let token = format!("{:032x}", fastrand::u128(..));
    let mut shell = Shell { stream: BufReader::new(shell), token };
    let script = include_str!("../boot/start-agent.sh");
    let greeting = format!("token={}\n{script}\nsay \"$(uname -sm)\"", shell.token);
    let platform = shell.ask(&greeting).await.map_err(|_| {
        TryError::link("logged in, but got no working `sh`; check that `ssh HOST sh` gives one")
    })?;

    let answer = match &spec.agent {
        Some(path) => shell.ask(&command_line(["start_custom", path])).await?,
        None => {
            let (hash, binary) = agent_for(&platform).await?;
            let size = binary.len().to_string();
            let start = command_line(["start_embedded", &spec.workdir, &hash, &size]);
            match shell.ask(&start).await? {
                answer if answer == "upload" => shell.upload(&binary).await?,
                answer => answer,
            }
        }
    };
    if answer != "started" {
        return Err(explain(&answer, spec).into());
    }
    if shell.read_line().await? != GREETING {
        return Err(Error::on_machine(
            "its `agent` was built from another version of schedhost; build it again from this one",
        )
        .into());
    }
    Ok(shell.stream)
}

/// Returns the agent for a platform as `uname -sm` names it, and the agent's hash.
async fn agent_for(platform: &str) -> Result<(String, Cow<'static, [u8]>), Error> {
    let (system, processor) = platform.split_once(' ').unwrap_or_default();
    let embedded = EMBEDDED.iter().position(|(processors, _)| processors.contains(&processor));
    if let Some(index) = embedded.filter(|_| system == "Linux") {
        return Ok((EMBEDDED_HASHES[index].clone(), EMBEDDED[index].1.into()));
    }
    let own = rustix::system::uname();
    if system.as_bytes() != own.sysname().to_bytes()
        || processor.as_bytes() != own.machine().to_bytes()
    {
        return Err(Error::on_machine(format!(
            "schedhost has no agent for {platform}; build `schedhost-agent` on the machine, and \
             name it in the machine's `agent` key"
        )));
    }
    blocking(|| {
        let binary = env::current_exe().and_then(fs::read).map_err(Error::on_host)?;
        Ok((content_hash(&binary), binary.into()))
    })
    .await
}

/// Returns a text that changes whenever an embedded agent does.
pub(crate) fn embedded_version() -> String {
    content_hash(EMBEDDED_HASHES.concat().as_bytes())
}

fn content_hash(binary: &[u8]) -> String {
    blake3::hash(binary).to_hex()[..16].to_owned()
}

fn explain(answer: &str, spec: &MachineSpec) -> Error {
    let failure = answer.strip_prefix("failed ").unwrap_or(answer);
    Error::on_machine(match (failure.split_once(' ').unwrap_or((failure, "")), &spec.agent) {
        (("run", why), Some(path)) => {
            format!("the agent {path} does not run ({why}); correct the machine's `agent` key")
        }
        (("run", why), None) => format!(
            "the agent does not run there ({why}); if that disk is mounted `noexec`, set \
             `workdir` to a folder on another, or install the agent elsewhere and set `agent`"
        ),
        (("owner", folder), _) => {
            format!("{folder} belongs to another user; remove it, or set another `workdir`")
        }
        ((_, why), _) => format!(
            "the agent cannot be uploaded ({why}); make room there, or set another `workdir`"
        ),
    })
}

struct Shell {
    stream: AgentStream,
    /// The first word of each line that is meant for the host.
    token: String,
}

impl Shell {
    /// Runs a command, and returns the next thing that it says.
    async fn ask(&mut self, command: &str) -> Result<String, TryError> {
        // The braces turn a command that a lost connection cuts short into a syntax error.
        self.write(format!("{{\n{command}\n}}\n").as_bytes()).await?;
        self.read_answer().await
    }

    async fn upload(&mut self, binary: &[u8]) -> Result<String, TryError> {
        for chunk in binary.chunks(UPLOAD_CHUNK_BYTES) {
            if self.write(chunk).await.is_err() {
                // The answer may still say why the write failed.
                break;
            }
        }
        self.read_answer().await
    }

    async fn write(&mut self, bytes: &[u8]) -> Result<(), TryError> {
        let write = async {
            self.stream.write_all(bytes).await?;
            self.stream.flush().await
        };
        let written = timeout(STALL_TIMEOUT, write).await;
        written.map_err(|_| TryError::stalled(STALL_TIMEOUT))?.map_err(TryError::link)
    }

    async fn read_answer(&mut self) -> Result<String, TryError> {
        let mut noise_bytes = 0;
        while noise_bytes < MAX_NOISE_BYTES {
            let line = self.read_line().await?;
            if let Some(answer) = line.strip_prefix(&self.token) {
                return Ok(answer.trim().to_owned());
            }
            noise_bytes += line.len() as u64 + 1;
        }
        Err(Error::invalid_reply("its login prints without end").into())
    }

    async fn read_line(&mut self) -> Result<String, TryError> {
        let mut line = Vec::new();
        let mut stream = (&mut self.stream).take(MAX_NOISE_BYTES);
        let read = timeout(STALL_TIMEOUT, stream.read_until(b'\n', &mut line)).await;
        match read.map_err(|_| TryError::stalled(STALL_TIMEOUT))?.map_err(TryError::link)? {
            0 => Err(TryError::link(ProtocolError::Closed)),
            _ => Ok(sanitize(&line)),
        }
    }
}
