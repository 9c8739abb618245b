//! The NPU's contexts and memory, and the rules for their use.

use std::{
    collections::HashMap,
    fs::File,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
    thread::{self, ThreadId},
};

use crate::{
    Counters, Fault,
    abi::*,
    memory::{Allocation, PAGE, Window, descriptor},
    product::Product,
};

const DOMAIN_BYTES: usize = 2 << 30;

/// Why a call fails.
pub enum Refusal {
    /// The caller broke a rule.
    Violation(i32, String),
    /// The caller did nothing wrong.
    Failure(i32),
}

pub type Outcome<T = ()> = Result<T, Refusal>;

pub fn require(holds: bool, rule: &str) -> Outcome {
    if holds { Ok(()) } else { Err(Refusal::Violation(BAD_PARAMETER, rule.into())) }
}

struct Context {
    thread: ThreadId,
    domain: usize,
    core: usize,
    products: Vec<Product>,
    chosen: Option<Product>,
    is_reshaped: bool,
    /// The numbers of the buffers that are A, B and C.
    bound: [Option<usize>; 3],
    _descriptors: [File; 2],
}

struct Buffer {
    /// The context that it was made through.
    owner: u64,
    window: Window,
    /// For a view, the number of the allocation.
    parent: Option<usize>,
}

/// A run, to be computed while other cores run theirs.
pub struct Job {
    pub product: Product,
    pub buffers: [Window; 3],
    pub wrong: bool,
}

#[derive(Default)]
pub struct Npu {
    contexts: HashMap<u64, Context>,
    /// By number. An allocation's number serves as its `fd`.
    buffers: HashMap<usize, Buffer>,
    numbers_given: usize,
    active_domain: usize,
    running: usize,
    pub faults: Vec<Fault>,
    pub counters: Counters,
}

