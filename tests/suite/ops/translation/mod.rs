//! Translates a kernel's shaders for Metal and Direct3D 12, whose drivers the tests cannot run.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Mutex,
};

use naga::{
    back::{hlsl, msl},
    valid::{Capabilities, ValidationFlags, Validator},
};
use offload_kernels::gpu::{Kernel, wgsl};

static TRANSLATED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Fails if one of its shaders cannot be translated, or would declare a name twice in Metal.
pub fn check(kernel: &Kernel) {
    for launch in wgsl::launches(kernel) {
        if TRANSLATED.lock().unwrap().insert(launch.key()) {
            let [metal, _] = translate(&launch.source());
            assert_eq!(repeated_declaration(&metal), None, "in {}", launch.name());
        }
    }
}

fn translate(source: &str) -> [String; 2] {
    let module = naga::front::wgsl::parse_str(source).unwrap();
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
    let options = msl::Options { lang_version: (3, 0), ..Default::default() };
    let (metal, _) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
    let options = hlsl::Options { immediates_target: Some(Default::default()), ..Default::default() };
    let mut direct3d = String::new();
    hlsl::Writer::new(&mut direct3d, &options, &Default::default()).write(&module, &info, None).unwrap();
    [metal, direct3d]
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
    let [metal, _] =
        translate("fn f(a: u32, b: u32, c: u32) -> i32 { return dot4I8Packed(a, c) + dot4I8Packed(b, c); }");
    assert!(repeated_declaration(&metal).is_some(), "{metal}");
}
