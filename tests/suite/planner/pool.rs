//! Tests the VRAM pool that Qwen3-30B-A3B's expert cache shares with the KV cache and prefill's scratch.

use offload::{
    Model, PlanOptions,
    internals::placement::{CachePool, DeviceId, Hardware, Plan, PoolDemand, Region},
};

use crate::{gpu::rig::GPU, support::fixtures::large_mixture_config};

/// Plans Qwen3-30B-A3B in Q4_K_M, whose experts differ in size between layers, for an RTX 3060.
fn plan(context: usize, change: impl Fn(&mut Hardware)) -> Plan {
    let (mut model, mut hardware) =
        (Model::open(large_mixture_config(48).path()).unwrap(), Hardware::preset("rtx3060-32g").unwrap());
    model.quantize("q4_k_m".parse().unwrap()).unwrap();
    change(&mut hardware);
    model.plan(&hardware, &PlanOptions { context: Some(context), ..PlanOptions::default() }).unwrap()
}

#[test]
fn an_empty_context_costs_no_experts_and_no_speed() {
    let [short, long] = [4096, 32_768].map(|context| plan(context, |_| {}));
    assert_eq!([&short, &long].map(|plan| plan.limits().batch_rows), [4096, 8192]);
    for limit in [usize::MAX, 2 << 30] {
        let [few, many] =
            [&short, &long].map(|plan| CachePool::of(plan, GPU, limit).unwrap().slots_left_by(&PoolDemand::LEAST));
        assert!(few.abs_diff(many) * 100 <= 3 * few, "{few} and {many} experts");
    }
    let speeds = [0, 30_000].map(|depth| long.predict(depth).decode_tokens_per_s);
    assert!(speeds[0] > 0.98 * short.predict(0).decode_tokens_per_s && speeds[1] < speeds[0]);
}

#[test]
fn no_expert_slot_overlaps_another_or_a_buffer_in_use() {
    let plan = plan(32_768, |_| {});
    let pool = CachePool::of(&plan, GPU, 2 << 30).unwrap();
    assert_eq!(pool.banks.len(), pool.banks.iter().filter(|&&bytes| bytes <= 2 << 30).count());
    for (pages, workspace, rings) in [(1, 0, 0), (2, 3, 1), (77, 7, 2), (512, 10, 2)] {
        let workspace = &pool.workspaces[workspace];
        let demand = PoolDemand { pages: [pages, 0], rows: workspace.rows, rings };
        let in_use = pool.regions.iter().map(|(region, span)| match *region {
            // Sixty-four positions of four heads of 128, in two bytes each.
            Region::Keys(_) | Region::Values(_) => (span.bank, span.offset, pages * 64 * 4 * 128 * 2),
            Region::Ring(frame) if frame < rings => (span.bank, span.offset, span.bytes),
            _ => (span.bank, span.offset, workspace.sizes.get(region).copied().unwrap_or(0)),
        });
        let slots = pool.slots.iter().filter(|slot| slot.is_left_by(&demand)).map(|slot| slot.span);
        let mut spans: Vec<_> = in_use.chain(slots.map(|span| (span.bank, span.offset, span.bytes))).collect();
        spans.sort();
        assert!(spans.iter().all(|&(bank, offset, bytes)| offset + bytes <= pool.banks[bank]));
        assert!(spans.windows(2).all(|two| two[0].0 < two[1].0 || two[0].1 + two[0].2 <= two[1].1), "{demand:?}");
    }
}

#[test]
fn experts_are_page_locked_only_with_driver_support_and_spare_ram_and_are_then_predicted_faster() {
    let (locked, staged) = (plan(8192, |_| {}), plan(8192, |hardware| hardware[GPU].rates.locks_files = false));
    let crowded = plan(8192, |hardware| hardware.memory_mut(hardware.ids().next().unwrap()).budget_bytes = 20 << 30);
    assert_eq!([&locked, &staged, &crowded].map(|plan| plan.locks_experts(GPU)), [true, false, false]);
    assert!(locked.predict(0).decode_tokens_per_s > staged.predict(0).decode_tokens_per_s);
}

#[test]
fn the_staging_of_long_batches_counts_against_ram() {
    let plan = plan(32_768, |_| {});
    let (schedule, staging) = (plan.schedule(), plan.staging_bytes(GPU));
    // Each batch in flight receives and sends its hidden rows.
    assert!(staging > schedule.batches_in_flight * 2 * 4 * 8192 * 2048);
    let values = schedule.batches_in_flight * (schedule.arenas[0].bytes + schedule.mailbox_bytes.iter().sum::<usize>());
    assert!(plan.footprint(DeviceId::HOST).scratch_bytes > (values + staging) as u64);
}
