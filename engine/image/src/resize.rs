//! Bicubic resizing that gives the same bytes as Pillow's, which is what the models were trained and are tested with.
//!
//! Each axis is resized in turn, with weights in fixed point, and the result of each is rounded to bytes.

use pronghorn_model::Pixels;
use rayon::prelude::*;

const CHANNELS: usize = 3;
/// Of a weight. This leaves a sum of bytes room for the filter's overshoot.
const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);
/// The filter reaches this many pixels to each side, of the coarser of the two images.
const SUPPORT: f64 = 2.0;
/// The cubic's slope at a distance of one pixel.
const SLOPE: f64 = -0.5;
/// Pillow shrinks an image this many times as tall as it is wide from top to bottom first.
const VERY_TALL: usize = 100;

/// The input pixels that make one of the output's, along an axis.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

pub fn resize(pixels: Pixels, width: usize, height: usize) -> Pixels {
    if pixels.height > VERY_TALL * pixels.width && height < pixels.height {
        with_width(with_height(pixels, height), width)
    } else {
        with_height(with_width(pixels, width), height)
    }
}

fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => ((SLOPE + 2.0) * x - (SLOPE + 3.0)) * x * x + 1.0,
        x @ ..SUPPORT => (((x - 5.0) * x + 8.0) * x - 4.0) * SLOPE,
        _ => 0.0,
    }
}

/// For pixel `index` of an axis that goes `from` one length `to` another.
fn taps(index: usize, from: usize, to: usize) -> Taps {
    let scale = from as f64 / to as f64;
    let stretch = scale.max(1.0);
    let centre = (index as f64 + 0.5) * scale;
    let first = (centre - SUPPORT * stretch + 0.5) as usize;
    let end = from.min((centre + SUPPORT * stretch + 0.5) as usize);
    let weights: Vec<f64> = (first..end).map(|at| cubic((at as f64 - centre + 0.5) * stretch.recip())).collect();
    let total: f64 = weights.iter().sum();
    let fixed = |weight: f64| (weight / total * f64::from(1 << FRACTION_BITS)).round() as i32;
    Taps { first, weights: weights.into_iter().map(fixed).collect() }
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, u8::MAX.into()) as u8
}

fn with_width(pixels: Pixels, width: usize) -> Pixels {
    if width == pixels.width {
        return pixels;
    }
    let columns: Vec<Taps> = (0..width).map(|column| taps(column, pixels.width, width)).collect();
    let mut rgb = vec![0; CHANNELS * width * pixels.height];
    let rows = rgb.par_chunks_exact_mut(CHANNELS * width).zip(pixels.rgb.par_chunks_exact(CHANNELS * pixels.width));
    rows.for_each(|(out, row)| {
        let row: &[[u8; CHANNELS]] = row.as_chunks().0;
        for (out, Taps { first, weights }) in out.as_chunks_mut().0.iter_mut().zip(&columns) {
            let mut sums = [HALF; CHANNELS];
            for (pixel, &weight) in row[*first..].iter().zip(weights) {
                add_weighted(&mut sums, pixel, weight);
            }
            *out = sums.map(to_byte);
        }
    });
    Pixels::new(width, pixels.height, rgb)
}

fn with_height(pixels: Pixels, height: usize) -> Pixels {
    if height == pixels.height {
        return pixels;
    }
    let row_bytes = CHANNELS * pixels.width;
    let mut rgb = vec![0; row_bytes * height];
    rgb.par_chunks_exact_mut(row_bytes).enumerate().for_each(|(index, out)| {
        let Taps { first, weights } = taps(index, pixels.height, height);
        let mut sums = vec![HALF; row_bytes];
        for (row, weight) in pixels.rgb[first * row_bytes..].chunks_exact(row_bytes).zip(weights) {
            add_weighted(&mut sums, row, weight);
        }
        out.iter_mut().zip(sums).for_each(|(byte, sum)| *byte = to_byte(sum));
    });
    Pixels::new(pixels.width, height, rgb)
}

#[inline]
fn add_weighted(sums: &mut [i32], bytes: &[u8], weight: i32) {
    sums.iter_mut().zip(bytes).for_each(|(sum, &byte)| *sum += i32::from(byte) * weight);
}