pub fn npu() -> MutexGuard<'static, Npu> {
    static NPU: LazyLock<Mutex<Npu>> = LazyLock::new(|| {
        let wanted = std::env::var("RKNN_SIM_FAULT").unwrap_or_default();
        let faults = wanted.split_terminator(',').map(|fault| fault.parse().expect("RKNN_SIM_FAULT"));
        Mutex::new(Npu { faults: faults.collect(), ..Npu::default() })
    });
    NPU.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Npu {
    fn new_number(&mut self) -> usize {
        self.counters.alive += 1;
        self.numbers_given += 1;
        self.numbers_given
    }

    fn context(&mut self, handle: u64) -> Outcome<&mut Context> {
        let context =
            self.contexts.get_mut(&handle).ok_or(Refusal::Violation(BAD_CONTEXT, "no such context".into()))?;
        require(context.thread == thread::current().id(), "a context must stay on the thread that made it")?;
        Ok(context)
    }

    fn window(&self, number: usize, domain: usize) -> Outcome<Window> {
        let buffer = self.buffers.get(&number).ok_or(Refusal::Violation(BAD_PARAMETER, "no such buffer".into()))?;
        require(buffer.window.allocation.domain == domain, "a buffer must be in its context's domain")?;
        Ok(buffer.window.clone())
    }

    fn activate(&mut self, domain: usize) -> Outcome {
        if self.running > 0 && self.active_domain != domain {
            return Err(Refusal::Violation(TIMEOUT, format!("domain {} is busy, not {domain}", self.active_domain)));
        }
        self.active_domain = domain;
        Ok(())
    }

    /// Counts down the faults that `pick` finds. Returns whether one is due.
    fn is_due(&mut self, pick: fn(&mut Fault) -> Option<&mut usize>) -> bool {
        self.faults.iter_mut().filter_map(pick).any(|left| left.checked_sub(1).map(|less| *left = less).is_none())
    }

    /// With `dynamic`, no shape is chosen yet.
    pub fn create(&mut self, info: &Info, shapes: &[Shape], dynamic: bool, attributes: &mut [IoAttr]) -> Outcome<u64> {
        if self.faults.contains(&Fault::NoDevice) {
            return Err(Refusal::Failure(NO_DEVICE));
        }
        require(attributes.iter().all(|each| *each == [Attr::ZERO; 3]), "the attributes must be zeroed first")?;
        require(info.reserved == [0; 34] && info.group_size == 0, "the info must be zeroed first")?;
        require([info.b_layout, info.ac_layout] == [NATIVE; 2], "only native layouts are modelled")?;
        require([info.b_quant_type, info.ac_quant_type] == [0; 2], "the vendor's quantization does not work")?;
        require((0..16).contains(&info.iommu_domain_id), "domains are numbered 0 to 15")?;
        require(shapes.iter().all(|shape| (shape.k, shape.n) == (shapes[0].k, shapes[0].n)), "only M may vary")?;
        require(shapes.iter().all(|shape| shape.m <= info.shape.m), "the info must have the largest M")?;
        let products = shapes.iter().map(|&shape| Product::new(info.kind, shape)).collect::<Result<Vec<_>, _>>();
        let products = products.map_err(|rule| Refusal::Violation(BAD_PARAMETER, rule))?;
        let domain = info.iommu_domain_id as usize;
        self.activate(domain)?;
        let (Ok(first), Ok(second)) = (descriptor(), descriptor()) else {
            return Err(Refusal::Violation(FAILED, "out of file descriptors".into()));
        };
        for (attributes, product) in attributes.iter_mut().zip(&products) {
            *attributes = product.attributes();
            attributes[1].dims[2] >>= u32::from(self.faults.contains(&Fault::OtherTiles));
        }
        let (thread, chosen) = (thread::current().id(), Some(products[0]).filter(|_| !dynamic));
        let context = Context {
            thread,
            domain,
            core: 0,
            products,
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

    pub fn destroy(&mut self, handle: u64) -> Outcome {
        self.context(handle)?;
        require(self.buffers.values().all(|buffer| buffer.owner != handle), "a context's buffers must be freed first")?;
        self.contexts.remove(&handle);
        self.counters.alive -= 1;
        Ok(())
    }

    pub fn set_shape(&mut self, handle: u64, shape: Shape) -> Outcome {
        let context = self.context(handle)?;
        context.is_reshaped |= context.chosen.is_some_and(|earlier| earlier.shape != shape);
        context.chosen = context.products.iter().copied().find(|product| product.shape == shape);
        context.bound = [None; 3];
        require(context.chosen.is_some(), "the shape was not listed")
    }

    pub fn set_core(&mut self, handle: u64, mask: u32) -> Outcome {
        if ![0, 1, 2, 4].contains(&mask) {
            return Err(Refusal::Violation(FAILED, "a matmul runs on one core".into()));
        }
        self.context(handle)?.core = mask as usize / 2;
        Ok(())
    }

    pub fn bind(&mut self, handle: u64, buffer: usize, attribute: &Attr) -> Outcome {
        let domain = self.context(handle)?.domain;
        let window = self.window(buffer, domain)?;
        require(window.range.len() >= attribute.size as usize, "the buffer is smaller than its tensor")?;
        let context = self.context(handle)?;
        let role = context.chosen.and_then(|product| product.attributes().iter().position(|each| each == attribute));
        role.inspect(|&role| context.bound[role] = Some(buffer));
        require(role.is_some(), "the attribute must be one of the chosen shape's, unchanged")
    }

    pub fn start(&mut self, handle: u64) -> Outcome<Job> {
        let context = self.context(handle)?;
        let (Some(product), [Some(a), Some(b), Some(c)]) = (context.chosen, context.bound) else {
            return Err(Refusal::Violation(BAD_PARAMETER, "A, B and C must be bound, and A and C for each run".into()));
        };
        context.bound = [None, Some(b), None];
        let (domain, core, is_reshaped) = (context.domain, context.core, context.is_reshaped);
        let buffers = [self.window(a, domain)?, self.window(b, domain)?, self.window(c, domain)?];
        if self.faults.contains(&Fault::OldDriver) {
            return Err(Refusal::Failure(FAILED));
        }
        if self.is_due(|fault| if let Fault::RunsFail(left) = fault { Some(left) } else { None }) {
            return Err(Refusal::Failure(TIMEOUT));
        }
        self.activate(domain)?;
        self.running += 1;
        self.counters.runs[core] += 1;
        let wrong = self.faults.iter().any(|fault| match fault {
            Fault::WrongResults => true,
            Fault::WrongAfterReshape => is_reshaped,
            Fault::WrongInOtherDomains => domain > 0,
            _ => false,
        });
        Ok(Job { product, buffers, wrong })
    }

    pub fn finish(&mut self, saturations: usize) {
        self.running -= 1;
        self.counters.saturations += saturations;
    }

    pub fn allocate(&mut self, owner: u64, bytes: usize) -> Outcome<Mem> {
        let domain = self.context(owner)?.domain;
        require(bytes > 0, "an allocation cannot be empty")?;
        self.activate(domain)?;
        let due = self.is_due(|fault| if let Fault::AllocationsFail(left) = fault { Some(left) } else { None });
        if due || bytes > DOMAIN_BYTES - self.counters.domain_bytes[domain] {
            return Err(Refusal::Failure(NO_MEMORY));
        }
        let allocation = Allocation::new(domain, bytes);
        let allocation = allocation.map_err(|_| Refusal::Violation(FAILED, "out of file descriptors".into()))?;
        self.counters.allocations += 1;
        self.counters.domain_bytes[domain] += bytes;
        Ok(self.add(Buffer {
            owner,
            window: Window { allocation: Arc::new(allocation), range: 0..bytes },
            parent: None,
        }))
    }

    pub fn view(&mut self, owner: u64, fd: i32, base: *mut u8, bytes: u32, offset: i32) -> Outcome<Mem> {
        let domain = self.context(owner)?.domain;
        let Window { allocation, .. } = self.window(fd as usize, domain)?;
        require(base == allocation.base(), "the base must be the mapping's start, without the offset")?;
        require(offset >= 0 && (offset as usize).is_multiple_of(PAGE), "a view must start on a page")?;
        let range = offset as usize..offset as usize + bytes as usize;
        require(range.end <= allocation.bytes, "a view must lie in its allocation")?;
        self.activate(domain)?;
        Ok(self.add(Buffer { owner, window: Window { allocation, range }, parent: Some(fd as usize) }))
    }

    fn add(&mut self, buffer: Buffer) -> Mem {
        let (number, Window { allocation, range }) = (self.new_number(), &buffer.window);
        let mem = Mem {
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

    pub fn free(&mut self, handle: u64, number: usize) -> Outcome {
        let domain = self.context(handle)?.domain;
        let window = self.window(number, domain)?;
        require(self.buffers[&number].owner == handle, "a buffer must be freed through the context that made it")?;
        self.activate(domain)?;
        if self.buffers[&number].parent.is_none() {
            require(self.buffers.values().all(|other| other.parent != Some(number)), "views must be freed first")?;
            self.counters.domain_bytes[domain] -= window.range.len();
        }
        self.buffers.remove(&number);
        self.counters.alive -= 1;
        Ok(())
    }

    pub fn window_to_sync(&mut self, handle: u64, number: usize) -> Outcome<Window> {
        let domain = self.context(handle)?.domain;
        self.window(number, domain)
    }

    pub fn versions(&mut self, handle: u64) -> Outcome<[&'static str; 2]> {
        self.context(handle)?;
        let has = |fault| self.faults.contains(&fault);
        if has(Fault::NoVersion) {
            return Err(Refusal::Failure(BAD_CONTEXT));
        }
        let library = if has(Fault::Disguised) { "2.3.2" } else { "2.3.2 (simulator)" };
        Ok([library, if has(Fault::OldDriver) { "0.8.2" } else { "0.9.8" }])
    }
}
