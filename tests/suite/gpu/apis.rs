//! The GPUs that tests run on: the CUDA simulator and a software driver, or real cards if `OFFLOAD_TEST_GPU=real`.

use cuda_sim::{CardModel, SimulatedCard};
use offload_backends::gpu::{Adapter, AdapterKind, Api, Gpu, GpuDevice};

use crate::support::skip::{inapplicable, missing};

fn wants_real() -> bool {
    std::env::var_os("OFFLOAD_TEST_GPU").is_some_and(|wanted| wanted == "real")
}

/// A new simulated card, which is the one that this thread finds from now on.
pub fn simulator(model: CardModel) -> Option<SimulatedCard> {
    if wants_real() {
        return inapplicable("the simulator would hide the real driver");
    }
    SimulatedCard::insert(model).map_or_else(|why| missing(&why), Some)
}

/// New simulated cards, which this thread finds in this order from now on.
pub fn simulators(models: &[CardModel]) -> Option<Vec<SimulatedCard>> {
    let first = simulator(models[0])?;
    let others: Vec<SimulatedCard> = models[1..].iter().map(|&model| first.insert_another(model)).collect();
    Some([first].into_iter().chain(others).collect())
}

/// An API's test device. For CUDA that is a new simulated card, to be opened on this thread.
pub fn adapter(api: Api) -> Option<Adapter> {
    if api == Api::Cuda && !wants_real() {
        simulator(CardModel::default())?;
    } else if !wants_real() {
        // A test may look for every GPU, and a process keeps whichever driver it loads first.
        SimulatedCard::insert(CardModel::default()).ok();
    }
    let wanted =
        |adapter: &&Adapter| adapter.unusable.is_none() && (adapter.kind == AdapterKind::Software) != wants_real();
    let found = api.adapters().and_then(|adapters| {
        let best = adapters.iter().filter(wanted).min_by_key(|adapter| adapter.kind);
        best.cloned().ok_or_else(|| format!("none of {adapters:?} is a test device"))
    });
    found.map_or_else(|why| missing(&format!("{api}: {why}")), Some)
}

/// Opens an API's test device.
pub fn open(api: Api) -> Option<Gpu> {
    Some(adapter(api)?.open().unwrap())
}

/// The same, to run commands on.
pub fn bare(api: Api) -> Option<Box<dyn GpuDevice>> {
    open(api).map(into_bare)
}

/// Likewise, a simulated card of the oldest kind that is supported.
pub fn bare_turing() -> Option<Box<dyn GpuDevice>> {
    simulator(CardModel { capability: 75, ..CardModel::default() })?;
    Some(into_bare(Api::Cuda.adapters().unwrap()[0].open().unwrap()))
}

#[allow(unsafe_code)]
fn into_bare(gpu: Gpu) -> Box<dyn GpuDevice> {
    // SAFETY: the tests use only what the device gave them, and size each slice by its kernel's contract.
    unsafe { gpu.into_device() }
}

/// Makes the tests `NAME::cuda` and `NAME::wgpu` of each `fn NAME(api: Api) -> Option<()>`, which skips with `None`.
macro_rules! on_both_apis {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn cuda() {
                super::$name(offload_backends::gpu::Api::Cuda);
            }

            #[test]
            fn wgpu() {
                super::$name(offload_backends::gpu::Api::Wgpu);
            }
        }
    )*};
}
pub(crate) use on_both_apis;
