//! Looks for GPUs in device files and sysfs, which is much faster than starting a driver.

use std::{fs, path::Path};

const AMD: &str = "1002";
const INTEL: &str = "8086";
/// Where every Intel processor has its own GPU.
const INTEL_INTEGRATED_ADDRESS: &str = "0000:00:02.0";
/// The most that firmware usually sets aside for the GPU in an AMD processor.
const AMD_INTEGRATED_BYTES: u64 = 2 << 30;

/// Asking Vulkan loads any software driver for good, which costs a machine with no GPU some 60 MB.
pub(super) fn may_have_a_gpu() -> bool {
    let nodes = ["/dev/dri", "/dev/nvidiactl", "/dev/dxg", "/dev/mali0"];
    !cfg!(target_os = "linux") || nodes.iter().any(|node| Path::new(node).exists())
}

/// The PCI addresses of the discrete cards by AMD and Intel, from Linux's sysfs.
pub(super) fn cards_without_cuda(sysfs: &Path) -> Vec<String> {
    let nodes = fs::read_dir(sysfs.join("class/drm")).into_iter().flatten().flatten();
    let render_nodes = nodes.filter(|node| node.file_name().to_string_lossy().starts_with("renderD"));
    render_nodes.filter_map(|node| discrete_address(&node.path().join("device"))).collect()
}

fn discrete_address(device: &Path) -> Option<String> {
    let uevent = fs::read_to_string(device.join("uevent")).ok()?;
    let field = |name| uevent.lines().find_map(|line| line.strip_prefix(name));
    let (vendor, _) = field("PCI_ID=")?.split_once(':')?;
    let address = field("PCI_SLOT_NAME=")?;
    let is_discrete = match vendor {
        AMD => {
            let bytes: u64 = fs::read_to_string(device.join("mem_info_vram_total")).ok()?.trim().parse().ok()?;
            bytes > AMD_INTEGRATED_BYTES
        }
        INTEL => address != INTEL_INTEGRATED_ADDRESS,
        _ => false,
    };
    is_discrete.then(|| address.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_discrete_cards_of_other_makers_are_found() {
        let sysfs = tempfile::tempdir().unwrap();
        let devices = [
            ("renderD128", "8086:A780", "0000:00:02.0", None),
            ("renderD129", "10DE:2684", "0000:01:00.0", None),
            ("renderD130", "1002:164E", "0000:10:00.0", Some(512_u64 << 20)),
            ("renderD131", "1002:744C", "0000:03:00.0", Some(24 << 30)),
            ("card3", "1002:744C", "0000:03:00.0", Some(24 << 30)),
            ("renderD132", "8086:56A0", "0000:07:00.0", None),
        ];
        for (node, id, address, vram) in devices {
            let device = sysfs.path().join("class/drm").join(node).join("device");
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("uevent"), format!("PCI_ID={id}\nPCI_SLOT_NAME={address}\n")).unwrap();
            if let Some(bytes) = vram {
                fs::write(device.join("mem_info_vram_total"), format!("{bytes}\n")).unwrap();
            }
        }
        let mut found = cards_without_cuda(sysfs.path());
        found.sort();
        assert_eq!(found, ["0000:03:00.0", "0000:07:00.0"]);
    }
}
