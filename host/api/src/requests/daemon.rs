//! Requests that configure or stop the daemon.

use std::path::PathBuf;

use schedhost_core::{Budget, PluginRef};
use serde::{Deserialize, Serialize};

use crate::{Configuration, SessionCredentials, request::route};

/// Applies a project's configuration. The response has a warning for each of the project's policies
/// that was not adopted. Plugin files must have been uploaded first.
#[derive(Serialize, Deserialize)]
pub struct Configure(pub Configuration);
route!("/daemon/configure": Configure => Vec<String>);

/// Applies a project's budget, and leaves the rest of its configuration as it is.
#[derive(Serialize, Deserialize)]
pub struct SetBudget {
    pub project: PathBuf,
    pub budget: Budget,
}
route!("/daemon/budget": SetBudget => ());

#[derive(Serialize, Deserialize)]
pub struct AddCredentials(pub SessionCredentials);
route!("/daemon/credentials": AddCredentials => ());

/// Replaces the policy of this plugin's kind. The response is the name of the previous one.
#[derive(Serialize, Deserialize)]
pub struct SwapPolicy(pub PluginRef);
route!("/daemon/swap-policy": SwapPolicy => String);

/// Shuts the daemon down, and tells its clients not to start another. Jobs keep running. The
/// response is the daemon's process id.
#[derive(Serialize, Deserialize)]
pub struct Stop {}
route!("/daemon/stop": Stop => u32);

/// Shuts the daemon down so that the caller can take its place. The response has the credentials
/// that the daemon held.
#[derive(Serialize, Deserialize)]
pub struct TakeOver {}
route!("/daemon/take-over": TakeOver => SessionCredentials);
