//! Tests that the NPU simulator enforces its rules, by calling it as a C program would.

use std::{slice, thread};

use rknn_sim::{SimulatedNpu, abi::*};

macro_rules! call {
    ($simulator:expr, $name:ident($($argument:expr => $kind:ty),*) -> $result:ty) => {{
        #[allow(clippy::macro_metavars_in_unsafe)]
        // SAFETY: these are the header's types, and the pointers are alive.
        unsafe { $simulator.function::<unsafe extern "C" fn($($kind),*) -> $result>(stringify!($name))($($argument),*) }
    }};
}

/// A matmul context with its buffers A, B and C, made through the vendor's C interface.
struct RawMatmul<'a> {
    simulator: &'a SimulatedNpu,
    handle: u64,
    attributes: MatmulIoAttr,
    buffers: [*mut TensorMem; 3],
}

impl<'a> RawMatmul<'a> {
    fn new(simulator: &'a SimulatedNpu, kind: i32, [m, k, n]: [i32; 3], iommu_domain_id: i32) -> Result<Self, i32> {
        let (b_layout, ac_layout, b_quant_type, ac_quant_type, group_size) = (NATIVE, NATIVE, 0, 0, 0);
        let (shape, reserved) = (MatmulShape { m, k, n }, [0; 34]);
        let info = MatmulInfo {
            shape,
            kind,
            b_layout,
            b_quant_type,
            ac_layout,
            ac_quant_type,
            iommu_domain_id,
            group_size,
            reserved,
        };
        let (mut handle, mut attributes) = (0, [MatmulTensorAttr::ZERO; 3]);
        match call!(simulator, rknn_matmul_create(
            &mut handle => *mut u64, &info => *const MatmulInfo, &mut attributes => *mut MatmulIoAttr
        ) -> i32)
        {
            0 => {}
            code => return Err(code),
        }
        let buffers =
            attributes.map(|each| call!(simulator, rknn_create_mem(handle => u64, each.size => u32) -> *mut TensorMem));
        Ok(RawMatmul { simulator, handle, attributes, buffers })
    }

    fn bytes(&mut self, tensor: usize) -> &mut [u8] {
        // SAFETY: the buffer is alive.
        unsafe {
            slice::from_raw_parts_mut((*self.buffers[tensor]).virt_addr.cast(), self.attributes[tensor].size as usize)
        }
    }

    fn sync(&self, tensor: usize, mode: u32) {
        assert_eq!(
            call!(self.simulator, rknn_mem_sync(
                self.handle => u64, self.buffers[tensor] => *mut TensorMem, mode => u32
            ) -> i32),
            0
        );
    }

    fn bind(&self, tensor: usize, mem: *mut TensorMem) -> i32 {
        call!(self.simulator, rknn_matmul_set_io_mem(
            self.handle => u64, mem => *mut TensorMem, &self.attributes[tensor] => *const MatmulTensorAttr
        ) -> i32)
    }

    fn run(&self) -> i32 {
        call!(self.simulator, rknn_matmul_run(self.handle => u64) -> i32)
    }

    /// C as 16-bit elements, with a sync of each tensor that is listed.
    fn product(&mut self, synced: &[usize]) -> Vec<i16> {
        synced.iter().filter(|&&tensor| tensor < 2).for_each(|&tensor| self.sync(tensor, TO_DEVICE));
        (0..3).for_each(|tensor| assert_eq!(self.bind(tensor, self.buffers[tensor]), 0));
        assert_eq!(self.run(), 0);
        synced.iter().filter(|&&tensor| tensor == 2).for_each(|&tensor| self.sync(tensor, FROM_DEVICE));
        bytemuck::pod_collect_to_vec(self.bytes(2))
    }
}

