//! Pairs each request with its reply and its limits.

use std::time::Duration;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

use crate::{
    RawPath, checkpoint::*, command::*, files::*, gpu_claims::*, machine::*, member::*, process::*,
    transfer::*,
};

/// The timeout of a request that touches only a few files.
const QUICK: Duration = Duration::from_secs(60);
const TRANSFER: Duration = Duration::from_secs(120);
/// The timeout of a request that may work for long in silence, such as copying a project.
const SLOW: Duration = Duration::from_secs(3600);
/// The timeout of a request that waits for the user's programs.
const UNLIMITED: Duration = Duration::MAX;

/// Every request is safe to repeat, since the host cannot know whether a lost one was carried out.
pub trait Request: Into<AnyRequest> {
    type Reply: Serialize + DeserializeOwned;
    /// The connection counts as lost after this long without progress in the call.
    const TIMEOUT: Duration;
    const MAX_REPLY_BYTES: usize;
}

macro_rules! requests {
    ($($request:ident -> $reply:ty, $timeout:ident, $mebibytes:literal MiB;)*) => {
        #[derive(Serialize, Deserialize)]
        pub enum AnyRequest {
            $($request($request),)*
        }

        $(
            impl Request for $request {
                type Reply = $reply;
                const TIMEOUT: Duration = $timeout;
                const MAX_REPLY_BYTES: usize = $mebibytes << 20;
            }

            impl From<$request> for AnyRequest {
                fn from(request: $request) -> Self {
                    Self::$request(request)
                }
            }
        )*
    };
}

requests! {
    Probe -> MachineFacts, QUICK, 1 MiB;
    CheckGpus -> (), QUICK, 1 MiB;
    WatchGpuClaims -> (), QUICK, 1 MiB;
    ClaimGpus -> Option<ForeignClaim>, QUICK, 1 MiB;
    ReleaseGpus -> (), QUICK, 1 MiB;
    ListBoundPorts -> Vec<u16>, QUICK, 1 MiB;
    RenewLease -> Renewal, QUICK, 1 MiB;
    ConfirmRenewal -> (), QUICK, 1 MiB;
    FillTrash -> (), QUICK, 1 MiB;
    EmptyTrash -> (), SLOW, 1 MiB;

    Run -> Output, SLOW, 9 MiB;
    FindProgram -> Option<String>, QUICK, 1 MiB;
    ReadInstallerSettings -> InstallerSettings, QUICK, 1 MiB;

    Spawn -> (), QUICK, 1 MiB;
    ReadStatuses -> Statuses, QUICK, 1 MiB;
    RefreshWatches -> (), QUICK, 1 MiB;
    HasDescendants -> bool, QUICK, 1 MiB;
    Notify -> (), TRANSFER, 1 MiB;
    Stop -> Statuses, UNLIMITED, 1 MiB;

    Apply -> bool, SLOW, 1 MiB;
    ReadFile -> Option<ByteBuf>, TRANSFER, 5 MiB;
    MeasureFiles -> Vec<Option<u64>>, QUICK, 1 MiB;
    ResolvePath -> String, QUICK, 1 MiB;
    FindModified -> Option<RawPath>, SLOW, 1 MiB;

    ReadProgress -> Position, SLOW, 1 MiB;
    Upload -> (), SLOW, 1 MiB;
    ReuseFiles -> MissingFiles, SLOW, 32 MiB;
    Download -> Downloaded, TRANSFER, 1 MiB;

    ClaimFolder -> (), QUICK, 1 MiB;
    FillFolder -> Filled, SLOW, 1 MiB;
    FinishFolder -> (), SLOW, 1 MiB;
    DescribeFolder -> (), QUICK, 1 MiB;
    MakeSpareCopy -> (), SLOW, 1 MiB;
    FindCurrentTry -> u32, QUICK, 1 MiB;
    FindChangedData -> Option<RawPath>, SLOW, 1 MiB;
    ListChanges -> Changes, SLOW, 256 MiB;
    Retire -> (), SLOW, 1 MiB;

    ListCheckpoint -> Entries, TRANSFER, 32 MiB;
    SurveyCheckpoint -> Survey, TRANSFER, 32 MiB;
    SnapshotCheckpoint -> [Survey; 2], SLOW, 64 MiB;
    ListOfflineSnapshots -> [Option<OfflineSnapshot>; 2], TRANSFER, 64 MiB;
}
