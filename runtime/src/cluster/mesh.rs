//! Sends and receives messages between all ranks, with heartbeats to detect a rank that has died.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

use super::{ClusterError, Transport, message::RankMessage};
use crate::Error;

const HEARTBEAT: Duration = Duration::from_millis(100);
/// A rank that is silent for this long is taken for dead.
const PATIENCE: Duration = Duration::from_secs(8);
/// A wait spins this long, since a core that has slept is slow for a while. Then it naps between polls.
const SPINNING: Duration = Duration::from_millis(50);
const SHORT_NAP: Duration = Duration::from_micros(100);
/// After so long, the cluster is taken to be idle, and a wait polls only at each tick.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// While its rank computes, a thread polls this often, and more often while a transfer is under way.
const TICK: Duration = Duration::from_millis(10);
const TRANSFER_TICK: Duration = Duration::from_millis(1);

/// A received message, with the values that follow it.
pub(super) struct ReceivedMessage {
    pub message: RankMessage,
    /// The time of the last poll before it, so that time in which this rank did not poll is not put down to the
    /// network.
    pub time: Instant,
    /// The encoded message and its values.
    pub bytes: Vec<u8>,
    header_bytes: usize,
}

impl ReceivedMessage {
    pub fn values(&self) -> &[u8] {
        &self.bytes[self.header_bytes..]
    }
}

/// Another rank's host name, its unread messages, and how long it has been silent.
#[derive(Default)]
struct RankState {
    host: Option<String>,
    inbox: VecDeque<ReceivedMessage>,
    silence: Duration,
}

/// The part of a [`Mesh`] that its polling thread shares.
struct MeshState {
    /// `None` once it is closed.
    transport: Option<Box<dyn Transport>>,
    /// By rank.
    by_rank: Vec<RankState>,
    patience: Duration,
    failure: Option<ClusterError>,
    last_poll: Instant,
    last_heartbeat: Instant,
}

/// This rank's connections to all others. A background thread polls them and sends heartbeats.
pub(super) struct Mesh {
    pub rank: usize,
    state: Mutex<MeshState>,
}

impl Mesh {
    pub fn start(transport: Box<dyn Transport>) -> Result<Arc<Mesh>, Error> {
        let (rank, now) = (transport.rank(), Instant::now());
        let state = MeshState {
            by_rank: (0..transport.ranks()).map(|_| RankState::default()).collect(),
            transport: Some(transport),
            patience: PATIENCE,
            failure: None,
            last_poll: now,
            last_heartbeat: now,
        };
        let mesh = Arc::new(Mesh { rank, state: Mutex::new(state) });
        let weak = Arc::downgrade(&mesh);
        thread::Builder::new().name("offload-wire".into()).spawn(move || keep_polling(&weak)).map_err(Error::Thread)?;
        Ok(mesh)
    }

    fn state(&self) -> MutexGuard<'_, MeshState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends a message, followed by each of `values`.
    pub fn send(&self, to: usize, message: &RankMessage, values: &[&[u8]]) {
        let mut bytes = postcard::to_stdvec(message).expect("every message can be encoded");
        bytes.reserve_exact(values.iter().map(|part| part.len()).sum());
        values.iter().for_each(|part| bytes.extend_from_slice(part));
        if let Some(transport) = &mut self.state().transport {
            transport.send(to, bytes);
        }
    }

    /// Whether [`Mesh::receive`] would return at once for each of these ranks.
    pub fn has_messages(&self, mut from: impl Iterator<Item = usize>) -> bool {
        let mut state = self.state();
        state.poll();
        state.failure.is_some() || from.all(|rank| !state.by_rank[rank].inbox.is_empty())
    }

