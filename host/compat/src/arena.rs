//! The files that Kubeflow Pipelines' Arena launcher leaves for the pipeline.

use std::path::Path;

use serde::Serialize;

pub const TEXT_FILES: [&str; 4] = ["output.txt", "workflow-name.txt", "step-name.txt", "name.txt"];
pub const METRICS_FILE: &str = "mlpipeline-metrics.json";
const MAX_METRIC_NAME: usize = 64;

/// What a step that has succeeded hands on.
pub struct Results<'a> {
    pub name: &'a str,
    pub workflow_name: &'a str,
    pub step_name: &'a str,
    /// None if the step asked for none.
    pub metrics: Option<Vec<Metric>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Metric {
    /// From [`metric_name`].
    pub name: String,
    pub number_value: f64,
    /// `RAW` or `PERCENTAGE`.
    pub format: &'static str,
}

impl Results<'_> {
    /// What each of [`TEXT_FILES`] holds.
    pub fn texts(&self) -> [&str; 4] {
        ["", self.workflow_name, self.step_name, self.name]
    }

    /// What [`METRICS_FILE`] holds, if there is to be one.
    pub fn metrics_json(&self) -> Option<String> {
        self.metrics.as_ref().map(|metrics| serde_json::json!({ "metrics": metrics }).to_string())
    }
}

/// Whether an earlier step left its results here. A file that holds only a name says nothing of
/// who wrote it, but the whole set does.
pub fn has_results(folder: &Path) -> bool {
    TEXT_FILES.iter().all(|name| folder.join(name).is_file())
        && folder.join(TEXT_FILES[0]).metadata().is_ok_and(|output| output.len() == 0)
}

/// A name that every version of Kubeflow Pipelines takes, such as `train-acc` for `Train_acc`.
/// None for one that does not begin with a letter.
pub fn metric_name(name: &str) -> Option<String> {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut name = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    name.truncate(MAX_METRIC_NAME);
    name.starts_with(|c: char| c.is_ascii_lowercase()).then(|| name.trim_end_matches('-').into())
}
