//! Applies the command-line flags that override a job's config table.

use itertools::Itertools;

use crate::{
    args::{JobFlags, renting::RentFlags},
    clouds::COMPOSE,
    config::{
        Job,
        values::{Command, Text},
    },
};

impl Job {
    pub fn apply(&mut self, flags: &JobFlags) {
        macro_rules! replace {
            ($($key:ident)*) => { $(self.$key = flags.$key.clone().or(self.$key.take());)* };
        }
        if flags.activate.is_some() || flags.environment.is_some() {
            self.activate = None;
            self.environment = None;
        }
        self.nodes = flags.nodes.map(Into::into).or(self.nodes.take());
        replace!(gpus gpu vram cpus memory activate environment checkpoint);
        replace!(priority retries max_wait max_run estimate deadline grace);
        replace!(rounds local_steps round_time min_nodes quorum round_grace lr batch_size);
        replace!(outer outer_lr outer_momentum compress overlap);
        self.setup = flags.setup.clone().map(Command::Shell).or(self.setup.take());
        self.apply_renting(&flags.rent);
        if !flags.on.is_empty() {
            self.on.0.clone_from(&flags.on);
        }
        self.env.extend(flags.env.iter().map(|(name, value)| (name.clone(), Text(value.clone()))));
        self.params.extend(flags.params.clone());
        self.secrets.0.extend(flags.secrets.clone());
        self.tags.0.extend(flags.tags.clone());
        self.after.0.extend(flags.after.clone());
        if !flags.outputs.is_empty() {
            self.outputs.get_or_insert_default().0.extend(flags.outputs.clone());
        }
        self.metrics.0.extend(flags.metrics.clone());
        self.ports.0.extend(flags.ports.clone());
    }

    fn apply_renting(&mut self, flags: &RentFlags) {
        let clouds = flags.clouds.iter().cloned().chain(flags.compose.then(|| COMPOSE.into()));
        if let clouds @ [_, ..] = clouds.collect_vec().as_slice() {
            self.rent_from(clouds);
        }
        self.spot = flags.spot.or(self.spot);
        self.max_price = flags.max_price.or(self.max_price);
        self.disk = flags.disk.or(self.disk);
        self.image = flags.image.clone().or(self.image.take());
        self.cuda = flags.cuda.or(self.cuda);
        self.model_size = flags.model_size.or(self.model_size);
    }
}
