//! The NPU's contexts and memory, and the rules for their use.

use std::{
    collections::HashMap,
    fs::File,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
    thread::{self, ThreadId},
};

use crate::{
    NpuCounters, NpuFault,
    abi::*,
    memory::{BufferRegion, DmaAllocation, PAGE, descriptor},
    product::MatmulLayout,
};

const DOMAIN_BYTES: usize = 2 << 30;

/// Why a call fails, with the vendor's error code.
pub enum CallError {
    /// The caller broke a rule.
    Violation(i32, String),
    /// The caller did nothing wrong.
    Failure(i32),
}

pub type CallResult<T = ()> = Result<T, CallError>;

/// Fails with a violation of `rule` unless it `holds`.
pub fn require(holds: bool, rule: &str) -> CallResult {
    if holds { Ok(()) } else { Err(CallError::Violation(BAD_PARAMETER, rule.into())) }
}

/// The state behind an `rknn_matmul_ctx` handle.
struct MatmulContext {
    thread: ThreadId,
    domain: usize,
    core: usize,
    layouts: Vec<MatmulLayout>,
    chosen: Option<MatmulLayout>,
    is_reshaped: bool,
    /// The numbers of the buffers that are A, B and C.
    bound: [Option<usize>; 3],
    _descriptors: [File; 2],
}

/// An allocation or a view, with the context that must free it.
struct OwnedBuffer {
    /// The context that it was made through.
    owner: u64,
    region: BufferRegion,
    /// For a view, the number of the allocation.
    parent: Option<usize>,
}

/// One matmul, which is computed outside the lock so that other cores can run theirs.
pub struct MatmulRun {
    pub layout: MatmulLayout,
    pub buffers: [BufferRegion; 3],
    pub wrong: bool,
}

/// All contexts and buffers of the simulated NPU, with its faults and counters.
#[derive(Default)]
pub struct NpuState {
    contexts: HashMap<u64, MatmulContext>,
    /// By number. An allocation's number serves as its `fd`.
    buffers: HashMap<usize, OwnedBuffer>,
    numbers_given: usize,
    active_domain: usize,
    running: usize,
    pub faults: Vec<NpuFault>,
    pub counters: NpuCounters,
}

pub fn npu() -> MutexGuard<'static, NpuState> {
    static NPU: LazyLock<Mutex<NpuState>> = LazyLock::new(|| {
        let wanted = std::env::var("RKNN_SIM_FAULT").unwrap_or_default();
        let faults = wanted.split_terminator(',').map(|fault| fault.parse().expect("RKNN_SIM_FAULT"));
        Mutex::new(NpuState { faults: faults.collect(), ..NpuState::default() })
    });
    NPU.lock().unwrap_or_else(PoisonError::into_inner)
}

impl NpuState {
    fn new_number(&mut self) -> usize {
        self.counters.alive += 1;
        self.numbers_given += 1;
        self.numbers_given
    }

    fn context(&mut self, handle: u64) -> CallResult<&mut MatmulContext> {
        let context =
            self.contexts.get_mut(&handle).ok_or(CallError::Violation(BAD_CONTEXT, "no such context".into()))?;
        require(context.thread == thread::current().id(), "a context must stay on the thread that made it")?;
        Ok(context)
    }

    fn region(&self, number: usize, domain: usize) -> CallResult<BufferRegion> {
        let buffer = self.buffers.get(&number).ok_or(CallError::Violation(BAD_PARAMETER, "no such buffer".into()))?;
        require(buffer.region.allocation.domain == domain, "a buffer must be in its context's domain")?;
        Ok(buffer.region.clone())
    }

    fn activate(&mut self, domain: usize) -> CallResult {
        if self.running > 0 && self.active_domain != domain {
            return Err(CallError::Violation(TIMEOUT, format!("domain {} is busy, not {domain}", self.active_domain)));
        }
        self.active_domain = domain;
        Ok(())
    }

    /// Counts down the faults that `pick` finds. Returns whether one is due.
    fn count_down(&mut self, pick: fn(&mut NpuFault) -> Option<&mut usize>) -> bool {
        for calls_left in self.faults.iter_mut().filter_map(pick) {
            if *calls_left == 0 {
                return true;
            }
            *calls_left -= 1;
        }
        false
    }

