//! The `offload` command: parses the command line, runs a subcommand, and reports its error.

mod commands;
mod flags;
mod input;
mod launch;
mod notes;
mod output;
mod progress;
mod server;
mod show_answer;
mod signals;
mod timing;
mod trace;
mod warnings;

use std::{env, io, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use offload::{placement::PlanError, quantize::QuantizeError};

use crate::{
    commands::{bench, devices, downloads, eval, plan, quantize, run, serve, tokenize},
    flags::FollowerJob,
};

const EXAMPLES: &str = "\
Examples:
  offload run org/name:Q4_K_M \"Why is the sky blue?\"
  offload serve model.gguf --port 8080
  offload plan org/name --vram 8G";

/// Runs language models that do not fit one device
#[derive(Parser)]
#[command(name = "offload", bin_name = "offload", version, mut_subcommands = |each: clap::Command| each.next_line_help(true))]
#[command(after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

/// The subcommands.
#[derive(Subcommand)]
enum CliCommand {
    /// Answer a prompt, or chat
    Run(run::RunCommand),
    /// Serve the OpenAI and Anthropic protocols, and a chat page
    Serve(serve::ServeCommand),
    /// Show where each tensor would go, and predict the speed
    Plan(plan::PlanCommand),
    /// Measure the speed of prompts and of generation
    Bench(bench::BenchCommand),
    /// Measure perplexity, and save logits
    Eval(eval::EvalCommand),
    /// Convert a model into one file with fewer bits
    Quantize(quantize::QuantizeCommand),
    /// Print the token ids of a text
    Tokenize(tokenize::TokenizeCommand),
    /// Download a model
    Pull(downloads::PullCommand),
    /// List the models on this machine
    List(downloads::ListCommand),
    /// Delete a downloaded model
    Rm(downloads::RemoveCommand),
    /// List this machine's devices
    Devices(devices::DevicesCommand),
    /// Print the script with which a shell completes these commands
    Completions {
        /// The shell
        shell: Shell,
    },
}

/// A mistake on the command line that its parser cannot see. It ends the command with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct UsageError(String);

fn execute() -> Result<()> {
    #[cfg(unix)]
    signals::survive_size_limit()?;
    if let Some(advice) = flags::llama::advice(&Cli::command(), &Vec::from_iter(env::args_os())) {
        return Err(UsageError(advice).into());
    }
    let command = Cli::parse().command;
    warnings::show();
    let launched = launch::launched();
    let is_follower = launched.is_some_and(|launched| launched.rank > 0);
    // A server has its own way to end.
    if is_follower || !matches!(command, CliCommand::Serve(_)) {
        signals::watch()?;
    }
    match launched.zip(command.follower_job()) {
        Some((launched, follower_job)) => launched.run(follower_job, || command.execute()),
        None if is_follower => Ok(()),
        None => command.execute(),
    }
}

impl CliCommand {
    /// `None` for a command that has no use for other machines.
    fn follower_job(&self) -> Option<FollowerJob<'_>> {
        match self {
            CliCommand::Run(command) => Some(command.follower_job()),
            CliCommand::Serve(command) => Some(command.follower_job()),
            CliCommand::Plan(command) => command.follower_job(),
            CliCommand::Bench(command) => Some(command.follower_job()),
            CliCommand::Eval(command) => Some(command.follower_job()),
            _ => None,
        }
    }

    fn execute(&self) -> Result<()> {
        match self {
            CliCommand::Run(command) => command.execute(),
            CliCommand::Serve(command) => command.execute(),
            CliCommand::Plan(command) => command.execute(),
            CliCommand::Bench(command) => command.execute(),
            CliCommand::Eval(command) => command.execute(),
            CliCommand::Quantize(command) => command.execute(),
            CliCommand::Tokenize(command) => command.execute(),
            CliCommand::Pull(command) => command.execute(),
            CliCommand::List(command) => command.execute(),
            CliCommand::Rm(command) => command.execute(),
            CliCommand::Devices(command) => command.execute(),
            CliCommand::Completions { shell } => {
                // The generator would panic on a closed pipe.
                let mut script = Vec::new();
                clap_complete::generate(*shell, &mut Cli::command(), "offload", &mut script);
                output::print(String::from_utf8(script)?.trim_end())
            }
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let Err(error) = execute() else { return ExitCode::SUCCESS };
    // The reader has what it wanted, as with `| head`.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    output::tell(format_args!("error: {error}"));
    if let Some(hint) = error.downcast_ref().and_then(hint) {
        output::tell(format_args!("hint: {hint}"));
    }
    ExitCode::from(if error.is::<UsageError>() { 2 } else { 1 })
}

/// The flags that help, which the library does not know of.
fn hint(error: &offload::Error) -> Option<&'static str> {
    match error {
        offload::Error::PromptTooLong { .. } => Some("shorten the prompt, or raise --context"),
        offload::Error::Thread(_) => Some("raise `ulimit -u`, or the container's limit on processes"),
        offload::Error::Plan(PlanError::OverBudget { needed, budget_bytes, .. }) => {
            Some(if needed.weight_bytes > *budget_bytes {
                "--ram and --vram set the budgets; a GGUF file with fewer bits needs less"
            } else {
                "--ram and --vram set the budgets; --context and --kv q8 shrink the cache"
            })
        }
        offload::Error::Plan(PlanError::UnmatchedPin(_)) => {
            Some("a pattern is a glob for the whole name, as in '*_exps.*'; `offload plan --tensors` lists the names")
        }
        offload::Error::Quantize(QuantizeError::TooLargeForRam { .. }) => Some(
            "`offload quantize MODEL OUT --type TYPE` writes a file that can be read from disk as needed, as GGUF can",
        ),
        _ => None,
    }
}
