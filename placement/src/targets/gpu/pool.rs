//! Lays out the VRAM that a GPU's expert cache shares with KV pages, scratch and the ring buffers of streamed experts.
//!
//! Each of those users has a fixed place of its full size, and uses it from the start. Slots lie over the rest, and
//! hold experts until the user reaches them. So nothing moves, and recorded commands stay valid.

use std::{cmp::Reverse, collections::BTreeMap};

use crate::{Arena, DeviceId, KvPool, Limits, Plan, Region, gpu_regions, schedule::lay_out, slot_bytes};

/// The rows of the smallest [`GpuWorkspace`].
const LEAST_ROWS: usize = 8;

/// A user of the pool whose need varies, and whose unused memory the expert cache borrows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PoolUser {
    Pages(KvPool),
    Scratch,
    /// The ring buffer of one batch in flight.
    Ring(usize),
}

impl PoolUser {
    /// `None` for a region that lies outside the pool, or is the cache's own.
    pub fn of(plan: &Plan, region: Region) -> Option<PoolUser> {
        use Region::{Arena, Groups, Hidden, HiddenQuantized, Keys, Parts, Quantized, Ring, Rotated, Values};
        match region {
            Keys(cache) | Values(cache) => Some(PoolUser::Pages(KvPool::of(plan.program[cache].window()))),
            Arena(_) | Quantized | Rotated | Hidden | HiddenQuantized | Parts | Groups => Some(PoolUser::Scratch),
            Ring(frame) => Some(PoolUser::Ring(frame)),
            _ => None,
        }
    }
}

/// How much of the pool the KV cache, the scratch and the ring buffers use at one time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolDemand {
    /// For each [`KvPool`], one more than the highest page in use.
    pub pages: [usize; 2],
    /// The rows of the longest batch.
    pub rows: usize,
    /// The frames that stream experts.
    pub rings: usize,
}

impl PoolDemand {
    /// The demand of the first generated token.
    pub const LEAST: PoolDemand = PoolDemand { pages: [1; 2], rows: 1, rings: 0 };

    /// The demand of a generated token when every page is in use.
    pub fn of_full_context(plan: &Plan) -> PoolDemand {
        PoolDemand { pages: [KvPool::Context, KvPool::Window].map(|pool| plan.pages(pool)), ..PoolDemand::LEAST }
    }

    /// The least that covers both.
    pub fn together_with(self, other: PoolDemand) -> PoolDemand {
        PoolDemand {
            pages: [0, 1].map(|pool| self.pages[pool].max(other.pages[pool])),
            rows: self.rows.max(other.rows),
            rings: self.rings.max(other.rings),
        }
    }

    fn on(&self, user: PoolUser) -> usize {
        match user {
            PoolUser::Pages(pool) => self.pages[pool as usize],
            PoolUser::Scratch => self.rows,
            PoolUser::Ring(frame) => usize::from(frame < self.rings),
        }
    }
}

/// A byte range in one of the pool's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolSpan {
    /// An index into [`CachePool::banks`].
    pub bank: usize,
    /// Its first byte.
    pub offset: usize,
    /// Its length.
    pub bytes: usize,
}

/// One slot of the expert cache, with room for one expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSlot {
    /// Where it is.
    pub span: PoolSpan,
    /// The user whose memory it borrows, and the greatest demand of that user which leaves it free.
    lender: Option<(PoolUser, usize)>,
}

impl CacheSlot {
    /// Whether every long prompt takes it.
    pub fn is_for_prompts(&self) -> bool {
        matches!(self.lender, Some((PoolUser::Scratch | PoolUser::Ring(_), _)))
    }

    /// Whether the cache may use it under this demand.
    pub fn is_left_by(&self, demand: &PoolDemand) -> bool {
        self.lender.is_none_or(|(user, most)| demand.on(user) <= most)
    }
}

/// The layout of a GPU's scratch for batches of up to a number of rows.
#[derive(Clone, Debug)]
pub struct GpuWorkspace {
    /// How many.
    pub rows: usize,
    /// Where their values lie.
    pub arena: Arena,
    /// How much they use of each region of scratch.
    pub sizes: BTreeMap<Region, usize>,
}

/// The layout of the VRAM that the expert cache shares with KV pages, scratch and ring buffers.
#[derive(Clone, Debug)]
pub struct CachePool {
    /// The size of each buffer. There are several only if one may not be so large.
    pub banks: Vec<usize>,
    /// Every region in it. A kernel binds one buffer of weights, so a block's experts stay in the bank of its
    /// [`Region::Slots`].
    pub regions: BTreeMap<Region, PoolSpan>,
    /// Those that the cache is surest to keep come first.
    pub slots: Vec<CacheSlot>,
    /// From the smallest to that of a full batch.
    pub workspaces: Vec<GpuWorkspace>,
}

/// The number of experts of one size in one bank, and of the slots for them.
#[derive(Clone, Copy, Default)]
struct SizeClass {
    experts: usize,
    slots: usize,
}

