//! Bindings to the matmul interface of `librknnrt.so`, as RKNN SDK 2.1.0 to 2.3.2 declare it.

use std::{
    error::Error,
    ffi::{CStr, c_void},
    mem::{ManuallyDrop, offset_of},
    path::Path,
    ptr::NonNull,
};

use bytemuck::Zeroable;
use offload_placement::{NpuBits, NpuShape};

use super::{NpuError, Versions, process::check_descriptors};

const NATIVE_LAYOUT: i16 = 1;
const QUERY_VERSIONS: u32 = 5;
/// A context has a shape for each power of two of rows.
const SHAPES: usize = NpuShape::RUN_ROWS.ilog2() as usize + 1;

/// The header's `rknn_matmul_shape`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct RknnShape {
    m: i32,
    k: i32,
    n: i32,
}

/// The header's `rknn_matmul_info`.
#[derive(Zeroable)]
#[repr(C)]
struct RknnInfo {
    shape: RknnShape,
    kind: i32,
    b_layout: i16,
    b_quant_type: i16,
    ac_layout: i16,
    ac_quant_type: i16,
    iommu_domain_id: i32,
    group_size: i16,
    reserved: [i8; 34],
}

/// The header's `rknn_matmul_tensor_attr`.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
struct RknnAttribute {
    name: [u8; 256],
    dim_count: u32,
    dims: [u32; 16],
    size: u32,
    kind: u32,
}

/// The header's `rknn_tensor_mem`.
#[repr(C)]
struct TensorMem {
    base: *mut c_void,
    physical_address: u64,
    fd: i32,
    offset: i32,
    size: u32,
    flags: u32,
    private: *mut c_void,
}

const _: () = {
    assert!(
        size_of::<RknnInfo>() == 64
            && offset_of!(RknnInfo, ac_layout) == 20
            && offset_of!(RknnInfo, iommu_domain_id) == 24
    );
    assert!(
        size_of::<RknnAttribute>() == 332
            && offset_of!(RknnAttribute, dims) == 260
            && offset_of!(RknnAttribute, size) == 324
    );
    assert!(size_of::<TensorMem>() == 40 && offset_of!(TensorMem, fd) == 16 && offset_of!(TensorMem, size) == 24);
};

macro_rules! library {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        /// The functions of the loaded library.
        #[derive(Clone, Copy)]
        pub(super) struct RknnLibrary {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
            /// Known without any call of the vendor's, so before the hardware could have been touched.
            pub is_simulated: bool,
        }

        impl RknnLibrary {
            pub fn open(path: &Path) -> Result<RknnLibrary, NpuError> {
                // SAFETY: the caller names this as the vendor's library, whose start-up is harmless.
                let loaded = unsafe { libloading::Library::new(path) }.map_err(|error| {
                    NpuError::NoLibrary(error.source().map_or(error.to_string(), ToString::to_string))
                })?;
                // Unloading it would crash any thread that has yet to run its destructors.
                let loaded = ManuallyDrop::new(loaded);
                // SAFETY: only the simulator has this function, with this type.
                let simulator = unsafe { loaded.get::<extern "C" fn() -> bool>("rknn_sim_is_simulator") };
                Ok(RknnLibrary {
                    is_simulated: simulator.is_ok_and(|is_simulator| is_simulator()),
                    // SAFETY: these are the header's types. SDKs with other types lack the first function.
                    $($name: *unsafe { loaded.get(stringify!($name)) }.or(Err(NpuError::OldSdk(stringify!($name))))?,)*
                })
            }
        }
    };
}

