//! Deserializes `configs.yaml`.
//!
//! Scalars are read as the text that was typed, so a server `1` or a password `007` stays as it
//! is. A null counts as absent, and unknown keys are ignored as custom properties. Checks happen
//! inside the visitors, where the parser still knows the line and the key.

use std::{fmt, num::NonZeroU16};

use indexmap::IndexMap;
use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor, value::MapAccessDeserializer},
};

use super::server::Server;

#[derive(Default, Deserialize)]
#[serde(expecting = "a mapping with `name` and `servers`")]
pub struct Configs {
    pub name: Option<String>,
    pub exclude_file: Option<String>,
    servers: Option<IndexMap<String, UnnamedServer>>,
}

impl Configs {
    pub fn parse(text: &str) -> Result<Self, serde_norway::Error> {
        serde_norway::from_str(text).map(Option::unwrap_or_default)
    }

    pub fn into_servers(self) -> Vec<Server> {
        let servers = self.servers.into_iter().flatten();
        servers.map(|(name, UnnamedServer(server))| Server { name, ..server }).collect()
    }
}

/// A server's keys, or some of them that it inherits through YAML's `<<`.
#[derive(Default, Deserialize)]
struct Keys {
    hostname: Option<String>,
    username: Option<String>,
    private_key: Option<String>,
    password: Option<String>,
    port: Option<Port>,
    #[serde(rename = "<<")]
    inherited: Option<Inherited>,
}

impl Keys {
    /// Reads a mapping and merges in the keys that it inherits.
    fn read<'de, A: MapAccess<'de>>(map: A) -> Result<Self, A::Error> {
        let mut keys = Self::deserialize(MapAccessDeserializer::new(map))?;
        let inherited = keys.inherited.take().map(|Inherited(keys)| *keys).unwrap_or_default();
        Ok(keys.or(inherited))
    }

    fn or(self, other: Self) -> Self {
        Self {
            hostname: self.hostname.or(other.hostname),
            username: self.username.or(other.username),
            private_key: self.private_key.or(other.private_key),
            password: self.password.or(other.password),
            port: self.port.or(other.port),
            inherited: None,
        }
    }
}

/// A server that lacks only its name.
struct UnnamedServer(Server);

impl<'de> Deserialize<'de> for UnnamedServer {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ServerVisitor;
        impl<'de> Visitor<'de> for ServerVisitor {
            type Value = UnnamedServer;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a server's keys, such as `hostname`")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<UnnamedServer, A::Error> {
                let keys = Keys::read(map)?;
                let non_empty = |value: Option<String>| value.filter(|value| !value.is_empty());
                Ok(UnnamedServer(Server {
                    name: String::new(),
                    hostname: non_empty(keys.hostname)
                        .ok_or(A::Error::missing_field("hostname"))?,
                    username: non_empty(keys.username).unwrap_or_else(|| "ubuntu".to_owned()),
                    private_key: non_empty(keys.private_key).map(Into::into),
                    password: non_empty(keys.password),
                    port: keys.port.map(|Port(port)| port.get()),
                }))
            }
        }
        deserializer.deserialize_map(ServerVisitor)
    }
}

/// The value of `<<`: one mapping, or a list in which the earlier ones win.
struct Inherited(Box<Keys>);

impl<'de> Deserialize<'de> for Inherited {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InheritedVisitor;
        impl<'de> Visitor<'de> for InheritedVisitor {
            type Value = Keys;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a mapping or a list of mappings")
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Keys, A::Error> {
                Keys::read(map)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Keys, A::Error> {
                let mut keys = Keys::default();
                while let Some(Inherited(next)) = list.next_element()? {
                    keys = keys.or(*next);
                }
                Ok(keys)
            }
        }
        deserializer.deserialize_any(InheritedVisitor).map(|keys| Self(Box::new(keys)))
    }
}

/// A port number, quoted or not.
struct Port(NonZeroU16);

impl<'de> Deserialize<'de> for Port {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct PortVisitor;
        impl Visitor<'_> for PortVisitor {
            type Value = Port;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a port from 1 to 65535")
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Port, E> {
                let invalid = |_| E::custom(format!("{text:?} is not a port from 1 to 65535"));
                text.parse().map(Port).map_err(invalid)
            }
        }
        deserializer.deserialize_str(PortVisitor)
    }
}
