//! Writing a version 3 file, on all cores, so that it appears whole or not at all.

use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rayon::prelude::*;

use crate::parse::DEFAULT_ALIGNMENT;
use crate::partial::Partial;
use crate::{AnyFormat, Error, Format, Metadata, Value};

/// About how much one call of `fill` produces.
const PIECE_BYTES: usize = 2 << 20;

/// An [`AnyTensorEntry`] that is limited to a [`Format`].
#[derive(Clone, Debug, PartialEq)]
pub struct TensorEntry {
    pub name: String,
    /// The contiguous dimension first.
    pub dims: Vec<usize>,
    pub format: Format,
}

impl TensorEntry {
    pub fn bytes(&self) -> usize {
        self.format.bytes(self.dims.iter().product())
    }

    pub fn any(&self) -> AnyTensorEntry {
        AnyTensorEntry { name: self.name.clone(), dims: self.dims.clone(), format: self.format.any() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AnyTensorEntry {
    pub name: String,
    /// The contiguous dimension first.
    pub dims: Vec<usize>,
    pub format: AnyFormat,
}

impl AnyTensorEntry {
    pub fn bytes(&self) -> usize {
        self.format.bytes(self.dims.iter().product())
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let Self { name, dims, format } = self;
        let weights = dims.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim));
        if dims.is_empty() || weights.is_none_or(|weights| weights == 0 || weights > 1 << 48) {
            return Err(format!("tensor {name} has the impossible shape {dims:?}"));
        }
        if !dims[0].is_multiple_of(format.block_weights()) {
            return Err(format!("tensor {name} has rows of {}, not a whole number of {format} blocks", dims[0]));
        }
        Ok(())
    }
}

/// Writes `tensors`, calling `fill(tensor index, first row, bytes of whole rows)` for their contents. The pieces are
/// the same whatever the number of cores.
pub fn write(
    path: &Path,
    metadata: &Metadata,
    tensors: &[TensorEntry],
    fill: impl Fn(usize, usize, &mut [u8]) + Sync,
) -> Result<(), Error> {
    write_any_format(path, metadata, &tensors.iter().map(TensorEntry::any).collect::<Vec<_>>(), fill)
}

/// As [`write()`].
pub fn write_any_format(
    path: &Path,
    metadata: &Metadata,
    tensors: &[AnyTensorEntry],
    fill: impl Fn(usize, usize, &mut [u8]) + Sync,
) -> Result<(), Error> {
    write_file(path, metadata, tensors, Some(&fill))
}

/// Writes a sparse file whose tensors are all zero bytes.
pub fn write_header(path: &Path, metadata: &Metadata, tensors: &[AnyTensorEntry]) -> Result<(), Error> {
    write_file(path, metadata, tensors, None)
}

type Fill<'a> = &'a (dyn Fn(usize, usize, &mut [u8]) + Sync);

fn write_file(path: &Path, metadata: &Metadata, tensors: &[AnyTensorEntry], fill: Option<Fill>) -> Result<(), Error> {
    let alignment = metadata.optional("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT).max(1);
    let mut header = [&b"GGUF"[..], &3u32.to_le_bytes()].concat();
    put_size(&mut header, tensors.len());
    put_size(&mut header, metadata.iter().len());
    for (key, value) in metadata.iter() {
        put_string(&mut header, key);
        header.extend(kind(value).to_le_bytes());
        put_value(&mut header, value);
    }
    let (mut pieces, mut offset) = (Vec::new(), 0);
    for (index, tensor) in tensors.iter().enumerate() {
        tensor.check().map_err(|problem| Error::Damaged { path: path.into(), problem })?;
        put_string(&mut header, &tensor.name);
        header.extend((tensor.dims.len() as u32).to_le_bytes());
        tensor.dims.iter().for_each(|&dim| put_size(&mut header, dim));
        header.extend(tensor.format.code().to_le_bytes());
        put_size(&mut header, offset);
        let row_bytes = tensor.format.bytes(tensor.dims[0]);
        let (rows, step) = (tensor.bytes() / row_bytes, PIECE_BYTES.div_ceil(row_bytes));
        for row in (0..rows).step_by(step) {
            pieces.push((index, row, offset + row * row_bytes, step.min(rows - row) * row_bytes));
        }
        offset += tensor.bytes().next_multiple_of(alignment);
    }
    let data_start = header.len().next_multiple_of(alignment);

    let write_all = || -> io::Result<()> {
        let partial = Partial::beside(path)?;
        let file = partial.file();
        file.set_len((data_start + offset) as u64)?;
        if let Some(fill) = fill {
            pieces.par_iter().try_for_each_init(Vec::new, |buffer, &(index, row, at, length)| {
                buffer.resize(length, 0);
                fill(index, row, buffer);
                file.write_all_at(buffer, (data_start + at) as u64)
            })?;
        }
        // The header goes last, so that what a killed process leaves behind is not a GGUF file under any name.
        file.write_all_at(&header, 0)?;
        partial.finish(path)
    };
    write_all().map_err(Error::io(path))
}

fn kind(value: &Value) -> u32 {
    match value {
        Value::U8(_) => 0,
        Value::I8(_) => 1,
        Value::U16(_) => 2,
        Value::I16(_) => 3,
        Value::U32(_) => 4,
        Value::I32(_) => 5,
        Value::F32(_) => 6,
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        Value::U64(_) => 10,
        Value::I64(_) => 11,
        Value::F64(_) => 12,
    }
}

fn put_size(out: &mut Vec<u8>, size: usize) {
    out.extend((size as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    put_size(out, text.len());
    out.extend(text.as_bytes());
}

fn put_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::U8(number) => out.push(*number),
        Value::I8(number) => out.extend(number.to_le_bytes()),
        Value::U16(number) => out.extend(number.to_le_bytes()),
        Value::I16(number) => out.extend(number.to_le_bytes()),
        Value::U32(number) => out.extend(number.to_le_bytes()),
        Value::I32(number) => out.extend(number.to_le_bytes()),
        Value::F32(number) => out.extend(number.to_le_bytes()),
        Value::U64(number) => out.extend(number.to_le_bytes()),
        Value::I64(number) => out.extend(number.to_le_bytes()),
        Value::F64(number) => out.extend(number.to_le_bytes()),
        Value::Bool(flag) => out.push(u8::from(*flag)),
        Value::String(text) => put_string(out, text),
        Value::Array(items) => {
            out.extend(items.first().map_or(4, kind).to_le_bytes());
            put_size(out, items.len());
            items.iter().for_each(|item| put_value(out, item));
        }
    }
}
