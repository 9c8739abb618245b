//! Decoded images, and their resizing.

use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::U8x3,
};

/// A decoded RGB image with one byte per channel, row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pixels {
    /// The width and the height.
    pub size: [usize; 2],
    /// Three for each pixel.
    pub bytes: Vec<u8>,
}

impl Pixels {
    /// The bytes of `length` pixels, starting at `[x, y]`.
    pub(super) fn run(&self, [x, y]: [usize; 2], length: usize) -> &[u8] {
        &self.bytes[3 * (y * self.size[0] + x)..][..3 * length]
    }

    pub(super) fn square_at(&self, [x, y]: [usize; 2], side: usize) -> Pixels {
        Pixels { size: [side; 2], bytes: Vec::from_iter((y..y + side).map(|y| self.run([x, y], side))).concat() }
    }

    /// Across and then down, as Pillow does. The order shows at sharp edges, since each pass is clipped to a byte.
    pub(super) fn resized(self, [width, height]: [usize; 2], filter: FilterType) -> Pixels {
        let own_height = self.size[1];
        self.resized_at_once([width, own_height], filter).resized_at_once([width, height], filter)
    }

    fn resized_at_once(self, size: [usize; 2], filter: FilterType) -> Pixels {
        if size == self.size {
            return self;
        }
        let (mut bytes, options) =
            (vec![0; 3 * size[0] * size[1]], ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)));
        let from = TypedImageRef::<U8x3>::from_buffer(self.size[0] as u32, self.size[1] as u32, &self.bytes);
        let to = TypedImage::<U8x3>::from_buffer(size[0] as u32, size[1] as u32, &mut bytes);
        let (from, mut to) = from.ok().zip(to.ok()).expect("the buffers have their sizes");
        Resizer::new().resize_typed(&from, &mut to, &options).expect("nothing is cropped");
        Pixels { size, bytes }
    }
}
