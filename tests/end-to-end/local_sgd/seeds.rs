//! Tests that the script's seed decides the run, and that workers still draw different batches.

use std::fs;

use itertools::Itertools;

use super::{project, saved_value, train};
use crate::world::{World, require_numpy, require_torch};

/// Runs two workers, and returns the random values that each one wrote to `@OUT@/RANK`.
fn draws(world: &World, arguments: &[&str]) -> [Vec<String>; 2] {
    train(world, "--nodes 2 --rounds 1", arguments).exits(0);
    ["0", "1"].map(|rank| world.read(rank).lines().map(String::from).collect())
}

/// Asserts that draws repeat with the same seed, and differ between workers and between seeds.
/// `first` and `again` are the draws of one seed, and `other` those of another.
#[track_caller]
fn assert_seed_decides([first, again, other]: [[Vec<String>; 2]; 3]) {
    assert_eq!(first, again);
    assert!(!first[0].is_empty());
    for line in 0..first[0].len() {
        let drawn = [&first[0][line], &first[1][line], &other[0][line], &other[1][line]];
        assert!(drawn.iter().all_unique(), "{drawn:?}");
    }
}

#[test]
fn the_seed_of_python_or_numpy_decides_its_draws_and_the_rounds_seed() {
    let script = "
generator = {'python': random, 'numpy': np.random}[sys.argv[1]]
generator.seed(int(sys.argv[2]))
generator.shuffle(list(range(1000)))
for rnd in schedhost.rounds({'w': np.zeros(1)}):
    open(f'@OUT@/{rank}', 'w').write(f'{generator.random()}\\n{rnd.seed}')
";
    let world = project(&require_numpy!(), script);
    for generator in ["python", "numpy"] {
        assert_seed_decides(["1", "1", "2"].map(|seed| draws(&world, &[generator, seed])));
    }
}

#[test]
fn the_seed_of_pytorch_decides_how_a_data_loader_shuffles() {
    let script = "
import torch
model = torch.nn.Linear(1, 1)
torch.manual_seed(int(sys.argv[1]))
loader = torch.utils.data.DataLoader(range(100), batch_size=10, shuffle=True)
generator = torch.Generator().manual_seed(int(sys.argv[1]))
own = torch.utils.data.DataLoader(range(100), batch_size=10, shuffle=True, generator=generator)
for rnd in schedhost.rounds(model):
    batches = [next(iter(it)).tolist() for it in (loader, own)]
    print(*batches, rnd.seed, sep='\\n', file=open(f'@OUT@/{rank}', 'w'))
";
    let world = project(&require_torch!(), script);
    assert_seed_decides(["1", "1", "2"].map(|seed| draws(&world, &[seed])));
}

#[test]
fn a_script_with_no_seed_draws_anew_but_its_rounds_keep_their_seeds() {
    let script = "
random.random(), np.random.rand()
for rnd in schedhost.rounds({'w': np.zeros(1)}):
    open(f'@OUT@/{rank}', 'w').write(f'{random.random()}\\n{np.random.rand()}\\n{rnd.seed}')
";
    let world = project(&require_numpy!(), script);
    let [first, _] = draws(&world, &[]);
    let [second, _] = draws(&world, &[]);
    assert_ne!(first[0], second[0]);
    assert_ne!(first[1], second[1]);
    assert_eq!(first[2], second[2]);
}

#[test]
fn a_lone_worker_that_is_resumed_does_not_repeat_its_batches() {
    let script = "
np.random.seed(1)
model = {'first': np.zeros(1), 'second': np.zeros(1)}
for rnd in schedhost.rounds(model):
    if rnd.number == 2 and not os.path.exists('@OUT@/gate'):
        raise OSError('the disk is away')
    model[['first', 'second'][rnd.number - 1]] += np.random.rand()
";
    let world = project(&require_numpy!(), script);
    train(&world, "--rounds 2", &[]).exits(1);
    fs::write(world.out("gate"), "").unwrap();
    let job = world.run(&["resume", "--json"]).exits(0).job();
    // This is the first number that NumPy draws from the seed 1.
    assert_eq!(saved_value(&job, "first"), 0.417022004702574);
    assert_ne!(saved_value(&job, "second"), saved_value(&job, "first"));
}

#[test]
fn a_seed_decides_the_rounds_seed_wherever_it_was_set() {
    let script = "
import random, sys
import numpy as np
# The seed is not an argument of its own, so only a generator can show it.
seed = int(sys.argv[2].removeprefix('s'))
exec(sys.argv[1])
import schedhost
for rnd in schedhost.rounds({'w': np.zeros(1)}):
    open(f'@OUT@/{rnd.rank}', 'w').write(str(rnd.seed))
";
    let world = project(&require_numpy!(), "");
    world.write("train.py", script);
    for seeding in [
        "random.seed(seed); random.shuffle(list(range(1000)))",
        "np.random.set_state(np.random.RandomState(seed).get_state())",
        "np.random.seed(0); own = np.random.default_rng(seed); other = np.random.default_rng()",
        "own = np.random.RandomState(seed); other = np.random.RandomState()",
        "own = random.Random(seed); other = random.Random()",
    ] {
        assert_seed_decides(["s1", "s1", "s2"].map(|seed| draws(&world, &[seeding, seed])));
    }
    let dropped = "np.random.default_rng(seed)";
    assert_seed_decides(["1", "1", "2"].map(|seed| draws(&world, &[dropped, seed])));
}

#[test]
fn a_seed_that_is_given_to_rounds_decides_everything() {
    let script = "
np.random.seed(os.getpid())
for rnd in schedhost.rounds({'w': np.zeros(1)}, seed=int(sys.argv[1])):
    open(f'@OUT@/{rank}', 'w').write(f'{random.random()}\\n{np.random.rand()}\\n{rnd.seed}')
";
    let world = project(&require_numpy!(), script);
    assert_seed_decides(["1", "1", "2"].map(|seed| draws(&world, &[seed])));
}

#[test]
fn workers_shuffle_differently_with_a_derived_sampler_or_an_early_iterator() {
    let script = "
import torch
from torch.utils.data import DataLoader, RandomSampler
class Derived(RandomSampler):
    pass
torch.manual_seed(int(sys.argv[1]))
sampler = Derived(range(100), generator=torch.Generator().manual_seed(int(sys.argv[1])))
derived = DataLoader(range(100), batch_size=10, sampler=sampler)
begun = iter(DataLoader(range(100), batch_size=10, shuffle=True))
next(begun)
prefetching = iter(DataLoader(range(100), batch_size=10, shuffle=True, num_workers=1))
for rnd in schedhost.rounds(torch.nn.Linear(1, 1)):
    epochs = [[batch.tolist() for batch in it] for it in (derived, begun, prefetching)]
    assert [len(epoch) for epoch in epochs] == [10, 9, 10]
    print(*(epoch[0] for epoch in epochs), sep='\\n', file=open(f'@OUT@/{rank}', 'w'))
";
    let world = project(&require_torch!(), script);
    assert_seed_decides(["1", "1", "2"].map(|seed| draws(&world, &[seed])));
}
