//! Finds the Google Cloud project in environment variables and in gcloud's configuration.

use crate::{
    credential::{CredentialFinder, read},
    variable,
};

/// Returns the project that is set in the environment. It overrides the project in a credential
/// file, as it does in Google's libraries.
pub fn explicit_project(finder: &CredentialFinder) -> Option<String> {
    let names = ["GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT"];
    let project = names.iter().find_map(|name| variable(finder.environment, name))?;
    Some(project.trim().to_owned())
}

/// Returns what `gcloud config get project` would print. gcloud is not run, so it need not be
/// installed.
pub fn configured_project(finder: &CredentialFinder) -> Option<String> {
    let variable = |name| variable(finder.environment, name).map(|text| text.trim().to_owned());
    if let Some(project) = variable("CLOUDSDK_CORE_PROJECT") {
        return Some(project);
    }
    let folder = finder.expand("$CLOUDSDK_CONFIG").or_else(|| finder.expand("~/.config/gcloud"))?;
    let text = |name: &str| read(&folder.join(name)).ok().flatten();
    let active = variable("CLOUDSDK_ACTIVE_CONFIG_NAME").or_else(|| text("active_config"));
    let active = active.as_deref().map(str::trim).filter(|name| !name.is_empty());
    core_project(&text(&format!("configurations/config_{}", active.unwrap_or("default")))?)
}

/// Returns the value of `project` in the `[core]` section of an INI file.
fn core_project(ini: &str) -> Option<String> {
    let lines = ini.lines().map(str::trim).skip_while(|line| *line != "[core]").skip(1);
    let section = lines.take_while(|line| !line.starts_with('['));
    let mut settings = section.filter_map(|line| line.split_once(['=', ':']));
    let (_, project) = settings.find(|(name, _)| name.trim() == "project")?;
    Some(project.trim().to_owned()).filter(|project| !project.is_empty())
}