    /// Waits for a rank's next message.
    pub fn receive(&self, from: usize) -> Result<ReceivedMessage, ClusterError> {
        let start = Instant::now();
        while !self.has_messages([from].into_iter()) {
            match start.elapsed() {
                waited if waited < SPINNING => pause(),
                waited if waited < IDLE_AFTER => thread::sleep(SHORT_NAP),
                _ => thread::sleep(TICK),
            }
        }
        let mut state = self.state();
        match (state.failure.clone(), state.by_rank[from].inbox.pop_front()) {
            // A rank that was slow to start still has greetings to read when rank 0 has ended.
            (None | Some(ClusterError::Ended), Some(arrival)) => Ok(arrival),
            (failure, _) => Err(failure.expect("there is mail or a failure")),
        }
    }

    /// The error for a message that this rank did not expect.
    pub fn unexpected(&self, from: usize) -> ClusterError {
        ClusterError::OtherVersion(self.state().name(from))
    }

    pub fn failure(&self) -> Option<ClusterError> {
        self.state().failure.clone()
    }

    pub fn set_patience(&self, patience: Duration) {
        self.state().patience = patience;
    }

    /// Drops the transport, when its messages have left or have had their time.
    pub fn close(&self) {
        let Some(mut transport) = self.state().transport.take() else { return };
        let start = Instant::now();
        while transport.is_busy() && start.elapsed() < PATIENCE {
            transport.poll();
            thread::sleep(SHORT_NAP);
        }
    }
}

/// About a microsecond, in which a core's other hardware thread has it to itself.
fn pause() {
    (0..64).for_each(|_| std::hint::spin_loop());
    thread::yield_now();
}

fn keep_polling(mesh: &Weak<Mesh>) {
    while let Some(mesh) = mesh.upgrade() {
        let mut state = mesh.state();
        state.poll();
        let is_busy = state.transport.as_ref().is_some_and(|transport| transport.is_busy());
        drop(state);
        drop(mesh);
        thread::sleep(if is_busy { TRANSFER_TICK } else { TICK });
    }
}

impl MeshState {
    fn name(&self, rank: usize) -> String {
        let host = self.by_rank[rank].host.as_ref().map_or(String::new(), |host| format!(" ({host})"));
        format!("rank {rank}{host}")
    }

    fn poll(&mut self) {
        while let Some((from, bytes)) = self.transport.as_mut().and_then(|transport| transport.poll()) {
            self.by_rank[from].silence = Duration::ZERO;
            // A heartbeat is empty.
            if !bytes.is_empty() {
                self.take_in(from, bytes);
            }
        }
        let Some(transport) = &mut self.transport else { return };
        let now = Instant::now();
        let (own_rank, is_due) = (transport.rank(), now - self.last_heartbeat >= HEARTBEAT);
        // Time in which this process itself stood still, as in a suspended job, is nobody's silence.
        let listened = HEARTBEAT.min(now - self.last_poll);
        let mut silent = None;
        for (rank, other) in self.by_rank.iter_mut().enumerate().filter(|&(rank, _)| rank != own_rank) {
            other.silence += listened;
            if other.silence > self.patience {
                silent.get_or_insert(rank);
            } else if is_due {
                transport.send(rank, Vec::new());
            }
        }
        self.last_poll = now;
        if is_due {
            self.last_heartbeat = now;
        }
        if let Some(rank) = silent {
            self.fail(ClusterError::Silent(self.name(rank)));
        }
    }

    fn take_in(&mut self, from: usize, bytes: Vec<u8>) {
        let Ok((message, values)) = postcard::take_from_bytes(&bytes) else {
            return self.fail(ClusterError::OtherVersion(self.name(from)));
        };
        let header_bytes = bytes.len() - values.len();
        match message {
            RankMessage::Goodbye => return self.fail(ClusterError::Ended),
            RankMessage::Failed(cause) => return self.fail(ClusterError::Failed { rank: self.name(from), cause }),
            RankMessage::Note(note) => return log::warn!("{}: {note}", self.name(from)),
            RankMessage::Greeting(ref member) => self.by_rank[from].host = Some(member.host.clone()),
            _ => {}
        }
        self.by_rank[from].inbox.push_back(ReceivedMessage { message, time: self.last_poll, bytes, header_bytes });
    }

    /// The first failure is the cause of any other.
    fn fail(&mut self, failure: ClusterError) {
        self.failure.get_or_insert(failure);
    }
}
