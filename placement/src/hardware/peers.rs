//! The other machines of a cluster, as rank 0 sees them.

use crate::{Accelerator, Device, DeviceId, Hardware, Link, Memory, Rates, Tier};

/// A machine of the cluster other than rank 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    /// Its own devices.
    pub hardware: Hardware,
    /// The network from rank 0 to it. The latency is that of one direction.
    pub link: Link,
}

/// Estimates, for TCP on the first two and for RDMA on the last.
const NETWORKS: [(&str, Link); 3] = [
    ("1gbe", Link { bytes_per_s: 115e6, latency_s: 100e-6 }),
    ("10gbe", Link { bytes_per_s: 1.15e9, latency_s: 25e-6 }),
    ("100gbe", Link { bytes_per_s: 11e9, latency_s: 3e-6 }),
];

impl Link {
    /// The names that [`Link::network`] knows, the slowest first.
    pub fn network_names() -> impl Iterator<Item = &'static str> {
        NETWORKS.iter().map(|(name, _)| *name)
    }

    /// A typical network.
    pub fn network(name: &str) -> Option<Link> {
        NETWORKS.iter().find(|(each, _)| each.eq_ignore_ascii_case(name)).map(|&(_, link)| link)
    }

    /// The lower bandwidth and the higher latency of the two.
    pub(crate) fn slower(self, other: Link) -> Link {
        Link { bytes_per_s: self.bytes_per_s.min(other.bytes_per_s), latency_s: self.latency_s.max(other.latency_s) }
    }
}

impl Hardware {
    /// The same machine as one rank of a cluster, which its labels then show.
    pub fn as_rank(self, rank: usize) -> Hardware {
        Hardware { rank: Some(rank), ..self }
    }

    /// The same machine as rank 0, with `peers` as ranks 1 and on. One more device, the wire, stands for them all.
    pub fn with_peers(mut self, peers: Vec<Peer>) -> Hardware {
        let Some(link) = peers.iter().map(|peer| peer.link).reduce(Link::slower) else { return self };
        let name = format!("{:.0} µs, {:.2} GB/s", 1e6 * link.latency_s, link.bytes_per_s / 1e9);
        let rates = Rates { origin: self[DeviceId::HOST].rates.origin, ..Rates::default() };
        let device = Device { name, tier: Tier::Wire, rates, ..self[DeviceId::HOST].clone() };
        self.attach(Accelerator { device, memory: Memory::new(0), link });
        let numbered = |(index, peer): (usize, Peer)| Peer { hardware: peer.hardware.as_rank(index + 1), ..peer };
        self.peers = peers.into_iter().enumerate().map(numbered).collect();
        self.as_rank(0)
    }

    /// Which of a cluster's machines it is. One on its own is rank 0.
    pub fn rank(&self) -> usize {
        self.rank.unwrap_or(0)
    }

    /// The machines of ranks 1 and up.
    pub fn peers(&self) -> &[Peer] {
        &self.peers
    }

    /// The device that stands for all other ranks, if there are any.
    pub fn wire(&self) -> Option<DeviceId> {
        self.of_tier(Tier::Wire).next()
    }

    /// Every device's id but the wire's.
    pub fn local_ids(&self) -> impl Iterator<Item = DeviceId> + Clone {
        self.ids().filter(|&id| self[id].tier != Tier::Wire)
    }

    pub(crate) fn of_rank(&self, rank: usize) -> &Hardware {
        rank.checked_sub(1).map_or(self, |index| &self.peers[index].hardware)
    }

    /// Only the links to rank 0 are known, so two other ranks are taken to have the slower of theirs.
    pub(crate) fn link_between(&self, ranks: [usize; 2]) -> Link {
        let links = ranks.into_iter().filter_map(|rank| Some(self.peers[rank.checked_sub(1)?].link));
        links.reduce(Link::slower).expect("the ranks differ")
    }
}
