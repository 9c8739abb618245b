//! Modules and their kernels. The source that a module's PTX came from is compiled as C++, as a driver compiles PTX.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUresult::*;
use libloading::Library;
use nix::libc::{PT_TLS, dl_iterate_phdr, dl_phdr_info};
use offload_kernels::Format;

use super::abi::{DriverServices, KernelEntry};
use super::warp::WARP;
use super::{Result, block, require, violation};

/// The first that records early launches in a graph.
pub const DRIVER_VERSION: c_int = 12030;
/// What the oldest supported driver reads.
const NEWEST_PTX: (u32, u32) = (8, 2);

const HEADER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/simulated_hardware.h");
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels/src/gpu/cuda");
/// The source files, other than `common.cu` and `matrix.cu`, whose name starts that of each of their kernels.
const UNITS: [&str; 6] = ["latent", "gathered", "sparse", "delta", "ngram", "streams"];
/// The header handles the sanitizer's findings, so its library is left out.
const FLAGS: &str = "-std=c++17 -O1 -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -fno-exceptions \
    -fno-math-errno -fsanitize=alignment,bounds -fno-sanitize-recover=all -nodefaultlibs -lm -lc";

/// A loaded CUDA module: a shared library with its kernels.
pub struct Module {
    library: &'static Library,
    /// Source that was loaded as such has none.
    declared: Option<HashMap<String, PtxDeclaration>>,
}

/// The dynamic shared memory that a kernel may have unless it is allowed more.
const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

/// What the PTX says of a kernel.
#[derive(Clone, Copy)]
struct PtxDeclaration {
    argument_bytes: u32,
    /// Whether it waits for the kernels before it, ahead of every access to memory.
    waits: bool,
}

impl Module {
    /// Loads PTX, or, for the simulator's own tests, source that starts with an `#include`.
    pub fn load(image: &str, capability: u32) -> Result<Module> {
        if image.starts_with("#include") {
            return Ok(Module { library: open(image, capability)?, declared: None });
        }
        let invalid = || violation(CUDA_ERROR_INVALID_PTX, "the image is not PTX");
        let directive = |start| image.lines().find_map(|line| line.strip_prefix(start));
        let version = directive(".version ").and_then(|text| text.split_once('.'));
        let version =
            version.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok())).ok_or_else(invalid)?;
        let target: u32 = directive(".target sm_").and_then(|text| text.parse().ok()).ok_or_else(invalid)?;
        require(version <= NEWEST_PTX, CUDA_ERROR_UNSUPPORTED_PTX_VERSION, "the PTX is newer than the driver")?;
        require(target <= capability, CUDA_ERROR_INVALID_PTX, "the PTX is for a newer card")?;

        let is_too_new = target < 90 && image.lines().any(|line| line.trim_start().starts_with("griddepcontrol"));
        require(!is_too_new, CUDA_ERROR_INVALID_PTX, "griddepcontrol needs a target of sm_90")?;

        let declared: Option<HashMap<String, PtxDeclaration>> =
            image.split(".entry ").skip(1).map(declaration).collect();
        let declared = declared.ok_or_else(invalid)?;
        let is_for = |format: &&Format| declared.keys().all(|name| name.ends_with(&format!("_{format}")));
        let source = match Format::ALL.iter().find(is_for) {
            Some(format) => format!("#define FORMAT {format}\n#include \"matrix.cu\""),
            None => {
                let is_unit = |unit: &&str| declared.keys().all(|name| name.starts_with(unit));
                let unit = UNITS.into_iter().find(is_unit).unwrap_or("common");
                format!("#include \"{unit}.cu\"")
            }
        };
        Ok(Module { library: open(&source, target)?, declared: Some(declared) })
    }

    pub fn function(&self, module: usize, name: &str) -> Result<Function> {
        let missing = || violation(CUDA_ERROR_NOT_FOUND, format!("the module has no kernel {name}"));
        // SAFETY: the header's KERNEL gives such a symbol this type.
        let entry =
            unsafe { **self.library.get::<*const KernelEntry>(format!("entry_{name}")).map_err(|_| missing())? };
        let declared = self.declared.as_ref().map(|all| all.get(name).copied().ok_or_else(missing)).transpose()?;
        let same = declared.is_none_or(|declared| declared.argument_bytes == entry.argument_bytes);
        require(same, CUDA_ERROR_INVALID_PTX, "the PTX is older than its source: run tools/scripts/ptx.py")?;
        let waits = declared.is_some_and(|declared| declared.waits);
        // SAFETY: the header defines it so.
        let shared_memory = *unsafe { self.library.get("shared_memory") }.unwrap();
        Ok(Function { module, name: name.into(), waits, shared_limit: DEFAULT_SHARED_BYTES, entry, shared_memory })
    }
}

