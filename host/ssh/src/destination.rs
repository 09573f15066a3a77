//! Parses a host as it is written on a command line or in `ProxyJump`.

use std::str::FromStr;

use crate::Error;

/// `[ssh://][user@]host[:port]`, where the host may be an alias or an IPv6 address.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub user: Option<String>,
    pub host: String,
    pub port: Option<u16>,
}

impl Destination {
    /// Returns the final arguments of an `ssh` command line for this destination.
    pub fn args(&self) -> Vec<String> {
        let user = self.user.iter().flat_map(|user| ["-l".to_owned(), user.clone()]);
        let port = self.port.iter().flat_map(|port| ["-p".to_owned(), port.to_string()]);
        user.chain(port).chain(["--".to_owned(), self.host.clone()]).collect()
    }

    fn parse(text: &str) -> Option<Self> {
        let text = text.strip_prefix("ssh://").unwrap_or(text);
        let (user, address) = text.rsplit_once('@').map_or((None, text), |(u, a)| (Some(u), a));
        let (host, port) = match (address.strip_prefix('['), address.split_once(':')) {
            (Some(bracketed), _) => match bracketed.split_once(']')? {
                (host, "") => (host, None),
                (host, rest) => (host, Some(rest.strip_prefix(':')?)),
            },
            (None, Some((host, port))) if !port.contains(':') => (host, Some(port)),
            (None, _) => (address, None),
        };
        let port = port.map(|port| port.parse().ok().filter(|&port| port > 0).ok_or(()));
        let port = port.transpose().ok()?;
        (is_plain(host) && !host.contains('\\') && user.is_none_or(is_plain)).then(|| Self {
            user: user.map(str::to_owned),
            host: host.to_owned(),
            port,
        })
    }
}

/// Returns whether `name` can be neither an option to `ssh` nor shell syntax in a `ProxyCommand`.
fn is_plain(name: &str) -> bool {
    let special = |c: char| c.is_whitespace() || c.is_control() || "'\"`$;&|<>(){},".contains(c);
    !name.is_empty() && !name.starts_with('-') && !name.contains(special)
}

impl FromStr for Destination {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text).ok_or_else(|| {
            Error::permanent(format!(
                "{text:?} is not an ssh destination; \
                 write an alias from ~/.ssh/config or [user@]host[:port]"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_becomes_arguments() {
        for (text, args) in [
            ("lab", "-- lab"),
            ("me@lab:2222", "-l me -p 2222 -- lab"),
            ("ssh://me@corp.org@lab", "-l me@corp.org -- lab"),
            (r"CORP\me@lab", r"-l CORP\me -- lab"),
            ("[::1]:2222", "-p 2222 -- ::1"),
            ("me@[::1]", "-l me -- ::1"),
            ("fe80::1%eth0", "-- fe80::1%eth0"),
        ] {
            assert_eq!(text.parse::<Destination>().unwrap().args().join(" "), args);
        }
    }

    #[test]
    fn options_shell_syntax_and_bad_ports_are_refused() {
        let options = ["-oProxyCommand=x", "-l@lab", "me@-lab"];
        let syntax = ["a b", "a;b", "$(a)@lab", "a\nb"];
        let broken = ["", "@lab", "me@", "lab:", "lab:0", "lab:65536", "[::1", "[::1]22"];
        for text in [&options[..], &syntax, &broken].concat() {
            assert!(text.parse::<Destination>().is_err(), "{text}");
        }
    }
}
