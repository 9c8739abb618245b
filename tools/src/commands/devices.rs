//! `offload devices`: lists and calibrates this machine's devices, and says why any is unused.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use offload::{
    Machine,
    internals::placement::{DeviceId, Hardware, RateOrigin},
    stored,
};
use serde_json::{Value, json};

use crate::{flags::DeviceFlags, output};

/// The arguments of `offload devices`.
#[derive(Args)]
pub struct DevicesCommand {
    /// Measure the devices for up to 20 s, and keep their rates for plans
    #[arg(long)]
    calibrate: bool,
    /// Save the devices and their rates, for `offload plan --hardware`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    devices: DeviceFlags,
}

impl DevicesCommand {
    pub fn execute(&self) -> Result<()> {
        let saved = self.save.as_deref().map(stored::profile_draft).transpose()?;
        let mut machine = self.devices.detect()?;
        if self.calibrate {
            self.measure(&mut machine)?;
        }
        if let Some(draft) = saved {
            stored::write_profile(draft, machine.hardware())?;
        }
        let listing = machine.listing();
        if self.json {
            let devices = listing.iter().map(|device| {
                json!({
                    "tier": device.tier.name(),
                    "name": device.name,
                    "detail": device.detail,
                    "unused_because": device.unused_because,
                })
            });
            return output::print(
                json!({ "devices": devices.collect::<Value>(), "profile": stored::profile_json(machine.hardware()) }),
            );
        }
        for device in listing {
            output::print(format_args!("{:5}{}", device.tier, device.name))?;
            let reason = device.unused_because.as_ref().map(|reason| format!("unused: {reason}"));
            for line in device.detail.lines().chain(reason.as_deref()) {
                output::print(format_args!("     {line}"))?;
            }
        }
        output::print(format_args!("\n{}", rates(machine.hardware(), self.calibrate)))
    }

    fn measure(&self, machine: &mut Machine) -> Result<()> {
        output::tell("measuring for up to 20 s; keep the machine otherwise idle");
        let folder = self.devices.options().profiles.unwrap_or_else(std::env::temp_dir);
        if let Some(error) = machine.calibrate(&folder)? {
            output::note(format_args!("the disk was not measured: {error}"));
        }
        match machine.keep_rates() {
            Ok(Some(path)) => output::tell(format_args!("the rates are kept in {}", path.display())),
            Ok(None) => {}
            Err(error) => output::note(format_args!("the rates are not kept: {error}")),
        }
        Ok(())
    }
}

fn rates(hardware: &Hardware, with_formats: bool) -> String {
    let host = &hardware[DeviceId::HOST];
    let (rates, read) = (&host.rates, host.read_bytes_per_s / 1e9);
    let mut text = format!("{} rates: the cpu reads {read:.0} GB/s", rates.origin.name());
    text += &match rates.origin {
        RateOrigin::Calibrated => format!(", and the disk {:.1} GB/s", hardware.link(DeviceId::HOST).bytes_per_s / 1e9),
        _ => "; --calibrate measures in full".to_owned(),
    };
    let rows = rates.formats.iter().map(|(format, each)| {
        let bytes = format.row_bytes(4096) as f64 / 4096.0;
        let [bytes, weights, products] =
            [bytes / each.decode_s, 1.0 / each.decode_s, 1.0 / each.product_s].map(|rate| format!("{:.1}", rate / 1e9));
        [format.to_string(), bytes, weights, products]
    });
    let header = ["format", "answer GB/s", "G weights/s", "prompt G products/s"];
    if with_formats { text + "\n\n" + &output::table(header, 1, rows) } else { text }
}
