//! Translates every WGSL shader for Metal, Direct3D 12 and Vulkan, as wgpu would. This needs no GPU.
//!
//! It also looks for what naga lets through, but Apple's and Microsoft's compilers reject.

mod kernels;
mod uniformity;

use std::{
    collections::{BTreeSet, HashSet},
    fs,
    path::{Path, PathBuf},
};

use naga::{
    Block, Module, Statement,
    back::{hlsl, msl, spv},
    valid::{Capabilities, FunctionInfo, ModuleInfo, ValidationFlags, Validator},
};
use offload_kernels::gpu::{
    Buffer, Slice,
    wgsl::{self, Launch},
};

const SHADER_FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels/src/gpu/wgsl");

/// One launch of each distinct shader.
fn shaders() -> Vec<Launch> {
    let mut launches = Vec::from_iter(kernels::all().iter().flat_map(wgsl::launches));
    launches.push(wgsl::increment(Slice { buffer: Buffer(0), offset: 0, bytes: 4 }));
    launches.sort_by_cached_key(Launch::key);
    launches.dedup_by_key(|launch| launch.key());
    launches
}

fn parse(source: &str) -> (Module, ModuleInfo) {
    let module =
        naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));

    let info = Validator::new(ValidationFlags::all(), Capabilities::IMMEDIATES).validate(&module);
    (module, info.unwrap_or_else(|error| panic!("{}", error.emit_to_string(source))))
}

fn to_msl(module: &Module, info: &ModuleInfo) -> String {
    let options = msl::Options { lang_version: (3, 0), ..Default::default() };
    let (source, written) = msl::write_string(module, info, &options, &Default::default()).unwrap();
    assert!(written.entry_point_names.iter().all(Result::is_ok), "{:?}", written.entry_point_names);
    source
}

/// For the shader model that FXC compiles, which has the fewest instructions.
fn to_hlsl(module: &Module, info: &ModuleInfo) -> String {
    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V5_1,
        immediates_target: Some(Default::default()),
        zero_initialize_workgroup_memory: false,
        restrict_indexing: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let mut source = String::new();
    let written = hlsl::Writer::new(&mut source, &options, &Default::default()).write(module, info, None).unwrap();
    assert!(written.entry_point_names.iter().all(Result::is_ok), "{:?}", written.entry_point_names);
    source
}

fn to_spirv(module: &Module, info: &ModuleInfo) -> Vec<u32> {
    spv::write_vec(module, info, &spv::Options { lang_version: (1, 3), ..Default::default() }, None).unwrap()
}

#[test]
fn every_shader_translates_to_msl_hlsl_and_spirv() {
    let mut faults = BTreeSet::new();
    for launch in shaders() {
        let (module, info) = parse(&launch.source());
        let shader = launch.name();
        assert!(to_hlsl(&module, &info).contains("numthreads"), "{shader}");
        assert!(!to_spirv(&module, &info).is_empty(), "{shader}");
        if let Some(name) = repeated_declaration(&to_msl(&module, &info)) {
            faults.insert(format!("{shader}: Metal would get two declarations of `{name}`"));
        }
        if has_atomic_store_outside_loops(&module, &info) {
            faults.insert(format!("{shader}: FXC would reject an `atomicStore` outside a loop"));
        }
        for function in uniformity::functions_with_divergent_barriers(&module) {
            faults.insert(format!("{shader}: FXC would reject a barrier in `{function}`"));
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

fn wgsl_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(wgsl_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "wgsl") {
            files.push(path);
        }
    }
    files
}

#[test]
fn the_cases_reach_every_wgsl_file() {
    let sources = Vec::from_iter(shaders().iter().map(Launch::source));
    let files = wgsl_files(SHADER_FOLDER.as_ref());
    assert!(!files.is_empty());
    for path in files {
        let text = fs::read_to_string(&path).unwrap();
        assert!(sources.iter().any(|source| source.contains(&text)), "no case uses {}", path.display());
    }
}

#[test]
fn the_cases_reach_every_kind_of_kernel() {
    let first_word = |text: &str| String::from_iter(text.chars().take_while(|letter| letter.is_alphanumeric()));
    // `wgsl::launches` has to match every variant, so its source lists them.
    let source = fs::read_to_string(Path::new(SHADER_FOLDER).join("mod.rs")).unwrap();
    let kinds = BTreeSet::from_iter(source.split("Kernel::").skip(1).map(first_word));
    let reached = BTreeSet::from_iter(kernels::all().iter().map(|kernel| first_word(&format!("{kernel:?}"))));
    assert_eq!(reached, kinds);
}

#[test]
fn the_cases_set_every_flag_both_ways() {
    let keys = Vec::from_iter(shaders().iter().map(Launch::key));
    let declarations = HashSet::<&str>::from_iter(keys.iter().flat_map(|key| key.lines()));
    for declaration in &declarations {
        for [value, opposite] in [["= true;", "= false;"], ["= false;", "= true;"]] {
            let flipped = declaration.replace(value, opposite);
            assert!(declarations.contains(flipped.as_str()), "no case has `{flipped}`");
        }
    }
}

/// A name that one block declares twice, as in `TYPE NAME = …`.
fn repeated_declaration(metal: &str) -> Option<&str> {
    let mut blocks = vec![HashSet::new()];
    for line in metal.lines().map(str::trim) {
        if line.starts_with('}') {
            blocks.pop();
        }
        if let [_, name, "=", ..] = Vec::from_iter(line.split(' '))[..]
            && !blocks.last_mut().unwrap().insert(name)
        {
            return Some(name);
        }
        if line.ends_with('{') {
            blocks.push(HashSet::new());
        }
    }
    None
}

#[test]
fn a_value_that_two_packed_products_share_is_declared_twice_in_metal() {
    let (module, info) =
        parse("fn f(a: u32, b: u32, c: u32) -> i32 { return dot4I8Packed(a, c) + dot4I8Packed(b, c); }");
    let metal = to_msl(&module, &info);
    assert!(repeated_declaration(&metal).is_some(), "{metal}");
}

/// Whether a function has an `atomicStore` outside its loops. naga writes that as an exchange, which FXC takes for a
/// read of unset memory: error X4000.
fn has_atomic_store_outside_loops(module: &Module, info: &ModuleInfo) -> bool {
    fn search(block: &Block, module: &Module, function: &FunctionInfo) -> bool {
        block.iter().any(|statement| match statement {
            Statement::Store { pointer, .. } => {
                function[*pointer].ty.inner_with(&module.types).is_atomic_pointer(&module.types)
            }
            Statement::Block(inner) => search(inner, module, function),
            Statement::If { accept, reject, .. } => {
                search(accept, module, function) || search(reject, module, function)
            }
            _ => false,
        })
    }
    module.functions.iter().any(|(handle, function)| search(&function.body, module, &info[handle]))
}

#[test]
fn an_atomic_store_is_found_unless_it_is_in_a_loop() {
    for (head, is_found) in [("let i = thread; if i == 0u", true), ("for (var i = thread; i < 2u; i += 64u)", false)] {
        let (module, info) = parse(&format!(
            "var<workgroup> counts: array<atomic<u32>, 2>;
            fn clear(thread: u32) {{ {head} {{ atomicStore(&counts[i], 0u); }} }}"
        ));
        assert_eq!(has_atomic_store_outside_loops(&module, &info), is_found, "{head}");
    }
}
