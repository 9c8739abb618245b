//! Tests uploads, submissions and replays on both GPU APIs, without kernels.

use offload_backends::gpu::{Api, GpuCommand, GpuDevice, Staging};
use offload_kernels::gpu::Slice;

use crate::gpu::apis::{self, on_both_apis};

on_both_apis!(
    uploads_of_any_length_arrive_whole,
    a_replay_reads_what_staging_holds_now,
    an_old_submission_can_still_be_waited_for,
    a_cleared_device_starts_afresh,
);

fn noise(bytes: usize, seed: u64) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut noise);
    noise
}

fn read(device: &mut dyn GpuDevice, staging: Staging, offset: usize, bytes: usize) -> Vec<u8> {
    let mut contents = vec![0; bytes];
    device.read(staging, offset, &mut contents).unwrap();
    contents
}

fn download(device: &mut dyn GpuDevice, from: Slice) -> Vec<u8> {
    let to = device.allocate_outbound(from.bytes).unwrap();
    let submission = device.submit(&[GpuCommand::Send { from, to, offset: 0 }]).unwrap();
    device.wait(submission).unwrap();
    read(device, to, 0, from.bytes)
}

/// Commands that take `bytes` from new inbound staging, through a new buffer, to new outbound staging.
fn round_trip(device: &mut dyn GpuDevice, bytes: usize) -> (Staging, [GpuCommand; 2], Staging) {
    let (inbound, outbound) = (device.allocate_inbound(bytes).unwrap(), device.allocate_outbound(bytes).unwrap());
    let buffer = device.allocate(bytes).unwrap();
    let receive = GpuCommand::Receive { from: inbound, offset: 0, to: buffer };
    (inbound, [receive, GpuCommand::Send { from: buffer, to: outbound, offset: 0 }], outbound)
}

fn uploads_of_any_length_arrive_whole(api: Api) -> Option<()> {
    let mut device = apis::bare(api)?;
    let mut uploader = device.uploader().unwrap();
    // The longest takes several turns of any staging, and none starts on an aligned byte.
    let uploads = [1, 4, 1022, (40 << 20) + 2, 34].map(|bytes| {
        let whole = device.allocate(usize::next_multiple_of(256 + bytes, 4)).unwrap();
        (whole.part(256, bytes), noise(1 + bytes, bytes as u64))
    });
    std::thread::scope(|scope| {
        scope.spawn(|| {
            uploads.iter().for_each(|(to, bytes)| uploader.write(*to, &bytes[1..]).unwrap());
            uploader.flush().unwrap();
        });
    });
    for (from, bytes) in &uploads {
        assert!(download(&mut *device, *from).starts_with(&bytes[1..]), "{from:?}");
    }
    Some(())
}

fn a_replay_reads_what_staging_holds_now(api: Api) -> Option<()> {
    let mut device = apis::bare(api)?;
    for bytes in [4, 5000, 1 << 20] {
        let (inbound, commands, outbound) = round_trip(&mut *device, bytes);
        let recording = device.record(&commands).unwrap();
        // What is not written again stays.
        let mut expected = vec![0; bytes];
        for (seed, written) in [(1, bytes), (2, bytes), (3, 4)] {
            expected[..written].copy_from_slice(&noise(written, seed));
            device.write(inbound, 0, &expected[..written]).unwrap();
            let submission = device.replay(recording).unwrap();
            device.wait(submission).unwrap();
            assert!(read(&mut *device, outbound, 0, bytes) == expected, "{written} of {bytes} bytes");
        }
    }
    Some(())
}

fn an_old_submission_can_still_be_waited_for(api: Api) -> Option<()> {
    let mut device = apis::bare(api)?;
    let submit = |seed| {
        let (inbound, commands, outbound) = round_trip(&mut *device, 64);
        device.write(inbound, 0, &noise(64, seed)).unwrap();
        (seed, device.submit(&commands).unwrap(), outbound)
    };
    let submissions: Vec<_> = (0..40).map(submit).collect();
    for (seed, submission, outbound) in submissions {
        device.wait(submission).unwrap();
        assert_eq!(read(&mut *device, outbound, 0, 64), noise(64, seed));
    }
    Some(())
}

fn a_cleared_device_starts_afresh(api: Api) -> Option<()> {
    let mut device = apis::bare(api)?;
    for seed in 0..2 {
        let (inbound, commands, outbound) = round_trip(&mut *device, 256);
        let recording = device.record(&commands).unwrap();
        device.write(inbound, 0, &noise(256, seed)).unwrap();
        let submission = device.replay(recording).unwrap();
        device.wait(submission).unwrap();
        assert_eq!(read(&mut *device, outbound, 0, 256), noise(256, seed));
        // It is cleared with work under way.
        device.replay(recording).unwrap();
        device.clear().unwrap();
    }
    Some(())
}
