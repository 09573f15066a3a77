//! The settings for one host, as `ssh -G` resolves them.

use std::{env, fmt, io, path::PathBuf, process::Output, time::Duration};

use nix::unistd::{gethostname, getuid};

use crate::{Environment, Error, destination::Destination};

const CONNECT_SECONDS: u32 = 15;
pub const SILENCE_SECONDS: u32 = 30;

/// The `ssh -G` output that is assumed when `ssh` is not installed, and so has no configuration.
const DEFAULTS: &str = "\
identityfile ~/.ssh/id_rsa
identityfile ~/.ssh/id_ecdsa
identityfile ~/.ssh/id_ed25519
userknownhostsfile ~/.ssh/known_hosts
globalknownhostsfile /etc/ssh/ssh_known_hosts";

/// What to do about a host that no known_hosts file lists.
#[derive(Clone, Copy, PartialEq)]
pub enum UnknownHostPolicy {
    Accept,
    Ask,
    Refuse,
    /// The host is accepted, but recorded only after it accepts the login, because another machine
    /// may answer at a rental's address until the rental is up.
    Pin,
}

/// A jump host, or the machine itself.
#[derive(Clone)]
pub struct Hop {
    pub alias: String,
    pub user: String,
    pub host: String,
    pub port: u16,
    pub jumps: Vec<Destination>,
    pub proxy_command: Option<String>,
    pub connect_timeout: Duration,
    /// How long the server may be silent before the connection counts as dead.
    pub silence_timeout: Duration,

    pub host_key_alias: Option<String>,
    /// The user's known_hosts files. A new host is recorded in the first.
    pub known_hosts: Vec<PathBuf>,
    pub global_known_hosts: Vec<PathBuf>,
    pub hash_known_hosts: bool,
    pub unknown_hosts: UnknownHostPolicy,

    /// The authentication methods that the user allows, by their names in the protocol.
    pub methods: Vec<&'static str>,
    pub keys: Vec<PathBuf>,
    pub certificates: Vec<PathBuf>,
    pub identities_only: bool,
    pub agent: Option<PathBuf>,
}

