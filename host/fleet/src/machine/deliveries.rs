//! Lets the workers on one machine share the upload of a file.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    sync::{Arc, Weak},
};

use futures::future::{BoxFuture, FutureExt};

use crate::Error;

/// The uploads that some worker still holds, by the device and inode of their files on the host. So
/// an upload that began while its file had a temporary name is found under the final name too.
#[derive(Default)]
pub(crate) struct Deliveries(parking_lot::Mutex<HashMap<(u64, u64), Weak<Delivery>>>);

impl Deliveries {
    /// Returns the delivery of the same file, if there is one. Otherwise `new` becomes that.
    pub fn join(&self, new: &Arc<Delivery>) -> Arc<Delivery> {
        let mut deliveries = self.0.lock();
        deliveries.retain(|_, delivery| delivery.strong_count() > 0);
        let earlier = deliveries.get(&new.file_id).and_then(Weak::upgrade);
        let delivery = earlier.unwrap_or_else(|| new.clone());
        deliveries.insert(new.file_id, Arc::downgrade(&delivery));
        delivery
    }
}

/// The upload of one file. It goes on while anybody waits for it, and ends when it is dropped.
pub(crate) struct Delivery {
    /// Where the file arrives on the machine.
    pub path: String,
    /// The file is kept open, so that no other file gets its inode.
    _file: File,
    file_id: (u64, u64),
    stage: tokio::sync::Mutex<Stage>,
}

enum Stage {
    Uploading(BoxFuture<'static, Result<(), Error>>),
    Arrived,
    Failed,
}

impl Delivery {
    pub fn new(
        file: File,
        path: String,
        upload: impl Future<Output = Result<(), Error>> + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let metadata = file.metadata()?;
        let file_id = (metadata.dev(), metadata.ino());
        let stage = Stage::Uploading(upload.boxed()).into();
        Ok(Arc::new(Self { path, _file: file, file_id, stage }))
    }

    /// Waits until the file has arrived. If this is cancelled, the next caller takes over.
    pub async fn wait(&self) -> Result<(), Error> {
        let mut stage = self.stage.lock().await;
        let outcome = match &mut *stage {
            Stage::Uploading(upload) => upload.await,
            Stage::Arrived => Ok(()),
            Stage::Failed => Err(Error::on_machine("an upload of weights has failed")),
        };
        *stage = if outcome.is_ok() { Stage::Arrived } else { Stage::Failed };
        outcome
    }
}
