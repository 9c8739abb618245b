//! Measures the host's rates, in a quick probe or a full calibration, and stores them for later runs.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use offload_backends::{MappedFile, cpu::Processor, disk::disk_bytes_per_s};
use offload_kernels::{Format, KvFormat};
use offload_placement::{Device, DeviceId, Hardware, Link, Program, RateOrigin};

use super::{
    Machine,
    calibration::{CpuBenchmark, LAYER_FORMAT},
};
use crate::{Draft, Error, FileError, files::TemporaryPath, stored};

/// A probe may have caught the machine at a busy moment, so it is soon made again. A calibration stays.
const PROBE_LIFE: Duration = Duration::from_secs(3600);
/// No further format is begun after this, in a probe and in a calibration.
const PROBE_TIME: Duration = Duration::from_millis(800);
const CALIBRATION_TIME: Duration = Duration::from_secs(18);
const DISK_TEST_MIB: usize = 256;

pub(super) fn path_in(folder: &Path, processor: &Processor) -> PathBuf {
    let name = format!("v1 {} {} {}t", processor.name, processor.isa.name(), processor.threads);
    folder.join(name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "-") + ".json")
}

/// Whether a probe that was written to this file still counts.
pub(super) fn is_recent(path: &Path) -> bool {
    let age = fs::metadata(path).ok().and_then(|it| it.modified().ok()?.elapsed().ok());
    age.is_some_and(|age| age < PROBE_LIFE)
}

/// Gives the host the rates in a kept profile. One that is missing or damaged is as good as none.
pub(super) fn load_rates(path: &Path, hardware: &mut Hardware) {
    let (Ok(kept), host) = (stored::read_profile(path), DeviceId::HOST) else { return };
    if kept[host].rates.origin == RateOrigin::Calibrated || is_recent(path) {
        hardware[host] = kept[host].clone();
        *hardware.link_mut(host) = *kept.link(host);
    }
}

/// Measures `formats` in turn, until `deadline`.
fn add_formats(bench: &CpuBenchmark, host: &mut Device, formats: &[Format], deadline: Instant) -> Result<(), Error> {
    for &format in formats.iter().take_while(|_| Instant::now() < deadline) {
        host.rates.formats.insert(format, bench.format(format)?);
    }
    let measured = &host.rates.formats;
    let reads = measured.iter().map(|(format, rates)| format.row_bytes(4096) as f64 / 4096.0 / rates.decode_s);
    host.read_bytes_per_s = reads.reduce(f64::max).unwrap_or(host.read_bytes_per_s);
    (host.integer_ops_per_s, host.float_ops_per_s) = (host.ops_per_s(LAYER_FORMAT), host.ops_per_s(Format::F32));
    Ok(())
}

/// Measures the rates that every model needs, and attention over each of `caches`.
fn add_common_rates(
    bench: &CpuBenchmark,
    host: &mut Device,
    caches: &[KvFormat],
    deadline: Instant,
) -> Result<(), Error> {
    for &format in caches {
        host.rates.attention.insert(format.to_string(), bench.attention(format)?);
    }
    if !host.rates.formats.contains_key(&LAYER_FORMAT) {
        add_formats(bench, host, &[LAYER_FORMAT], deadline + CALIBRATION_TIME)?;
        bench.fit_overheads(host)?;
    }
    Ok(())
}

fn measure_disk(folder: &Path) -> Result<f64, Box<dyn std::error::Error>> {
    fs::create_dir_all(folder)?;
    let name = folder.join("offload-disk-trial");
    let (draft, mut block, start) = (Draft::create(&name, &[])?, vec![0; 1 << 20], Instant::now());
    let _deleted = TemporaryPath::new(&name)?;
    // Some disks would compress anything regular.
    fastrand::Rng::with_seed(0).fill(&mut block);
    for _ in (0..DISK_TEST_MIB / 32).take_while(|_| start.elapsed() < Duration::from_secs(2)) {
        (0..32).try_for_each(|_| draft.write(&block))?;
        draft.with_file(|file| file.sync_all())?;
    }
    draft.finish()?;
    Ok(disk_bytes_per_s(&MappedFile::open(&name)?)?)
}

impl Machine {
    /// Measures those of the processor's rates that `program` needs and that are not known yet, in under a second.
    pub fn probe(&mut self, program: &Program, kv_format: KvFormat) -> Result<(), Error> {
        let (deadline, host) = (Instant::now() + PROBE_TIME, &mut self.hardware[DeviceId::HOST]);
        let mut weights = BTreeMap::<Format, u64>::new();
        for tensor in program.tensors() {
            *weights.entry(tensor.format).or_default() += tensor.matrices as u64 * tensor.matrix_parameters();
        }
        weights
            .retain(|format, count| *count >= program.parameters() / 100 && !host.rates.formats.contains_key(format));
        let mut formats: Vec<Format> = weights.keys().copied().filter(|&format| format != LAYER_FORMAT).collect();
        formats.sort_by_key(|format| Reverse(weights[format]));
        let is_missing = |format: &KvFormat| !host.rates.attention.contains_key(format.name());
        let mut caches: Vec<KvFormat> = [KvFormat::default(), kv_format].into_iter().filter(is_missing).collect();
        caches.dedup();
        if formats.is_empty() && caches.is_empty() {
            return Ok(());
        }
        let bench = CpuBenchmark::new(&self.processor, false)?;
        add_common_rates(&bench, host, &caches, deadline)?;
        add_formats(&bench, host, &formats, deadline)?;
        if host.rates.origin == RateOrigin::Estimated {
            host.rates.origin = RateOrigin::Probed;
        }
        // Without a place to keep them, they are measured again next time.
        let _ = self.keep_rates();
        Ok(())
    }

    /// Measures every kernel of the processor, and the disk that holds `folder`, in under 20 s. A GPU was measured
    /// when it was found. Returns why the disk was not, if so.
    pub fn calibrate(&mut self, folder: &Path) -> Result<Option<Error>, Error> {
        let deadline = Instant::now() + CALIBRATION_TIME;
        let disk = measure_disk(folder);
        self.hardware.link_mut(DeviceId::HOST).bytes_per_s = *disk.as_ref().unwrap_or(&Link::USUAL_DISK.bytes_per_s);
        let host = &mut self.hardware[DeviceId::HOST];
        host.rates = Default::default();
        let bench = CpuBenchmark::new(&self.processor, true)?;
        add_common_rates(&bench, host, &KvFormat::ALL, deadline)?;
        let others: Vec<Format> = Format::ALL.iter().copied().filter(|&format| format != LAYER_FORMAT).collect();
        add_formats(&bench, host, &others, deadline)?;
        host.rates.origin = RateOrigin::Calibrated;
        Ok(disk.err().map(|error| stored::refusal(folder, error)))
    }

    /// Keeps the measured rates for later runs, and says where, if [`super::DeviceOptions::profiles`] named a folder.
    pub fn keep_rates(&self) -> Result<Option<&Path>, Error> {
        let Some(path) = &self.profile else { return Ok(None) };
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(FileError::at(path))?;
        // The other devices are timed whenever they are opened.
        let host = self.hardware.filtered(|_| false);
        // The name is our own, so even a damaged file is replaced.
        stored::write_profile(Draft::create(path, &[])?, &host).map(|()| Some(path.as_path()))
    }
}
