//! Runs loops with the widest vector instructions that this processor has.
//!
//! The loops in this crate are plain Rust that the compiler vectorises. They have no early exit and
//! no branch that depends on a value, and they sum in separate lanes.

/// The number of independent partial sums, which is enough to fill two AVX2 registers.
const LANES: usize = 16;

/// Evaluates an expression, which is compiled once for each instruction set. The functions that it
/// calls must be `#[inline(always)]`, or they get only the baseline instructions.
macro_rules! vectorized {
    ($work:expr) => {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            move || $work,
        )
    };
}
pub(crate) use vectorized;

/// Returns the sum of `term` over the values. The compiler may not reorder a sum of floats, so the
/// lanes are spelled out.
#[inline(always)]
pub(crate) fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (rows, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for row in rows {
        for (sum, &value) in sums.iter_mut().zip(row) {
            *sum += term(value);
        }
    }
    sums.into_iter().chain(rest.iter().map(|&value| term(value))).sum()
}
