//! Runs single kernels on a GPU, in memory that is full of NaN, and checks that they write only their own slices.

use std::ops::Range;

use bytemuck::Pod;
use offload_backends::gpu::{Api, GpuCommand, GpuDevice, Speeds};
use offload_kernels::gpu::{Kernel, SLICE_ALIGNMENT, Slice};
use offload_placement::Link;

use crate::gpu::apis;

const BUFFER_BYTES: usize = 16 << 20;
/// Every word of this is NaN, in both precisions.
const POISON: u8 = 0xFF;
/// At these speeds wgpu cuts most kernels and copies into several submissions. The tests of graphs run them whole.
const CRAWLING: Speeds = Speeds {
    read_bytes_per_s: 2e6,
    ops_per_s: 1e8,
    link: Link { bytes_per_s: 2e6, latency_s: 0.0 },
    ..Speeds::SLOW_GPU
};

/// A buffer, and the host's copy of the part in use.
struct MirroredBuffer {
    buffer: Slice,
    bytes: Vec<u8>,
    gaps: Vec<Range<usize>>,
}

impl MirroredBuffer {
    fn put(&mut self, bytes: &[u8]) -> Slice {
        let slice = self.buffer.part(self.bytes.len(), bytes.len());
        let end = slice.offset + slice.bytes;
        self.bytes.extend(bytes);
        self.bytes.resize(end.next_multiple_of(SLICE_ALIGNMENT) + SLICE_ALIGNMENT, POISON);
        self.gaps.push(end..self.bytes.len());
        slice
    }
}

/// A GPU with two buffers, from which a test takes slices for its kernels' weights and values.
pub struct KernelRunner {
    device: Box<dyn GpuDevice>,
    weights: MirroredBuffer,
    values: MirroredBuffer,
}

impl KernelRunner {
    pub fn open(api: Api) -> Option<KernelRunner> {
        apis::bare(api).map(KernelRunner::on)
    }

    pub fn on(mut device: Box<dyn GpuDevice>) -> KernelRunner {
        device.set_speeds(CRAWLING);
        let mut mirrored =
            || MirroredBuffer { buffer: device.allocate(BUFFER_BYTES).unwrap(), bytes: Vec::new(), gaps: Vec::new() };
        KernelRunner { weights: mirrored(), values: mirrored(), device }
    }

    /// Forgets every slice.
    pub fn reset(&mut self) {
        for mirrored in [&mut self.weights, &mut self.values] {
            mirrored.bytes.clear();
            mirrored.gaps.clear();
        }
    }

    pub fn weights<T: Pod>(&mut self, weights: &[T]) -> Slice {
        self.weights.put(bytemuck::cast_slice(weights))
    }

    pub fn put<T: Pod>(&mut self, values: &[T]) -> Slice {
        self.values.put(bytemuck::cast_slice(values))
    }

    pub fn blank(&mut self, bytes: usize) -> Slice {
        self.values.put(&vec![POISON; bytes])
    }

    pub fn get<T: Pod>(&self, slice: Slice) -> Vec<T> {
        bytemuck::pod_collect_to_vec(&self.values.bytes[slice.offset..][..slice.bytes])
    }

    pub fn run(&mut self, kernels: impl IntoIterator<Item = Kernel>) {
        let mut uploader = self.device.uploader().unwrap();
        for mirrored in [&self.weights, &self.values].into_iter().filter(|mirrored| !mirrored.bytes.is_empty()) {
            uploader.write(mirrored.buffer, &mirrored.bytes).unwrap();
        }
        uploader.flush().unwrap();
        let from = self.values.buffer.part(0, self.values.bytes.len());
        let to = self.device.allocate_outbound(from.bytes).unwrap();
        let commands: Vec<_> =
            kernels.into_iter().map(GpuCommand::Run).chain([GpuCommand::Send { from, to, offset: 0 }]).collect();
        let recording = self.device.record(&commands).unwrap();
        let ticket = self.device.replay(recording).unwrap();
        self.device.wait(ticket).unwrap();
        self.device.read(to, 0, &mut self.values.bytes).unwrap();
        for gap in &self.values.gaps {
            let is_intact = self.values.bytes[gap.clone()].iter().all(|&byte| byte == POISON);
            assert!(is_intact, "a kernel wrote past the slice that ends at {}: {commands:#?}", gap.start);
        }
    }
}

/// Whether no kernel has written these values of a blank slice.
pub fn is_blank(values: &[f32]) -> bool {
    bytemuck::cast_slice(values).iter().all(|&byte: &u8| byte == POISON)
}
