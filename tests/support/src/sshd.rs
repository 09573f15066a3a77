//! A real OpenSSH server that belongs to one test.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::Mutex,
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{
    process::{self, output, status},
    suite, wait,
};

/// This variable is set in every session, so that the processes that a session left can be found.
const SESSION_MARKER: &str = "SCHEDHOST_TEST_SSHD";

/// An sshd on a loopback port that accepts the current user's login with [`key`](Self::key).
///
/// Dropping it ends the server and every process started through it.
pub struct Sshd {
    folder: TempDir,
    port: u16,
    user: String,
    listener: Mutex<Option<Child>>,
}

impl Sshd {
    /// Starts a server with OpenSSH's default limits.
    pub fn start() -> Self {
        Self::with_config(&[])
    }

    /// Starts a server whose `sshd_config` has these `lines` in place of the defaults.
    pub fn with_config(lines: &[&str]) -> Self {
        Self::prepare(lines).listen()
    }

    /// Starts a server that also accepts `password`, through a shadow file in its own mount
    /// namespace.
    ///
    /// Returns `None` unless root, `unshare` and `openssl` are all available.
    pub fn with_password(password: &str, lines: &[&str]) -> Option<Self> {
        let openssl = suite::program("openssl")?;
        Command::new("unshare")
            .args(["-m", "true"])
            .output()
            .ok()
            .filter(|output| output.status.success())?;
        let sshd = Self::prepare(&[lines, &["PasswordAuthentication yes"]].concat());
        let hash = output(Command::new(openssl).args(["passwd", "-6", password]));
        sshd.write("shadow", &format!("{}:{hash}:19000:0:99999:7:::\n", sshd.user));
        let pam = "auth required pam_unix.so nodelay\n\
                   account required pam_permit.so\n\
                   session required pam_permit.so\n";
        sshd.write("pam.d/sshd", pam);
        Some(sshd.listen())
    }

    /// Returns the server's port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Returns the user who may log in.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// Returns the server's address as `user@127.0.0.1:port`.
    pub fn destination(&self) -> String {
        self.destination_at(self.port)
    }

    /// Returns the destination through another port, such as a relay's.
    pub fn destination_at(&self, port: u16) -> String {
        format!("{}@127.0.0.1:{port}", self.user)
    }

    /// Returns the path of a private key that the server accepts.
    pub fn key(&self) -> PathBuf {
        self.path("client_key")
    }

    /// Returns the path of a known_hosts file that lists the server for any port of 127.0.0.1.
    pub fn known_hosts(&self) -> PathBuf {
        self.path("known_hosts")
    }

    /// Returns a block for `~/.ssh/config` that makes `alias` reach the server.
    pub fn host_block(&self, alias: &str) -> String {
        let port = self.port();
        let key = self.key();
        let known_hosts = self.known_hosts();
        format!(
            "Host {alias}\n HostName 127.0.0.1\n Port {port}\n IdentityFile {key:?}\n \
             UserKnownHostsFile {known_hosts:?}\n"
        )
    }

    /// Returns the sessions' `HOME`.
    pub fn home(&self) -> PathBuf {
        self.path("home")
    }

    /// Returns the server's Ed25519 host key, as `ssh-ed25519 BASE64`.
    pub fn host_key(&self) -> String {
        public_key(&self.path("host_key"))
    }

    /// Adds a line to authorized_keys.
    pub fn authorize(&self, line: &str) {
        let earlier = fs::read_to_string(self.path("authorized_keys")).unwrap_or_default();
        self.write("authorized_keys", &format!("{earlier}{line}\n"));
    }

