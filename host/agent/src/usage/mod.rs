//! Measures the CPU time, the memory and the GPUs that members use.

mod gpus;
mod processes;
pub mod sampler;
