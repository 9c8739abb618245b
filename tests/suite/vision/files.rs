//! Image files as programs write them, and bad ones.

use std::fs;

use offload::{Error, Image, ImageError};

use super::{ReferenceTensors, difference, image, path, plain_png};

fn problem(bytes: &[u8]) -> Option<ImageError> {
    match Image::new("x", bytes.to_vec()).and_then(|image| image.decode()) {
        Ok(_) => None,
        Err(Error::Image { problem, .. }) => Some(problem),
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn every_kind_of_file_gives_the_pixels_that_transformers_gets() {
    let expected = ReferenceTensors::read("formats/expected.safetensors");
    assert_eq!(expected.0.len(), 12);
    for name in expected.0.keys() {
        let off = difference(&image(&format!("formats/{name}")).decode().unwrap(), &expected.pixels(name).unwrap());
        // JPEG leaves a decoder's rounding open.
        assert!(off <= if name.ends_with(".jpg") { 3 } else { 1 }, "{name} is off by {off}");
    }
}

#[test]
fn a_file_that_is_cut_off_anywhere_is_refused_unless_its_pixels_are_all_there() {
    for name in ReferenceTensors::read("formats/expected.safetensors").0.keys() {
        let whole = fs::read(path(&format!("formats/{name}"))).unwrap();
        let pixels = Image::new(name, whole.clone()).unwrap().decode().unwrap();
        for length in (0..whole.len()).step_by(7) {
            let cut = Image::new(name, whole[..length].to_vec()).and_then(|image| image.decode());
            assert!(cut.ok().is_none_or(|cut| cut == pixels), "{name} passes with {length} of {} bytes", whole.len());
        }
    }
}

#[test]
fn a_jpeg_may_have_a_film_after_it_and_a_thumbnail_is_not_its_end() {
    let whole = fs::read(path("formats/grey.jpg")).unwrap();
    assert_eq!(problem(&[&whole[..], b"\0\0\0\x18ftypmp42\xff\xda\xff\xff"].concat()), None);
    let with_thumbnail = [&whole[..2], &[0xff, 0xe5, 0, 6, 0xff, 0xd8, 0xff, 0xd9], &whole[2..]].concat();
    assert_eq!(problem(&with_thumbnail), None);
    assert!(matches!(problem(&with_thumbnail[..with_thumbnail.len() - 20]), Some(ImageError::Damaged(_))));
}

#[test]
fn what_is_no_image_is_named() {
    for text in [&b""[..], b"<html>", b"%PDF-1.7", b"BM and so on"] {
        assert_eq!(problem(text), Some(ImageError::Foreign));
    }
    assert_eq!(problem(b"\0\0\0\x18ftypheic\0\0\0\0"), Some(ImageError::Heif));
}

#[test]
fn a_small_file_that_claims_60_000_pixels_a_side_is_refused_by_its_header() {
    const SIDE: u16 = 60_000;
    let mut png = plain_png([8, 8], 0);
    png[16..24].copy_from_slice(&[u32::from(SIDE).to_be_bytes(); 2].concat());
    let checksum = crc32fast::hash(&png[12..29]);
    png[29..33].copy_from_slice(&checksum.to_be_bytes());
    let mut gif = fs::read(path("formats/moving.gif")).unwrap();
    gif[6..10].copy_from_slice(&[SIDE.to_le_bytes(); 2].concat());
    let mut jpeg = fs::read(path("formats/grey.jpg")).unwrap();
    let frame = jpeg.windows(2).position(|marker| marker == [0xff, 0xc0]).unwrap();
    jpeg[frame + 5..frame + 9].copy_from_slice(&[SIDE.to_be_bytes(); 2].concat());
    let mut webp = fs::read(path("formats/rotated.webp")).unwrap();
    webp[24..30].copy_from_slice(&u32::from(SIDE - 1).to_le_bytes()[..3].repeat(2));
    for file in [png, gif, jpeg, webp, plain_png([1, 65_536], 0)] {
        let refusal = Image::new("huge", file).unwrap_err().to_string();
        assert!(refusal.starts_with("huge: the image is too large"), "{refusal}");
    }
}
