//! Recognises private keys by their contents, whatever the file is called.
//!
//! Every check needs key material and not only a marker, so that source code which parses keys,
//! documentation, public keys and certificates are still sent.

use std::sync::OnceLock;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use memchr::memmem;
use regex::bytes::Regex;

/// A text format. The pattern is compiled and tried only where the far cheaper marker is found.
struct Format {
    marker: &'static str,
    pattern: &'static str,
    compiled: OnceLock<Regex>,
}

impl Format {
    const fn new(marker: &'static str, pattern: &'static str) -> Self {
        Self { marker, pattern, compiled: OnceLock::new() }
    }

    fn is_in(&self, bytes: &[u8]) -> bool {
        let compile = || Regex::new(&format!("(?s-u){}", self.pattern)).expect("a valid pattern");
        memmem::find(bytes, self.marker.as_bytes()).is_some()
            && self.compiled.get_or_init(compile).is_match(bytes)
    }
}

/// This covers PEM of every kind, OpenSSH, armoured OpenPGP and ssh.com. The key may be inside a
/// string of JSON, YAML or a program, so escaped line breaks, quotes and comment signs may precede
/// its body.
static ARMOURED: Format = Format::new(
    "PRIVATE KEY",
    r#"(?x) BEGIN [A-Z0-9\x20]* PRIVATE\x20KEY (\x20BLOCK)? \x20? -{4,}
        ( [\s"'+,\#*] | b["'] | // | \\+[rn] | \\\r?\n | [A-Za-z-]+ :\x20 [^\n\\]* )*
        [A-Za-z0-9+/] ( [A-Za-z0-9+/] | \\/ ){39}"#,
);

static OTHER_TEXT_FORMATS: [Format; 8] = [
    // `gcloud auth application-default login` writes this, and it is as good as a private key.
    Format::new("authorized_user", r#""refresh_token"\s*:\s*"[\w/-]{40}"#),
    Format::new("Private-Lines:", r"PuTTY-User-Key-File-.*Private-Lines: \d+\s+[A-Za-z0-9+/]{20}"),
    Format::new("AGE-SECRET-KEY-1", r"AGE-SECRET-KEY-1[0-9A-Z]{58}"),
    // This is a JSON Web Key with its private member, in either order.
    Format::new("\"kty\"", r#""kty"[^{}]*"d"\s*:\s*"[\w-]{40}|"d"\s*:\s*"[\w-]{40}[^{}]*"kty""#),
    Format::new("<RSAKeyValue>", r"<RSAKeyValue>.*<D>[A-Za-z0-9+/]{40}"),
    // This is WireGuard's configuration.
    Format::new("PrivateKey", r"(?m)^\s*PrivateKey\s*=\s*[A-Za-z0-9+/]{43}="),
    // This is how gpg-agent stores a key.
    Format::new(
        "private-key",
        r"(?m)^(Key: )?\((\d+:)?(protected-)?private-key\s*\((3:)?(rsa|dsa|ecc)",
    ),
    // Dropbear stores a key in SSH's wire format. An Ed25519 key is twice as long as a public one.
    Format::new("\x0bssh-ed25519", r"\A\x00\x00\x00\x0bssh-ed25519\x00\x00\x00\x40"),
];

/// Returns whether `bytes`, from any part of a file, contain a key in PEM or a related format.
pub(super) fn has_armoured_key(bytes: &[u8]) -> bool {
    ARMOURED.is_in(bytes)
}

/// Returns whether the start of a file shows a key in any other format.
pub(super) fn starts_key_file(start: &[u8]) -> bool {
    start.starts_with(b"openssh-key-v1\0")
        || start.starts_with(b"SSH PRIVATE KEY FILE FORMAT")
        || is_der_key(start)
        || is_java_keystore_with_key(start)
        || is_openpgp_secret_key(start)
        || OTHER_TEXT_FORMATS.iter().any(|format| format.is_in(start))
        || has_base64_key(start)
}

/// Looks for a whole PEM key in base64, which is how Kubernetes configs and CI variables hold one.
fn has_base64_key(bytes: &[u8]) -> bool {
    const ENCODED_BEGIN: &[u8] = b"LS0tLS1CRUdJTi";
    const MAX_DIGITS: usize = 256;
    memmem::find_iter(bytes, ENCODED_BEGIN).any(|start| {
        let text = bytes[start..].iter().copied().filter(|byte| !byte.is_ascii_whitespace());
        let digits = text.take_while(|byte| byte.is_ascii_alphanumeric() || b"+/".contains(byte));
        let mut digits: Vec<u8> = digits.take(MAX_DIGITS).collect();
        digits.truncate(digits.len() / 4 * 4);
        BASE64_STANDARD_NO_PAD.decode(digits).is_ok_and(|decoded| has_armoured_key(&decoded))
    })
}

const INTEGER: u8 = 0x02;
const OCTET_STRING: u8 = 0x04;
const OBJECT_ID: u8 = 0x06;
const SEQUENCE: u8 = 0x30;
/// The object identifier 1.2.840.113549.1, under which all of PKCS lies.
const PKCS: [u8; 7] = [0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01];

/// Recognises PKCS #1, PKCS #8 (also encrypted), SEC 1 and PKCS #12 by their first fields.
fn is_der_key(bytes: &[u8]) -> bool {
    let Some(fields) = der_contents(bytes, SEQUENCE) else { return false };
    match fields {
        [INTEGER, 1, 0 | 1, rest @ ..] => {
            let is_pkcs1 = rest.starts_with(&[INTEGER]) && rest.len() > 200;
            let is_sec1 = matches!(rest, [OCTET_STRING, 20..=66, ..]);
            is_pkcs1 || is_sec1 || first_object_id(rest).is_some()
        }
        [INTEGER, 1, 3, rest @ ..] => pkcs_number(rest) == Some(7),
        _ => matches!(pkcs_number(fields), Some(5 | 12)),
    }
}

/// Returns all that follows the tag and the length of an element with this tag.
fn der_contents(bytes: &[u8], tag: u8) -> Option<&[u8]> {
    match bytes.strip_prefix(&[tag])? {
        [0..=0x80, rest @ ..] => Some(rest),
        [length @ 0x81..=0x83, rest @ ..] => rest.get(usize::from(length - 0x80)..),
        _ => None,
    }
}

fn first_object_id(sequence: &[u8]) -> Option<&[u8]> {
    der_contents(der_contents(sequence, SEQUENCE)?, OBJECT_ID)
}

/// Returns the number of the PKCS standard whose identifier begins this sequence.
fn pkcs_number(sequence: &[u8]) -> Option<u8> {
    first_object_id(sequence)?.strip_prefix(&PKCS)?.first().copied()
}

/// Recognises a JKS or JCEKS file with a key in it. Such a file may hold only certificates, so this
/// looks for the identifier of the Sun algorithms that wrap keys.
fn is_java_keystore_with_key(bytes: &[u8]) -> bool {
    const SUN_ALGORITHMS: [u8; 7] = [0x2b, 0x06, 0x01, 0x04, 0x01, 0x2a, 0x02];
    matches!(bytes, [0xfe, 0xed, 0xfe, 0xed, ..] | [0xce, 0xce, 0xce, 0xce, ..])
        && memmem::find(bytes, &SUN_ALGORITHMS).is_some()
}

/// Recognises the output of `gpg --export-secret-keys`, which is a secret-key packet followed by a
/// user id or a signature.
fn is_openpgp_secret_key(bytes: &[u8]) -> bool {
    let (length, body) = match bytes {
        [0x94, length, body @ ..] | [0xc5, length @ 0..192, body @ ..] => {
            (usize::from(*length), body)
        }
        [0x95, high, low, body @ ..] => (usize::from(u16::from_be_bytes([*high, *low])), body),
        [0xc5, high @ 192..224, low, body @ ..] => {
            (usize::from(u16::from_be_bytes([high - 192, *low])) + 192, body)
        }
        _ => return false,
    };
    let has_version_and_algorithm = matches!(body, [4..=6, _, _, _, _, 1 | 17 | 19 | 22 | 27, ..]);
    has_version_and_algorithm && matches!(body.get(length), Some(0xb4 | 0xcd | 0x88 | 0x89 | 0xc2))
}
