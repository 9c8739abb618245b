//! `offload devices`: what this machine has, and why any of it is unused.

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use crate::{flags::DeviceFlags, output};

#[derive(Args)]
pub struct Devices {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    devices: DeviceFlags,
}

impl Devices {
    pub fn execute(&self) -> Result<()> {
        let listing = self.devices.detect()?.listing();
        if self.json {
            let devices = listing.iter().map(|device| {
                json!({
                    "tier": device.tier.name(),
                    "name": device.name,
                    "detail": device.detail,
                    "unused_because": device.unused_because,
                })
            });
            return output::print(json!({ "devices": devices.collect::<Value>() }));
        }
        for device in listing {
            output::print(format_args!("{:5}{}", device.tier, device.name))?;
            let reason = device.unused_because.as_ref().map(|reason| format!("unused: {reason}"));
            for line in device.detail.lines().chain(reason.as_deref()) {
                output::print(format_args!("     {line}"))?;
            }
        }
        Ok(())
    }
}