impl CachePool {
    /// `None` if `gpu` caches no experts. No buffer exceeds `limit_bytes`, unless a single region does.
    pub fn of(plan: &Plan, gpu: DeviceId, limit_bytes: usize) -> Option<CachePool> {
        let cache = plan.expert_cache(gpu);
        if cache.slots.is_empty() {
            return None;
        }
        let mut sizes = gpu_regions(plan, gpu);
        sizes.retain(|&region, _| matches!(region, Region::Slots(_)) || PoolUser::of(plan, region).is_some());
        let least_banks = sizes.values().sum::<usize>().div_ceil(limit_bytes).min(sizes.len());
        let mut packings = (least_banks..=sizes.len()).map(|banks| pack(&sizes, banks));
        let (banks, regions) = packings
            .find(|(banks, _)| banks.len() == sizes.len() || banks.iter().all(|&bytes| bytes <= limit_bytes))?;
        let mut pool = CachePool { banks, regions, slots: Vec::new(), workspaces: workspaces(plan, gpu) };

        let mut classes = vec![BTreeMap::<usize, SizeClass>::new(); pool.banks.len()];
        for gated in plan.cached_blocks(gpu) {
            let (own, bytes) = (pool.regions[&Region::Slots(gated.gate)], slot_bytes(&plan.program, gated));
            let spans = (0..own.bytes / bytes).map(|slot| PoolSpan { offset: own.offset + slot * bytes, bytes, ..own });
            pool.slots.extend(spans.map(|span| CacheSlot { span, lender: None }));
            let class = classes[own.bank].entry(bytes).or_default();
            class.experts += plan.program[gated.gate].matrices;
            class.slots += own.bytes / bytes;
        }
        if cache.borrows {
            pool.add_borrowed_slots(plan, &mut classes);
        }
        Some(pool)
    }

    /// How many experts the cache has room for.
    pub fn slots_left_by(&self, demand: &PoolDemand) -> usize {
        self.slots.iter().filter(|slot| slot.is_left_by(demand)).count()
    }

    /// Lays slots over each user's memory from its end, such that every size of expert has about the same share of room.
    fn add_borrowed_slots(&mut self, plan: &Plan, classes: &mut [BTreeMap<usize, SizeClass>]) {
        let mut offered = Vec::new();
        for (&region, &whole) in &self.regions {
            let Some(user) = PoolUser::of(plan, region) else { continue };
            let (classes, mut end) = (&mut classes[whole.bank], whole.bytes);
            let slot_before = |end: usize, bytes: usize| {
                let start = end.checked_sub(bytes)?;
                let lender = Some((user, self.demand_within(plan, (region, user), start)));
                let slot = CacheSlot { span: PoolSpan { offset: whole.offset + start, bytes, ..whole }, lender };
                slot.is_left_by(&PoolDemand::LEAST).then_some(slot)
            };
            loop {
                let fitting = classes.iter_mut().filter_map(|(&bytes, class)| Some((slot_before(end, bytes)?, class)));
                let neediest = fitting.min_by(|(_, a), (_, b)| (a.slots * b.experts).cmp(&(b.slots * a.experts)));
                let Some((slot, class)) = neediest else { break };
                class.slots += 1;
                end -= slot.span.bytes;
                offered.push(slot);
            }
        }
        // Every long prompt takes the scratch and the rings, but few contexts reach the last pages.
        offered.sort_by_key(|slot| match slot.lender {
            Some((PoolUser::Pages(_), pages)) => Reverse(pages),
            _ => Reverse(0),
        });
        self.slots.extend(offered);
    }

    /// The greatest demand of a user that uses no more than `bytes` of its region.
    fn demand_within(&self, plan: &Plan, (region, user): (Region, PoolUser), bytes: usize) -> usize {
        match user {
            PoolUser::Pages(pool) => bytes / self.regions[&region].bytes.div_ceil(plan.pages(pool)),
            PoolUser::Scratch => {
                let within = self.workspaces.iter().take_while(|workspace| workspace.sizes[&region] <= bytes);
                within.last().map_or(0, |workspace| workspace.rows)
            }
            PoolUser::Ring(_) => 0,
        }
    }
}

/// Assigns the blocks to the banks in turn, which gives each bank layers of every depth. The other regions even them
/// out.
fn pack(sizes: &BTreeMap<Region, usize>, count: usize) -> (Vec<usize>, BTreeMap<Region, PoolSpan>) {
    let (blocks, mut users): (Vec<_>, Vec<_>) =
        sizes.iter().partition(|(region, _)| matches!(region, Region::Slots(_)));
    users.sort_by_key(|&(_, &bytes)| Reverse(bytes));
    let (mut banks, mut regions) = (vec![0; count], BTreeMap::new());
    for (index, (&region, &bytes)) in blocks.iter().copied().chain(users).enumerate() {
        let emptiest = (0..count).min_by_key(|&bank| banks[bank]).unwrap_or(0);
        let bank = if index < blocks.len() { index % count } else { emptiest };
        regions.insert(region, PoolSpan { bank, offset: banks[bank], bytes });
        banks[bank] += bytes;
    }
    (banks, regions)
}

/// One for each power of two, and one for a full batch.
fn workspaces(plan: &Plan, gpu: DeviceId) -> Vec<GpuWorkspace> {
    let mut shorter = plan.clone();
    let mut workspace = |rows: usize| {
        shorter.limits = Limits { batch_rows: rows, ..plan.limits.clone() };
        let arena = lay_out(&plan.program, &plan.schedule.segments, gpu, &shorter.limits);
        shorter.schedule.arenas[gpu.0] = arena.clone();
        let mut sizes = gpu_regions(&shorter, gpu);
        sizes.retain(|&region, _| PoolUser::of(plan, region) == Some(PoolUser::Scratch));
        GpuWorkspace { rows, arena, sizes }
    };
    let full = workspace(plan.limits.batch_rows);
    let lengths = std::iter::successors(Some(LEAST_ROWS), |rows| Some(2 * rows)).take_while(|&rows| rows < full.rows);
    // Packing is greedy, so a slightly shorter batch may need more.
    let fits = |workspace: &GpuWorkspace| workspace.sizes.iter().all(|(region, &bytes)| bytes <= full.sizes[region]);
    let mut workspaces: Vec<GpuWorkspace> = lengths.map(workspace).filter(fits).collect();
    workspaces.push(full);
    workspaces
}