/// Reads `name(.param .align 8 .b8 name_param_0[48])` and the body after it.
fn declaration(entry: &str) -> Option<(String, PtxDeclaration)> {
    let (name, parameters) = entry.split_once(')')?.0.split_once('(')?;
    let argument_bytes = parameters.split(['[', ']']).nth(1)?.parse().ok()?;
    let is_access = |line: &str| ["ld.", "st.", "atom."].iter().any(|start| line.starts_with(start));
    let mut start =
        entry.lines().map(str::trim_start).take_while(|line| line.starts_with("ld.param") || !is_access(line));
    Some((name.into(), PtxDeclaration { argument_bytes, waits: start.any(|line| line == "griddepcontrol.wait;") }))
}

fn open(source: &str, architecture: u32) -> Result<&'static Library> {
    let failed = |error: &dyn std::error::Error| violation(CUDA_ERROR_INVALID_PTX, format!("no module: {error}"));
    let path = compile(&format!("#define ARCHITECTURE {architecture}\n{source}\n")).map_err(|error| failed(&error))?;
    // SAFETY: a module runs nothing when it is loaded, and the header defines `connect_host` so.
    unsafe {
        let library = Box::leak(Box::new(Library::new(path).map_err(|error| failed(&error))?));
        let connect = library.get::<extern "C" fn(&'static DriverServices)>("connect_host");
        connect.map_err(|error| failed(&error))?(&block::HOST);
        Ok(library)
    }
}

/// Returns a shared library, which is cached under a hash of all that goes into it.
fn compile(source: &str) -> io::Result<PathBuf> {
    let mut inputs: Vec<PathBuf> = fs::read_dir(SOURCES)?.map(|file| Ok(file?.path())).collect::<io::Result<_>>()?;
    inputs.push(HEADER.into());
    inputs.sort();
    let mut hasher = DefaultHasher::new();
    (source, FLAGS).hash(&mut hasher);
    for input in inputs.iter().filter(|input| input.is_file()) {
        fs::read(input)?.hash(&mut hasher);
    }
    let stem = Path::new(env!("OUT_DIR")).join(format!("{:016x}", hasher.finish()));
    let [unit, unfinished, library] = ["cpp", "part", "so"].map(|extension| stem.with_extension(extension));

    // Tests in other threads and processes want the same modules at the same moment.
    let lock = File::create(stem.with_extension("lock"))?;
    lock.lock()?;
    if !library.exists() {
        fs::write(&unit, source)?;
        let mut command = crate::compiler();
        command.args(["-I", SOURCES, "-I", env!("CARGO_MANIFEST_DIR"), "-o"]).args([&unfinished, &unit]);
        let output = command.args(FLAGS.split_whitespace()).output()?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
        }
        fs::rename(unfinished, &library)?;
    }
    Ok(library)
}

/// A kernel of a loaded module, as `cuModuleGetFunction` returns it.
#[derive(Clone)]
pub struct Function {
    pub module: usize,
    name: Arc<str>,
    /// Whether it may start before the kernel before it has ended.
    pub waits: bool,
    shared_limit: u32,
    entry: KernelEntry,
    shared_memory: extern "C" fn() -> *mut u8,
}

