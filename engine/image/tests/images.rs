//! Files as people save them, against what transformers makes of them. oracles/images.py wrote the fixtures.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use pronghorn_image::{Error, ImageCache, ImageFile, MAX_FILE_BYTES, Sizing};
use pronghorn_model::{BackendError, Encoder, Pixels};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use sha2::{Digest, Sha256};

const TOKEN_SIDE: usize = 32;
/// Each with the PNG of what it shows, and the mean error in a byte that its compression may leave.
const VARIANTS: [(&str, &str, f64); 20] = [
    ("16-bits.png", "picture.png", 0.0),
    ("lossless.webp", "picture.png", 0.0),
    ("sideways.png", "picture.png", 0.0),
    ("sideways.webp", "picture.png", 0.0),
    ("lossy.webp", "picture.png", 6.0),
    ("baseline.jpg", "picture.png", 3.0),
    ("progressive.jpg", "picture.png", 3.0),
    ("cmyk.jpg", "picture.png", 3.0),
    ("turned-3.jpg", "picture.png", 3.0),
    ("turned-5.jpg", "picture.png", 3.0),
    ("turned-6.jpg", "picture.png", 3.0),
    ("turned-8.jpg", "picture.png", 3.0),
    ("grey.png", "shows-grey.png", 0.0),
    ("grey-16-bits.png", "shows-grey.png", 0.0),
    ("grey.jpg", "shows-grey.png", 3.0),
    ("palette.png", "shows-palette.png", 0.0),
    ("animated.gif", "shows-palette.png", 0.0),
    ("alpha.png", "shows-alpha.png", 0.0),
    ("alpha.webp", "shows-alpha.png", 0.0),
    ("hole.gif", "shows-hole.png", 0.0),
];

fn bytes(name: &str) -> Vec<u8> {
    std::fs::read(format!("tests/fixtures/{name}")).unwrap()
}

fn open(name: &str) -> ImageFile {
    ImageFile::new(bytes(name)).unwrap()
}

fn sizing(min_tokens: usize, max_tokens: usize) -> Sizing {
    Sizing::new(TOKEN_SIDE, min_tokens * TOKEN_SIDE.pow(2), max_tokens * TOKEN_SIDE.pow(2))
}

fn refusal(bytes: Vec<u8>) -> String {
    ImageFile::new(bytes).and_then(|file| file.decode()).unwrap_err().to_string()
}

/// The start of a GIF, which says that it has this size.
fn header(width: u16, height: u16) -> Vec<u8> {
    let mut gif = bytes("hole.gif");
    gif[6..10].copy_from_slice([width, height].map(u16::to_le_bytes).as_flattened());
    gif
}

#[test]
fn a_picture_is_read_as_it_shows_however_it_was_saved() {
    for (name, shown, tolerance) in VARIANTS {
        let (got, expected) = (open(name).decode().unwrap(), open(shown).decode().unwrap());
        assert_eq!(
            (got.width, got.height, got.rgb.len()),
            (expected.width, expected.height, expected.rgb.len()),
            "{name}"
        );
        let error: f64 =
            got.rgb.iter().zip(&expected.rgb).map(|(got, expected)| f64::from(got.abs_diff(*expected))).sum();
        assert!(error / got.rgb.len() as f64 <= tolerance, "{name}: {}", error / got.rgb.len() as f64);
    }
}

#[test]
fn the_encoder_is_given_the_bytes_that_transformers_gives() {
    let lines: Vec<Vec<_>> =
        include_str!("fixtures/pixels.txt").lines().map(|line| line.split(' ').collect()).collect();
    assert_eq!(lines.len(), 8);
    for line in lines {
        let [min_tokens, max_tokens, width, height] = [1, 2, 3, 4].map(|at| line[at].parse().unwrap());
        let pixels = sizing(min_tokens, max_tokens).pixels(&open(line[0])).unwrap();
        assert_eq!((pixels.width, pixels.height), (width, height), "{line:?}");
        assert!(format!("{:x}", Sha256::digest(&pixels.rgb)).starts_with(line[5]), "{line:?}");
    }
}

#[test]
fn sizes_are_those_of_transformers() {
    let lines: Vec<Vec<_>> = include_str!("fixtures/sizes.txt").lines().map(|line| line.split(' ').collect()).collect();
    assert_eq!(lines.len(), 48);
    for line in lines {
        let [width, height, min_tokens, max_tokens, columns, rows] =
            [0, 1, 2, 3, 4, 5].map(|at| line[at].parse().unwrap());
        let grid = sizing(min_tokens, max_tokens).grid(width, height);
        assert_eq!((grid.columns, grid.rows), (columns, rows), "{line:?}");
    }
}

#[test]
fn a_file_past_a_limit_is_refused_from_its_header() {
    assert!(ImageFile::new(header(8192, 8192)).is_ok() && ImageFile::new(header(200, 1)).is_ok());
    let mut long = bytes("picture.png");
    long.resize(MAX_FILE_BYTES, 0);
    assert!(ImageFile::read(&long[..]).is_ok());
    long.push(0);
    for (bytes, cause) in [
        (header(8193, 8192), "8193 by 8192 pixels, which is over 64 megapixels"),
        (header(1, 201), "at most 200 times"),
        (header(0, 0), "cannot be decoded"),
        (long, "over 20 MiB"),
        (b"BM, which starts a bitmap".to_vec(), "not a PNG, JPEG, WebP or GIF"),
        (Vec::new(), "not a PNG, JPEG, WebP or GIF"),
    ] {
        let error = ImageFile::new(bytes).err().unwrap().to_string();
        assert!(error.contains(cause), "{cause}: {error}");
    }
    assert!(matches!(ImageFile::read(std::io::repeat(0)), Err(Error::TooManyBytes)));
}

