//! A launcher that sets `TF_CONFIG`, which tells each TensorFlow task its role and its peers.

use schedhost_sdk::{
    Role,
    launcher::{Launch, Launcher, Member, Plan},
};
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// The port in the address of a slot that has no member.
const USUAL_PORT: u16 = 2222;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TfConfig {
    /// The port of every member. The default is a free port for each.
    port: Option<u16>,
    /// The roles that are tasks, but no part of the cluster.
    outside: Vec<String>,
    vacant: Vacant,
}

/// How a slot that has no member is written.
#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum Vacant {
    /// The slot gets a name that never resolves, so each role is a list as long as its maximum.
    Placeholder,
    /// The slot is left out, which makes its role a map from index to address.
    Omit,
}

impl Default for TfConfig {
    fn default() -> Self {
        Self { port: None, outside: vec!["evaluator".into()], vacant: Vacant::Placeholder }
    }
}

impl Launcher for TfConfig {
    fn revise(&self, launch: &Launch, mut plan: Plan) -> Result<Plan, String> {
        if launch.local_sgd {
            return Err("workers of a job with `rounds` do not talk to each other; \
                        remove the launcher or the rounds"
                .into());
        }
        let slots = launch.members.iter().map(|member| member.placement.slot);
        if !slots.eq(plan.processes.iter().map(|process| process.slot)) {
            return Err(
                "it needs one process for each member; put it first among the launchers".into()
            );
        }
        let mut cluster = Map::new();
        let mut tasks = Vec::new();
        for role in &launch.roles {
            if !self.outside.contains(&role.name) {
                cluster.insert(role.name.clone(), self.addresses(launch, role, tasks.len())?);
            }
            tasks.extend((0..role.slots).map(|index| json!({ "type": role.name, "index": index })));
        }
        for process in &mut plan.processes {
            let task = tasks.get(process.slot as usize);
            let config = json!({ "cluster": cluster, "task": task, "environment": "cloud" });
            process.default_env("TF_CONFIG", config);
        }
        Ok(Plan { needs_peers: true, ..plan })
    }
}

impl TfConfig {
    fn addresses(&self, launch: &Launch, role: &Role, first_slot: usize) -> Result<Value, String> {
        let mut addresses = Vec::new();
        for index in 0..role.slots as usize {
            let mut members = launch.members.iter().chain(&launch.peers);
            match members.find(|member| member.placement.slot as usize == first_slot + index) {
                Some(member) => addresses.push((index.to_string(), self.address(member)?)),
                None if self.vacant == Vacant::Omit => {}
                None => {
                    let name = &role.name;
                    let port = self.port.unwrap_or(USUAL_PORT);
                    addresses.push((index.to_string(), format!("{name}-{index}.invalid:{port}")));
                }
            }
        }
        if addresses.len() == role.slots as usize {
            Ok(addresses.into_iter().map(|(_, address)| address).collect())
        } else {
            Ok(addresses.into_iter().collect())
        }
    }

    fn address(&self, member: &Member) -> Result<String, String> {
        if self.port.is_some() && member.sharers > 1 {
            return Err(format!(
                "several members are on {}, and cannot share one port; remove the setting `port`",
                member.placement.machine
            ));
        }
        let host = member.reachable_at()?;
        let port = self.port.map_or(member.free_port(), Ok)?;
        Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }
}

schedhost_sdk::export_launcher!(TfConfig);

#[cfg(test)]
mod tests {
    use super::*;

    /// Worker 2 joins a chief, worker 0 and an evaluator. Worker 1 is yet to come.
    fn late_launch() -> Launch {
        let member = |slot, role| Member::example(slot).in_role(role);
        let peers = [member(0, "chief"), member(1, "worker"), member(4, "evaluator")];
        let late = Member { address: Some("fd00::4".into()), ..member(3, "worker") };
        let mut launch = Launch::example([late]).with_peers(peers);
        launch.roles[1].slots = 3;
        launch
    }

    fn config(launcher: &TfConfig, launch: &Launch) -> Result<Value, String> {
        let plan = launcher.revise(launch, launch.plain_plan())?;
        assert!(plan.needs_peers);
        Ok(serde_json::from_str(plan.processes[0].variable("TF_CONFIG").unwrap()).unwrap())
    }

    #[test]
    fn a_late_member_keeps_its_index_among_vacant_slots() {
        let expected = json!({
            "cluster": {
                "chief": ["10.0.0.1:20000"],
                "worker": ["10.0.0.2:20000", "worker-1.invalid:2222", "[fd00::4]:20000"],
            },
            "task": { "type": "worker", "index": 2 },
            "environment": "cloud",
        });
        assert_eq!(config(&TfConfig::default(), &late_launch()), Ok(expected));

        let sparse = TfConfig { vacant: Vacant::Omit, port: Some(1), ..TfConfig::default() };
        assert_eq!(
            config(&sparse, &late_launch()).unwrap()["cluster"],
            json!({ "chief": ["10.0.0.1:1"], "worker": { "0": "10.0.0.2:1", "2": "[fd00::4]:1" } })
        );
    }

    #[test]
    fn a_fixed_port_is_refused_on_a_shared_machine() {
        let launch = Launch::example([Member { sharers: 2, ..Member::example(0) }]);
        let fixed = TfConfig { port: Some(2222), ..TfConfig::default() };
        assert!(config(&fixed, &launch).unwrap_err().contains("cannot share one port"));
    }
}
