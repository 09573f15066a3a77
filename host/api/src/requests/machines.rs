//! Requests about the owned machines.

use serde::{Deserialize, Serialize};

use crate::{request::route, views::MachineView};

#[derive(Debug, Serialize, Deserialize)]
pub struct ListMachines {}
route!("/machines/list": ListMachines => Vec<MachineView>);

/// Begins to connect to the machines that are not connected, and lists all without waiting.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectMachines {}
route!("/machines/connect": ConnectMachines => Vec<MachineView>);
