//! Removes the account's details from a recording that is meant for a bug report: e-mail
//! addresses, the Google project, variables, and the account's other machines.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use super::scrub::HIDDEN;

/// The placeholders are well formed, because an adapter may check them or put them in a URL.
const PLACEHOLDER_EMAIL: &str = "hidden@example.invalid";
const PLACEHOLDER_PROJECT: &str = "hidden-project";
/// Fields that describe the account, or hold what its owner gave to machines.
const PRIVATE_FIELDS: [&str; 12] = [
    "balance",
    "billingaddress",
    "credit",
    "env",
    "environment",
    "extraenv",
    "fullname",
    "labelcounts",
    "phonenumber",
    "publickey",
    "sshkey",
    "username",
];

static EMAIL: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"[\w.+-]+@(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}").ok());

/// Anonymizes a recording. Values that mention `prefix` belong to the test's machines, and stay.
pub fn anonymize(recording: &mut Value, prefix: &str) {
    for call in recording["calls"].as_array_mut().into_iter().flatten() {
        let is_list = call["step"].as_str().is_some_and(|step| step.starts_with("list"));
        for exchange in call["exchanges"].as_array_mut().into_iter().flatten() {
            let is_success = exchange["reply"]["status"].as_u64().is_some_and(|code| code < 300);
            let Some(body) = exchange["reply"].get_mut("body") else { continue };
            if is_list && is_success {
                drop_other_machines(body, prefix);
            }
            hide_private_fields(body, prefix);
        }
    }
    for project in projects(recording) {
        let pattern =
            format!(r#"((?i:project)(?:s/|[ =]['"]?)){}([^\w-]|$)"#, regex::escape(&project));
        let Ok(mention) = Regex::new(&pattern) else { continue };
        rewrite(recording, &|text| {
            if text == project {
                PLACEHOLDER_PROJECT.into()
            } else {
                mention.replace_all(text, format!("${{1}}{PLACEHOLDER_PROJECT}${{2}}")).into()
            }
        });
    }
    if let Some(email) = &*EMAIL {
        rewrite(recording, &|text| email.replace_all(text, PLACEHOLDER_EMAIL).into());
    }
}

/// Returns the projects that the credential and the settings name.
fn projects(recording: &Value) -> Vec<String> {
    let facts = recording["account"].as_array().into_iter().flatten().map(|pair| &pair[1]);
    let names = facts.chain([&recording["settings"]["project"]]).filter_map(Value::as_str);
    names.filter(|name| !name.is_empty()).map(String::from).collect()
}

fn mentions(value: &Value, prefix: &str) -> bool {
    value.to_string().contains(prefix)
}

/// Removes other machines from a list's reply, where machines are objects in the outermost arrays.
fn drop_other_machines(value: &mut Value, prefix: &str) {
    match value {
        Value::Array(items) => items.retain(|item| !item.is_object() || mentions(item, prefix)),
        Value::Object(fields) => fields.values_mut().for_each(|it| drop_other_machines(it, prefix)),
        _ => {}
    }
}

fn hide_private_fields(value: &mut Value, prefix: &str) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|it| hide_private_fields(it, prefix)),
        Value::Object(fields) => {
            for (name, field) in fields {
                if PRIVATE_FIELDS.contains(&name.to_lowercase().replace(['_', '-'], "").as_str()) {
                    blank(field, prefix);
                }
                hide_private_fields(field, prefix);
            }
        }
        _ => {}
    }
}

/// Blanks a value, but keeps its type and any part with our label, so that a replay can read it.
fn blank(value: &mut Value, prefix: &str) {
    match value {
        Value::Array(items) => items.retain(|item| mentions(item, prefix)),
        Value::Object(fields) => {
            fields.retain(|key, it| key.contains(prefix) || mentions(it, prefix))
        }
        Value::String(text) => *text = HIDDEN.into(),
        Value::Number(_) => *value = 1.into(),
        _ => {}
    }
}

fn rewrite(value: &mut Value, change: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = change(text),
        Value::Array(items) => items.iter_mut().for_each(|item| rewrite(item, change)),
        Value::Object(fields) => fields.values_mut().for_each(|field| rewrite(field, change)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn account_details_and_other_machines_are_removed_and_our_machines_are_kept() {
        let ours = json!({
            "label": "ours-1",
            "ports": [{ "host": "kept-1" }],
            "extra_env": [["WANDB_KEY", "leak-1"]],
            "user": "leak.2@example.org",
            "image": "kept-2@sha256:00",
            "link": "https://provider.invalid/projects/leak-3/zones/a",
        });
        let body = json!({
            "items": { "zone": { "instances": [ours, { "label": "leak-4", "onstart": "leak-5" }] } },
            "label_counts": { "ours-1": 1, "leak-4": 1 },
            "credit": 7654.5,
            "unreachables": ["kept-3"],
        });
        let refusal = json!({ "errors": [{ "message": "kept-4 in project 'leak-3'" }] });
        let exchanges = json!([
            { "ask": "GET /projects/leak-3", "reply": { "status": 200, "body": body } },
            { "ask": "GET /", "reply": { "status": 403, "body": refusal } },
        ]);
        let mut recording = json!({
            "account": [["project", "leak-3"]],
            "calls": [{ "step": "list at the end", "exchanges": exchanges }],
        });
        anonymize(&mut recording, "ours-");
        let text = recording.to_string();
        assert!(!text.contains("leak") && !text.contains("7654"), "{text}");
        assert_eq!(text.matches("kept").count(), 4, "{text}");
    }
}
