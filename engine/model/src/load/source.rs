//! Checked access to a file's keys and tensors, which notes what was read so that the rest can be refused.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;

use pronghorn_gguf::{FromValue, Gguf, Tensor};

use super::{LoadError, Result};
use crate::Matrix;

/// Far above any real size, and low enough that the product of three cannot overflow.
const LARGEST_SIZE: usize = 1 << 20;
/// The ends of the names of tensors that say how to round activations, keys and values to floats of 4 or 8 bits. They
/// cancel out of the model's arithmetic, and no backend rounds in that way.
const CALIBRATIONS: [&str; 3] = [".input_scale", ".k_scale", ".v_scale"];

pub fn is_calibration(name: &str) -> bool {
    CALIBRATIONS.iter().any(|ending| name.ends_with(ending))
}

pub struct Source<'a> {
    file: &'a Gguf,
    architecture: &'a str,
    read: RefCell<HashSet<&'a str>>,
    pub width: usize,
    pub streams: usize,
}

impl<'a> Source<'a> {
    pub fn new(file: &'a Gguf, architecture: &'a str) -> Result<Self> {
        let mut source = Self { file, architecture, read: RefCell::default(), width: 0, streams: 1 };
        source.width = source.size("embedding_length")?;
        if architecture == "qwen4exp" {
            source.streams = source.size("hyper_connection.count")?;
        }
        Ok(source)
    }

    pub fn require(&self, holds: bool, problem: &str) -> Result<()> {
        holds.then_some(()).ok_or_else(|| LoadError::Inconsistent(problem.into()))
    }

    /// Keys are named without the architecture's prefix.
    pub fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.file.metadata().optional(&format!("{}.{key}", self.architecture))?)
    }

    pub fn required<T: FromValue>(&self, key: &str) -> Result<T> {
        Ok(self.file.metadata().required(&format!("{}.{key}", self.architecture))?)
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        let size = self.required(key)?;
        let largest = if key == "context_length" { usize::MAX } else { LARGEST_SIZE };
        self.require((1..=largest).contains(&size), &format!("{}.{key} cannot be {size}", self.architecture))?;
        Ok(size)
    }

    pub fn size_or(&self, key: &str, default: usize) -> Result<usize> {
        if self.optional::<usize>(key)?.is_some() { self.size(key) } else { Ok(default) }
    }

    pub fn number(&self, key: &str, default: Option<f32>) -> Result<f32> {
        let number = self.optional(key)?.or(default).map_or_else(|| self.required(key), Ok)?;
        self.require(number > 0.0 && number.is_finite(), &format!("{}.{key} cannot be {number}", self.architecture))?;
        Ok(number)
    }

    pub fn item<T: Copy>(&self, key: &str, items: &[T], layer: usize) -> Result<T> {
        let missing = || LoadError::Inconsistent(format!("{}.{key} has no entry for block {layer}", self.architecture));
        items.get(layer).copied().ok_or_else(missing)
    }

    /// `stem` is a tensor's name without `.weight`.
    pub fn has(&self, stem: &str) -> bool {
        self.has_tensor(&format!("{stem}.weight"))
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.file.tensor(name).is_some()
    }

    pub fn tensor(&self, name: &str) -> Result<&'a Tensor> {
        let tensor =
            self.file.tensor(name).ok_or_else(|| LoadError::Inconsistent(format!("tensor {name} is missing")))?;
        self.read.borrow_mut().insert(tensor.name());
        Ok(tensor)
    }

    fn shaped(&self, name: &str, dims: &[usize]) -> Result<&'a Tensor> {
        let tensor = self.tensor(name)?;
        let padded = |dims: &[usize]| std::array::from_fn::<_, 4, _>(|axis| dims.get(axis).copied().unwrap_or(1));
        let problem = format!("tensor {name} has shape {:?}, but the metadata implies {dims:?}", tensor.dims());
        self.require(padded(tensor.dims()) == padded(dims), &problem)?;
        Ok(tensor)
    }

    pub fn vector(&self, name: &str, dims: &[usize]) -> Result<Vec<f32>> {
        Ok(self.shaped(name, dims)?.decode())
    }

    pub fn matrix(&self, stem: &str, columns: usize, rows: usize) -> Result<Matrix> {
        self.matrices(stem, columns, rows, 1)
    }

    pub fn embedding(&self, stem: &str, vocabulary: usize) -> Result<Matrix> {
        let embedding = self.matrix(stem, self.width, vocabulary)?;
        match embedding.scales() {
            Some(_) => Err(LoadError::Unsupported(format!("tensor {stem}.scale, a scale on an embedding,"))),
            None => Ok(embedding),
        }
    }

    pub fn matrices(&self, stem: &str, columns: usize, rows: usize, count: usize) -> Result<Matrix> {
        let dims = [columns, rows, count];
        Ok(Matrix::new(self.shaped(&format!("{stem}.weight"), &dims[..if count > 1 { 3 } else { 2 }])?.clone()))
    }

    /// Matrices that are stored apart as `prefix` + their names, or as one tensor, `prefix` + `joined`.
    pub fn parts<const N: usize>(
        &self,
        (prefix, joined): (&str, &str),
        columns: usize,
        parts: [(&str, usize); N],
        count: usize,
    ) -> Result<[Matrix; N]> {
        let joined = format!("{prefix}{joined}");
        let total = parts.iter().map(|part| part.1).sum();
        let whole = self.has(&joined).then(|| self.matrices(&joined, columns, total, count)).transpose()?;
        let mut end = 0;
        let found = parts.iter().map(|&(name, rows)| {
            end += rows;
            match &whole {
                Some(whole) => Ok(whole.part(end - rows..end)),
                None => self.matrices(&format!("{prefix}{name}"), columns, rows, count),
            }
        });
        let found = found.collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| found[index].clone()))
    }

    /// Matrices whose rows are stored in `groups`, each with a run of every one of `runs` rows in turn. A matrix takes
    /// some of those runs: the first of them from all groups, and then the next.
    pub fn interleaved<const N: usize>(
        &self,
        stem: &str,
        groups: usize,
        runs: &[usize],
        taken: [Range<usize>; N],
    ) -> Result<[Matrix; N]> {
        let group_rows: usize = runs.iter().sum();
        let tensor = self.shaped(&format!("{stem}.weight"), &[self.width, groups * group_rows])?;
        let rows_of_run = |run: usize| {
            let start: usize = runs[..run].iter().sum();
            (0..groups).flat_map(move |group| (group * group_rows + start..).take(runs[run]))
        };
        let mut found = Vec::new();
        for runs in taken {
            let copy = tensor.select_rows(&runs.flat_map(rows_of_run).collect::<Vec<_>>());
            found.push(Matrix::new(copy.map_err(|error| LoadError::Inconsistent(format!("tensor {stem}: {error}")))?));
        }
        Ok(std::array::from_fn(|index| found[index].clone()))
    }

    /// `should_be_read` is given the number of a tensor's block, if it is in one.
    pub fn refuse_unread(&self, should_be_read: impl Fn(Option<usize>) -> bool) -> Result<()> {
        let read = self.read.borrow();
        let block = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
        let is_wanted =
            |name: &str| !name.starts_with("nextn.") && !is_calibration(name) && should_be_read(block(name));
        let unread = self.file.tensors().iter().map(Tensor::name).find(|name| !read.contains(name) && is_wanted(name));
        unread.map_or(Ok(()), |name| {
            Err(LoadError::Unsupported(format!("tensor {name} in a {} model", self.architecture)))
        })
    }
}
