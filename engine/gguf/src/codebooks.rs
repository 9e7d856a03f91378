//! The codebooks of the IQ formats, as ggml defines them. In each text file a word is a codeword, and each of its
//! digits picks a level.

pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of the 4-bit floats.
pub const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

pub static IQ1: [[i8; 8]; 2048] = read(include_bytes!("codebooks/iq1.txt"), &[-1, 0, 1]);
pub static IQ2_XXS: [[i8; 8]; 256] = read(include_bytes!("codebooks/iq2_xxs.txt"), &[8, 25, 43]);
pub static IQ2_XS: [[i8; 8]; 512] = read(include_bytes!("codebooks/iq2_xs.txt"), &[8, 25, 43]);
pub static IQ2_S: [[i8; 8]; 1024] = read(include_bytes!("codebooks/iq2_s.txt"), &[8, 25, 43]);
pub static IQ3_XXS: [[i8; 4]; 256] = read(include_bytes!("codebooks/iq3_xxs.txt"), &[4, 12, 20, 28, 36, 44, 52, 62]);
pub static IQ3_S: [[i8; 4]; 512] = read(include_bytes!("codebooks/iq3_s.txt"), &[1, 3, 5, 7, 9, 11, 13, 15]);

const fn read<const WIDTH: usize, const COUNT: usize>(text: &[u8], levels: &[i8]) -> [[i8; WIDTH]; COUNT] {
    let mut book = [[0; WIDTH]; COUNT];
    let (mut at, mut digits) = (0, 0);
    while at < text.len() {
        if text[at].is_ascii_digit() {
            book[digits / WIDTH][digits % WIDTH] = levels[(text[at] - b'0') as usize];
            digits += 1;
        }
        at += 1;
    }
    assert!(digits == WIDTH * COUNT);
    book
}