    /// With `dynamic`, no shape is chosen yet.
    pub fn create(
        &mut self,
        info: &MatmulInfo,
        shapes: &[MatmulShape],
        dynamic: bool,
        attributes: &mut [MatmulIoAttr],
    ) -> CallResult<u64> {
        if self.faults.contains(&NpuFault::NoDevice) {
            return Err(CallError::Failure(NO_DEVICE));
        }
        require(
            attributes.iter().all(|each| *each == [MatmulTensorAttr::ZERO; 3]),
            "the attributes must be zeroed first",
        )?;
        require(info.reserved == [0; 34] && info.group_size == 0, "the info must be zeroed first")?;
        require([info.b_layout, info.ac_layout] == [NATIVE; 2], "only native layouts are modelled")?;
        require([info.b_quant_type, info.ac_quant_type] == [0; 2], "the vendor's quantization does not work")?;
        require((0..16).contains(&info.iommu_domain_id), "domains are numbered 0 to 15")?;
        require(shapes.iter().all(|shape| (shape.k, shape.n) == (shapes[0].k, shapes[0].n)), "only M may vary")?;
        require(shapes.iter().all(|shape| shape.m <= info.shape.m), "the info must have the largest M")?;
        let layouts = shapes.iter().map(|&shape| MatmulLayout::new(info.kind, shape)).collect::<Result<Vec<_>, _>>();
        let layouts = layouts.map_err(|rule| CallError::Violation(BAD_PARAMETER, rule))?;
        let domain = info.iommu_domain_id as usize;
        self.activate(domain)?;
        let (Ok(first), Ok(second)) = (descriptor(), descriptor()) else {
            return Err(CallError::Violation(FAILED, "out of file descriptors".into()));
        };
        for (attributes, layout) in attributes.iter_mut().zip(&layouts) {
            *attributes = layout.attributes();
            attributes[1].dims[2] >>= u32::from(self.faults.contains(&NpuFault::OtherTiles));
        }
        let (thread, chosen) = (thread::current().id(), Some(layouts[0]).filter(|_| !dynamic));
        let context = MatmulContext {
            thread,
            domain,
            core: 0,
            layouts,
            chosen,
            is_reshaped: false,
            bound: [None; 3],
            _descriptors: [first, second],
        };
        let handle = self.new_number() as u64;
        self.contexts.insert(handle, context);
        self.counters.contexts += 1;
        Ok(handle)
    }

    pub fn destroy(&mut self, handle: u64) -> CallResult {
        self.context(handle)?;
        require(self.buffers.values().all(|buffer| buffer.owner != handle), "a context's buffers must be freed first")?;
        self.contexts.remove(&handle);
        self.counters.alive -= 1;
        Ok(())
    }

    pub fn set_shape(&mut self, handle: u64, shape: MatmulShape) -> CallResult {
        let context = self.context(handle)?;
        context.is_reshaped |= context.chosen.is_some_and(|earlier| earlier.shape != shape);
        context.chosen = context.layouts.iter().copied().find(|layout| layout.shape == shape);
        context.bound = [None; 3];
        require(context.chosen.is_some(), "the shape was not listed")
    }

    pub fn set_core(&mut self, handle: u64, mask: u32) -> CallResult {
        if ![0, 1, 2, 4].contains(&mask) {
            return Err(CallError::Violation(FAILED, "a matmul runs on one core".into()));
        }
        self.context(handle)?.core = mask as usize / 2;
        Ok(())
    }

    pub fn bind(&mut self, handle: u64, buffer: usize, attribute: &MatmulTensorAttr) -> CallResult {
        let domain = self.context(handle)?.domain;
        let region = self.region(buffer, domain)?;
        require(region.range.len() >= attribute.size as usize, "the buffer is smaller than its tensor")?;
        let context = self.context(handle)?;
        let role = context.chosen.and_then(|layout| layout.attributes().iter().position(|each| each == attribute));
        if let Some(role) = role {
            context.bound[role] = Some(buffer);
        }
        require(role.is_some(), "the attribute must be one of the chosen shape's, unchanged")
    }