library! {
    rknn_matmul_create_dynamic_shape(*mut u64, *mut RknnInfo, i32, *mut RknnShape, *mut [RknnAttribute; 3]) -> i32;
    rknn_matmul_set_dynamic_shape(u64, *mut RknnShape) -> i32;
    rknn_matmul_set_core_mask(u64, u32) -> i32;
    rknn_matmul_set_io_mem(u64, RknnMem, *mut RknnAttribute) -> i32;
    rknn_matmul_run(u64) -> i32;
    rknn_matmul_destroy(u64) -> i32;
    rknn_create_mem(u64, u32) -> Option<RknnMem>;
    rknn_create_mem_from_fd(u64, i32, *mut c_void, u32, i32) -> Option<RknnMem>;
    rknn_destroy_mem(u64, RknnMem) -> i32;
    rknn_mem_sync(u64, RknnMem, u32) -> i32;
    rknn_query(u64, u32, *mut [[u8; 256]; 2], u32) -> i32;
}

/// Calls a function that returns a status.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {
        match ($library.$name)($($argument),*) {
            code @ ..0 => Err(NpuError::Call { function: stringify!($name), code }),
            _ => Ok(()),
        }
    };
}

/// An allocation of the library's, or a view of one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct RknnMem(NonNull<TensorMem>);

// SAFETY: the struct behind it does not change, and contexts on different threads may share a buffer.
unsafe impl Send for RknnMem {}
// SAFETY: likewise.
unsafe impl Sync for RknnMem {}

impl RknnMem {
    /// Its first byte.
    ///
    /// # Safety
    /// It must not have been freed.
    pub unsafe fn start(self) -> *mut u8 {
        // SAFETY: the struct is alive, and its offset lies in its mapping.
        unsafe { self.0.as_ref().base.cast::<u8>().offset(self.0.as_ref().offset as isize) }
    }
}

/// The side that a sync makes the other's writes visible to.
#[derive(Clone, Copy)]
pub(super) enum SyncTo {
    Npu = 1,
    Cpu = 2,
}

/// A matmul context for matrices of one shape, and any power of two of rows. It must stay on the thread that made it.
pub(super) struct RknnContext {
    library: RknnLibrary,
    handle: u64,
    shapes: [RknnShape; SHAPES],
    /// A, B and C of each shape.
    attributes: Box<[[RknnAttribute; 3]; SHAPES]>,
    chosen: Option<usize>,
}

impl RknnContext {
    pub fn new(library: RknnLibrary, domain: usize, core: usize, shape: NpuShape) -> Result<RknnContext, NpuError> {
        check_descriptors()?;
        let NpuShape { bits, k, n } = shape;
        // The matmul type, the last dimension of A, the third of B and the last of C.
        let (kind, [ga, gn, gc]) = if bits == NpuBits::Four { (10, [32, 64, 8]) } else { (2, [16, 32, 4]) };
        let rows = |index: usize| bits.rows_per_input() << index;
        let mut shapes = std::array::from_fn(|index| RknnShape { m: rows(index) as i32, k: k as i32, n: n as i32 });
        let b_layout = NATIVE_LAYOUT;
        let ac_layout = NATIVE_LAYOUT;
        let iommu_domain_id = domain as i32;
        // The manual says that this shape is ignored, but the vendor's demo passes the largest, to size buffers by.
        let mut info =
            RknnInfo { shape: shapes[SHAPES - 1], kind, b_layout, ac_layout, iommu_domain_id, ..RknnInfo::zeroed() };
        let mut handle = 0;
        let mut attributes = bytemuck::zeroed_box::<[[RknnAttribute; 3]; SHAPES]>();
        let (listed, described) = (shapes.as_mut_ptr(), attributes.as_mut_ptr());
        // SAFETY: both arrays have `SHAPES` elements.
        unsafe {
            call!(library, rknn_matmul_create_dynamic_shape(&mut handle, &mut info, SHAPES as i32, listed, described))
        }?;
        let context = RknnContext { library, handle, shapes, attributes, chosen: None };
        // SAFETY: the context exists.
        unsafe { call!(library, rknn_matmul_set_core_mask(handle, 1 << core)) }?;

        for (m, attributes) in (0..SHAPES).map(rows).zip(context.attributes.iter()) {
            let expected: [(_, &[usize], _); 3] = [
                ('A', &[k / ga, m, ga], bits.bytes(m * k)),
                ('B', &[n / gn, k / 32, gn, 32], shape.bytes()),
                ('C', &[n / gc, m, gc], 4 * bits.bytes(m * n)),
            ];
            for (attribute, (name, dims, bytes)) in attributes.iter().zip(expected) {
                let found: Vec<_> =
                    attribute.dims.iter().take(attribute.dim_count as usize).map(|&dim| dim as usize).collect();
                if found != dims || attribute.size as usize != bytes {
                    return Err(NpuError::Layout(format!("{name} as {found:?} in {} bytes", attribute.size)));
                }
            }
        }
        Ok(context)
    }