impl Hop {
    /// Parses the `output` of [`Environment::query`].
    pub fn new(
        destination: &Destination,
        output: io::Result<Output>,
        env: &Environment,
    ) -> Result<Self, Error> {
        let cause = match output {
            Ok(output) if output.status.success() => {
                return Self::parse(destination, &String::from_utf8_lossy(&output.stdout), env);
            }
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                return Self::parse(destination, DEFAULTS, env);
            }
            Ok(output) => {
                Vec::from_iter(String::from_utf8_lossy(&output.stderr).lines()).join(", ")
            }
            Err(cause) => cause.to_string(),
        };
        let host = &destination.host;
        Err(Error::permanent(format!("`ssh -G {host}` failed ({cause}); correct ~/.ssh/config")))
    }

    fn parse(destination: &Destination, settings: &str, env: &Environment) -> Result<Self, Error> {
        let all = |name: &'static str| {
            settings.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix(' '))
        };
        let get = |name| all(name).next();
        let set = |name| get(name).filter(|&value| value != "none");
        let number = |name| get(name)?.parse::<u32>().ok().filter(|&number| number > 0);
        let files = |name| {
            split_paths(set(name).unwrap_or_default()).map(|file| env.relocate(file)).collect()
        };

        let alias = destination.host.as_str();
        let host = get("hostname").unwrap_or(alias);
        let user = get("user").or(destination.user.as_deref()).unwrap_or(&env.user);
        let port =
            get("port").and_then(|port| port.parse().ok()).or(destination.port).unwrap_or(22);
        let local_host = || Some(gethostname().ok()?.to_string_lossy().into_owned());
        let token = |letter| match letter {
            '%' => Some("%".to_owned()),
            'd' => Some(env.home.display().to_string()),
            'h' => Some(host.to_owned()),
            'i' => Some(getuid().to_string()),
            'k' => Some(set("hostkeyalias").unwrap_or(alias).to_owned()),
            'L' => local_host()?.split('.').next().map(str::to_owned),
            'l' => local_host(),
            'n' => Some(alias.to_owned()),
            'p' => Some(port.to_string()),
            'r' => Some(user.to_owned()),
            'u' => Some(env.user.clone()),
            _ => None,
        };
        // `ssh -G` does not expand the tokens in key and certificate paths, so they are expanded
        // here.
        let path = |text| env.expand(expand_variables(&expand_tokens(text, token)));

        let silence_timeout = number("serveraliveinterval").map_or(SILENCE_SECONDS, |interval| {
            let probes = number("serveralivecountmax").unwrap_or(SILENCE_SECONDS);
            interval.saturating_mul(probes.saturating_add(1)).min(SILENCE_SECONDS)
        });
        let allowed = |&(method, switch): &(&str, &'static str)| {
            !matches!(get(switch), Some("no" | "false"))
                && get("preferredauthentications").is_none_or(|list| list.contains(method))
        };
        let methods = [
            ("publickey", "pubkeyauthentication"),
            ("keyboard-interactive", "kbdinteractiveauthentication"),
            ("password", "passwordauthentication"),
        ];
        let jumps = set("proxyjump").map(|list| expand_tokens(list, token));

        Ok(Self {
            alias: alias.to_owned(),
            user: user.to_owned(),
            host: host.to_owned(),
            port,
            jumps: (jumps.iter().flat_map(|list| list.split(',')).map(str::parse))
                .collect::<Result<_, _>>()?,
            proxy_command: set("proxycommand").map(|command| expand_tokens(command, token)),
            connect_timeout: seconds(number("connecttimeout").unwrap_or(CONNECT_SECONDS)),
            silence_timeout: seconds(silence_timeout),
            host_key_alias: set("hostkeyalias").map(str::to_owned),
            known_hosts: files("userknownhostsfile"),
            global_known_hosts: files("globalknownhostsfile"),
            hash_known_hosts: get("hashknownhosts") == Some("yes"),
            unknown_hosts: match get("stricthostkeychecking") {
                Some("true" | "yes") => UnknownHostPolicy::Refuse,
                Some("false" | "no" | "accept-new") => UnknownHostPolicy::Accept,
                _ => UnknownHostPolicy::Ask,
            },
            methods: methods.into_iter().filter(allowed).map(|(method, _)| method).collect(),
            keys: all("identityfile").filter(|&file| file != "none").map(path).collect(),
            certificates: all("certificatefile").map(path).collect(),
            identities_only: get("identitiesonly") == Some("yes"),
            agent: match get("identityagent") {
                None | Some("SSH_AUTH_SOCK" | "$SSH_AUTH_SOCK") => env.agent.clone(),
                Some("none") => None,
                Some(socket) => match socket.strip_prefix('$') {
                    Some(variable) => env::var_os(variable).map(PathBuf::from),
                    None => Some(env.relocate(socket)),
                },
            },
        })
    }

    pub fn is_rented(&self) -> bool {
        self.unknown_hosts == UnknownHostPolicy::Pin
    }

    /// Returns the host and port in the form that known_hosts uses.
    pub fn address(&self) -> String {
        if self.port == 22 { self.host.clone() } else { format!("[{}]:{}", self.host, self.port) }
    }
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { alias, user, host, port, .. } = self;
        if alias == host {
            write!(f, "{user}@{host} port {port}")
        } else {
            write!(f, "{alias} ({user}@{host} port {port})")
        }
    }
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

/// Splits a list of paths. `ssh -G` prints them unquoted, so only a space before `/` or `~` is
/// treated as a separator.
fn split_paths(mut list: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let end = [" /", " ~"].iter().filter_map(|gap| list.find(gap)).min().unwrap_or(list.len());
        let (path, rest) = list.split_at(end);
        list = rest.trim_start();
        Some(path).filter(|path| !path.is_empty())
    })
}

/// Replaces each `%x` that `token` knows.
fn expand_tokens(text: &str, token: impl Fn(char) -> Option<String>) -> String {
    let mut expanded = String::new();
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        let token_letter = if c == '%' { chars.next() } else { None };
        match token_letter {
            Some(letter) => expanded += &token(letter).unwrap_or_else(|| format!("%{letter}")),
            None => expanded.push(c),
        }
    }
    expanded
}

/// Replaces each `${NAME}`.
fn expand_variables(text: &str) -> String {
    let parts = text.split_once("${").and_then(|(head, rest)| Some((head, rest.split_once('}')?)));
    let Some((head, (name, tail))) = parts else { return text.to_owned() };
    format!("{head}{}{}", env::var(name).unwrap_or_default(), expand_variables(tail))
}
