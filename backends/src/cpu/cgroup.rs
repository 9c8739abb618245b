//! The memory that Linux's control groups leave to this process: in a container, a service or a batch job.

use std::{fs, path::Path};

/// The files in which one version of cgroups keeps its limits and its usage.
struct CgroupVersion {
    /// How `/proc/self/cgroup` names the hierarchy, which is also its folder.
    controller: &'static str,
    limits: &'static [&'static str],
    /// The keys of `memory.stat` that the kernel cannot reclaim. The page cache, which holds the weights, is not one.
    held: [&'static str; 2],
}

const VERSIONS: [CgroupVersion; 2] = [
    CgroupVersion { controller: "memory", limits: &["memory.limit_in_bytes"], held: ["total_rss", "total_shmem"] },
    CgroupVersion { controller: "", limits: &["memory.max", "memory.high"], held: ["anon", "shmem"] },
];

/// The least that the process's group, or any above it, has room for. `None` if none has a limit.
pub(super) fn free_bytes() -> Option<u64> {
    free_bytes_under(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
}

fn free_bytes_under(mount: &Path, memberships: &str) -> Option<u64> {
    let each = memberships.lines().filter_map(|line| {
        let (controller, group) = line.split_once(':')?.1.split_once(":/")?;
        let version = VERSIONS.iter().find(|version| version.controller == controller)?;
        // A container may see its own group as the root, and then the folders below are absent.
        Path::new(group).ancestors().filter_map(|group| version.free_bytes(&mount.join(controller).join(group))).min()
    });
    each.min()
}

impl CgroupVersion {
    fn free_bytes(&self, group: &Path) -> Option<u64> {
        let text = |file: &str| fs::read_to_string(group.join(file)).unwrap_or_default();
        // Without a limit, the file says `max`.
        let limit = self.limits.iter().filter_map(|file| text(file).trim().parse::<u64>().ok()).min()?;
        let figures = text("memory.stat");
        let held = figures.lines().filter_map(|line| line.split_once(' ')).filter(|(key, _)| self.held.contains(key));
        Some(held.filter_map(|(_, bytes)| bytes.parse().ok()).fold(limit, u64::saturating_sub))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free(memberships: &str, files: &[(&str, &str)]) -> Option<u64> {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        free_bytes_under(mount.path(), memberships)
    }

    #[test]
    fn a_full_page_cache_counts_as_free() {
        let full = [("memory.max", "1000"), ("memory.current", "1000"), ("memory.stat", "anon 90\nfile 910\nshmem 10")];
        assert_eq!(free("0::/\n", &full), Some(900));
        let figures = "rss 1\ntotal_cache 900\ntotal_rss 100";
        let full = [("memory/memory.limit_in_bytes", "1000"), ("memory/memory.stat", figures)];
        assert_eq!(free("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n", &full), Some(900));
    }

    #[test]
    fn the_tightest_group_above_the_process_counts() {
        let groups = [
            ("jobs/memory.max", "1000"),
            ("jobs/memory.stat", "anon 600"),
            ("jobs/mine/memory.max", "max"),
            ("jobs/mine/memory.high", "800"),
            ("jobs/other/memory.high", "300"),
        ];
        assert_eq!(free("0::/jobs/mine\n", &groups), Some(400));
        assert_eq!(free("0::/jobs/other\n", &groups), Some(300));
        assert_eq!(free("0::/elsewhere\n", &groups), None);
    }
}
