//! The files that Kubeflow Pipelines' Arena launcher leaves for the pipeline.

use std::{fs, io, path::Path};

use serde::Serialize;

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
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        if let Some(metrics) = &self.metrics {
            let document = serde_json::json!({ "metrics": metrics });
            fs::write(folder.join("mlpipeline-metrics.json"), document.to_string())?;
        }
        let files = [
            ("output.txt", ""),
            ("workflow-name.txt", self.workflow_name),
            ("step-name.txt", self.step_name),
            ("name.txt", self.name),
        ];
        files.into_iter().try_for_each(|(file, text)| fs::write(folder.join(file), text))
    }
}

/// A name that every version of Kubeflow Pipelines takes, such as `train-acc` for `Train_acc`.
/// None for one that does not begin with a letter.
pub fn metric_name(name: &str) -> Option<String> {
    let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut name = words.collect::<Vec<_>>().join("-").to_ascii_lowercase();
    name.truncate(MAX_METRIC_NAME);
    name.starts_with(|c: char| c.is_ascii_lowercase()).then(|| name.trim_end_matches('-').into())
}
