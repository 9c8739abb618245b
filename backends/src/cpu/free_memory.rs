//! The RAM that this process could still take, within any cgroup limit.

use std::fs;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::cgroup;

pub(crate) fn bytes() -> u64 {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    // On macOS, what sysinfo calls available includes other programs' active pages.
    let unused = system.total_memory().saturating_sub(system.used_memory());
    let figures = fs::read_to_string("/proc/spl/kstat/zfs/arcstats").unwrap_or_default();
    (unused + spare_zfs_cache(&figures).unwrap_or(0)).min(cgroup::free_bytes().unwrap_or(u64::MAX))
}

/// What ZFS gives back of its cache when memory is short. Linux counts it as used.
fn spare_zfs_cache(figures: &str) -> Option<u64> {
    let figure = |name: &str| {
        let line = figures.lines().find(|line| line.split_whitespace().next() == Some(name))?;
        line.split_whitespace().next_back()?.parse::<u64>().ok()
    };
    Some(figure("size")?.saturating_sub(figure("c_min")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zfs_spares_its_cache_down_to_its_least_size() {
        let figures = |size| format!("name type data\nc_min   4    100\ndata_size   4    7\nsize   4    {size}\n");
        assert_eq!(spare_zfs_cache(&figures(900)), Some(800));
        assert_eq!(spare_zfs_cache(&figures(50)), Some(0));
        assert_eq!(spare_zfs_cache(""), None);
    }
}
