//! Rank 0's survey of a cluster: it collects each other rank's hardware, and measures the network to it.

use std::time::Instant;

use offload_placement::{Link, Peer};

use super::{Cluster, ClusterError, message::RankMessage};
use crate::files::StoredHardware;

const SHORT_PINGS: usize = 21;
const LONG_PINGS: usize = 3;
/// About a prompt's batch of hidden rows.
const LONG_PING_BYTES: usize = 2 << 20;

impl Cluster {
    /// On rank 0, waits until every other rank has called [`Cluster::follow`]. Machines that are detected with this
    /// cluster afterwards have those ranks as their peers.
    pub fn survey(&self) -> Result<(), ClusterError> {
        if self.peers.get().is_some() {
            return Ok(());
        }
        let others = 1..self.members.len();
        let reports: Vec<RankMessage> =
            others.clone().map(|rank| Ok(self.mesh.receive(rank)?.message)).collect::<Result<_, _>>()?;
        let mut peers = Vec::new();
        // Only now is every rank quiet enough to be timed.
        for (rank, report) in others.zip(reports) {
            let RankMessage::Hardware(json) = report else { return Err(self.mesh.unexpected(rank)) };
            let hardware = serde_json::from_str::<StoredHardware>(&json).ok().and_then(|stored| stored.read().ok());
            peers.push(Peer {
                hardware: hardware.ok_or_else(|| self.mesh.unexpected(rank))?,
                link: self.link_to(rank)?,
            });
        }
        self.peers.get_or_init(|| peers);
        Ok(())
    }

    fn link_to(&self, rank: usize) -> Result<Link, ClusterError> {
        let round_trip_s = self.median_ping_s(rank, &[], SHORT_PINGS)?;
        let loaded_s = self.median_ping_s(rank, &vec![0; LONG_PING_BYTES], LONG_PINGS)?;
        let sending_s = (loaded_s - round_trip_s).max(loaded_s / 10.0);
        Ok(Link { bytes_per_s: LONG_PING_BYTES as f64 / sending_s, latency_s: round_trip_s / 2.0 })
    }

    fn median_ping_s(&self, rank: usize, load: &[u8], count: usize) -> Result<f64, ClusterError> {
        let mut seconds = Vec::new();
        for _ in 0..count {
            let start = Instant::now();
            self.mesh.send(rank, &RankMessage::Ping, &[load]);
            self.mesh.receive(rank)?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        seconds.sort_by(f64::total_cmp);
        Ok(seconds[count / 2])
    }
}
