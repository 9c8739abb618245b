//! How a vision tower and its text model share the memory budget.

use std::num::NonZeroUsize;

use offload::{
    Checkpoint, Error, Machine, Model, Options, PlanOptions, VisionOptions,
    placement::{DeviceId, Hardware},
};

use super::{open, path};
use crate::support::fixtures::cpu;

const NAME: &str = "qwen3_vl";

fn seeing_if_it_can() -> Model {
    Model::with_vision(Checkpoint::open(&path(NAME)).unwrap(), &VisionOptions::default()).unwrap()
}

/// Machines with ever more RAM, from too little for the text model to plenty.
fn machines() -> impl Iterator<Item = Hardware> {
    let mut hardware = Machine::detect(&cpu()).unwrap().hardware().clone();
    (0..80).map(move |step| {
        hardware.memory_mut(DeviceId::HOST).budget_bytes = (1e5 * 1.1_f64.powi(step)) as u64;
        hardware.clone()
    })
}

#[test]
fn a_tower_that_is_not_required_never_shortens_the_context() {
    let (blind, model, options) = (Model::open(path(NAME)).unwrap(), seeing_if_it_can(), PlanOptions::default());
    let mut sights = Vec::new();
    for hardware in machines() {
        let Ok(plan) = model.plan(&hardware, &options) else { continue };
        let sees = model.plan_tower(&plan, &hardware, &options).is_ok();
        assert!(!sees || plan.limits().context == blind.plan(&hardware, &options).unwrap().limits().context);
        sights.push(sees);
    }
    assert_eq!((sights.first(), sights.last()), (Some(&false), Some(&true)));
}

#[test]
fn a_server_that_sees_goes_on_seeing_with_more_ram() {
    let (model, serving) = (seeing_if_it_can(), Options { parallel: NonZeroUsize::new(4), ..Options::default() });
    let sees = |hardware: Hardware| {
        let options = serving.plan_options(&model, &hardware).ok()?;
        Some(model.plan_tower(&model.plan(&hardware, &options).unwrap(), &hardware, &options).is_ok())
    };
    let sights = Vec::from_iter(machines().filter_map(sees));
    assert!(sights.is_sorted() && sights.last() == Some(&true), "{sights:?}");
}

#[test]
fn a_required_tower_is_named_when_the_text_model_does_not_fit_beside_it() {
    let (model, options) = (seeing_if_it_can(), PlanOptions::default());
    let least = machines().find(|hardware| model.plan(hardware, &options).is_ok()).unwrap();
    assert!(matches!(open(NAME).plan(&least, &options), Err(Error::NoRoomBesideTower(_))));
}
