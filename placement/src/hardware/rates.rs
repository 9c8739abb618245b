//! The measured speeds of a device's kernels.
//!
//! Every `_s` is the seconds that all its threads together take for one item.

use std::collections::BTreeMap;

use offload_kernels::Format;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// How a device's rates were obtained.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RateOrigin {
    /// From its kind, or from published figures.
    #[default]
    Estimated,
    /// From a measurement of under a second.
    Probed,
    /// From a measurement of every kernel.
    Calibrated,
}

impl RateOrigin {
    /// The word shown to users.
    pub fn name(self) -> &'static str {
        match self {
            RateOrigin::Estimated => "estimated",
            RateOrigin::Probed => "probed",
            RateOrigin::Calibrated => "calibrated",
        }
    }
}

/// The measured speed of matrix multiplication in one weight format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormatRates {
    /// Reading a weight from memory and multiplying it by one decode row.
    pub decode_s: f64,
    /// Unpacking a weight for a block of prompt rows.
    pub unpack_s: f64,
    /// An unpacked weight times one prompt row.
    pub product_s: f64,
}

/// The measured speed of attention over one KV cache format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttentionRates {
    /// A multiplication for a generated row.
    pub decode_product_s: f64,
    /// A cached value that such a row reads.
    pub decode_value_s: f64,
    /// A multiplication for a prompt row.
    pub prefill_product_s: f64,
    /// A score that such a row takes through the softmax.
    pub prefill_score_s: f64,
}

/// Measurements that refine a device's overall rates. Whatever is missing here is predicted from those.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rates {
    /// How they were obtained.
    pub origin: RateOrigin,
    /// By weight format.
    #[serde(serialize_with = "write_formats", deserialize_with = "read_formats")]
    pub formats: BTreeMap<Format, FormatRates>,
    /// By the name of the KV format.
    pub attention: BTreeMap<String, AttentionRates>,
    /// A value that a prompt row takes into or out of a node: encoding, activations and sums.
    pub value_s: f64,
    /// Whether a GPU's driver can lock the pages of a mapped file, and then copy them without the processor's help.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub locks_files: bool,
}

impl Rates {
    /// The rows that share one unpacking of a weight.
    pub const BLOCK_ROWS: usize = 256;

    pub(crate) fn seconds(&self) -> impl Iterator<Item = f64> {
        let formats = self.formats.values().flat_map(|each| [each.decode_s, each.unpack_s, each.product_s]);
        let attention = self.attention.values().flat_map(|each| {
            [each.decode_product_s, each.decode_value_s, each.prefill_product_s, each.prefill_score_s]
        });
        formats.chain(attention).chain([self.value_s])
    }
}

fn write_formats<S: Serializer>(formats: &BTreeMap<Format, FormatRates>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_map(formats.iter().map(|(format, rates)| (format.name(), rates)))
}

/// Formats that only a later release knows are passed over.
fn read_formats<'a, D: Deserializer<'a>>(from: D) -> Result<BTreeMap<Format, FormatRates>, D::Error> {
    let named = BTreeMap::<String, FormatRates>::deserialize(from)?;
    Ok(Format::ALL.iter().filter_map(|&format| Some((format, *named.get(format.name())?))).collect())
}
