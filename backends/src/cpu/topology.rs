//! The CPU's topology from Linux's sysfs: its performance cores and its NUMA nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// A machine's performance cores and NUMA nodes. Both are empty where the system does not tell.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Topology {
    /// If some cores are slower than others: each logical core of the fast kind, with the first of its physical core.
    pub fast_cores: BTreeMap<usize, usize>,
    /// The memory node of each logical core, where that node has memory.
    pub nodes: BTreeMap<usize, usize>,
}

impl Topology {
    /// Reads the sysfs that is mounted at `sysfs`.
    pub fn read(sysfs: &Path) -> Topology {
        let list = |file: &str| numbers(&fs::read_to_string(sysfs.join(file)).unwrap_or_default());
        let of_core = |core: usize, file: &str| list(&format!("devices/system/cpu/cpu{core}/{file}")).first().copied();
        let online = list("devices/system/cpu/online");

        // Intel's hybrid processors list their performance cores, and Arm's give each core a capacity.
        let mut fast = list("devices/cpu_core/cpus");
        if fast.is_empty() {
            let capacities: Vec<_> = online.iter().map(|&core| (core, of_core(core, "cpu_capacity"))).collect();
            // Big cores may differ a little among themselves.
            let least = capacities.iter().filter_map(|&(_, capacity)| capacity).max().map(|largest| largest / 4 * 3);
            fast = capacities.into_iter().filter(|&(_, capacity)| capacity >= least).map(|(core, _)| core).collect();
        }
        if fast.len() == online.len() {
            fast.clear();
        }
        let physical = |core| (core, of_core(core, "topology/thread_siblings_list").unwrap_or(core));
        let cores_of =
            |node| list(&format!("devices/system/node/node{node}/cpulist")).into_iter().map(move |core| (core, node));
        Topology {
            fast_cores: fast.into_iter().map(physical).collect(),
            nodes: list("devices/system/node/has_memory").into_iter().flat_map(cores_of).collect(),
        }
    }
}

/// The numbers in a list such as `0-3,8`.
fn numbers(list: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

/// Spreads the pages that this thread brings into memory from now on evenly over `nodes`, unless the user has set a
/// policy with numactl. Otherwise a model would lie on one node, and every core would share that node's bandwidth.
#[cfg(target_os = "linux")]
pub(super) fn interleave(nodes: &BTreeSet<usize>) {
    use nix::libc::{MPOL_DEFAULT, MPOL_INTERLEAVE, SYS_get_mempolicy, SYS_set_mempolicy, c_int, c_ulong, syscall};

    const BITS: usize = c_ulong::BITS as usize;
    let Some(last) = nodes.last() else { return };
    let (mut mask, mut policy): (Vec<c_ulong>, c_int) = (vec![0; last / BITS + 1], MPOL_DEFAULT);
    nodes.iter().for_each(|node| mask[node / BITS] |= 1 << (node % BITS));
    // SAFETY: the first call writes only `policy`, and the second reads only `mask`, whose size it takes as one more
    // than its bits. A refusal, as in a container, leaves the pages to the system.
    unsafe {
        syscall(SYS_get_mempolicy, &raw mut policy, 0usize, 0usize, 0usize, 0usize);
        if policy == MPOL_DEFAULT {
            syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, mask.as_ptr(), mask.len() * BITS + 1);
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn interleave(_: &BTreeSet<usize>) {}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[(&str, &str)]) -> Topology {
        let sysfs = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let path = sysfs.path().join("devices").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        Topology::read(sysfs.path())
    }

    #[test]
    fn a_hybrid_processor_has_fast_cores() {
        let topology = read(&[
            ("system/cpu/online", "0-5"),
            ("cpu_core/cpus", "0-2"),
            ("system/cpu/cpu1/topology/thread_siblings_list", "0-1"),
        ]);
        assert_eq!(topology.fast_cores, [(0, 0), (1, 0), (2, 2)].into());
    }

    #[test]
    fn a_server_has_equal_cores_and_several_nodes() {
        let topology = read(&[
            ("system/cpu/online", "0-3"),
            ("system/node/has_memory", "0,2-3"),
            ("system/node/node0/cpulist", "0,2"),
            ("system/node/node1/cpulist", "3"),
            ("system/node/node2/cpulist", "1"),
            ("system/node/node3/cpulist", ""),
        ]);
        assert_eq!(topology, Topology { fast_cores: [].into(), nodes: [(0, 0), (1, 2), (2, 0)].into() });
    }

    #[test]
    fn the_system_takes_the_interleaving() {
        let policy = || fs::read_to_string("/proc/thread-self/numa_maps");
        if !policy().is_ok_and(|maps| maps.contains(" default ")) {
            return eprintln!("skipped: this system has no memory nodes, or has a policy already");
        }
        interleave(&[0].into());
        assert!(policy().unwrap().contains(" interleave:0 "));
    }
}
