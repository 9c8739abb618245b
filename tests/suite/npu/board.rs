//! Tests how a Rockchip board's cores, driver and governors are detected, on a mock sysfs.

use std::{fs, path::Path};

use offload::{DeviceOptions, Machine, NpuChoice, internals::Board, placement::Tier};
use offload_backends::cpu::Processor;
use tempfile::TempDir;

use crate::support::{command::assert_mentions, fixtures};

fn write(sysfs: &Path, file: &str, text: &str) {
    fs::create_dir_all(sysfs.join(file).parent().unwrap()).unwrap();
    fs::write(sysfs.join(file), text).unwrap();
}

/// A board as it boots, with these cores big and the rest of eight little.
fn sysfs(big: &[usize]) -> TempDir {
    let sysfs = tempfile::tempdir().unwrap();
    let write = |file: &str, text: &str| write(sysfs.path(), file, text);
    write("firmware/devicetree/base/compatible", "xunlong,orangepi-5\0rockchip,rk3588s\0");
    for core in (0..8).chain(big.iter().copied()) {
        let capacity = if big.contains(&core) { 1024 - core % 3 * 10 } else { 414 };
        write(&format!("devices/system/cpu/cpu{core}/cpu_capacity"), &format!("{capacity}\n"));
        write(&format!("devices/system/cpu/cpu{core}/cpufreq/scaling_governor"), "ondemand\n");
    }
    write("devices/system/cpu/online", &format!("0-{}\n", big.iter().fold(7, |last, &core| core.max(last))));
    write("devices/system/cpu/cpuidle/current_driver", "psci_idle\n");
    write("class/devfreq/fdab0000.npu/governor", "rknpu_ondemand\n");
    write("class/devfreq/dmc/governor", "performance\n");
    write("module/rknpu/version", "0.9.8\n");
    sysfs
}

fn detect(sysfs: &TempDir, options: DeviceOptions) -> Result<Machine, offload::MachineError> {
    Machine::detect_on(&options, sysfs.path())
}

#[test]
fn the_big_cores_the_driver_and_the_slow_governors_are_found() {
    let sysfs = sysfs(&[4, 5, 6, 7]);
    let board = Board::read(sysfs.path()).unwrap();
    assert_eq!(board.driver.as_deref(), Some("0.9.8"));
    let advice = board.governor_advice().unwrap();
    assert_mentions(&advice, &["echo performance", "cpu4/cpufreq/scaling_governor", "cpu7/", "fdab0000.npu/governor"]);
    assert!(!advice.contains("cpu3/") && !advice.contains("dmc/"), "{advice}");

    board.slow_governors.keys().for_each(|file| fs::write(file, "userspace\n").unwrap());
    assert_eq!(Board::read(sysfs.path()).unwrap().governor_advice(), None);
    write(sysfs.path(), "firmware/devicetree/base/compatible", "raspberrypi,5-model-b\0brcm,bcm2712\0");
    assert_eq!(Board::read(sysfs.path()), None);
}

#[test]
fn the_cpu_tier_keeps_to_the_big_cores_unless_asked_for_more() {
    let allowed = Processor::allowed_cores();
    let (big, options) = (*allowed.last().unwrap(), DeviceOptions { threads: None, ..fixtures::cpu() });
    let sysfs = sysfs(&[big]);
    let machine = detect(&sysfs, options.clone()).unwrap();
    assert_mentions(&machine.listing()[0].detail, &["1 threads", &format!("on the big cores [{big}]")]);
    let network = fixtures::Fixture::named("llama").network();
    let plan = offload::internals::placement::plan(&network.program, machine.hardware(), &fixtures::limits()).unwrap();
    machine.load(plan, network.weights.as_ref().unwrap()).unwrap();
    assert_eq!(Processor::allowed_cores(), [big]);

    let detail = &detect(&sysfs, DeviceOptions { threads: Some(6), ..options }).unwrap().listing()[0].detail;
    assert!(detail.contains("6 threads") && !detail.contains("big cores"), "{detail}");
}

#[test]
fn a_board_says_why_its_npu_is_unused() {
    let (sysfs, options) = (sysfs(&[4, 5, 6, 7]), DeviceOptions { npu: NpuChoice::Auto, ..fixtures::cpu() });
    let notes = || detect(&sysfs, options.clone()).unwrap().notes().join("\n");
    assert_mentions(&notes(), &["the NPU is unused", "librknnrt.so comes with", "echo performance"]);
    write(sysfs.path(), "module/rknpu/version", "0.9.6\n");
    assert_mentions(&notes(), &["the NPU is unused", "version 0.9.6", "0.9.8 or later"]);

    let simulator = rknn_sim::SimulatedNpu::new();
    let named = DeviceOptions { npu: NpuChoice::Library(simulator.path()), ..options.clone() };
    assert_mentions(&detect(&sysfs, named.clone()).err().unwrap().to_string(), &["version 0.9.6"]);
    write(sysfs.path(), "module/rknpu/version", "0.9.10\n");
    assert_eq!(detect(&sysfs, named).unwrap().hardware().devices()[1].tier, Tier::Npu);
}
