//! Chooses the size and tiles of an image as each of transformers' image processors does, with the same rounding.

use fast_image_resize::FilterType;

use super::{ImageError, Pixels};

/// Qwen's processor refuses a longer image.
const MAX_ASPECT: usize = 200;

/// An image processor's rule for resizing an image to whole tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResizeRule {
    /// Near its own size, within these bounds.
    Between { least_pixels: usize, most_pixels: usize },
    /// As large as `tokens` allows.
    Filling { tokens: usize },
    /// With its longer side at `longest` pixels, cut into square tiles. The whole image follows as one more.
    Tiles { tile: usize, longest: usize },
}

/// The size of an image after resizing, and the tiles that it is cut into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageLayout {
    /// The width and the height of each part, in pixels.
    pub part: [usize; 2],
    /// The tiles across and down that come before the whole image. There may be none.
    pub tiles: [usize; 2],
}

impl ResizeRule {
    /// The most tokens of one part, where a token is `cell` pixels a side.
    pub(super) fn most_tokens(self, cell: usize) -> usize {
        match self {
            ResizeRule::Between { most_pixels, .. } => most_pixels / cell.pow(2),
            ResizeRule::Filling { tokens } => tokens,
            ResizeRule::Tiles { tile, .. } => (tile / cell).saturating_pow(2),
        }
    }

    /// The same rule, limited to `tokens` for an image. Tiles can only become fewer, and one always stays.
    pub(super) fn within(self, tokens: usize, cell: usize) -> ResizeRule {
        match self {
            ResizeRule::Between { least_pixels, .. } => {
                ResizeRule::Between { least_pixels, most_pixels: tokens.saturating_mul(cell.pow(2)) }
            }
            ResizeRule::Filling { .. } => ResizeRule::Filling { tokens },
            ResizeRule::Tiles { tile, longest } => {
                let across = (tokens / self.most_tokens(cell)).saturating_sub(1).isqrt().max(1);
                ResizeRule::Tiles { tile, longest: longest.min(across.saturating_mul(tile)) }
            }
        }
    }

    pub(super) fn layout(self, size: [usize; 2], cell: usize) -> Result<ImageLayout, ImageError> {
        let mut cells = match self {
            ResizeRule::Between { .. } if size[0].max(size[1]) > MAX_ASPECT * size[0].min(size[1]) => {
                return Err(ImageError::TooNarrow(MAX_ASPECT));
            }
            ResizeRule::Between { least_pixels, most_pixels } => {
                cells_between(size, cell, [least_pixels.clamp(1, most_pixels), most_pixels])
            }
            ResizeRule::Filling { tokens } => cells_filling(size, cell, tokens),
            ResizeRule::Tiles { tile, longest } => {
                let tiles = tiles_of(with_longer_side(size, longest), tile);
                return Ok(ImageLayout { part: [tile; 2], tiles: if tiles == [1, 1] { [0, 0] } else { tiles } });
            }
        };
        // Rounding up may have passed a low limit.
        let longer = usize::from(cells[1] > cells[0]);
        cells[1 - longer] = cells[1 - longer].min(self.most_tokens(cell));
        cells[longer] = cells[longer].min(self.most_tokens(cell) / cells[1 - longer]);
        Ok(ImageLayout { part: cells.map(|count| count * cell), tiles: [0, 0] })
    }

    /// The parts of an image that has this layout.
    pub(super) fn cut(self, pixels: Pixels, layout: ImageLayout) -> Vec<Pixels> {
        let ResizeRule::Tiles { tile, longest } = self else {
            return vec![pixels.resized(layout.part, FilterType::CatmullRom)];
        };
        let scaled = with_longer_side(pixels.size, longest);
        let [across, down] = layout.tiles;
        let whole = pixels.resized(scaled, FilterType::Lanczos3);
        let whole = whole.resized(tiles_of(scaled, tile).map(|count| count * tile), FilterType::Lanczos3);
        let mut parts = Vec::from_iter(
            (0..across * down).map(|index| whole.square_at([index % across * tile, index / across * tile], tile)),
        );
        parts.push(whole.resized(layout.part, FilterType::Lanczos3));
        parts
    }
}

fn cells_between(size: [usize; 2], cell: usize, [least, most]: [usize; 2]) -> [usize; 2] {
    let sides = size.map(|side| side as f64);
    let area = (size[0] * size[1]) as f64;
    let side = cell as f64;
    let nearest = sides.map(|length| (length / side).round_ties_even() as usize);
    match nearest[0] * nearest[1] * cell.pow(2) {
        pixels if pixels > most => sides.map(|length| ((length / (area / most as f64).sqrt() / side) as usize).max(1)),
        pixels if pixels < least => sides.map(|length| (length * (least as f64 / area).sqrt() / side).ceil() as usize),
        _ => nearest,
    }
}

fn cells_filling([width, height]: [usize; 2], cell: usize, tokens: usize) -> [usize; 2] {
    let factor = ((tokens * cell.pow(2)) as f64 / (width * height) as f64).sqrt();
    match [width, height].map(|length| (factor * length as f64 / cell as f64) as usize) {
        [_, 0] => [(width / height).max(1), 1],
        [0, _] => [1, (height / width).max(1)],
        cells => cells,
    }
}

/// The side that keeps the aspect of `size`, when its longer side becomes `longer`.
fn shorter_side([width, height]: [usize; 2], longer: usize) -> usize {
    let aspect = width as f64 / height as f64;
    (if width >= height { longer as f64 / aspect } else { longer as f64 * aspect }) as usize
}

/// `longer` and `shorter` as a width and a height, with the orientation of this size.
fn lying_like([width, height]: [usize; 2], longer: usize, shorter: usize) -> [usize; 2] {
    if width >= height { [longer, shorter] } else { [shorter, longer] }
}

fn with_longer_side(size: [usize; 2], longer: usize) -> [usize; 2] {
    lying_like(size, longer, shorter_side(size, longer).next_multiple_of(2).max(1))
}

fn tiles_of(size: [usize; 2], tile: usize) -> [usize; 2] {
    let along = size[0].max(size[1]).div_ceil(tile);
    lying_like(size, along, shorter_side(size, along * tile).div_ceil(tile).max(1))
}
