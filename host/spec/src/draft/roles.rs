//! Builds a job's roles, and checks them against each other.

use std::path::Path;

use itertools::Itertools;
use schedhost_core::Role;

use super::{
    error::KeyProblem,
    request::JobRequest,
    role_template::{MAX_NODES, RoleTemplate},
};
use crate::{config::Job, matrix::Point};

const MAX_ROLES: usize = 32;
const MAX_NAME: usize = 32;

/// Returns the role templates in the order of their slots. Leaders come first, since the first
/// member's report, ports, checkpoint and outputs are the job's.
pub(super) fn templates<'a>(
    request: &'a JobRequest,
    folder: &'a Path,
) -> Result<Vec<RoleTemplate<'a>>, KeyProblem> {
    let job = &request.keys;
    let has_rounds = job.rounds.is_some() || job.script.is_some();
    if has_rounds && (job.on_loss.is_some() || !job.roles.is_empty()) {
        let key = if job.roles.is_empty() { "on_loss" } else { "roles" };
        let why = "its workers are all alike, and a lost one is replaced";
        return Err(KeyProblem::new(key, format!("a local-SGD job cannot have `{key}`: {why}")));
    }
    if job.roles.is_empty() {
        return Ok(vec![RoleTemplate::new(request, folder, None)?]);
    }
    if job.roles.len() > MAX_ROLES {
        return Err(KeyProblem::new("roles", format!("a job can have at most {MAX_ROLES} roles")));
    }
    if let Some(name) = job.roles.keys().find(|name| !is_role_name(name)) {
        let rule = format!("use up to {MAX_NAME} letters, digits, _ and -, a letter first");
        return Err(KeyProblem::at(
            &["roles", name],
            format!("{name:?} is not a valid role name; {rule}"),
        ));
    }
    let tables = job.roles.iter().map(|(name, role)| (name.as_str(), role));
    let mut role_templates: Vec<_> =
        tables.map(|table| RoleTemplate::new(request, folder, Some(table))).try_collect()?;
    role_templates.sort_by_key(|RoleTemplate { role, .. }| (role.follows_checkpoint, !role.leads));
    Ok(role_templates)
}

/// Returns the roles of one job of a sweep, without those that have no nodes.
pub(super) fn at_point(
    role_templates: &[RoleTemplate],
    point: &Point,
) -> Result<Vec<Role>, KeyProblem> {
    let mut roles: Vec<_> =
        role_templates.iter().map(|role_template| role_template.at(point)).try_collect()?;
    roles.retain(|role| role.slots > 0);
    if roles.iter().map(|role| role.slots).sum::<u32>() > MAX_NODES {
        return Err(KeyProblem::new("roles", format!("a job can have at most {MAX_NODES} nodes")));
    }
    if !roles.iter().any(|role| role.slots > role.optional_slots && !role.follows_checkpoint) {
        let problem = "some role that does not follow the checkpoint needs at least one node";
        return Err(KeyProblem::new("roles", problem));
    }
    Ok(roles)
}

/// Returns a warning if the job has several roles, and does not say which of them ends it.
pub(super) fn missing_leader(job: &Job) -> Option<KeyProblem> {
    let trainers = job.roles.values().filter(|role| !role.follows_checkpoint);
    let is_unclear = trainers.count() > 1 && job.roles.values().all(|role| role.leads.is_none());
    let problem = "no role leads, so the job ends only when all have, and a server never does; \
                   give one `leads = true`, or `leads = false` if this is meant";
    is_unclear.then(|| KeyProblem::new("roles", problem))
}

fn is_role_name(name: &str) -> bool {
    name.len() <= MAX_NAME
        && name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '_' | '-'))
}
