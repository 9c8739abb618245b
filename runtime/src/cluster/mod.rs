//! Runs one model on several machines. Rank 0 plans and sends batches to the others, which each load their own part.
//!
//! No weight crosses the network. Whatever moves the messages is a [`Transport`].

mod fingerprint;
mod follower;
mod mesh;
mod message;
mod survey;
mod wire;

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use offload_backends::cpu::Processor;
use offload_placement::Peer;

pub(crate) use self::{fingerprint::ModelFingerprint, wire::WireBackend};
use self::{
    mesh::Mesh,
    message::{RankInfo, RankMessage},
};

/// Carries messages between the ranks of a cluster. No call waits.
pub trait Transport: Send {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// How many processes there are.
    fn ranks(&self) -> usize;

    /// Starts a message on its way. Those from one rank to another arrive in order.
    fn send(&mut self, to: usize, message: Vec<u8>);

    /// Moves every transfer along, and returns a message that has arrived whole, with its sender.
    fn poll(&mut self) -> Option<(usize, Vec<u8>)>;

    /// Whether any message is partly sent, or partly received.
    fn is_busy(&self) -> bool;
}

/// Why a cluster has stopped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClusterError {
    /// A rank has died, or cannot be reached.
    #[error("{0} has fallen silent: it has died, or its link is down")]
    Silent(String),
    /// A rank has told why it cannot go on.
    #[error("{rank}: {cause}")]
    Failed {
        /// Its number and its host.
        rank: String,
        /// What it told.
        cause: String,
    },
    /// A rank's message makes no sense here.
    #[error("{0} runs another version of offload")]
    OtherVersion(String),
    /// This rank's files are not those that rank 0 has planned.
    #[error("its copy of the model differs from that of rank 0")]
    OtherModel,
    /// Rank 0 has ended the work.
    #[error("rank 0 has ended")]
    Ended,
    /// A prompt cache on disk was to be used.
    #[error("a prompt cache on disk is for one machine, and cannot be used with several")]
    CacheFolder,
    /// The model was opened with a vision tower.
    #[error("a model on several machines takes no images")]
    Images,
    /// A saved plan was to be written or used.
    #[error("a saved plan is for one machine, and cannot be written or used for several")]
    SavedPlan,
}

/// This process's handle on a cluster of ranks. Clones share it.
#[derive(Clone)]
pub struct Cluster {
    mesh: Arc<Mesh>,
    /// By rank.
    members: Arc<[RankInfo]>,
    /// For rank 0, once it has heard from them all.
    peers: Arc<OnceLock<Vec<Peer>>>,
}

impl fmt::Debug for Cluster {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Cluster").field("rank", &self.rank()).finish_non_exhaustive()
    }
}

impl Cluster {
    /// Greets the other ranks, which must all do the same. `host` is this machine's name.
    pub fn join(transport: Box<dyn Transport>, host: &str) -> Result<Cluster, crate::Error> {
        let (own_rank, ranks) = (transport.rank(), transport.ranks());
        let mesh = Mesh::start(transport)?;
        let version = env!("CARGO_PKG_VERSION").to_owned();
        let own = RankInfo { version, host: host.to_owned(), cores: Processor::allowed_cores() };
        for rank in (0..ranks).filter(|&rank| rank != own_rank) {
            mesh.send(rank, &RankMessage::Greeting(own.clone()), &[]);
        }
        let mut members = vec![own.clone(); ranks];
        for rank in (0..ranks).filter(|&rank| rank != own_rank) {
            match mesh.receive(rank)?.message {
                RankMessage::Greeting(member) if member.version == own.version => members[rank] = member,
                _ => return Err(mesh.unexpected(rank).into()),
            }
        }
        Ok(Cluster { mesh, members: members.into(), peers: Arc::default() })
    }

    /// This process's number.
    pub fn rank(&self) -> usize {
        self.mesh.rank
    }

    /// Why it has stopped, if it has. That is noticed even while no thread waits for a message.
    pub fn failure(&self) -> Option<ClusterError> {
        self.mesh.failure().filter(|failure| *failure != ClusterError::Ended)
    }

    /// From now on, takes a rank for dead after so long a silence. It is 8 s at first.
    pub fn set_patience(&self, patience: Duration) {
        self.mesh.set_patience(patience);
    }

    /// Has rank 0 log a warning in this rank's name.
    pub fn note(&self, remark: impl fmt::Display) {
        self.mesh.send(0, &RankMessage::Note(remark.to_string()), &[]);
    }

    /// Tells rank 0 why this rank cannot go on.
    pub fn give_up(&self, cause: impl fmt::Display) {
        self.mesh.send(0, &RankMessage::Failed(cause.to_string()), &[]);
    }

    /// Drops the transport, once all messages have left. Rank 0 first tells the others to do the same.
    pub fn leave(&self) {
        if self.rank() == 0 {
            for rank in 1..self.members.len() {
                self.mesh.send(rank, &RankMessage::Goodbye, &[]);
            }
        }
        self.mesh.close();
    }

    /// How many ranks share this one's RAM, and how many its cores, itself included.
    pub(crate) fn sharers(&self) -> [usize; 2] {
        let own = &self.members[self.rank()];
        let on_host = || self.members.iter().filter(|member| member.host == own.host);
        [on_host().count(), on_host().filter(|member| member.cores == own.cores).count()]
    }

    /// Empty until [`Cluster::survey`].
    pub(crate) fn peers(&self) -> &[Peer] {
        self.peers.get().map_or(&[], |peers| peers)
    }
}
