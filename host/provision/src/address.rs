//! Blocks requests to link-local and metadata addresses, whatever has been granted.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use url::{Host, Url};

/// Metadata services outside the link-local ranges: Alibaba's, Azure's, Amazon's and Google's.
const METADATA: [IpAddr; 4] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

#[derive(Debug, thiserror::Error)]
#[error("{0} is a link-local or metadata address, to which nothing is ever sent")]
pub struct Forbidden(String);

fn is_forbidden(address: IpAddr) -> bool {
    match address.to_canonical() {
        address if METADATA.contains(&address) => true,
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// Rejects a URL whose host is forbidden, without a DNS lookup. [`Resolver`] checks the addresses
/// that names resolve to.
pub fn check(url: &Url) -> Result<(), Forbidden> {
    let is_refused = match url.host() {
        Some(Host::Ipv4(address)) => is_forbidden(address.into()),
        Some(Host::Ipv6(address)) => is_forbidden(address.into()),
        Some(Host::Domain(name)) => {
            matches!(name.trim_end_matches('.'), "metadata" | "metadata.google.internal")
        }
        None => false,
    };
    if is_refused { Err(Forbidden(url.host_str().unwrap_or_default().to_owned())) } else { Ok(()) }
}

pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

/// A wrapper around the system's resolver. It checks the same addresses that the client then
/// connects to, so a second lookup cannot return different ones.
pub struct Resolver;

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let found: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            if found.iter().any(|address| is_forbidden(address.ip())) {
                return Err(Forbidden(name.as_str().to_owned()).into());
            }
            Ok(Box::new(found.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This test only checks text, and does not look up or send anything.
    #[test]
    fn link_local_and_metadata_hosts_are_known_in_every_spelling() {
        let passes = |host| check(&format!("http://{host}/").parse().expect("a URL")).is_ok();
        let link_local = ["169.254.7.7", "0xa9fe0707", "[::ffff:169.254.7.7]", "[fe80::7]"];
        for host in link_local.into_iter().chain(["[fd00:ec2::254]", "Metadata.Google.Internal."]) {
            assert!(!passes(host), "{host}");
        }
        for host in ["127.0.0.1", "192.0.2.7", "[2001:db8::7]", "metadata.example.org"] {
            assert!(passes(host), "{host}");
        }
    }
}
