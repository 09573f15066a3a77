//! Describes the files that Kubeflow Pipelines' Arena launcher leaves for the pipeline.

use std::path::Path;

use serde::Serialize;

pub const TEXT_FILES: [&str; 4] = ["output.txt", "workflow-name.txt", "step-name.txt", "name.txt"];
pub const METRICS_FILE: &str = "mlpipeline-metrics.json";
const MAX_METRIC_NAME: usize = 64;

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
        self.metrics.as_ref().map(|metrics| serde_json::json!({ "metrics": metrics }).to_string())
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
