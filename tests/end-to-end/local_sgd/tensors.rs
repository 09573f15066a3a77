//! Tests frozen tensors that change, and tensors that cannot be averaged.

use std::fs;

use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use super::{assert_near, project, saved_value, train};
use crate::{
    averaging::workers,
    world::{require_numpy, require_torch},
};

fn dtype_of(job: &Value, name: &str) -> Dtype {
    let bytes = fs::read(job["model"].as_str().unwrap()).unwrap();
    SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap().dtype()
}

#[test]
fn a_frozen_parameter_is_averaged_however_it_is_written_to() {
    let script = "
import torch
names = ['student', 'data', 'numpy', 'rebound', 'no_grad', 'unfrozen', 'constant']
model = torch.nn.ParameterDict({name: torch.zeros(5000).double() for name in names})
model.requires_grad_(False)['student'].requires_grad_(True)
for rnd in schedhost.rounds(model):
    model['student'].data += rank + 1
    student = model['student'].detach()
    model['data'].data.lerp_(student, 0.5)
    view = model['numpy'].numpy()
    view += (student.numpy() - view) / 2
    model['rebound'].data = (model['rebound'] + student) / 2
    with torch.no_grad():
        model['no_grad'].lerp_(student, 0.5)
        model['unfrozen'].requires_grad_(True).lerp_(student, 0.5)
";
    let world = project(&require_torch!(), script);
    let job = train(&world, "--nodes 2 --rounds 2", &[]).exits(0).job();
    for name in ["data", "numpy", "rebound", "no_grad", "unfrozen"] {
        assert_near(saved_value(&job, name), (0.75 + 3.0) / 2.0);
    }
    assert_eq!(saved_value(&job, "constant"), 0.0);
}

/// A training script in which, from round 2 on, all workers change `teacher` through its underlying
/// array. Only worker 1 changes `rare`, which also has the name `tied`.
const CHANGING: &str = "
beneath = np.ones(3000)
model = {'w': np.zeros(1), 'teacher': beneath[:], 'rare': np.ones(2, 'f8')}
model['teacher'].setflags(write=False)
model['tied'] = model['rare']
for rnd in schedhost.rounds(model, frozen=['rare']):
    model['w'] += 1
    if rnd.number >= 2:
        beneath += (rank + 1) / 4
    if (rank, rnd.number) == (1, 2):
        model['rare'] += 1
open(f'@OUT@/{rank}', 'w').write(f'{beneath[0]} {model[\"tied\"][0]}')
";

#[test]
fn a_frozen_array_that_changes_is_averaged_however_weights_travel() {
    let world = project(&require_numpy!(), CHANGING);
    for flags in ["", "--compress bf16", "--overlap", "--compress int8 --overlap --outer nesterov"]
    {
        let run = train(&world, &format!("--nodes 2 --rounds 4 {flags}"), &[]).exits(0);
        assert!(!run.stderr.contains("the full weights are sent"), "{}", run.stderr);
        let job = run.job();
        assert_eq!(workers(&job), json!([2, 2, 2, 2]));
        assert_near(saved_value(&job, "teacher"), 1.0 + 3.0 * 0.375);
        assert_near(saved_value(&job, "rare"), 1.5);
        let held = format!("{} {}", saved_value(&job, "teacher"), saved_value(&job, "rare"));
        assert_eq!([world.read("0"), world.read("1")], [held.as_str(); 2], "{flags}");
    }
}

#[test]
fn a_frozen_array_that_the_host_never_had_is_averaged_and_saved_once_it_changes() {
    let world = project(&require_numpy!(), CHANGING);
    world.configure("[jobs.train]\ncommand = 'python train.py'\nsave_frozen = false");
    let flags = "run --json --mock --nodes 2 --rounds 4 --compress bf16";
    let job = world.run(&Vec::from_iter(flags.split(' '))).exits(0).job();
    assert_near(saved_value(&job, "teacher"), 1.0 + 3.0 * 0.375);
    assert_near(saved_value(&job, "rare"), 2.0);
}

#[test]
fn complex_float8_and_expanded_buffers_are_made_equal_and_saved() {
    let script = "
import torch
model = torch.nn.Linear(1, 1).double()
ones = torch.ones(2) * (rank + 1)
for name in ['complex64', 'complex128', 'float8_e4m3fn', 'float8_e8m0fnu']:
    model.register_buffer(name, ones.to(getattr(torch, name)))
model.register_buffer('conjugate', (ones * 1j).conj())
model.register_buffer('expanded', ones.double().expand(3, 2))
for rnd in schedhost.rounds(model, frozen=['float8_e8m0fnu']):
    model.expanded[0] = rank + 1
open(f'@OUT@/{rank}', 'w').write(str([buffer.tolist() for buffer in model.buffers()]))
";
    let world = project(&require_torch!(), script);
    let job = train(&world, "--nodes 2 --rounds 2", &[]).exits(0).job();
    assert_eq!(world.read("0"), world.read("1"));
    assert_near(saved_value(&job, "expanded"), 1.5);
    let dtypes = ["complex64", "float8_e4m3fn", "float8_e8m0fnu"].map(|name| dtype_of(&job, name));
    assert_eq!(dtypes, [Dtype::C64, Dtype::F8_E4M3, Dtype::F8_E8M0]);
}

#[test]
fn adapters_train_on_four_and_eight_bit_bases() {
    let world = project(&require_torch!(), include_str!("../scripts/qlora.py"));
    let job = train(&world, "--nodes 2 --rounds 2 --local-steps 3", &["@OUT@"]).exits(0).job();
    assert_eq!(workers(&job), json!([2, 2]));
    for bits in ["four", "eight"] {
        let metric = |when: &str| job["metrics"][format!("{bits}_{when}")].as_f64();
        let before = metric("before");
        let after = metric("after");
        assert!(after.unwrap() < before.unwrap(), "{job:#}");
    }
    assert_eq!(world.read("loss-0"), world.read("loss-1"));
    assert_eq!(job["metrics"]["other_than_adapters"], 0.0);
}