    pub fn start(&mut self, handle: u64) -> CallResult<MatmulRun> {
        let context = self.context(handle)?;
        let (Some(layout), [Some(a), Some(b), Some(c)]) = (context.chosen, context.bound) else {
            return Err(CallError::Violation(
                BAD_PARAMETER,
                "A, B and C must be bound, and A and C for each run".into(),
            ));
        };
        context.bound = [None, Some(b), None];
        let (domain, core, is_reshaped) = (context.domain, context.core, context.is_reshaped);
        let buffers = [self.region(a, domain)?, self.region(b, domain)?, self.region(c, domain)?];
        if self.faults.contains(&NpuFault::OldDriver) {
            return Err(CallError::Failure(FAILED));
        }
        let is_due = self.count_down(|fault| if let NpuFault::RunsFail(left) = fault { Some(left) } else { None });
        if is_due {
            return Err(CallError::Failure(TIMEOUT));
        }
        self.activate(domain)?;
        self.running += 1;
        self.counters.runs[core] += 1;
        let wrong = self.faults.iter().any(|fault| match fault {
            NpuFault::WrongResults => true,
            NpuFault::WrongAfterReshape => is_reshaped,
            NpuFault::WrongInOtherDomains => domain > 0,
            _ => false,
        });
        Ok(MatmulRun { layout, buffers, wrong })
    }

    pub fn finish(&mut self, saturations: usize) {
        self.running -= 1;
        self.counters.saturations += saturations;
    }

    pub fn allocate(&mut self, owner: u64, bytes: usize) -> CallResult<TensorMem> {
        let domain = self.context(owner)?.domain;
        require(bytes > 0, "an allocation cannot be empty")?;
        self.activate(domain)?;
        let is_due =
            self.count_down(|fault| if let NpuFault::AllocationsFail(left) = fault { Some(left) } else { None });
        if is_due || bytes > DOMAIN_BYTES - self.counters.domain_bytes[domain] {
            return Err(CallError::Failure(NO_MEMORY));
        }
        let allocation = DmaAllocation::new(domain, bytes);
        let allocation = allocation.map_err(|_| CallError::Violation(FAILED, "out of file descriptors".into()))?;
        self.counters.allocations += 1;
        self.counters.domain_bytes[domain] += bytes;
        Ok(self.add(OwnedBuffer {
            owner,
            region: BufferRegion { allocation: Arc::new(allocation), range: 0..bytes },
            parent: None,
        }))
    }

    pub fn view(&mut self, owner: u64, fd: i32, base: *mut u8, bytes: u32, offset: i32) -> CallResult<TensorMem> {
        let domain = self.context(owner)?.domain;
        let BufferRegion { allocation, .. } = self.region(fd as usize, domain)?;
        require(base == allocation.base(), "the base must be the mapping's start, without the offset")?;
        require(offset >= 0 && (offset as usize).is_multiple_of(PAGE), "a view must start on a page")?;
        let range = offset as usize..offset as usize + bytes as usize;
        require(range.end <= allocation.bytes, "a view must lie in its allocation")?;
        self.activate(domain)?;
        Ok(self.add(OwnedBuffer { owner, region: BufferRegion { allocation, range }, parent: Some(fd as usize) }))
    }

    fn add(&mut self, buffer: OwnedBuffer) -> TensorMem {
        let (number, BufferRegion { allocation, range }) = (self.new_number(), &buffer.region);
        let mem = TensorMem {
            virt_addr: allocation.base().cast(),
            phys_addr: 0,
            fd: buffer.parent.unwrap_or(number) as i32,
            offset: range.start as i32,
            size: range.len() as u32,
            flags: if buffer.parent.is_some() { 2 } else { 1 },
            priv_data: std::ptr::without_provenance_mut(number),
        };
        self.buffers.insert(number, buffer);
        mem
    }

    pub fn free(&mut self, handle: u64, number: usize) -> CallResult {
        let domain = self.context(handle)?.domain;
        let region = self.region(number, domain)?;
        require(self.buffers[&number].owner == handle, "a buffer must be freed through the context that made it")?;
        self.activate(domain)?;
        if self.buffers[&number].parent.is_none() {
            require(self.buffers.values().all(|other| other.parent != Some(number)), "views must be freed first")?;
            self.counters.domain_bytes[domain] -= region.range.len();
        }
        self.buffers.remove(&number);
        self.counters.alive -= 1;
        Ok(())
    }

    pub fn region_to_sync(&mut self, handle: u64, number: usize) -> CallResult<BufferRegion> {
        let domain = self.context(handle)?.domain;
        self.region(number, domain)
    }

    pub fn versions(&mut self, handle: u64) -> CallResult<[&'static str; 2]> {
        self.context(handle)?;
        let has = |fault| self.faults.contains(&fault);
        if has(NpuFault::NoVersion) {
            return Err(CallError::Failure(BAD_CONTEXT));
        }
        let library = if has(NpuFault::Disguised) { "2.3.2" } else { "2.3.2 (simulator)" };
        Ok([library, if has(NpuFault::OldDriver) { "0.8.2" } else { "0.9.8" }])
    }
}
