//! A saved slot. It has tokens and no cache, so it is small and any device can restore it, by computing them again.
//!
//! | Bytes | Holds |
//! |---|---|
//! | 8 | `PRONSLOT` |
//! | 4 | the version, 1; like every number, it is little-endian |
//! | 32 | the SHA-256 of the vocabulary |
//! | 4 | how many checkpoints there are |
//! | 4 each | the checkpoints, and then the tokens |
//! | 32 | the SHA-256 of all the bytes before |

use pronghorn_chat::Tokenizer;
use sha2::{Digest, Sha256};

use super::Sequence;

const MAGIC: &[u8; 8] = b"PRONSLOT";
const VERSION: u32 = 1;

pub type Fingerprint = [u8; 32];

pub fn fingerprint(tokenizer: &Tokenizer) -> Fingerprint {
    let mut digest = Sha256::new();
    for spelling in (0..tokenizer.vocabulary() as u32).map(|token| tokenizer.spelling(token)) {
        digest.update((spelling.len() as u32).to_le_bytes());
        digest.update(spelling);
    }
    digest.finalize().into()
}

pub fn encode(Sequence { tokens, checkpoints }: &Sequence, vocabulary: &Fingerprint) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), vocabulary].concat();
    let lengths = [checkpoints.len()].into_iter().chain(checkpoints.iter().copied()).map(|length| length as u32);
    bytes.extend(lengths.chain(tokens.iter().copied()).flat_map(u32::to_le_bytes));
    bytes.extend(Sha256::digest(&bytes));
    bytes
}

pub fn decode(bytes: &[u8], vocabulary: &Fingerprint) -> Result<Sequence, String> {
    const DAMAGED: &str = "it is damaged or cut short";
    let rest = bytes.strip_prefix(MAGIC).ok_or("it is not a slot that this server saved")?;
    let (&version, rest) = rest.split_first_chunk().ok_or(DAMAGED)?;
    if u32::from_le_bytes(version) != VERSION {
        return Err(format!("it has version {}, and only {VERSION} is known", u32::from_le_bytes(version)));
    }
    let (rest, checksum) = rest.split_last_chunk::<32>().ok_or(DAMAGED)?;
    if Sha256::digest(&bytes[..bytes.len() - checksum.len()])[..] != checksum[..] {
        return Err(DAMAGED.into());
    }
    let numbers = rest.strip_prefix(vocabulary).ok_or("it was saved from a model with another vocabulary")?;
    let numbers: Vec<u32> = numbers.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let (&count, rest) = numbers.split_first().ok_or(DAMAGED)?;
    let (checkpoints, tokens) = rest.split_at_checked(count as usize).ok_or(DAMAGED)?;
    Ok(Sequence { tokens: tokens.into(), checkpoints: checkpoints.iter().map(|&length| length as usize).collect() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_comes_back_and_any_change_to_its_file_is_refused() {
        let sequence = Sequence { tokens: vec![5, 6, 7], checkpoints: vec![2] };
        let bytes = encode(&sequence, &[1; 32]);
        assert_eq!(format!("{:x}", Sha256::digest(&bytes))[..16], *"45a327002d65f155", "version 1 must not change");
        assert_eq!(decode(&bytes, &[1; 32]), Ok(sequence));
        assert!(decode(&bytes, &[2; 32]).unwrap_err().contains("another vocabulary"));
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 2;
            let cause = ["not a slot", "not a slot", "version"].get(at / 4).unwrap_or(&"damaged");
            assert!(decode(&changed, &[1; 32]).unwrap_err().contains(cause));
            assert!(decode(&bytes[..at], &[1; 32]).is_err());
        }
    }
}