    /// Returns what the server has logged so far.
    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }

    /// Ends the server and its sessions. The processes that they started are not signalled.
    pub fn stop(&self) {
        let Some(mut listener) = self.listener.lock().expect("not poisoned").take() else { return };
        // The listener is frozen first, so that it forks no session while the sessions are listed.
        let root = Pid::from_child(&listener);
        let _ = kill_process(root, Signal::STOP);
        let servers = servers_under(root);
        for &server in &servers {
            let _ = kill_process(server, Signal::KILL);
        }
        let _ = listener.wait();
        wait::until("the sessions end", || servers.iter().all(|&pid| status(pid).is_none()));
    }

    /// Stops the server if it runs, and starts it again on the same port.
    pub fn restart(&self) {
        self.stop();
        assert!(self.launch(), "sshd did not start again: {}", self.log());
    }

    fn prepare(lines: &[&str]) -> Self {
        let folder = TempDir::with_prefix("sshd-").expect("a temporary folder");
        let user = output(Command::new("id").arg("-un"));
        let sshd = Self { folder, port: 0, user, listener: Mutex::default() };
        keygen(&sshd.path("host_key"), &[]);
        keygen(&sshd.key(), &[]);
        sshd.authorize(&public_key(&sshd.key()));
        sshd.write("known_hosts", &format!("[127.0.0.1]:* {}\n", sshd.host_key()));
        // sshd starts a session in the account's real home, whatever HOME says.
        sshd.write("home/.bashrc", "cd\n");
        sshd.write("home/.zshenv", "cd\n");
        sshd.write("config", &sshd.config(lines));
        // An sshd that runs as root requires this empty folder. Other users neither need it nor may
        // create it.
        let _ = fs::create_dir_all("/run/sshd");
        sshd
    }

    fn config(&self, lines: &[&str]) -> String {
        let folder = self.folder.path().display();
        let keyword = |line: &str| line.split([' ', '=']).next().map(str::to_lowercase);
        // Only the first SetEnv line counts, so they are merged.
        let variables: Vec<_> =
            lines.iter().filter_map(|line| line.strip_prefix("SetEnv ")).collect();
        let variables = variables.join(" ");
        let environment =
            format!(r#"SetEnv {variables} "HOME={folder}/home" "{SESSION_MARKER}={folder}""#);
        let defaults = format!(
            r#"ListenAddress 127.0.0.1
HostKey "{folder}/host_key"
AuthorizedKeysFile "{folder}/authorized_keys"
PidFile "{folder}/pid"
StrictModes no
UsePAM no
PermitRootLogin yes
PermitUserRC no
PasswordAuthentication no
KbdInteractiveAuthentication no"#
        );
        let global = lines.iter().take_while(|line| !line.starts_with("Match "));
        let overridden: Vec<_> = global.map(|line| keyword(line)).collect();
        let defaults = defaults.lines().filter(|line| !overridden.contains(&keyword(line)));
        let all = [environment.as_str()].into_iter().chain(defaults).chain(lines.iter().copied());
        all.flat_map(|line| [line, "\n"]).collect()
    }

    fn listen(mut self) -> Self {
        for _ in 0..10 {
            // The port is below the ephemeral range, so that no outgoing connection takes it while
            // the server is stopped.
            self.port = fastrand::u16(10_000..32_000);
            if self.launch() {
                return self;
            }
        }
        panic!("sshd did not start: {}", self.log());
    }

    /// Starts the server process, and returns whether it is listening.
    fn launch(&self) -> bool {
        let program = suite::program("sshd").expect("sshd is installed");
        let mut command = Command::new(&program);
        if self.path("shadow").exists() {
            let script = r#"mount --bind "$0/shadow" /etc/shadow &&
                            mount --bind "$0/pam.d" /etc/pam.d && exec "$@""#;
            command = Command::new("unshare");
            command.args(["-m", "sh", "-c", script]).arg(self.folder.path()).arg(program);
        }
        let log = fs::File::options().create(true).append(true).open(self.path("log"));
        let _ = fs::remove_file(self.path("pid"));
        let mut listener = command
            .args(["-D", "-e", "-p", &self.port.to_string(), "-f"])
            .arg(self.path("config"))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.expect("the log is writable"))
            .spawn()
            .expect("sshd runs");
        // The pid file is written once the port is bound.
        let listens = wait::for_value("sshd listens or gives up", || match listener.try_wait() {
            Ok(None) => self.path("pid").exists().then_some(true),
            _ => Some(false),
        });
        *self.listener.lock().expect("not poisoned") = listens.then_some(listener);
        listens
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.path(name);
        let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
        folder.and_then(|()| fs::write(path, text)).expect("the server's folder is writable");
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        self.stop();
        let marker = format!("{SESSION_MARKER}={}", self.folder.path().display());
        wait::until("what the sessions started has ended", || {
            let mut killed = 0;
            for pid in process::all().filter(|&pid| process::has_variable(pid, &marker)) {
                if kill_process(pid, Signal::KILL).is_ok() {
                    killed += 1;
                }
            }
            killed == 0
        });
    }
}

/// Makes a key pair at `path`: Ed25519 with no passphrase, unless `options` say otherwise.
pub fn keygen(path: &Path, options: &[&str]) {
    let defaults = ["-q", "-t", "ed25519", "-N", "", "-C", ""];
    output(Command::new("ssh-keygen").args(defaults).args(options).arg("-f").arg(path));
}

/// Returns the public half of the key that [`keygen`] made at `path`, as `TYPE BASE64`.
pub fn public_key(path: &Path) -> String {
    let line = fs::read_to_string(path.with_added_extension("pub")).expect("the key has a .pub");
    line.trim().to_owned()
}

/// Returns `root` and the sshd processes that descend from it.
fn servers_under(root: Pid) -> Vec<Pid> {
    let serves = |&pid: &Pid| {
        status(pid).is_some_and(|(name, parent)| parent == root && name.starts_with("sshd"))
    };
    process::all().filter(serves).flat_map(servers_under).chain([root]).collect()
}
