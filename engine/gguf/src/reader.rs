//! Opening a model: one file, or a set of shards named by any of them.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{Mmap, MmapMut, UncheckedAdvice};

use crate::{AnyFormat, AnyTensorEntry, Error, Format, Metadata, layouts, parse, scales};

/// A tensor in a mapped file. Clones share the mapping and keep it alive.
#[derive(Clone)]
pub struct Tensor {
    entry: Arc<AnyTensorEntry>,
    file: Arc<Mmap>,
    range: Range<usize>,
    /// What is mapped. None if the mapping is memory of its own, which nothing could read back.
    source: Option<Arc<File>>,
    scales: Option<Arc<[f32]>>,
}

impl Tensor {
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    pub(crate) fn rename(&mut self, name: String) {
        Arc::make_mut(&mut self.entry).name = name;
    }

    /// The contiguous dimension first.
    pub fn dims(&self) -> &[usize] {
        &self.entry.dims
    }

    /// Panics if [`Format`] lacks it, which only a file from [`Gguf::open_any_format`] can bring about.
    pub fn format(&self) -> Format {
        self.any_format().fixed().expect("the formats of `Gguf::open_any_format` are told by `any_format`")
    }

    pub fn any_format(&self) -> AnyFormat {
        self.entry.format
    }

    /// What the stored values of each of its matrices must be multiplied by, if it has a `.scale` tensor.
    pub fn scales(&self) -> Option<&[f32]> {
        self.scales.as_deref()
    }

    pub(crate) fn set_scales(&mut self, scales: Vec<f32>) {
        self.scales = Some(scales.into());
    }

    pub fn bytes(&self) -> &[u8] {
        &self.file[self.range.clone()]
    }

    /// Takes the bytes at these addresses out of the process's resident memory. They are read again if they are used again.
    pub fn release(&self, addresses: Range<usize>) {
        let start = addresses.start.wrapping_sub(self.file.as_ptr().addr());
        if self.source.is_some() && self.range.contains(&start) && addresses.len() <= self.range.end - start {
            // SAFETY: the mapping is shared and read-only, so dropping its pages changes nothing that can be seen.
            unsafe { self.file.unchecked_advise_range(UncheckedAdvice::DontNeed, start, addresses.len()) }.ok();
        }
    }

    /// Copies some of [`Self::bytes`] without making their pages resident in this process. Panics if they are out of range.
    pub fn read_bytes(&self, start: usize, to: &mut [u8]) {
        let mapped = &self.bytes()[start..][..to.len()];
        let is_read =
            self.source.as_ref().is_some_and(|file| file.read_exact_at(to, (self.range.start + start) as u64).is_ok());
        if !is_read {
            to.copy_from_slice(mapped);
        }
    }

    /// A copy of some rows of a matrix, in its format. Panics if one is out of range.
    pub fn select_rows(&self, rows: &[usize]) -> io::Result<Self> {
        let row_bytes = self.any_format().bytes(self.dims()[0]);
        let mut copy = MmapMut::map_anon(rows.len() * row_bytes)?;
        for (place, row) in copy.chunks_mut(row_bytes).zip(rows) {
            place.copy_from_slice(&self.bytes()[row * row_bytes..][..row_bytes]);
        }
        let entry = AnyTensorEntry { dims: vec![self.dims()[0], rows.len()], ..(*self.entry).clone() };
        let (range, scales) = (0..copy.len(), self.scales.clone());
        Ok(Self { entry: entry.into(), range, file: copy.make_read_only()?.into(), source: None, scales })
    }

    /// A matrix of F32 that lies in no file.
    pub fn from_rows(name: &str, columns: usize, values: &[f32]) -> io::Result<Self> {
        let mut copy = MmapMut::map_anon(size_of_val(values))?;
        for (place, value) in copy.as_chunks_mut().0.iter_mut().zip(values) {
            *place = value.to_le_bytes();
        }
        let entry =
            AnyTensorEntry { name: name.into(), dims: vec![columns, values.len() / columns], format: AnyFormat::F32 };
        Ok(Self {
            entry: entry.into(),
            range: 0..copy.len(),
            file: copy.make_read_only()?.into(),
            source: None,
            scales: None,
        })
    }

    /// With its [scales](Self::scales) applied.
    pub fn decode(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.dims().iter().product()];
        self.any_format().decode(self.bytes(), &mut values);
        let matrices = values.chunks_mut(self.dims().iter().take(2).product());
        for (matrix, scale) in matrices.zip(self.scales().unwrap_or_default()) {
            matrix.iter_mut().for_each(|value| *value *= scale);
        }
        values
    }
}

