//! The records of what a user submitted.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use schedhost_core as domain;
use serde_json::{Map, Value};

use super::Record;

record! {
    struct Spec for domain::JobSpec {
        name: String,
        tags: Vec<String>,
        project: PathBuf,
        snapshot: String,
        #[serde(default)]
        revision: Option<Revision>,
        roles: Vec<Role>,
        launchers: Vec<PluginRef>,
        env: BTreeMap<String, String>,
        #[serde(default)]
        swept_variables: Vec<String>,
        secrets: Vec<String>,
        params: Map<String, Value>,
        matrix: Map<String, Value>,
        priority: i32,
        retries: u32,
        max_wait: Option<Duration>,
        max_run: Option<Duration>,
        grace: Duration,
        on: Vec<String>,
        sees_all_gpus: bool,
        environment: Environment,
        setup: Option<Setup>,
        data: BTreeMap<PathBuf, DataSource>,
        #[serde(default)]
        data_versions: BTreeMap<PathBuf, String>,
        outputs: Vec<PathBuf>,
        #[serde(default)]
        downloads_changes: bool,
        limits: Limits,
        ports: Vec<Port>,
        log_metrics: Vec<LogMetric>,
        local_sgd: Option<LocalSgd>,
        checkpoint: Option<Checkpoint>,
        estimate: Option<Duration>,
        deadline: Option<Duration>,
        upload_bytes: u64,
        #[serde(default)]
        installs_packages: bool,
        #[serde(default)]
        model_bytes: Option<u64>,
        needs_peers: bool,
        rents_all: bool,
        #[serde(default)]
        delegation: Option<Delegation>,
    }
}

record! {
    struct Revision for domain::Revision {
        commit: String,
        dirty: bool,
        description: Option<String>,
    }
}

record! {
    struct Limits for domain::Limits {
        log_bytes: u64,
        download_bytes: u64,
    }
}

record! {
    struct Role for domain::Role {
        name: String,
        command: Vec<String>,
        resume_command: Option<Vec<String>>,
        slots: u32,
        optional_slots: u32,
        needs: Needs,
        #[serde(default)]
        threads: Option<u32>,
        wish as requirements: RentalRequirements,
        on_loss: OnLoss,
        follows_checkpoint: bool,
        linger: Duration,
        leads: bool,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum OnLoss for domain::OnLoss {
        Restart,
        Replace,
        Continue,
    }
}

record! {
    struct Checkpoint for domain::Checkpoint {
        path: PathBuf,
        every: Duration,
    }
}

record! {
    struct Needs for domain::Needs {
        cpus: u32,
        memory_mib: u64,
        gpus: u32,
        gpu_share: u32,
        gpu_model: Option<String>,
        vram_mib: u64,
        gpus_optional: bool,
    }
}

record! {
    struct RentalRequirements for domain::RentalRequirements {
        clouds: Vec<String>,
        spot: bool,
        max_price: Option<f64>,
        disk_gb: Option<u64>,
        image: Option<String>,
        cuda: Option<f64>,
    }
}

record! {
    struct PluginRef for domain::PluginRef {
        name: String,
        blob: Option<String>,
        settings: Map<String, Value>,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum Environment for domain::Environment {
        Detect,
        File(path: PathBuf),
        Activate(command: String),
        None,
    }
}

record! {
    struct Setup for domain::Setup {
        command: String,
        inputs: Vec<PathBuf>,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum DataSource for domain::DataSource {
        Path(path: PathBuf),
        Fetch(command: String),
        OnMachine(path: String),
    }
}

record! {
    struct Port for domain::Port {
        local: u16,
        remote: u16,
    }
}

record! {
    struct LogMetric for domain::LogMetric {
        name: String,
        format: MetricFormat,
    }
}

record! {
    #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
    enum MetricFormat for domain::MetricFormat {
        Raw,
        Percentage,
    }
}

record! {
    struct LocalSgd for domain::LocalSgd {
        rounds: u32,
        local_steps: Option<u64>,
        round_time: Option<Duration>,
        quorum: Option<u32>,
        round_grace: Option<Duration>,
        outer: Option<OuterStep>,
        save_frozen: Option<bool>,
        compress: Option<Compression>,
        overlap: bool,
    }
}

record! {
    struct OuterStep for domain::OuterStep {
        rate: f64,
        momentum: f64,
    }
}

record! {
    #[serde(rename_all = "snake_case")]
    enum Compression for domain::Compression {
        Bf16,
        Int8,
        Int2,
        Sparse,
    }
}

record! {
    struct Delegation for domain::Delegation {
        engine as scheduler: String,
        shares_files: bool,
        roles: Vec<Role>,
    }
}
