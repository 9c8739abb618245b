//! The structs and constants of Rockchip's C headers `rknn_api.h` and `rknn_matmul_api.h`.

#![allow(missing_docs)]

use std::ffi::c_void;

pub const FAILED: i32 = -1;
pub const TIMEOUT: i32 = -2;
pub const NO_DEVICE: i32 = -3;
pub const NO_MEMORY: i32 = -4;
pub const BAD_PARAMETER: i32 = -5;
pub const BAD_CONTEXT: i32 = -7;

pub const INT8_TO_INT32: i32 = 2;
pub const INT4_TO_INT16: i32 = 10;
pub const NATIVE: i16 = 1;
pub const TO_DEVICE: u32 = 1;
pub const FROM_DEVICE: u32 = 2;

/// `rknn_matmul_info`: the shape, types and layouts of a matmul.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MatmulInfo {
    pub shape: MatmulShape,
    pub kind: i32,
    pub b_layout: i16,
    pub b_quant_type: i16,
    pub ac_layout: i16,
    pub ac_quant_type: i16,
    pub iommu_domain_id: i32,
    pub group_size: i16,
    pub reserved: [i8; 34],
}

/// `rknn_matmul_shape`: A is M x K, and B is K x N.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct MatmulShape {
    pub m: i32,
    pub k: i32,
    pub n: i32,
}

/// `rknn_matmul_tensor_attr`: the dimensions and size of A, B or C.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct MatmulTensorAttr {
    pub name: [u8; 256],
    pub n_dims: u32,
    pub dims: [u32; 16],
    pub size: u32,
    pub kind: u32,
}

impl MatmulTensorAttr {
    pub const ZERO: MatmulTensorAttr = MatmulTensorAttr { name: [0; 256], n_dims: 0, dims: [0; 16], size: 0, kind: 0 };
}

/// `rknn_matmul_io_attr`: the attributes of A, B and C.
pub type MatmulIoAttr = [MatmulTensorAttr; 3];

/// `rknn_tensor_mem`: a buffer that the CPU and the NPU share.
#[repr(C)]
pub struct TensorMem {
    pub virt_addr: *mut c_void,
    pub phys_addr: u64,
    pub fd: i32,
    pub offset: i32,
    pub size: u32,
    pub flags: u32,
    pub priv_data: *mut c_void,
}

/// `rknn_sdk_version`: the library's version, then the driver's.
pub type SdkVersion = [[u8; 256]; 2];

const _: () =
    assert!(size_of::<MatmulInfo>() == 64 && size_of::<MatmulIoAttr>() == 996 && size_of::<TensorMem>() == 40);