impl Function {
    /// Sets the dynamic shared memory that it may be launched with, up to what the programming guide gives each card.
    pub fn allow_shared(&mut self, bytes: u32, capability: u32) -> Result {
        let kibibytes = match capability {
            ..80 => 64,
            80 | 87 => 163,
            90 | 100 => 227,
            _ => 99,
        };
        require(bytes <= kibibytes << 10, CUDA_ERROR_INVALID_VALUE, "the card has less shared memory for a block")?;
        self.shared_limit = bytes;
        Ok(())
    }
}

/// A kernel with its geometry and a copy of its arguments.
#[derive(Clone)]
pub struct KernelLaunch {
    pub function: Function,
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
    arguments: Vec<u128>,
}

impl KernelLaunch {
    /// # Safety
    /// `arguments` is the kernel's one parameter.
    pub unsafe fn new(
        function: Function,
        grid: [u32; 3],
        block: [u32; 3],
        shared_bytes: u32,
        arguments: *const u8,
    ) -> Result<KernelLaunch> {
        let fits = grid.iter().zip([i32::MAX as u32, 65535, 65535]).all(|(size, most)| (1..=most).contains(size));
        require(fits, CUDA_ERROR_INVALID_VALUE, &format!("a grid of {grid:?} is outside the limits"))?;
        let [threads, down, deep] = block;
        let fits = (1..=function.entry.max_threads.min(1024)).contains(&threads);
        require(fits, CUDA_ERROR_INVALID_VALUE, &format!("{} cannot have {threads} threads", function.name))?;
        let modelled = [down, deep] == [1, 1] && threads.is_multiple_of(WARP as u32);
        require(modelled, CUDA_ERROR_NOT_SUPPORTED, "blocks must be one-dimensional and whole warps")?;
        let allowed = shared_bytes <= function.shared_limit;
        require(allowed, CUDA_ERROR_INVALID_VALUE, "the kernel was not allowed this much shared memory")?;

        let bytes = function.entry.argument_bytes as usize;
        let mut copy = vec![0u128; bytes.div_ceil(size_of::<u128>())];
        // SAFETY: both hold `bytes`.
        unsafe { arguments.copy_to_nonoverlapping(copy.as_mut_ptr().cast(), bytes) };
        Ok(KernelLaunch { function, grid, threads, shared_bytes, arguments: copy })
    }

    /// Its arguments as words, among which are its pointers.
    pub fn words(&self) -> impl Iterator<Item = usize> {
        self.arguments.iter().flat_map(|&pair| [pair as usize, (pair >> 64) as usize])
    }

    pub fn run(&self, backwards: bool) -> Result {
        let Function { name, entry, shared_memory, .. } = &self.function;
        let job = (entry.run, self.arguments.as_ptr().cast());
        // SAFETY: the job and the shared memory belong to one module.
        unsafe {
            block::run(
                job,
                self.grid,
                [self.threads, self.shared_bytes],
                thread_storage_around(shared_memory()),
                backwards,
            )
        }
        .map_err(|fault| violation(CUDA_ERROR_LAUNCH_FAILED, format!("{name}, {fault}")))
    }
}

/// The whole of the library's thread-local storage that `address` lies in.
fn thread_storage_around(address: *mut u8) -> *mut [u8] {
    unsafe extern "C" fn visit(library: *mut dl_phdr_info, _: usize, found: *mut c_void) -> c_int {
        // SAFETY: the loader describes a library, and passes on the pointer that it was given below.
        let (library, found) = unsafe { (&*library, &mut *found.cast::<*mut [u8]>()) };
        // SAFETY: it has this many headers.
        let headers = unsafe { std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
        let bytes = headers.iter().find(|header| header.p_type == PT_TLS).map_or(0, |header| header.p_memsz as usize);
        let inside = found.addr().wrapping_sub(library.dlpi_tls_data.addr()) < bytes;
        if inside {
            *found = slice_from_raw_parts_mut(library.dlpi_tls_data.cast(), bytes);
        }
        inside.into()
    }
    let mut found = slice_from_raw_parts_mut(address, 0);
    // SAFETY: `visit` takes its last argument for what it is.
    unsafe { dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}
