//! Tests the command under a container's limits on memory, cores and disk space, mocked in a private mount namespace.

use std::{fs, process::Command};

use tempfile::TempDir;

use super::quantize::quantize;
use crate::support::{
    command::{after, assert_mentions, assert_refused, json_of, offload},
    fixtures::path,
    skip::missing,
};

/// `command` after the mounts of `setup`, which no other process sees. `None` if the system does not allow that.
fn in_mount_namespace(setup: &str, command: &Command) -> Option<Command> {
    let shell = "unshare --map-root-user --mount sh";
    let is_allowed = after(shell, setup, &Command::new("true")).output().is_ok_and(|output| output.status.success());
    if is_allowed { Some(after(shell, setup, command)) } else { missing("this system gives no mount namespace") }
}

fn devices() -> Command {
    offload("devices", "--gpu", "off --npu off")
}

#[test]
fn a_container_sets_the_budget_and_the_threads() {
    let mock = TempDir::new().unwrap();
    fs::create_dir(mock.path().join("job")).unwrap();
    for (file, text) in [
        ("membership", "0::/job"),
        ("job/cgroup.controllers", "cpu memory"),
        ("job/cpu.max", "150000 100000"),
        ("job/memory.max", "536870912"),
        ("job/memory.current", "536870912"),
        ("job/memory.stat", "anon 1048576\nfile 535822336"),
    ] {
        fs::write(mock.path().join(file), format!("{text}\n")).unwrap();
    }
    let mock = mock.path().display();
    let setup = format!("mount --bind '{mock}' /sys/fs/cgroup; mount --bind '{mock}/membership' /proc/$$/cgroup");
    let Some(mut command) = in_mount_namespace(&setup, &devices()) else { return };
    // The limit, less what is held and the margin of 256 MiB.
    assert_mentions(json_of(&mut command)["devices"][0]["detail"].as_str().unwrap(), &[" 1 thread", "255.0 MiB"]);
}

#[test]
fn an_affinity_mask_sets_the_threads() {
    let core = offload_backends::cpu::Processor::allowed_cores()[0];
    let mut command = after(&format!("taskset --cpu-list {core} sh"), "true", &devices());
    assert_mentions(json_of(&mut command)["devices"][0]["detail"].as_str().unwrap(), &[" 1 thread"]);
}

#[test]
fn a_disk_without_room_is_refused_before_the_work() {
    let folder = TempDir::new().unwrap();
    let (setup, out) =
        (format!("mount -t tmpfs -o size=8k none '{}'", folder.path().display()), folder.path().join("out"));
    let mut eval = offload("eval", path("llama"), "-f Cargo.toml --window 64 --gpu off --logits");
    eval.arg(&out);
    for command in [quantize(path("llama"), &out, "w8"), eval] {
        let Some(mut command) = in_mount_namespace(&setup, &command) else { return };
        assert_refused(&mut command, 1, &["out: it needs", "8.0 KiB free"]);
    }
}
