//! Describes Kubeflow Pipelines' Arena launcher: its options, its exit statuses, and the files that
//! it leaves for the pipeline.

use std::path::Path;

use serde::Serialize;
use serde_json::{Map, Value, json};

pub const EXIT_FAILED: u8 = 255;
pub const EXIT_TIMED_OUT: u8 = 1;
pub const DEFAULT_TENSORBOARD_IMAGE: &str = "tensorflow/tensorflow:1.12.0";
pub const TEXT_FILES: [&str; 4] = ["output.txt", "workflow-name.txt", "step-name.txt", "name.txt"];
pub const METRICS_FILE: &str = "mlpipeline-metrics.json";
const MAX_METRIC_NAME: usize = 64;

/// The options of Kubeflow's launcher that describe the pods, as they were written.
pub struct PodOptions<'a> {
    pub is_mpi: bool,
    pub cpu: &'a str,
    pub memory: &'a str,
    pub rdma: bool,
    pub tensorboard: bool,
    pub tensorboard_image: &'a str,
    pub log_dir: &'a str,
    pub sync_source: &'a str,
    /// The volumes, each as `CLAIM:PATH`.
    pub data: Vec<&'a str>,
}

impl PodOptions<'_> {
    /// Converts the options to settings of the `arena` plugin. A value that Kubeflow's launcher
    /// treats as "not given" becomes null.
    pub fn to_settings(&self) -> Map<String, Value> {
        let unless = |value: &str, unset: &str| json!(Some(value).filter(|value| *value != unset));
        let settings = [
            ("kind", json!(if self.is_mpi { "mpijob" } else { "tfjob" })),
            ("cpu", unless(self.cpu, "0")),
            ("memory", unless(self.memory, "0")),
            ("rdma", json!(self.is_mpi && self.rdma)),
            ("tensorboard", json!(self.tensorboard)),
            ("tensorboard_image", unless(self.tensorboard_image, DEFAULT_TENSORBOARD_IMAGE)),
            ("log_dir", unless(self.log_dir, "")),
            ("sync_source", unless(self.sync_source, "")),
            ("data", json!(self.data)),
        ];
        settings.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

/// Reads a boolean as Kubeflow's launcher does: any word other than these is false.
pub fn is_true(text: &str) -> bool {
    ["yes", "true", "t", "1"].contains(&text.to_lowercase().as_str())
}

/// The results that a successful step passes to the pipeline.
pub struct Results<'a> {
    pub name: &'a str,
    pub workflow_name: &'a str,
    pub step_name: &'a str,
    /// This is `None` if the step asked for no metrics.
    pub metrics: Option<Vec<Metric>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Metric {
    /// The name, as returned by [`metric_name`].
    pub name: String,
    pub number_value: f64,
    /// The format, which is `RAW` or `PERCENTAGE`.
    pub format: &'static str,
}

impl Results<'_> {
    /// Returns the contents of each of [`TEXT_FILES`].
    pub fn texts(&self) -> [&str; 4] {
        ["", self.workflow_name, self.step_name, self.name]
    }

    /// Returns the contents of [`METRICS_FILE`], or `None` if that file is not to be written.
    pub fn metrics_json(&self) -> Option<String> {
        self.metrics.as_ref().map(|metrics| json!({ "metrics": metrics }).to_string())
    }
}

/// Returns whether an earlier step left its results in `folder`. One file that contains only a name
/// does not show who wrote it, so the whole set is required.
pub fn has_results(folder: &Path) -> bool {
    TEXT_FILES.iter().all(|name| folder.join(name).is_file())
        && folder.join(TEXT_FILES[0]).metadata().is_ok_and(|output| output.len() == 0)
}

/// Converts a name to a form that every version of Kubeflow Pipelines accepts, such as `train-acc`
/// for `Train_acc`. Returns `None` if the result would not begin with a letter.
pub fn metric_name(name: &str) -> Option<String> {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut name = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    name.truncate(MAX_METRIC_NAME);
    name.starts_with(|c: char| c.is_ascii_lowercase()).then(|| name.trim_end_matches('-').into())
}
