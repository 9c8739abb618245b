//! The flags that several commands share.

mod answer;
mod devices;
mod follower_job;
mod generator;
pub mod llama;
mod model;
mod placement;
mod speculation;
mod template;
mod vision;

pub use self::{
    answer::{AnswerFlags, MOST_BIAS},
    devices::DeviceFlags,
    follower_job::FollowerJob,
    generator::GeneratorFlags,
    model::{ModelFlags, locate, watcher},
    placement::PlacementFlags,
    speculation::SpeculationFlags,
    template::TemplateFlags,
    vision::VisionFlags,
};
use crate::output;

/// Notes that each of `flags` that was given has no effect, for this `reason`.
pub fn note_unused(reason: &str, flags: &[(&str, bool)]) {
    for (flag, _) in flags.iter().filter(|&&(_, is_given)| is_given) {
        output::note(format_args!("{reason}, so {flag} has no effect"));
    }
}
