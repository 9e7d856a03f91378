//! The header of one file. No count is trusted: each is checked against the bytes left before anything is allocated.

use std::ops::Range;

use crate::{AnyFormat, AnyTensorEntry, Metadata, Value};

pub const DEFAULT_ALIGNMENT: usize = 32;
/// Far above any real file (a vocabulary has a quarter of a million items), and small enough to hold in memory.
const MAX_VALUES: usize = 1 << 22;
const MAX_TENSORS: usize = 1 << 20;
const MAX_STRING_BYTES: usize = 1 << 26;

type Result<T> = std::result::Result<T, String>;

pub struct Header {
    pub metadata: Metadata,
    /// Each tensor, and where its bytes are in the file.
    pub tensors: Vec<(AnyTensorEntry, Range<usize>)>,
}

/// Whether these first bytes of a file include all of a sound header.
pub fn holds_header(start: &[u8]) -> bool {
    listing(start).is_ok()
}

/// A header as it is stored.
struct Listing {
    metadata: Metadata,
    /// Each with its offset in the data.
    entries: Vec<(AnyTensorEntry, usize)>,
    bytes: usize,
}

fn listing(file: &[u8]) -> Result<Listing> {
    if file.starts_with(b"version https://git-lfs") {
        return Err("this is a Git LFS pointer, not the model; fetch the file with `git lfs pull`".into());
    }
    let mut cursor = Cursor { rest: file, values_left: MAX_VALUES };
    if cursor.array().ok() != Some(*b"GGUF") {
        return Err("this is not a GGUF file".into());
    }
    match cursor.u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 2 | 3) => return Err("big-endian files are not supported".into()),
        version => return Err(format!("GGUF version {version} is not supported, only 2 and 3")),
    }
    let tensor_count = cursor.count("tensors", MAX_TENSORS)?;
    let mut metadata = Metadata::default();
    for _ in 0..cursor.count("metadata keys", MAX_TENSORS)? {
        let key = cursor.string()?;
        let kind = cursor.u32()?;
        let value = cursor.value(kind).map_err(|problem| format!("in metadata key {key}: {problem}"))?;
        if metadata.insert(&key, value).is_some() {
            return Err(format!("metadata key {key} appears twice"));
        }
    }
    let entries = (0..tensor_count).map(|_| cursor.tensor()).collect::<Result<Vec<_>>>()?;
    Ok(Listing { metadata, entries, bytes: file.len() - cursor.rest.len() })
}

pub fn header(file: &[u8]) -> Result<Header> {
    let Listing { metadata, entries, bytes } = listing(file)?;
    let alignment = metadata.optional("general.alignment").map_err(|error| error.to_string())?;
    let alignment: usize = alignment.unwrap_or(DEFAULT_ALIGNMENT);
    if !alignment.is_power_of_two() {
        return Err(format!("the alignment, {alignment}, is not a power of two"));
    }
    let data_start = bytes.next_multiple_of(alignment);
    let tensors = entries.into_iter().map(|(entry, offset)| {
        let start = data_start.saturating_add(offset);
        let end = start.saturating_add(entry.bytes());
        if end > file.len() {
            let (name, size) = (&entry.name, file.len());
            return Err(format!("the file is cut short: tensor {name} ends at byte {end} of {size}; fetch it again"));
        }
        Ok((entry, start..end))
    });
    Ok(Header { metadata, tensors: tensors.collect::<Result<_>>()? })
}

struct Cursor<'a> {
    rest: &'a [u8],
    values_left: usize,
}

impl Cursor<'_> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or("the file is cut short inside its header")?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        self.array().map(|bytes| u64::from_le_bytes(bytes).try_into().unwrap_or(usize::MAX))
    }

    fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        match self.size()? {
            count if count > limit => Err(format!("the file is damaged: it claims {count} {what}")),
            count if count > self.rest.len() => Err(format!("the file is cut short: it cannot hold {count} {what}")),
            count => Ok(count),
        }
    }

    fn string(&mut self) -> Result<String> {
        let length = self.count("bytes of text", MAX_STRING_BYTES)?;
        let (text, rest) = self.rest.split_at(length);
        self.rest = rest;
        Ok(String::from_utf8_lossy(text).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => Value::U8(u8::from_le_bytes(self.array()?)),
            1 => Value::I8(i8::from_le_bytes(self.array()?)),
            2 => Value::U16(u16::from_le_bytes(self.array()?)),
            3 => Value::I16(i16::from_le_bytes(self.array()?)),
            4 => Value::U32(self.u32()?),
            5 => Value::I32(i32::from_le_bytes(self.array()?)),
            6 => Value::F32(f32::from_le_bytes(self.array()?)),
            7 => Value::Bool(self.array::<1>()? != [0]),
            8 => Value::String(self.string()?),
            9 => {
                let item = self.u32()?;
                if item == 9 {
                    return Err("lists of lists are not supported".into());
                }
                let count = self.count("items", self.values_left)?;
                self.values_left -= count;
                Value::Array((0..count).map(|_| self.value(item)).collect::<Result<_>>()?)
            }
            10 => Value::U64(u64::from_le_bytes(self.array()?)),
            11 => Value::I64(i64::from_le_bytes(self.array()?)),
            12 => Value::F64(f64::from_le_bytes(self.array()?)),
            _ => return Err(format!("{kind} is not a type of value")),
        })
    }

    fn tensor(&mut self) -> Result<(AnyTensorEntry, usize)> {
        let name = self.string()?;
        let rank = self.u32()?;
        if !(1..=4).contains(&rank) {
            return Err(format!("tensor {name} claims {rank} dimensions"));
        }
        let dims = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        let format = AnyFormat::from_code(self.u32()?).map_err(|format| format!("tensor {name} has {format}"))?;
        let entry = AnyTensorEntry { name, dims, format };
        entry.check()?;
        Ok((entry, self.size()?))
    }
}
