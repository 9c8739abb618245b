//! Runs kernels on a bare device, in memory that is full of NaN, and checks that they write only their slices.

use std::ops::Range;

use bytemuck::Pod;
use offload_backends::gpu::{Api, Command, Device};
use offload_kernels::gpu::{Kernel, SLICE_ALIGNMENT, Slice};

use crate::gpu::apis;

const BUFFER_BYTES: usize = 16 << 20;
/// Every word of this is NaN, in both precisions.
const POISON: u8 = 0xFF;

/// A buffer, and the host's copy of the part in use.
struct Image {
    buffer: Slice,
    bytes: Vec<u8>,
    gaps: Vec<Range<usize>>,
}

impl Image {
    fn put(&mut self, bytes: &[u8]) -> Slice {
        let slice = self.buffer.part(self.bytes.len(), bytes.len());
        let end = slice.offset + slice.bytes;
        self.bytes.extend(bytes);
        self.bytes.resize(end.next_multiple_of(SLICE_ALIGNMENT) + SLICE_ALIGNMENT, POISON);
        self.gaps.push(end..self.bytes.len());
        slice
    }
}

pub struct Bench {
    device: Box<dyn Device>,
    weights: Image,
    values: Image,
}

impl Bench {
    pub fn open(api: Api) -> Option<Bench> {
        apis::bare(api).map(Bench::on)
    }

    pub fn on(mut device: Box<dyn Device>) -> Bench {
        let mut image =
            || Image { buffer: device.allocate(BUFFER_BYTES).unwrap(), bytes: Vec::new(), gaps: Vec::new() };
        Bench { weights: image(), values: image(), device }
    }

    /// Forgets every slice.
    pub fn reset(&mut self) {
        for image in [&mut self.weights, &mut self.values] {
            image.bytes.clear();
            image.gaps.clear();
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
        for image in [&self.weights, &self.values].into_iter().filter(|image| !image.bytes.is_empty()) {
            uploader.write(image.buffer, &image.bytes).unwrap();
        }
        uploader.flush().unwrap();
        let from = self.values.buffer.part(0, self.values.bytes.len());
        let to = self.device.allocate_outbound(from.bytes).unwrap();
        let commands: Vec<_> =
            kernels.into_iter().map(Command::Run).chain([Command::Send { from, to, offset: 0 }]).collect();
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
