//! Limits on a chat template's steps, time, memory and stack, since it comes with a downloaded model.
//!
//! minijinja's fuel pays for instructions and for what they allocate. It does not see into values: a list that holds
//! another twice, sixty times over, costs nothing until it is printed. So each value is measured as it is built.

use std::{
    collections::HashMap,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use cpu_time::ThreadTime;
use minijinja::{Environment, Error, ErrorKind, State, Value, value::ValueKind};

use super::{
    failure,
    python::{PythonGenerator, is_changing},
};

pub const MAX_SOURCE_BYTES: usize = 512 << 10;
/// Compiling recurses along a chain of operators, or of `elif`s.
pub const LONGEST_CHAIN: usize = 2000;
/// An instruction is a step, and so are [`STEP_BYTES`] that are made or searched.
const MAX_STEPS: u64 = 10_000_000;
/// The steps that any conversation gets. It gets more for each of its bytes.
const LEAST_STEPS: u64 = 250_000;
const STEPS_PER_BYTE: u64 = 16;
const STEP_BYTES: usize = 64;
/// Comparing or measuring a large value is one step, so processor time is limited too. It grows with the steps.
const LEAST_TIME: Duration = Duration::from_millis(400);
const TIME_PER_STEP: Duration = Duration::from_nanos(500);
/// By the clock, for a single step that takes long.
const MAX_TIME: Duration = Duration::from_secs(10);
/// Of the text, and of a value with all that it holds.
const MAX_BYTES: usize = 64 << 20;
/// What a value takes beside its characters.
pub const VALUE_BYTES: usize = 32;
/// A request may nest 128 deep, and so may a call's arguments inside it.
const MAX_DEPTH: usize = 300;
/// Enough for those depths without optimisation. Only what is used is touched.
const STACK_BYTES: usize = 64 << 20;

/// Tests that [`program`](super::program) puts among the instructions. No template can spell their names.
pub const BUILT: &str = "#built";
pub const STORED: &str = "#stored";
pub const TIMED: &str = "#timed";

/// An error that a shorter conversation might not meet.
fn past_limit(message: String) -> Error {
    Error::new(ErrorKind::OutOfFuel, message)
}

fn late(limit: Duration) -> Error {
    past_limit(format!("it did not end within {:.1} s", limit.as_secs_f64()))
}

/// Gives minijinja's own error for its fuel the number of steps.
pub fn name_steps(error: Error, steps: u64) -> Error {
    if is_past_limit(&error) && error.detail().is_none() {
        return past_limit(format!("it did not end within {steps} steps"));
    }
    error
}

pub fn is_past_limit(error: &Error) -> bool {
    error.kind() == ErrorKind::OutOfFuel
}

/// The steps that a rendering with these variables may take.
pub fn steps_for(variables: &Value) -> Result<u64, Error> {
    Ok(MAX_STEPS.min(LEAST_STEPS + bytes_of(variables)? as u64 * STEPS_PER_BYTE))
}

/// Runs `work` on a stack of its own, and gives up on it after [`MAX_TIME`].
pub fn within_time<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    let (sender, outcome) = mpsc::channel();
    let thread = thread::Builder::new().name("template".into()).stack_size(STACK_BYTES);
    thread.spawn(move || _ = sender.send(work())).map_err(crate::Error::Thread).map_err(failure)?;
    outcome.recv_timeout(MAX_TIME).map_err(|error| match error {
        RecvTimeoutError::Timeout => late(MAX_TIME),
        RecvTimeoutError::Disconnected => failure("the template engine panicked"),
    })?
}

/// A check that this thread has not worked for longer than `limit` from now on. A busy machine does not fail it.
fn timer(limit: Duration) -> impl Fn() -> Result<bool, Error> + Copy {
    let worked = || ThreadTime::try_now().map_or(Duration::ZERO, |time| time.as_duration());
    let (start, worked_before) = (Instant::now(), worked());
    // The clock is far cheaper to read.
    move || if start.elapsed() < limit || worked() < worked_before + limit { Ok(true) } else { Err(late(limit)) }
}

pub fn enforce(environment: &mut Environment<'_>, steps: u64) {
    let timed = timer(LEAST_TIME + TIME_PER_STEP * steps as u32);
    environment.set_fuel(Some(steps));
    // Debugging prints the variables around an error, whatever their size.
    environment.set_debug(false);
    environment.add_test(TIMED, move |_: &Value| timed());
    environment.add_test(BUILT, move |value: &Value| bytes_of(value).and_then(|_| timed()));
    environment.add_test(STORED, move |state: &mut State, value: Value, name: String| {
        let mut bytes = 0;
        measure(&value, 1, &mut bytes)?;
        state.get_or_insert_extension_with(NamespaceSizes::default).add(name, bytes)?;
        timed()
    });
}

/// The largest value that any namespace has held under each name. No namespace is larger than their sum.
#[derive(Default)]
struct NamespaceSizes {
    most: HashMap<String, usize>,
    sum: usize,
}

impl NamespaceSizes {
    fn add(&mut self, name: String, bytes: usize) -> Result<(), Error> {
        let most = self.most.entry(name).or_default();
        self.sum += bytes.saturating_sub(*most);
        *most = bytes.max(*most);
        check_bytes(self.sum)
    }
}

pub fn check_bytes(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_BYTES { Err(past_limit(format!("it made more than {} MiB", MAX_BYTES >> 20))) } else { Ok(()) }
}

/// Pays for bytes before they are made.
pub fn charge(state: &State, bytes: usize) -> Result<(), Error> {
    check_bytes(bytes)?;
    state.consume_fuel((bytes / STEP_BYTES) as u64)
}

/// The size of a value with all that it holds, unless that is past a limit.
pub fn bytes_of(value: &Value) -> Result<usize, Error> {
    let mut bytes = 0;
    measure(value, 0, &mut bytes).map(|()| bytes)
}

fn measure(value: &Value, depth: usize, bytes: &mut usize) -> Result<(), Error> {
    *bytes += VALUE_BYTES + value.as_str().map_or(0, str::len);
    check_bytes(*bytes)?;
    let Some(object) = value.as_object() else { return Ok(()) };
    if depth > MAX_DEPTH {
        return Err(failure(format!("a value is nested more than {MAX_DEPTH} deep")));
    }
    // These change after they were measured, and could come to hold themselves.
    if depth > 0 && is_changing(value) {
        return Err(failure("a namespace or a loop cannot be kept inside another value"));
    }
    let mut inner = |item: &Value| measure(item, depth + 1, bytes);
    if let Some(generator) = value.downcast_object_ref::<PythonGenerator>() {
        generator.items.iter().try_for_each(inner)
    } else if value.kind() == ValueKind::Map {
        object
            .try_iter_pairs()
            .into_iter()
            .flatten()
            .try_for_each(|(key, item)| inner(&key).and_then(|()| inner(&item)))
    } else {
        object.try_iter().into_iter().flatten().try_for_each(|item| inner(&item))
    }
}