    /// Computes C = A x B for `rows` inputs, a power of two.
    ///
    /// # Safety
    /// The buffers must be alive, large enough, and in this context's domain.
    pub unsafe fn run(&mut self, rows: usize, [a, b, c]: [RknnMem; 3]) -> Result<(), NpuError> {
        let library = &self.library;
        let handle = self.handle;
        let index = rows.ilog2() as usize;
        let [for_a, for_b, for_c] = &mut self.attributes[index];
        // SAFETY: the caller vouches for the buffers. All three are bound anew, since it is not known what lasts.
        unsafe {
            if self.chosen.take() != Some(index) {
                call!(library, rknn_matmul_set_dynamic_shape(handle, &mut self.shapes[index]))?;
            }
            self.chosen = Some(index);
            call!(library, rknn_matmul_set_io_mem(handle, b, for_b))?;
            call!(library, rknn_matmul_set_io_mem(handle, a, for_a))?;
            call!(library, rknn_matmul_set_io_mem(handle, c, for_c))?;
            call!(library, rknn_matmul_run(handle))
        }
    }

    /// Makes what one side wrote visible to the other.
    ///
    /// # Safety
    /// `mem` must be alive.
    pub unsafe fn sync(&self, mem: RknnMem, side: SyncTo) -> Result<(), NpuError> {
        // SAFETY: the context and the buffer exist.
        unsafe { call!(self.library, rknn_mem_sync(self.handle, mem, side as u32)) }
    }

    /// Memory in this context's domain, to be freed before the context is dropped.
    pub fn allocate(&self, bytes: u32) -> Option<RknnMem> {
        // SAFETY: the context exists.
        unsafe { (self.library.rknn_create_mem)(self.handle, bytes) }
    }

    /// A view, to be freed before `whole`.
    ///
    /// # Safety
    /// `whole` must be alive, and hold the range.
    pub unsafe fn view(&self, whole: RknnMem, offset: usize, bytes: usize) -> Option<RknnMem> {
        // SAFETY: the caller vouches for the allocation.
        unsafe {
            let whole = whole.0.as_ref();
            let offset = whole.offset + offset as i32;
            (self.library.rknn_create_mem_from_fd)(self.handle, whole.fd, whole.base, bytes as u32, offset)
        }
    }

    /// # Safety
    /// `mem` must come from this context, and not be used again.
    pub unsafe fn free(&self, mem: RknnMem) {
        // SAFETY: the caller vouches for it. Nothing could be done about a failure.
        unsafe { (self.library.rknn_destroy_mem)(self.handle, mem) };
    }

    /// The library may refuse this query on a matmul context.
    pub fn versions(&self) -> Option<Versions> {
        let mut fields = [[0; 256]; 2];
        let size = size_of_val(&fields) as u32;
        // SAFETY: the buffer has that size.
        unsafe { call!(self.library, rknn_query(self.handle, QUERY_VERSIONS, &mut fields, size)) }.ok()?;
        let [library, driver] =
            fields.map(|field| Some(CStr::from_bytes_until_nul(&field).ok()?.to_str().ok()?.into()));
        Some(Versions { library: library?, driver: driver? })
    }
}

impl Drop for RknnContext {
    fn drop(&mut self) {
        // SAFETY: the context exists, and is not used again.
        unsafe { (self.library.rknn_matmul_destroy)(self.handle) };
    }
}
