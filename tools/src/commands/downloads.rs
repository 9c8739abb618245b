//! `offload pull`, `list` and `rm`: download, list and delete models.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use offload::{
    hub::{Hub, HubError, ModelId, Removal, Want},
    local::{self, LocalModel, ModelStore},
};
use serde_json::{Value, json};

use crate::{
    UsageError,
    flags::{locate, watcher},
    output,
};

/// The arguments of `offload pull`.
#[derive(Args)]
pub struct PullCommand {
    /// Hub ids, such as org/name or org/name:Q4_K_M
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<PathBuf>,
}

impl PullCommand {
    pub fn execute(&self) -> Result<()> {
        for name in &self.models {
            if name.exists() {
                return Err(UsageError(format!("{} is a local path, and needs no download", name.display())).into());
            }
            locate(name, Want::Everything)?;
            offload::locate_tower(name, &mut watcher(name))?;
            output::print(format_args!("{} is ready to run", name.display()))?;
        }
        Ok(())
    }
}

/// The arguments of `offload list`.
#[derive(Args)]
pub struct ListCommand {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl ListCommand {
    pub fn execute(&self) -> Result<()> {
        let models = local::list()?;
        if self.json {
            let describe = |(store, model): &(ModelStore, LocalModel)| {
                let LocalModel { name, path, bytes, is_whole } = model;
                let path = path.to_string_lossy();
                json!({ "name": name, "kept_by": store.name(), "path": path, "bytes": bytes, "complete": is_whole })
            };
            return output::print(json!({ "models": models.iter().map(describe).collect::<Value>() }));
        }
        if models.is_empty() {
            output::tell("there are no models here; `offload pull org/name:Q4_K_M` downloads one");
            return Ok(());
        }
        let rows = models.iter().map(|(store, model)| {
            let place = format!("{}{}", store.name(), if model.is_whole { "" } else { ", incomplete" });
            [output::sanitized(&model.name), place, output::size(model.bytes)]
        });
        output::print(output::table(["model", "kept by", "size"], 2, rows))
    }
}

/// The arguments of `offload rm`.
#[derive(Args)]
pub struct RemoveCommand {
    /// Names as `offload list` shows them
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// Delete the whole repository, with all its models and revisions
    #[arg(long)]
    all: bool,
}

impl RemoveCommand {
    pub fn execute(&self) -> Result<()> {
        let hub = Hub::from_env()?;
        for name in &self.models {
            let Removal { freed_bytes, spared_bytes } = self.remove(&hub, name)?;
            let mut summary = format!("deleted {name}, which freed {}", output::size(freed_bytes));
            if spared_bytes > 0 {
                summary += &format!("; {} stay, since another revision uses them", output::size(spared_bytes));
            }
            output::print(summary)?;
        }
        Ok(())
    }

    fn remove(&self, hub: &Hub, name: &str) -> Result<Removal> {
        let id = name.parse::<ModelId>();
        if self.all && id.as_ref().is_ok_and(|id| id.to_string().contains(':')) {
            return Err(UsageError(format!("--all takes a repository, so leave the tag out of {name}")).into());
        }
        let outcome = id.map(|id| if self.all { hub.remove_repository(&id) } else { hub.remove(&id) });
        let absence = match outcome {
            Ok(Err(HubError::NotCached(_))) | Err(_) => format!("{name} is not among the downloads of `offload list`"),
            Ok(removal) => return Ok(removal?),
        };
        match local::kept_by_another_program(Path::new(name)) {
            Some((store, _)) => bail!("{name} belongs to {}, so delete it there", store.name()),
            None => bail!(absence),
        }
    }
}
