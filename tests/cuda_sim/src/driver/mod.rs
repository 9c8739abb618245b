//! The simulated driver: the cards of this process, and the errors and handles that all calls use.

mod abi;
#[allow(unsafe_code)]
mod block;
#[allow(unsafe_code)]
mod card;
#[allow(unsafe_code)]
mod exports;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod module;
mod stream;
mod warp;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use cudarc::driver::sys::CUresult;

use crate::{CardModel, SIZES_VARIABLE};
use card::CardState;

/// As a float of any width it is NaN, and as an index it is far outside every buffer.
const POISON: [u8; 2] = [0xff, 0x7f];

fn poison(bytes: &mut [u8]) {
    bytes.as_chunks_mut().0.fill(POISON);
}

/// Why a call fails.
struct DriverError {
    code: CUresult,
    /// The rule that the caller broke, unless this can happen to a correct program.
    violation: Option<String>,
}

impl From<CUresult> for DriverError {
    fn from(code: CUresult) -> DriverError {
        DriverError { code, violation: None }
    }
}

type Result<T = ()> = std::result::Result<T, DriverError>;

fn violation(code: CUresult, rule: impl Into<String>) -> DriverError {
    DriverError { code, violation: Some(rule.into()) }
}

fn require(holds: bool, code: CUresult, rule: &str) -> Result {
    if holds { Ok(()) } else { Err(violation(code, rule)) }
}

/// Objects of one kind, by handle. No handle is ever given out twice, so a stale or foreign one is always caught.
struct Handles<T>(HashMap<usize, T>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Handles(HashMap::new())
    }
}

impl<T> Handles<T> {
    fn insert(&mut self, object: T) -> usize {
        // Lower numbers name the default streams.
        static NEXT: AtomicUsize = AtomicUsize::new(16);
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        self.0.insert(handle, object);
        handle
    }

    fn get(&mut self, handle: usize) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(Self::unknown)
    }

    fn remove(&mut self, handle: usize) -> Result<T> {
        self.0.remove(&handle).ok_or_else(Self::unknown)
    }

    fn unknown() -> DriverError {
        let kind = std::any::type_name::<T>();
        violation(CUresult::CUDA_ERROR_INVALID_HANDLE, format!("the current context has no such {kind}"))
    }
}

/// Every card of this process. A card's place here is its number, and its handle as a device.
static CARDS: LazyLock<Mutex<Vec<Arc<Mutex<CardState>>>>> = LazyLock::new(|| {
    Mutex::new(FIRST_MODELS.iter().map(|&model| Arc::new(Mutex::new(CardState::new(model)))).collect())
});

/// The cards that a process starts with.
static FIRST_MODELS: LazyLock<Vec<CardModel>> = LazyLock::new(|| {
    let Ok(sizes) = std::env::var(SIZES_VARIABLE) else { return vec![CardModel::default()] };
    let model = |mib: &str| {
        let mib: usize = mib.parse().expect("the simulator's sizes are numbers of MiB");
        CardModel { bytes: mib << 20, ..CardModel::default() }
    };
    sizes.split(',').map(model).collect()
});

thread_local! {
    /// The numbers of the cards that this thread finds, by ordinal.
    static VISIBLE: RefCell<Vec<usize>> = RefCell::new((0..FIRST_MODELS.len()).collect());
}

fn with_card<T>(number: usize, action: impl FnOnce(&mut CardState) -> T) -> Option<T> {
    let card = CARDS.lock().unwrap().get(number).cloned()?;
    Some(action(&mut card.lock().unwrap()))
}
