//! A test cluster whose ranks are threads, joined by channels.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{Receiver, Sender, channel},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use offload::{
    DeviceOptions, Error, Machine, Model,
    internals::{Cluster, Transport},
};

use crate::support::fixtures::cpu;

/// One rank's end of the channels that stand in for MPI.
struct ChannelTransport {
    rank: usize,
    outboxes: Vec<Sender<(usize, Vec<u8>)>>,
    inbox: Receiver<(usize, Vec<u8>)>,
    /// Once it is set, no message arrives.
    is_disconnected: Arc<AtomicBool>,
}

impl Transport for ChannelTransport {
    fn rank(&self) -> usize {
        self.rank
    }

    fn ranks(&self) -> usize {
        self.outboxes.len()
    }

    fn send(&mut self, to: usize, message: Vec<u8>) {
        if !self.is_disconnected.load(Relaxed) {
            let _ = self.outboxes[to].send((self.rank, message));
        }
    }

    fn poll(&mut self) -> Option<(usize, Vec<u8>)> {
        self.inbox.try_recv().ok()
    }

    fn is_busy(&self) -> bool {
        false
    }
}

/// A cluster in one process: rank 0 is the calling thread, and every other rank has a thread of its own.
pub struct ThreadCluster {
    /// Rank 0's device options, which hold the cluster.
    pub devices: DeviceOptions,
    followers: Vec<JoinHandle<Result<(), Error>>>,
    is_disconnected: Arc<AtomicBool>,
}

pub fn single_threaded() -> DeviceOptions {
    DeviceOptions { threads: Some(1), ..cpu() }
}

/// Joins the cluster with a long timeout, since other tests may starve a thread.
fn join(transport: ChannelTransport) -> Cluster {
    let host = format!("host{}", transport.rank);
    Cluster::join(Box::new(transport), &host).inspect(|it| it.set_patience(Duration::from_secs(300))).unwrap()
}

impl ThreadCluster {
    /// Rank 0 is the calling thread, and each of `models` is another rank's.
    pub fn start(models: impl IntoIterator<Item = Model>) -> ThreadCluster {
        ThreadCluster::start_on(models, single_threaded)
    }

    /// `devices` is called on each rank's own thread.
    pub fn start_on(
        models: impl IntoIterator<Item = Model>,
        devices: impl Fn() -> DeviceOptions + Clone + Send + 'static,
    ) -> ThreadCluster {
        let (models, is_disconnected) = (Vec::from_iter(models), Arc::new(AtomicBool::new(false)));
        let (outboxes, inboxes): (Vec<_>, Vec<_>) = (0..=models.len()).map(|_| channel()).unzip();
        let mut transports = inboxes.into_iter().enumerate().map(|(rank, inbox)| ChannelTransport {
            rank,
            outboxes: outboxes.clone(),
            inbox,
            is_disconnected: Arc::clone(&is_disconnected),
        });
        let first = transports.next().unwrap();
        let follow = |(transport, model): (ChannelTransport, Model)| {
            let devices = devices.clone();
            thread::spawn(move || {
                let cluster = join(transport);
                let machine = Machine::detect(&DeviceOptions { cluster: Some(cluster.clone()), ..devices() })?;
                cluster.follow(&machine, Some(&model)).inspect_err(|error| cluster.give_up(error))
            })
        };
        let followers = transports.zip(models).map(follow).collect();
        let cluster = join(first);
        cluster.survey().unwrap();
        ThreadCluster { devices: DeviceOptions { cluster: Some(cluster), ..devices() }, followers, is_disconnected }
    }

    pub fn cluster(&self) -> &Cluster {
        self.devices.cluster.as_ref().unwrap()
    }

    pub fn machine(&self) -> Machine {
        Machine::detect(&self.devices).unwrap()
    }

    /// While this is set, every message is lost.
    pub fn set_disconnected(&self, is_disconnected: bool) {
        self.is_disconnected.store(is_disconnected, Relaxed);
    }

    /// Shuts the cluster down, and fails if any other rank ends with an error.
    pub fn end(mut self) {
        self.cluster().leave();
        for follower in self.followers.drain(..) {
            follower.join().unwrap().unwrap();
        }
    }
}

impl Drop for ThreadCluster {
    fn drop(&mut self) {
        self.cluster().leave();
    }
}