pub struct Gguf {
    path: PathBuf,
    metadata: Metadata,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
}

impl Gguf {
    /// For programs that know only [`Format`] and nothing of [scales](Tensor::scales). It refuses the other formats, and
    /// lists a `.scale` tensor like any other.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = Self::read(path.as_ref())?;
        let Some(tensor) = file.tensors.iter().find(|tensor| tensor.any_format().fixed().is_none()) else {
            return Ok(file);
        };
        let AnyTensorEntry { name, format, .. } = &*tensor.entry;
        let problem =
            format!("tensor {name} has format {} ({format}), which needs Gguf::open_any_format", format.code());
        Err(damaged(&file.path, problem))
    }

    /// Reads every [`AnyFormat`]. A `.scale` tensor is not listed, but becomes its weights' [scales](Tensor::scales).
    pub fn open_any_format(path: impl AsRef<Path>) -> Result<Self, Error> {
        let Self { path, metadata, mut tensors, .. } = Self::read(path.as_ref())?;
        scales::attach(&mut tensors).map_err(|problem| damaged(&path, problem))?;
        Self::new(&path, metadata, tensors)
    }

    fn read(path: &Path) -> Result<Self, Error> {
        let (mut metadata, mut tensors) = read_file(path)?;
        let count: usize = metadata.optional("split.count")?.unwrap_or(1);
        if count > 1 {
            let ending = format!("-{:05}-of-{count:05}.gguf", metadata.required::<usize>("split.no")? + 1);
            let stem = path.to_str().and_then(|name| name.strip_suffix(&ending)).ok_or_else(|| {
                damaged(path, format!("this is one of {count} shards, so its name must end in {ending}"))
            })?;
            tensors.clear();
            for index in 0..count {
                let shard = PathBuf::from(format!("{stem}-{:05}-of-{count:05}.gguf", index + 1));
                if !shard.exists() {
                    return Err(damaged(&shard, format!("shard {} of {count} is missing", index + 1)));
                }
                let (keys, more) = read_file(&shard)?;
                if keys.optional("split.no")? != Some(index) || keys.optional("split.count")? != Some(count) {
                    return Err(damaged(&shard, format!("its header is not that of shard {} of {count}", index + 1)));
                }
                if index == 0 {
                    metadata = keys;
                }
                tensors.extend(more);
            }
            let expected = metadata.optional("split.tensors.count")?.unwrap_or(tensors.len());
            if expected != tensors.len() {
                return Err(damaged(path, format!("the shards hold {} tensors of {expected}", tensors.len())));
            }
        }
        layouts::standardise(&mut metadata, &mut tensors).map_err(|problem| damaged(path, problem))?;
        Self::new(path, metadata, tensors)
    }

    fn new(path: &Path, metadata: Metadata, tensors: Vec<Tensor>) -> Result<Self, Error> {
        let mut by_name = HashMap::new();
        for (index, tensor) in tensors.iter().enumerate() {
            if by_name.insert(tensor.name().to_owned(), index).is_some() {
                return Err(damaged(path, format!("tensor {} appears twice", tensor.name())));
            }
        }
        Ok(Self { path: path.into(), metadata, tensors, by_name })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Changes are not written to the file.
    pub fn metadata_mut(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// Takes a tensor out of those that are listed, but not out of the file.
    pub fn take_tensor(&mut self, name: &str) -> Option<Tensor> {
        let taken = self.by_name.remove(name)?;
        self.by_name.values_mut().filter(|index| **index > taken).for_each(|index| *index -= 1);
        Some(self.tensors.remove(taken))
    }
}

fn damaged(path: &Path, problem: String) -> Error {
    Error::Damaged { path: path.into(), problem }
}

fn read_file(path: &Path) -> Result<(Metadata, Vec<Tensor>), Error> {
    // Asked first because opening a pipe would wait for a writer.
    if !path.metadata().map_err(Error::io(path))?.is_file() {
        return Err(Error::io(path)(io::Error::other("this is not a regular file")));
    }
    let source = Arc::new(File::open(path).map_err(Error::io(path))?);
    // SAFETY: the mapping is only read. It is sound while no other process rewrites the file in place; our own
    // writer replaces files by renaming.
    let file = Arc::new(unsafe { Mmap::map(&*source) }.map_err(Error::io(path))?);
    let header = parse::header(&file).map_err(|problem| damaged(path, problem))?;
    let tensors = header.tensors.into_iter();
    Ok((
        header.metadata,
        tensors
            .map(|(entry, range)| Tensor {
                entry: entry.into(),
                file: file.clone(),
                range,
                source: Some(source.clone()),
                scales: None,
            })
            .collect(),
    ))
}
