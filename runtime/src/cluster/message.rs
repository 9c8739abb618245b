//! The messages between ranks. Each is encoded with postcard, and followed by any rows of values.

use std::{ops::Range, time::Duration};

use offload_backends::{Batch, SegmentStats};
use offload_placement::{GraphId, Limits, Placement, RankSplit};
use serde::{Deserialize, Serialize};

use super::fingerprint::ModelFingerprint;

/// A message from one rank to another.
#[derive(Serialize, Deserialize)]
pub(super) enum RankMessage {
    /// From each rank to every other. It stays first and unchanged, so that any two versions can tell that they differ.
    Greeting(RankInfo),
    /// A rank's hardware, in the JSON of a profile.
    Hardware(String),
    /// From rank 0, and back without its values.
    Ping,
    /// From rank 0: the part of the model that the receiver is to load.
    Assignment(Box<Assignment>),
    /// The assigned part is loaded.
    Ready,
    /// A batch for one of a rank's graphs, with that graph's inputs.
    Job { graph: GraphId, batch: Box<Batch>, timings: Vec<RankTiming> },
    /// To rank 0, with the outputs of the last graph that a job has passed.
    Done(Vec<RankTiming>),
    /// To rank 0, for the user.
    Note(String),
    /// To rank 0, with the cause.
    Failed(String),
    /// From rank 0, as it ends.
    Goodbye,
}

/// What a rank tells the others of itself when it joins.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RankInfo {
    pub version: String,
    pub host: String,
    /// The cores that it may run on.
    pub cores: Vec<usize>,
}

/// Everything that a rank needs to rebuild the plan of its part of the model.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub model: ModelFingerprint,
    pub has_drafter: bool,
    pub split: RankSplit,
    pub limits: Limits,
    pub placement: Placement,
}

/// The timing of a job on one rank. Ranks share no clock, so its times count from the job's arrival.
#[derive(Serialize, Deserialize)]
pub(super) struct RankTiming {
    pub rank: usize,
    pub held: Duration,
    /// The size of the message that brought it.
    pub arrived_bytes: usize,
    /// Each with its index in that rank's plan.
    pub segments: Vec<(usize, Range<Duration>, SegmentStats)>,
}
