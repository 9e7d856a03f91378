//! A kernel launch as plain data. The kernel's constants and its `Args` are written from this, so the two sides of a
//! launch cannot disagree on a name or an order.

use std::fmt::Write;

use crate::scratch::Scratch;

/// What the driver keeps of shared memory for each block.
pub const RESERVED_SHARED_BYTES: usize = 1024;

/// An allocation that does not exist yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Region {
    Weights,
    /// Matrices that kernels read across the link.
    HostWeights,
    /// A layer's experts, but for those that are fixed on the card.
    HostExperts(usize),
    NgramTable,
    /// Every layer's own slots of the expert cache.
    ExpertSlots,
    /// The expert cache's staging buffers.
    Staging,
    /// Pinned on the host: what the card asks for out of memory that is not pinned.
    Requests,
    /// Pinned on the host: the answers to those requests.
    Bounce,
    Cache,
    State,
    /// The step descriptor.
    Step,
    /// Pinned on the host.
    Samples,
    Scratch(Scratch),
    /// Scratch memory for inputs of this many columns alone, so that their padding stays zero.
    Padded(Scratch, usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Argument {
    Bits(u64),
    Address(Region, usize),
}

impl Argument {
    pub const NULL: Self = Self::Bits(0);

    pub fn offset_by(self, bytes: usize) -> Self {
        match self {
            Self::Bits(address) => Self::Bits(address + bytes as u64),
            Self::Address(region, offset) => Self::Address(region, offset + bytes),
        }
    }
}

impl From<usize> for Argument {
    fn from(number: usize) -> Self {
        Self::Bits(number as u64)
    }
}

impl From<u64> for Argument {
    fn from(bits: u64) -> Self {
        Self::Bits(bits)
    }
}

impl From<f32> for Argument {
    fn from(number: f32) -> Self {
        Self::Bits(number.to_bits().into())
    }
}

impl From<Region> for Argument {
    fn from(region: Region) -> Self {
        Self::Address(region, 0)
    }
}

/// One compiled form of a kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The name of its file and of its function.
    pub kernel: &'static str,
    constants: Vec<(&'static str, usize)>,
    macros: Vec<(&'static str, String)>,
    /// With the lengths of those that are arrays.
    fields: Vec<(&'static str, Option<usize>)>,
}

impl Variant {
    pub fn constant(&self, name: &str) -> Option<usize> {
        self.constants.iter().find(|constant| constant.0 == name).map(|constant| constant.1)
    }

    pub fn source(&self) -> String {
        let mut text = String::from("#include \"common.cuh\"\n");
        self.constants.iter().for_each(|(name, value)| _ = writeln!(text, "constexpr int {name} = {value};"));
        self.macros.iter().for_each(|(name, value)| _ = writeln!(text, "#define {name} {value}"));
        text += "struct Args {\n";
        for (name, length) in &self.fields {
            _ = writeln!(text, "    Any {name}{};", length.map(|length| format!("[{length}]")).unwrap_or_default());
        }
        text + &format!("}};\n#include \"{}.cu\"\n", self.kernel)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub blocks: [usize; 2],
    pub threads: usize,
    pub shared_bytes: usize,
}

/// What a launch has to move, for profiles.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub fixed: usize,
    pub per_sequence: usize,
    /// For each key that the decode attention kernel reads.
    pub per_key: usize,
    /// Of all the experts, and the share of them that one token uses.
    pub routed: (usize, f64),
}

#[derive(Clone, Debug)]
pub struct Launch {
    pub label: &'static str,
    pub variant: Variant,
    pub geometry: Geometry,
    pub arguments: Vec<Argument>,
    pub traffic: Traffic,
    /// Whether it may start before the launch before it has ended.
    pub starts_early: bool,
    /// The start and size of memory that it reads only once, and that should therefore be first to leave the L2 cache.
    pub read_once: Option<(Argument, usize)>,
}

impl Launch {
    pub fn new(kernel: &'static str, blocks: [usize; 2], threads: usize) -> Self {
        Self {
            label: kernel,
            variant: Variant { kernel, constants: vec![("RESIDENT", 1), ("THREADS", threads)], ..Variant::default() },
            geometry: Geometry { blocks, threads, shared_bytes: 0 },
            arguments: Vec::new(),
            traffic: Traffic::default(),
            starts_early: false,
            read_once: None,
        }
    }

    pub fn label(self, label: &'static str) -> Self {
        Self { label, ..self }
    }

    pub fn traffic(self, traffic: Traffic) -> Self {
        Self { traffic, ..self }
    }

    /// Limits the registers so that this many blocks fit a multiprocessor.
    pub fn resident(mut self, blocks: usize) -> Self {
        self.variant.constants[0].1 = blocks;
        self
    }

    pub fn shared(mut self, bytes: usize) -> Self {
        self.geometry.shared_bytes = bytes;
        self
    }

    pub fn constants<const N: usize>(mut self, constants: [(&'static str, usize); N]) -> Self {
        self.variant.constants.extend(constants);
        self
    }

    pub fn define(mut self, name: &'static str, text: impl Into<String>) -> Self {
        self.variant.macros.push((name, text.into()));
        self
    }

    /// A macro for `#if`.
    pub fn switch(self, name: &'static str, on: bool) -> Self {
        self.define(name, if on { "1" } else { "0" })
    }

    pub fn argument(mut self, name: &'static str, value: impl Into<Argument>) -> Self {
        self.variant.fields.push((name, None));
        self.arguments.push(value.into());
        self
    }

    /// Takes on those constants and arguments of `other` that it lacks, so that it can do that launch's work too.
    pub fn absorb(mut self, other: &Self) -> Self {
        for &(name, value) in &other.variant.constants {
            if self.variant.constant(name).is_none() {
                self.variant.constants.push((name, value));
            }
        }
        let mut arguments = other.arguments.iter().copied();
        for &(name, length) in &other.variant.fields {
            let values: Vec<_> = arguments.by_ref().take(length.unwrap_or(1)).collect();
            if !self.has_argument(name) {
                self.variant.fields.push((name, length));
                self.arguments.extend(values);
            }
        }
        self
    }

    pub fn has_argument(&self, name: &str) -> bool {
        self.variant.fields.iter().any(|field| field.0 == name)
    }

    fn index_of(&self, name: &str) -> usize {
        let earlier = self.variant.fields.iter().take_while(|field| field.0 != name);
        earlier.map(|field| field.1.unwrap_or(1)).sum()
    }

    #[cfg(test)]
    pub fn argument_named(&self, name: &str) -> Argument {
        self.arguments[self.index_of(name)]
    }

    /// Gives an argument that the launch already has another value.
    pub fn set_argument(&mut self, name: &str, value: impl Into<Argument>) {
        let index = self.index_of(name);
        self.arguments[index] = value.into();
    }

    pub fn array<T: Into<Argument>>(mut self, name: &'static str, values: impl IntoIterator<Item = T>) -> Self {
        let before = self.arguments.len();
        self.arguments.extend(values.into_iter().map(Into::into));
        self.variant.fields.push((name, Some(self.arguments.len() - before)));
        self
    }
}
