//! What TGS's workloads and containers expect when they are started.

use serde_json::{Value, json};

use super::Task;

/// This file exists in a TGS checkout once its CUDA library has been built.
pub const LIBRARY_FILE: &str = "hijack/high-priority-lib/libcontroller.so";
/// The image and the user that TGS runs its containers with. Its images expect that user.
pub const CONTAINER_DEFAULTS: [(&str, &str); 2] = [("image", "tf_torch"), ("user", "root")];

/// Returns the `params` of a task's job. `image` overrides the trace's own.
pub fn job_params(task: &Task, image: Option<&str>) -> impl Iterator<Item = (String, Value)> {
    let params = [
        ("job_id", json!(task.id)),
        ("class", json!(task.class.name())),
        ("batch_size", json!(task.batch_size)),
        ("iterations", json!(task.iterations)),
        ("thread_percentage", json!(task.thread_percentage)),
        ("image", json!(image.or(task.image.as_deref()))),
        ("antman_config", json!(task.antman_config)),
        ("antman_status", json!(task.antman_status)),
    ];
    params.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.into(), value))
}
