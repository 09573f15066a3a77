//! Pairs a weights file with its weight in an average.

use crate::error::{Error, Problem};
use crate::weights_file::WeightsFile;

/// One input of an average.
#[derive(Debug)]
pub struct Contribution {
    pub checkpoint: WeightsFile,
    /// The input's weight relative to the other inputs. In a round, this is the number of samples.
    pub weight: f64,
}

impl Contribution {
    pub(crate) fn check_weight(&self) -> Result<(), Error> {
        if self.weight.is_finite() && self.weight >= 0.0 {
            Ok(())
        } else {
            Err(self.checkpoint.error(Problem::Weight(self.weight)))
        }
    }
}
