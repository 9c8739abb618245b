//! Shows how far a load, a conversion or a long prompt has come: as a bar on a terminal, and as lines in a log.

use std::{
    io::{self, IsTerminal, Write},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};
use offload::{Observer, Task, TaskProgress};
use serde_json::{Value, json};

use crate::{launch, output};

/// Quicker work gets no bar.
const BAR_DELAY: Duration = Duration::from_millis(400);
const LINE_INTERVAL: Duration = Duration::from_secs(15);

/// A task that is under way, with its bar, or the time of its next line in the log.
struct ShownTask {
    progress: TaskProgress,
    bar: Option<ProgressBar>,
    next_line: Duration,
}

/// The tasks that are under way.
static TASKS: Mutex<Vec<ShownTask>> = Mutex::new(Vec::new());

fn tasks() -> MutexGuard<'static, Vec<ShownTask>> {
    TASKS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Of a cluster's ranks, only the first prints.
pub fn observer() -> Observer {
    let is_follower = launch::launched().is_some_and(|launched| launched.rank > 0);
    if is_follower { Observer::default() } else { Observer::new(on_progress) }
}

fn on_progress(progress: TaskProgress) {
    let mut tasks = tasks();
    if progress.total == 0 {
        return tasks.retain(|shown| shown.progress.task != progress.task);
    }
    let has_bar = tasks.iter().any(|shown| shown.bar.is_some());
    let index = tasks.iter().position(|shown| shown.progress.task == progress.task).unwrap_or_else(|| {
        tasks.push(ShownTask { progress, bar: None, next_line: LINE_INTERVAL });
        tasks.len() - 1
    });
    let shown = &mut tasks[index];
    shown.progress = progress;
    if io::stderr().is_terminal() {
        if !has_bar && progress.elapsed >= BAR_DELAY {
            shown.bar = Some(new_bar());
        }
        if let Some(bar) = &shown.bar {
            bar.set_length(progress.total);
            bar.set_position(progress.done);
            bar.set_message(describe_task(&progress));
        }
    } else if progress.elapsed >= shown.next_line {
        shown.next_line = progress.elapsed + LINE_INTERVAL;
        let _ = writeln!(io::stderr(), "{}", describe_task(&progress));
    }
}

fn new_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar}").expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

fn describe_task(progress: &TaskProgress) -> String {
    let TaskProgress { task, done, total, .. } = *progress;
    let amount = match task {
        Task::Reading => format!("{done} of {total} tokens"),
        Task::Converting | Task::Loading => format!("{} of {}", output::size(done), output::size(total)),
    };
    let left = progress.time_left().map(|time| format!(", {} left", HumanDuration(time)));
    format!("{} {amount}{}", task.name(), left.unwrap_or_default())
}

/// Takes any bar off the screen while `print` runs.
pub fn suspend(print: impl FnOnce()) {
    let bar = tasks().iter().find_map(|shown| shown.bar.clone());
    match bar {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

pub fn json() -> Value {
    let describe = |ShownTask { progress, .. }: &ShownTask| {
        json!({
            "task": progress.task.name(),
            "done": progress.done,
            "total": progress.total,
            "seconds_left": progress.time_left().map(|time| time.as_secs_f64()),
            "text": describe_task(progress),
        })
    };
    tasks().iter().map(describe).collect()
}
