//! Removes secrets from a recording. The host has already hidden the account's own key. This module
//! hides the secrets that a provider hands out or echoes, which it recognizes by their names.

use std::{cmp::Reverse, collections::BTreeSet};

use itertools::Itertools;
use serde_json::Value;

pub const HIDDEN: &str = "[hidden]";
/// This URL replaces the endpoint, whose address and port do not belong in a recording.
const PLACEHOLDER_ENDPOINT: &str = "https://provider.invalid";
/// Shorter secrets are not replaced everywhere, because that would garble ordinary words.
const MIN_SECRET_LENGTH: usize = 8;
/// Headers that no adapter needs, or that differ each time.
const IGNORED_HEADERS: [&str; 7] =
    ["connection", "content-length", "content-type", "date", "server", "set-cookie", "vary"];

pub fn scrub(mut recording: Value) -> Value {
    let calls = recording["calls"].as_array_mut().into_iter().flatten();
    for exchange in calls.filter_map(|call| call["exchanges"].as_array_mut()).flatten() {
        if let Some(Value::Array(headers)) = exchange["reply"].get_mut("headers") {
            headers.retain(|header| !IGNORED_HEADERS.iter().any(|name| header[0] == *name));
        }
    }
    let mut secrets = BTreeSet::new();
    hide(&mut recording, false, &mut secrets);
    // Longer secrets are replaced first, because one secret may contain another.
    let secrets = secrets.into_iter().sorted_by_key(|secret| Reverse(secret.len()));
    let endpoint = recording["settings"]["endpoint"].as_str().filter(|it| !it.is_empty());
    let replacements = secrets.map(|secret| (secret, HIDDEN));
    let replacements = replacements
        .chain(endpoint.map(|endpoint| (endpoint.to_owned(), PLACEHOLDER_ENDPOINT)))
        .collect_vec();
    replace(&mut recording, &replacements);
    recording
}

fn is_secret(name: &str) -> bool {
    const SECRETS: [&str; 8] = [
        "secret",
        "password",
        "passwd",
        "credential",
        "authorization",
        "apikey",
        "accesskey",
        "privatekey",
    ];
    const CURSORS: [&str; 4] = ["page", "next", "after", "continu"];
    let name = name.to_lowercase().replace(['_', '-', ' '], "");
    let has_any = |words: &[&str]| words.iter().any(|word| name.contains(word));
    !name.contains('=') && (has_any(&SECRETS) || name.ends_with("token") && !has_any(&CURSORS))
}

/// Hides each value that has a secret's name, and adds the long ones to `found`. The name may be a
/// field's name, the first item of a pair, a `key` or `name` beside a `value`, or the start of
/// `NAME=VALUE`.
fn hide(value: &mut Value, is_hidden: bool, found: &mut BTreeSet<String>) {
    let names_secret = |name: Option<&Value>| name.and_then(Value::as_str).is_some_and(is_secret);
    match value {
        Value::String(text) => {
            let assigned = text.split_once('=').filter(|(name, _)| {
                name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') && is_secret(name)
            });
            let start = if is_hidden { Some(0) } else { assigned.map(|(name, _)| name.len() + 1) };
            if let Some(start) = start.filter(|&start| start < text.len()) {
                let secret = text.split_off(start);
                if secret.len() >= MIN_SECRET_LENGTH {
                    found.insert(secret);
                }
                text.push_str(HIDDEN);
            }
        }
        Value::Array(items) => {
            let is_pair = items.len() == 2 && names_secret(items.first());
            for (at, item) in items.iter_mut().enumerate() {
                hide(item, is_hidden || is_pair && at == 1, found);
            }
        }
        Value::Object(fields) => {
            let is_entry = names_secret(fields.get("key")) || names_secret(fields.get("name"));
            for (name, field) in fields {
                hide(field, is_hidden || is_secret(name) || is_entry && name == "value", found);
            }
        }
        _ => {}
    }
}

fn replace(value: &mut Value, replacements: &[(String, &str)]) {
    match value {
        Value::String(text) => {
            replacements.iter().for_each(|(from, to)| *text = text.replace(from, to))
        }
        Value::Array(items) => items.iter_mut().for_each(|item| replace(item, replacements)),
        Value::Object(fields) => fields.values_mut().for_each(|field| replace(field, replacements)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_are_hidden_wherever_they_appear_and_page_tokens_are_kept() {
        let body = json!({
            "jupyter_token": "leak-0001",
            "url": "http://127.0.0.1:81/lab?t=leak-0001",
            "extra_env": [["HF_TOKEN", "leak-2"], ["MODE", "kept-1"]],
            "env": ["AWS_SECRET_ACCESS_KEY=leak-3", "MODE=kept-2"],
            "metadata": [{ "key": "db-password", "value": "leak-4" }],
            "credentials": { "user": "leak-5" },
            "nextPageToken": "kept-3",
        });
        let headers =
            json!([["set-cookie", "leak-6"], ["x-auth-token", "leak-7"], ["link", "kept-4"]]);
        let exchange = json!({ "reply": { "headers": headers, "body": body } });
        let settings = json!({ "endpoint": "http://127.0.0.1:81", "apiKey": "leak-8" });
        let text = scrub(json!({ "settings": settings, "calls": [{ "exchanges": [exchange] }] }));
        let text = text.to_string();
        assert!(!text.contains("leak") && !text.contains("127.0.0.1"), "{text}");
        assert_eq!(text.matches("kept").count(), 4, "{text}");
    }
}
