//! Tests which of several cards are used, and with what budgets.

use cuda_sim::{CardFault, CardModel, SimulatedCard};
use offload::{
    DeviceOptions, GpuChoice, Machine, MachineError,
    internals::placement::{DeviceId, Limits, Tier, plan},
};
use offload_backends::gpu::{Adapter, AdapterKind, Api};

use crate::{
    gpu::{apis, rig::GPU},
    support::{
        command::assert_mentions,
        fixtures::{self, Fixture, limits},
    },
};

const GIB: u64 = 1 << 30;
/// What is left free of a real card.
const MARGIN: u64 = 384 << 20;

/// Cards of these sizes in GiB, which pass for real ones.
fn posing_cards<const N: usize>(sizes: [usize; N]) -> Option<Vec<SimulatedCard>> {
    apis::simulators(&sizes.map(|gib| CardModel { bytes: gib << 30, poses_as_real: true, ..CardModel::default() }))
}

fn auto() -> DeviceOptions {
    DeviceOptions { gpu: GpuChoice::Auto, ..fixtures::cpu() }
}

fn naming(names: &[&str]) -> DeviceOptions {
    DeviceOptions { gpus: names.iter().map(|name| name.parse().unwrap()).collect(), ..fixtures::cpu() }
}

fn budgets(options: &DeviceOptions) -> Result<Vec<u64>, MachineError> {
    let machine = Machine::detect(options)?;
    let hardware = machine.hardware();
    Ok(hardware.of_tier(Tier::Gpu).map(|card| hardware.memory(card).budget_bytes).collect())
}

#[test]
fn auto_offers_every_card_that_works_and_reports_the_others() {
    let Some(cards) = posing_cards([2, 4, 8]) else { return };
    cards[1].inject(CardFault::Lost { after_calls: 80 });
    let machine = Machine::detect(&auto()).unwrap();
    let offered = &machine.hardware().devices()[1..];
    assert_eq!(Vec::from_iter(offered.iter().map(|card| &card.name)), ["Mock card (cuda:0)", "Mock card (cuda:2)"]);
    assert!(offered.iter().all(|card| !card.required));
    let [rejected] = &machine.rejected_gpus()[..] else { panic!("one card is broken") };
    assert_mentions(&rejected.detail, &["cuda:1"]);
    assert_mentions(rejected.unused_because.as_ref().unwrap(), &["failed its check"]);
}

#[test]
fn budgets_go_to_the_cards_in_order_and_are_cut_to_what_is_free() {
    let Some(_cards) = posing_cards([2, 4, 8]) else { return };
    assert_eq!(budgets(&auto()).unwrap(), [2, 4, 8].map(|gib| gib * GIB - MARGIN));
    assert_eq!(
        budgets(&DeviceOptions { vram: Some(3 * GIB), ..auto() }).unwrap(),
        [2 * GIB - MARGIN, 3 * GIB, 3 * GIB]
    );
    let each = DeviceOptions { vram_each: vec![5 * GIB, GIB], ..naming(&["cuda:2", "cuda:0"]) };
    assert_eq!(budgets(&each).unwrap(), [5 * GIB, GIB]);
    assert_eq!(budgets(&naming(&["cuda"])).unwrap(), [8 * GIB - MARGIN]);
    let too_few = DeviceOptions { vram_each: vec![GIB, GIB], ..auto() };
    assert_eq!(budgets(&too_few), Err(MachineError::Budgets { budgets: 2, gpus: 3 }));
}

#[test]
fn a_card_that_is_named_twice_gives_no_more_than_it_has() {
    let Some(card) = apis::simulator(CardModel { bytes: 6 << 20, ..CardModel::default() }) else { return };
    let twice = naming(&["cuda:0", "cuda:0"]);
    assert_eq!(budgets(&twice).unwrap(), [3 << 20, 3 << 20]);
    assert_eq!(
        budgets(&DeviceOptions { vram_each: vec![4 << 20, 8 << 20], ..twice.clone() }).unwrap(),
        [2 << 20, 4 << 20]
    );
    assert_eq!(
        budgets(&DeviceOptions { vram_each: vec![1 << 20, 5 << 20], ..twice.clone() }).unwrap(),
        [1 << 20, 5 << 20]
    );

    let fixture = Fixture::named("qwen3_moe");
    let mut engine = fixtures::load(&fixture.network(), &twice, &limits());
    let planned = [GPU, DeviceId(2)].map(|opening| engine.plan().footprint(opening).total_bytes() as usize);
    assert!(planned.iter().all(|&bytes| bytes > 0));
    assert_eq!((card.counters().retained, card.counters().bytes), (2, planned[0] + planned[1]));
    fixture.check_engine(&mut engine);
    drop(engine);
    assert_eq!((card.counters().retained, card.counters().violations), (0, 0));
}

#[test]
fn a_card_that_the_plan_leaves_unused_is_closed() {
    let Some(cards) = apis::simulators(&[CardModel::default(); 2]) else { return };
    let (fixture, machine) = (Fixture::named("qwen3"), Machine::detect(&naming(&["cuda:0", "cuda:1"])).unwrap());
    let (network, limits) = (fixture.network(), Limits { pins: vec!["*=gpu:1".parse().unwrap()], ..limits() });
    let plan = plan(&network.program, machine.hardware(), &limits).unwrap();
    let mut engine = machine.load(plan, network.weights.as_ref().unwrap()).unwrap();
    assert_eq!(Vec::from_iter(cards.iter().map(|card| card.counters().retained)), [0, 1]);
    fixture.check_engine(&mut engine);
}

#[test]
fn one_card_is_recognised_through_two_drivers() {
    let adapter = |api, index, name: &str, address: Option<&str>| Adapter {
        api,
        index,
        name: name.into(),
        kind: AdapterKind::Discrete,
        total_bytes: None,
        pci_address: address.map(String::from),
        unusable: None,
    };
    let (first, second) = (Some("0000:01:00.0"), Some("0000:02:00.0"));
    let cases = [
        (adapter(Api::Cuda, 0, "A", first), adapter(Api::Wgpu, 1, "A", first), true),
        (adapter(Api::Cuda, 0, "A", first), adapter(Api::Wgpu, 0, "A", second), false),
        (adapter(Api::Wgpu, 0, "A (RADV)", first), adapter(Api::Wgpu, 1, "A", first), true),
        (adapter(Api::Cuda, 0, "A", first), adapter(Api::Wgpu, 0, "A", None), true),
        (adapter(Api::Cuda, 0, "A", first), adapter(Api::Wgpu, 0, "B", None), false),
        (adapter(Api::Wgpu, 0, "A", None), adapter(Api::Wgpu, 1, "A", None), false),
    ];
    for (one, other, is_same) in cases {
        assert_eq!([one.is_same_card(&other), other.is_same_card(&one)], [is_same; 2], "{one:?}, {other:?}");
    }
}
