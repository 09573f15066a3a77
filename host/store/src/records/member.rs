//! The records of a job's members and their processes.

use std::collections::BTreeMap;

use schedhost_core as domain;

use super::{Record, Timestamp};

record! {
    struct Member for domain::Member {
        id: MemberId,
        attempt: usize,
        placement: Placement,
        stage: Stage,
        site as workspace_info: Option<WorkspaceInfo>,
        processes: Vec<Process>,
        launched: Option<Timestamp>,
        joined: bool,
        lost: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        usage: Option<UsageSummary>,
    }
}

record! {
    struct UsageSummary for domain::UsageSummary {
        cpus: Statistic,
        memory_mib: Statistic,
        gpu_percent: Statistic,
        gpu_memory_mib: Statistic,
        has_warned: bool,
    }
}

record! {
    struct Statistic for domain::Statistic {
        count: u64,
        sum: u64,
        peak: u32,
    }
}

record! {
    struct MemberId for domain::MemberId {
        job: u64,
        index: usize,
    }
}

record! {
    struct Placement for domain::Placement {
        slot: u32,
        machine: String,
        devices: Vec<u32>,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum Stage for domain::Stage {
        Preparing,
        Prepared,
        Planning,
        Running,
        Stopping,
        Released,
    }
}

record! {
    struct WorkspaceInfo for domain::WorkspaceInfo {
        folder: String,
        enter: Vec<String>,
        address: Option<String>,
        interface: Option<String>,
        ports: Vec<u16>,
        restored: bool,
        device_ids: Vec<String>,
        mounts: Vec<Mount>,
        variables: Vec<String>,
        user: String,
    }
}

record! {
    struct Mount for domain::Mount {
        source: String,
        target: String,
        writable: bool,
    }
}

record! {
    struct Process for domain::Process {
        plan: PlannedProcess,
        exit: Option<Exit>,
    }
}

record! {
    struct PlannedProcess for domain::PlannedProcess {
        slot: u32,
        rank: u32,
        argv: Vec<String>,
        env: BTreeMap<String, String>,
        mounts: Vec<Mount>,
        signal: Option<Vec<String>>,
        clean_up: Option<Vec<String>>,
        labels: BTreeMap<String, String>,
    }
}

record! {
    struct Exit for domain::Exit {
        code: Option<i32>,
        at: Timestamp,
        last_words as error_line: Option<String>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        follows_memory_kill: bool,
    }
}
