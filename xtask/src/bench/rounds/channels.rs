//! Measures the least that a round over SSH can cost. OpenSSH's own client, with its channels
//! already open, moves a model's bytes to each server and back. Neither end stores what it gets.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use schedhost_test_support::sshd::Sshd;

/// The cipher that schedhost prefers.
const CIPHER: &str = "aes128-gcm@openssh.com";

pub struct Channel {
    ssh: Child,
    model: PathBuf,
    bytes: u64,
}

impl Channel {
    pub fn open(server: &Sshd, bytes: u64) -> Result<Self> {
        let model = server.home().join("model");
        io::copy(&mut File::open("/dev/urandom")?.take(bytes), &mut File::create(&model)?)?;
        let mut ssh = Command::new("ssh");
        ssh.args(["-F", "none", "-o", "BatchMode=yes", "-o", "IdentityAgent=none", "-c", CIPHER]);
        ssh.args(["-p", &server.port().to_string(), "-i"]).arg(server.key());
        ssh.arg(format!("-oUserKnownHostsFile={}", server.known_hosts().display()));
        ssh.arg(format!("{}@127.0.0.1", server.user())).arg(format!(
            "while read -r _; do dd bs=256k count={bytes} iflag=count_bytes,fullblock \
             of=/dev/null status=none; cat '{}'; done",
            model.display()
        ));
        let ssh = ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        Ok(Self { ssh, model, bytes })
    }

    fn round_trip(&mut self) -> Result<()> {
        let input = self.ssh.stdin.as_mut().context("ssh has no stdin")?;
        input.write_all(b"\n")?;
        io::copy(&mut File::open(&self.model)?, input)?;
        let mut output = self.ssh.stdout.as_mut().context("ssh has no stdout")?.take(self.bytes);
        ensure!(io::copy(&mut output, &mut File::create("/dev/null")?)? == self.bytes, "ssh ended");
        Ok(())
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.ssh.wait().ok();
        fs::remove_file(&self.model).ok();
    }
}

/// Times one round trip on all channels at once.
pub fn round(channels: &mut [Channel]) -> Result<Duration> {
    let start = Instant::now();
    thread::scope(|scope| {
        let threads =
            Vec::from_iter(channels.iter_mut().map(|channel| scope.spawn(|| channel.round_trip())));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
    })?;
    Ok(start.elapsed())
}
