//! Tiers, which are kinds of devices, and the labels by which users name devices.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A kind of device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    /// The processor, reading weights in place from mapped files.
    Cpu,
    /// A graphics card, with its own memory.
    Gpu,
    /// The RK3588's neural processor, whose memory is part of the host's.
    Npu,
    /// The model's own files, read as needed. It is no device: the processor multiplies what it holds.
    Disk,
    /// The network to the other machines of a cluster, whose own devices do the work that is placed on it.
    Wire,
}

impl Tier {
    /// The name that users type and read.
    pub fn name(self) -> &'static str {
        match self {
            Tier::Cpu => "cpu",
            Tier::Gpu => "gpu",
            Tier::Npu => "npu",
            Tier::Disk => "disk",
            Tier::Wire => "wire",
        }
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Tier {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = [Tier::Cpu, Tier::Gpu, Tier::Npu, Tier::Disk]
            .into_iter()
            .find(|tier| tier.name().eq_ignore_ascii_case(text));
        named.ok_or_else(|| format!("`{text}` is not a tier; use gpu, npu, cpu or disk"))
    }
}

/// The name of a tier or of one device: `gpu`, `gpu:1` for the second card in use, or `rank1/gpu` in a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    /// The machine, if there are several.
    pub rank: Option<usize>,
    /// The tier.
    pub tier: Tier,
    /// Which of its devices, counted from 0.
    pub index: Option<usize>,
}

impl From<Tier> for Label {
    fn from(tier: Tier) -> Label {
        Label { rank: None, tier, index: None }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.rank.map_or(String::new(), |rank| format!("rank{rank}/"));
        let index = self.index.map_or(String::new(), |index| format!(":{index}"));
        formatter.pad(&format!("{rank}{}{index}", self.tier))
    }
}

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((tier, index)) = text.split_once(':') else { return text.parse::<Tier>().map(Label::from) };
        match (tier.parse()?, index.parse()) {
            (Tier::Gpu, Ok(index)) => Ok(Label { index: Some(index), ..Tier::Gpu.into() }),
            _ => Err(format!("`{text}` is not a tier; only a card takes a number, as in gpu:1")),
        }
    }
}
