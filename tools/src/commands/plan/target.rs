//! The hardware that `offload plan` plans for: this machine and its cluster, or presets and profiles.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::Args;
use offload::{
    Machine,
    internals::placement::{Hardware, Link, Peer},
    stored,
};

use crate::{UsageError, flags::DeviceFlags, launch, notes};

const USUAL_NETWORK: &str = "1gbe";

/// `--hardware` and `--link`.
#[derive(Args)]
pub struct TargetFlags {
    /// Plan for a saved profile, or for a preset: rtx3060-32g,
    /// rtx3090x2-64g, rtx4090-64g, rtx5090-128g, h100-128g, m4-max-64g,
    /// strix-halo-128g, epyc-512g, rk3588-16g or laptop-16g.
    /// Repeat it for several machines
    #[arg(long, value_name = "PRESET|FILE", conflicts_with = "threads", verbatim_doc_comment)]
    hardware: Vec<PathBuf>,
    /// The network between those: 1gbe, 10gbe or 100gbe [default: 1gbe]
    #[arg(long, value_name = "NETWORK", value_parser = parse_link)]
    link: Option<Link>,
}

fn parse_link(text: &str) -> Result<Link, String> {
    Link::network(text).ok_or_else(|| format!("use one of {}", Vec::from_iter(Link::network_names()).join(", ")))
}

/// This machine, which can be measured, or hardware that `--hardware` describes.
pub enum TargetHardware {
    Here(Box<Machine>),
    Elsewhere(Hardware),
}

impl TargetHardware {
    pub fn hardware(&self) -> &Hardware {
        match self {
            TargetHardware::Here(machine) => machine.hardware(),
            TargetHardware::Elsewhere(hardware) => hardware,
        }
    }
}

fn named_hardware(name: &Path) -> Result<Hardware> {
    match name.to_str().and_then(Hardware::preset) {
        Some(preset) => Ok(preset),
        None if name.exists() => Ok(stored::read_profile(name)?),
        None => {
            let presets = Vec::from_iter(Hardware::preset_names()).join(", ");
            bail!("{} is neither a file nor a preset; these are: {presets}", name.display())
        }
    }
}

impl TargetFlags {
    pub fn is_here(&self) -> bool {
        self.hardware.is_empty()
    }

    /// The budgets of `devices` hold for each machine.
    pub fn target(&self, devices: &DeviceFlags) -> Result<TargetHardware> {
        if self.link.is_some() && self.hardware.len() < 2 {
            return Err(UsageError("--link joins machines, so give --hardware for each of them".into()).into());
        }
        let options = devices.options();
        let Some((first, others)) = self.hardware.split_first() else {
            if let Some(cluster) = launch::cluster() {
                cluster.survey()?;
            }
            let machine = Machine::detect(&options)?;
            notes::gpu::tell_rejected(&machine);
            return Ok(TargetHardware::Here(Box::new(machine)));
        };
        let link = self.link.or(Link::network(USUAL_NETWORK)).expect("it is a network");
        let mut peers = Vec::new();
        for name in others {
            let hardware = options.apply_to(&named_hardware(name)?)?;
            peers.push(Peer { hardware: options.with_estimated_cards(hardware), link });
        }
        Ok(TargetHardware::Elsewhere(options.apply_to(&named_hardware(first)?)?.with_peers(peers)))
    }

    /// What follows a model's name in a title.
    pub fn suffix(&self) -> String {
        let each = self.hardware.chunk_by(|a, b| a == b).map(|same| match same.len() {
            1 => same[0].display().to_string(),
            count => format!("{count} x {}", same[0].display()),
        });
        if self.is_here() { String::new() } else { format!(" on {}", Vec::from_iter(each).join(", ")) }
    }
}