/// With M = 2, K = 64 and N = 128, A(1, 37) is the high nibble of byte 50, B(37, 70) that of byte 3170, and C(1, 70) element 142.
#[test]
fn layouts_follow_the_vendor_headers_and_every_sync_is_needed() {
    let (simulator, mut expected) = (SimulatedNpu::new(), vec![0; 256]);
    expected[142] = -8 * 7;
    for synced in [&[0, 1, 2][..], &[1, 2], &[0, 2], &[0, 1]] {
        let mut matmul = RawMatmul::new(&simulator, INT4_TO_INT16, [2, 64, 128], 0).unwrap();
        for (tensor, byte, value) in [(0, 50, 0x80), (1, 3170, 0x70)] {
            matmul.bytes(tensor).fill(0);
            matmul.bytes(tensor)[byte] = value;
        }
        assert_eq!(matmul.product(synced) == expected, synced.len() == 3, "{synced:?}");
    }
    assert_eq!(simulator.counters().violations, 0);
}

#[test]
fn sums_saturate_silently() {
    let simulator = SimulatedNpu::new();
    for (k, expected, saturations) in [(480, 480 * 64, 0), (512, 32_767, 64)] {
        let mut matmul = RawMatmul::new(&simulator, INT4_TO_INT16, [1, k, 64], 0).unwrap();
        (0..2).for_each(|tensor| matmul.bytes(tensor).fill(0x88));
        assert_eq!(
            (matmul.product(&[0, 1, 2]), simulator.counters().saturations),
            (vec![expected; 64], saturations),
            "{k:?}"
        );
    }
}

#[test]
fn calls_that_the_hardware_may_reject_are_refused() {
    let simulator = &SimulatedNpu::new();
    let refused = [
        (11, [1, 64, 64], 0),
        (10, [1, 48, 64], 0),
        (10, [1, 64, 96], 0),
        (10, [1, 8224, 64], 0),
        (2, [1, 64, 64], 16),
    ];
    assert!(refused.into_iter().all(|(kind, shape, domain)| RawMatmul::new(simulator, kind, shape, domain).is_err()));

    let [mut first, second] =
        [0, 1].map(|domain| RawMatmul::new(simulator, INT4_TO_INT16, [1, 256, 64], domain).unwrap());
    let (handle, weights) = (first.handle, first.buffers[1]);
    first.product(&[]);
    assert!(first.run() < 0, "A and C were not bound again");
    assert!(first.bind(1, second.buffers[1]) < 0, "the buffer is in another domain");
    assert!(first.bind(1, first.buffers[0]) < 0, "the buffer is too small");
    let set_cores = |mask| call!(simulator, rknn_matmul_set_core_mask(handle => u64, mask => u32) -> i32);
    assert_eq!([4, 3, 7].map(set_cores), [0, FAILED, FAILED]);
    assert!(thread::scope(|scope| scope.spawn(|| set_cores(1)).join().unwrap()) < 0, "it is another thread's");
    let view = |offset| {
        // SAFETY: the buffer is alive.
        let (fd, base) = unsafe { ((*weights).fd, (*weights).virt_addr.cast()) };
        call!(simulator, rknn_create_mem_from_fd(
            handle => u64, fd => i32, base => *mut u8, 1024 => u32, offset => i32
        ) -> *mut TensorMem)
    };
    assert_eq!([4096, 1024, 8192].map(|offset| view(offset).is_null()), [false, true, true]);
    assert!(call!(simulator, rknn_matmul_destroy(handle => u64) -> i32) < 0, "its buffers were not freed");
    assert_eq!(simulator.counters().violations, 14);
}

#[test]
fn one_domain_works_at_a_time() {
    let simulator = &SimulatedNpu::new();
    // The first to be refused ends the test, however the threads are scheduled.
    thread::scope(|scope| {
        for domain in 0..2 {
            let (ready, is_ready) = std::sync::mpsc::channel();
            scope.spawn(move || {
                let made = RawMatmul::new(simulator, INT4_TO_INT16, [64, 1024, 1024], domain);
                ready.send(()).unwrap();
                while let (Ok(matmul), 0) = (&made, simulator.counters().violations) {
                    (0..3).for_each(|tensor| _ = matmul.bind(tensor, matmul.buffers[tensor]));
                    assert!([0, TIMEOUT].contains(&matmul.run()));
                    if simulator.counters().runs[0] > 1000 {
                        return;
                    }
                }
            });
            is_ready.recv().unwrap();
        }
    });
    assert!(simulator.counters().violations > 0);
}
