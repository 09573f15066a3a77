//! Prints the median times that `schedhost_rounds` and a plain fused loop take to average the same
//! files into a new one. The files are in memory, so that disk speed does not hide the difference.

use std::{fs::File, os::unix::fs::FileExt, path::Path, time::Duration};

use anyhow::{Result, ensure};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use schedhost_bench::time;
use schedhost_rounds::{Contribution, WeightsFile};

const WEIGHTS: [f32; 8] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
const ELEMENTS: usize = 25_000_000;
const CHUNK: usize = 1 << 16;
const RUNS: usize = 9;

fn main() -> Result<()> {
    let folder = tempfile::tempdir_in("/dev/shm")?;
    let mut inputs = Vec::new();
    let mut files = Vec::new();
    for weight in WEIGHTS {
        let path = folder.path().join(weight.to_string());
        let values = Vec::from_iter((0..ELEMENTS).map(|index| (index % 1000) as f32 + weight));
        let tensor = TensorView::new(Dtype::F32, vec![ELEMENTS], bytemuck::cast_slice(&values))?;
        safetensors::serialize_to_file([("w", tensor)], None, &path)?;
        inputs.push(Contribution { checkpoint: WeightsFile::open(&path)?, weight: weight.into() });
        files.push(File::open(path)?);
    }

    let ours = folder.path().join("ours");
    let plain = folder.path().join("plain");
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..RUNS {
        times[0].push(time(|| Ok(schedhost_rounds::average(&inputs, &ours)?))?);
        times[1].push(time(|| plain_loop(&files, &plain))?);
    }
    check(&ours, &plain)?;
    let medians: [Duration; 2] = times.map(|mut times| *times.select_nth_unstable(RUNS / 2).1);
    println!("{}", serde_json::to_string(&medians)?);
    Ok(())
}

/// Averages with one multiplication and one addition for each value, and no allocation or check.
fn plain_loop(files: &[File], output: &Path) -> Result<()> {
    let output = File::create(output)?;
    let total = WEIGHTS.iter().sum::<f32>();
    let header = files[0].metadata()?.len() - 4 * ELEMENTS as u64;
    let mut sums = vec![0.0; CHUNK];
    let mut values = vec![0.0_f32; CHUNK];
    for first in (0..ELEMENTS).step_by(CHUNK) {
        let length = CHUNK.min(ELEMENTS - first);
        let offset = 4 * first as u64;
        let sums = &mut sums[..length];
        let values = &mut values[..length];
        sums.fill(0.0);
        for (file, weight) in files.iter().zip(WEIGHTS) {
            file.read_exact_at(bytemuck::cast_slice_mut(values), header + offset)?;
            let share = weight / total;
            sums.iter_mut().zip(&*values).for_each(|(sum, value)| *sum += share * value);
        }
        output.write_all_at(bytemuck::cast_slice::<f32, _>(sums), offset)?;
    }
    Ok(())
}

fn check(ours: &Path, plain: &Path) -> Result<()> {
    let ours = std::fs::read(ours)?;
    let plain = std::fs::read(plain)?;
    let ours = SafeTensors::deserialize(&ours)?.tensor("w")?.data();
    let mut pairs = ours.as_chunks().0.iter().zip(plain.as_chunks().0);
    let agree = |(&a, &b)| (f32::from_le_bytes(a) - f32::from_le_bytes(b)).abs() < 1e-3;
    ensure!(ours.len() == plain.len() && pairs.all(agree), "the two averages differ");
    Ok(())
}
