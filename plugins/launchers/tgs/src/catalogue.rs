//! The workloads that can be asked for by name.

use std::collections::BTreeMap;

use serde::Deserialize;

/// The workloads by name. A name that ends in `*` matches all names with that prefix.
pub type Catalogue = BTreeMap<String, Workload>;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub command: Vec<String>,
    /// The command to use instead of `command` on more than one GPU.
    pub several_gpus: Option<Vec<String>>,
    /// Whether the workload takes `--scheduler_ip`, `--trainer_port` and `--job_id`.
    #[serde(default)]
    pub reports: bool,
}

const IMAGE_MODELS: [&str; 8] = [
    "alexnet",
    "mobilenet_v2",
    "resnet34",
    "resnet50",
    "resnet152",
    "shufflenet_v2_x0_5",
    "shufflenet_v2_x1_0",
    "shufflenet_v2_x2_0",
];
const IMAGE_ARGUMENTS: &str = "--iterations {iterations} --batch-size {batch_size} \
    --model {model} --train-dir /cluster/datasets/tiny-imagenet-200/train";

/// The Python programs under `/cluster/workloads`, and whether each sends gRPC reports.
const PROGRAMS: [(&str, &str, bool); 6] = [
    (
        "bert",
        "run_squad.py --max_steps {iterations} --per_gpu_train_batch_size {batch_size} \
         --model_type=bert --model_name_or_path=/cluster/datasets/bert-config \
         --train_file=/cluster/datasets/squad-data/train-v2.0.json --do_train --do_lower_case \
         --output_dir nlp_output --overwrite_output_dir --save_steps 0",
        true,
    ),
    ("gcn", "pygcn/pygcn/train.py --epochs {iterations}", true),
    (
        "dlrm*",
        "dlrm/dlrm_s_pytorch.py --num-batches={iterations} --mini-batch-size={batch_size} \
         --test-mini-batch-size={batch_size} --test-num-workers=0 --data-generation=random \
         --arch-interaction-op=dot --numpy-rand-seed=727 --print-freq=100 --print-time --use-gpu",
        true,
    ),
    (
        "tf_benchmarks-*",
        "tf_cnn_benchmarks/tf_cnn_benchmarks.py --model={variant} --batch_size={batch_size} \
         --num_batches={iterations} --num_gpus=1 --variable_update=replicated \
         --display_every=200 --data_name=imagenet --allow_growth",
        false,
    ),
    ("tf-gcn", "gcn/train.py --epochs {iterations}", false),
    (
        "tf-shufflenet",
        "shufflenet/main.py --batch-size {batch_size} --num-epochs {iterations} \
         --config /cluster/workloads/shufflenet/config/test.json",
        false,
    ),
];

/// The shell scripts, and whether each sends gRPC reports. `/depdency` is TGS's own spelling.
const SCRIPTS: [(&str, &str, bool); 3] = [
    (
        "megatron-gpt",
        "cd /cluster/workloads/megatron && \
         PYTHONPATH=$PYTHONPATH:/depdency/Megatron-LM CUDA_DEVICE_MAX_CONNECTIONS=1 \
         exec python benchmark_gpt_bert.py --nproc_per_node 2 --suite gpt.tmp \
         --g_batch_size {batch_size} --repeat {iterations} \"$@\"",
        true,
    ),
    (
        "espnet2",
        "cd /workspace/espnet/egs2/aishell/asr1 && \
         exec ./run.sh --lm_args '--lm_conf layer=48' \"$@\"",
        false,
    ),
    ("test_kill_restart", "nvidia-smi; sleep 120; date", false),
];

/// Returns the workloads of TGS's repository, which is mounted at `/cluster`.
pub fn built_in() -> Catalogue {
    let words = |line: String| line.split(' ').map(String::from).collect::<Vec<_>>();
    let python = |program: &str| format!("python /cluster/workloads/{program}");
    let one_gpu = python("pytorch_imagenet_torchvision.py");
    let horovod = python("horovod_imagenet_torchvision.py");
    let horovod = format!("horovodrun -np {{gpus}} -H localhost:{{gpus}} {horovod}");
    let image_model = Workload {
        command: words(format!("{one_gpu} {IMAGE_ARGUMENTS}")),
        several_gpus: Some(words(format!("{horovod} {IMAGE_ARGUMENTS}"))),
        reports: true,
    };
    let plain = |command, reports| Workload { command, several_gpus: None, reports };
    let shell = |script| ["sh", "-c", script, "sh"].map(String::from).into();
    (IMAGE_MODELS.map(|name| (name, image_model.clone())).into_iter())
        .chain(PROGRAMS.map(|(name, line, reports)| (name, plain(words(python(line)), reports))))
        .chain(SCRIPTS.map(|(name, script, reports)| (name, plain(shell(script), reports))))
        .map(|(name, workload)| (name.to_owned(), workload))
        .collect()
}

/// Returns a model's workload, and the part of its name that `*` matches. The closest match wins.
pub fn find<'a>(catalogue: &'a Catalogue, model: &'a str) -> Option<(&'a Workload, &'a str)> {
    let families = catalogue.iter().filter_map(|(name, workload)| {
        Some((workload, model.strip_prefix(name.strip_suffix('*')?)?))
    });
    let exact = catalogue.get(model).map(|workload| (workload, ""));
    exact.or_else(|| families.min_by_key(|(_, variant)| variant.len()))
}