#[test]
fn a_file_that_is_cut_short_is_refused_and_one_with_more_after_its_end_is_not() {
    for name in ["picture.png", "baseline.jpg", "progressive.jpg", "lossy.webp", "lossless.webp", "hole.gif"] {
        let whole = bytes(name);
        assert!(refusal(whole[..whole.len() * 3 / 4].into()).contains("cannot be decoded"), "{name}");
        // A phone puts a film after a photo.
        let longer = ImageFile::new([&whole[..], b"\xff\xda more"].concat()).unwrap();
        assert!(longer.decode().unwrap() == open(name).decode().unwrap(), "{name}");
    }
    // A thumbnail's end is not the photo's.
    let photo = bytes("baseline.jpg");
    let with_thumbnail = [&photo[..2], b"\xff\xe1\x00\x06\xff\xda\xff\xd9", &photo[2..]].concat();
    assert!(refusal(with_thumbnail[..photo.len() - 9].into()).contains("cut short"));
    assert!(ImageFile::new(with_thumbnail).unwrap().decode().is_ok());
}

#[test]
fn base64_is_read_as_clients_write_it() {
    let file = open("baseline.jpg");
    let url = file.data_url();
    let bare = url.strip_prefix("data:image/jpeg;base64,").unwrap();
    let lines: String =
        bare.as_bytes().chunks(76).map(|line| format!("{}\r\n", str::from_utf8(line).unwrap())).collect();
    for text in [&url, bare, bare.trim_end_matches('='), &lines, &format!("data:image/png;name=a;base64,{bare}")] {
        assert_eq!(ImageFile::from_base64(text).unwrap().digest(), file.digest());
    }
    for text in ["photo.png", "data:image/svg+xml,<svg/>"] {
        assert!(matches!(ImageFile::from_base64(text), Err(Error::NotBase64)), "{text}");
    }
}

/// Counts its calls.
struct Counter(Arc<AtomicUsize>);

impl Encoder for Counter {
    fn encode(&mut self, pixels: &Pixels) -> Result<Vec<f32>, BackendError> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(vec![0.0; pixels.width * pixels.height / TOKEN_SIDE.pow(2)])
    }
}

fn cache(sizing: Sizing, max_tokens: usize) -> (ImageCache, impl Fn() -> usize) {
    let calls = Arc::new(AtomicUsize::new(0));
    (ImageCache::new(Box::new(Counter(calls.clone())), sizing, max_tokens), move || calls.load(Ordering::Relaxed))
}

#[test]
fn the_least_recently_used_image_makes_room() {
    let [a, b, c] = ["picture.png", "grey.png", "alpha.png"].map(open);
    let (cache, calls) = cache(sizing(1, 64), 2 * sizing(1, 64).grid(a.width(), a.height()).tokens());
    let is_encoded = |file: &ImageFile| cache.encode(file).unwrap().time.is_some();
    assert_eq!([&a, &b, &a, &c].map(is_encoded), [true, true, false, true]);
    assert_eq!([&a, &b, &c].map(|file| cache.get(file).is_some()), [true, false, true]);
    assert_eq!(calls(), 3);
}

#[test]
fn an_image_that_many_ask_for_at_once_is_encoded_once() {
    let ((cache, calls), file) = (cache(sizing(256, 512), 512), open("picture.png"));
    std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| cache.encode(&file).unwrap()))));
    assert_eq!(calls(), 1);
}

#[test]
fn an_id_depends_on_the_file_and_on_its_grid() {
    let id = |name, min_tokens| *cache(sizing(min_tokens, 64), 64).0.encode(&open(name)).unwrap().image.id();
    assert_eq!(id("picture.png", 1), id("picture.png", 2));
    assert_ne!(id("picture.png", 1), id("picture.png", 32));
    assert_ne!(id("picture.png", 1), id("grey.png", 1));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(24), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_grid_is_never_empty_or_over_the_maximum(
        (width, height) in (1..9000usize, 1..9000usize),
        (min_tokens, max_tokens) in (0..80usize, 1..80usize),
    ) {
        let tokens = sizing(min_tokens, max_tokens).grid(width, height).tokens();
        prop_assert!((1..=max_tokens).contains(&tokens), "{tokens}");
    }

    #[test]
    fn a_damaged_file_gives_an_error_or_a_whole_picture(
        (name, ..) in select(&VARIANTS),
        changes in prop::collection::vec((any::<Index>(), any::<bool>(), any::<u8>()), 1..4),
    ) {
        const HEADER_BYTES: usize = 200;
        /// A changed header may claim any size, and decoding a large one would take seconds.
        const FEW_PIXELS: usize = 1 << 16;
        let mut bytes = bytes(name);
        for (place, is_in_header, byte) in changes {
            let at = place.index(if is_in_header { HEADER_BYTES.min(bytes.len()) } else { bytes.len() });
            bytes[at] = byte;
        }
        let file = ImageFile::new(bytes).ok().filter(|file| file.width() * file.height() <= FEW_PIXELS);
        if let Some(pixels) = file.and_then(|file| sizing(1, 4).pixels(&file).ok()) {
            prop_assert_eq!(pixels.rgb.len(), 3 * pixels.width * pixels.height);
        }
    }
}
