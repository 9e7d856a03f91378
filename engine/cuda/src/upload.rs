//! Brings the weights to the card. Transfers go through two pinned buffers in turn, so that all cores fill one from the
//! file while the card takes the other and packs it into tiles.

use pronghorn_gguf::AnyFormat;
use pronghorn_model::Matrix;
use rayon::prelude::*;

use crate::Result;
use crate::driver::{Buffer, Gpu, HostMemory, Stream};
use crate::formats::Tiling;
use crate::kernels::Kernels;
use crate::launch::Launch;
use crate::layout::Order;

const TRANSFER_BYTES: usize = 32 << 20;

/// Packs `matrices` matrices, or some rows of one, that lie at `from` as the file has them.
pub fn pack(format: AnyFormat, [columns, rows, matrices]: [usize; 3], order: Order, from: u64, to: u64) -> Launch {
    let tiling = Tiling::of(format);
    let units = order.rows(rows) / 16 * columns.div_ceil(tiling.unit_columns());
    Launch::new("pack", [units, matrices], tiling.unit_columns() / 2)
        .constants([("HEAD", tiling.head), ("BODY", tiling.body), ("TABLE", tiling.table)])
        .constants([("RAGGED", (!columns.is_multiple_of(32)).into())])
        .define("Format", format.name())
        .argument("rows", rows)
        .argument("columns", columns)
        .argument("order", order as usize)
        .argument("file", from)
        .argument("tiles", to)
}

pub fn copy_on_all_cores(to: &mut [u8], from: &[u8]) {
    to.par_chunks_mut(1 << 19).zip(from.par_chunks(1 << 19)).for_each(|(to, from)| to.copy_from_slice(from));
}

/// Packed rows of one of a tensor's matrices, which lie on the card only until the next transfer.
pub struct Piece {
    pub matrix: usize,
    /// From the start of that matrix, packed.
    pub offset: usize,
    pub address: u64,
    pub bytes: usize,
}

/// Several whole matrices of a tensor, or some rows of one.
struct Transfer<'a> {
    slices: Vec<&'a [u8]>,
    /// In each slice.
    rows: usize,
    /// Of each slice.
    packed_bytes: usize,
}

pub struct Uploader<'a> {
    gpu: &'a Gpu,
    host: [HostMemory; 2],
    staging: Buffer,
    capacity: usize,
}

impl<'a> Uploader<'a> {
    pub fn new(gpu: &'a Gpu, matrices: impl Iterator<Item = (&'a Matrix, Order)>) -> Result<Self> {
        let indivisible = matrices.map(|(matrix, order)| match order {
            Order::ByStreams => matrix.total_bytes(),
            _ => 128 * matrix.row_bytes(),
        });
        let capacity = indivisible.fold(TRANSFER_BYTES, usize::max);
        Ok(Self { gpu, host: [gpu.pin(capacity)?, gpu.pin(capacity)?], staging: gpu.allocate(capacity)?, capacity })
    }

    /// Queues a copy of `slices`, which are of one length, end to end.
    fn send(&mut self, to: u64, slices: &[&[u8]]) -> Result<()> {
        let length = slices[0].len();
        self.host[0].bytes().par_chunks_mut(length).zip(slices).for_each(|(to, from)| copy_on_all_cores(to, from));
        self.gpu.finish()?;
        self.gpu.send(to, &self.host[0], length * slices.len())?;
        self.host.swap(0, 1);
        Ok(())
    }

    fn transfers<'b>(&self, to: u64, bytes: &'b [u8]) -> impl Iterator<Item = (u64, &'b [u8])> + use<'b> {
        (to..).step_by(self.capacity).zip(bytes.chunks(self.capacity))
    }

    pub fn bytes(&mut self, to: u64, bytes: &[u8]) -> Result<()> {
        self.transfers(to, bytes).try_for_each(|(to, transfer)| self.send(to, &[transfer]))
    }

    /// A matrix as the file has it.
    pub fn unpacked(&mut self, to: u64, matrix: &Matrix) -> Result<()> {
        self.transfers(to, matrix.bytes(0))
            .try_for_each(|(to, transfer)| self.send(to, &[transfer]).map(|()| self.done_with(matrix, &[transfer])))
    }

    /// Keeps the file out of the host's resident memory. Unmapping takes a while, so another thread does it.
    fn done_with(&self, matrix: &Matrix, slices: &[&[u8]]) {
        let (matrix, start) = (matrix.clone(), slices[0].as_ptr().addr());
        let end = slices[slices.len() - 1].as_ptr_range().end.addr();
        rayon::spawn(move || matrix.release(start..end));
    }

    fn divide<'b>(&self, matrix: &'b Matrix, order: Order) -> Vec<Transfer<'b>> {
        let row_bytes = matrix.row_bytes();
        let transfer = |slices: Vec<&'b [u8]>| {
            let rows = slices[0].len() / row_bytes;
            Transfer { slices, rows, packed_bytes: order.packed_bytes(matrix.any_format(), rows, matrix.columns()) }
        };
        let whole: Vec<&[u8]> = (0..matrix.count()).map(|index| matrix.bytes(index)).collect();
        match self.capacity / whole[0].len() {
            0 => {
                let step = self.capacity / (128 * row_bytes) * 128 * row_bytes;
                whole.iter().flat_map(|bytes| bytes.chunks(step)).map(|rows| transfer(vec![rows])).collect()
            }
            together => whole.chunks(together).map(|slices| transfer(slices.to_vec())).collect(),
        }
    }

    fn pack(&mut self, kernels: &Kernels, to: u64, matrix: &Matrix, order: Order, transfer: &Transfer) -> Result<()> {
        self.send(self.staging.address, &transfer.slices)?;
        self.done_with(matrix, &transfer.slices);
        let sizes = [matrix.columns(), transfer.rows, transfer.slices.len()];
        kernels.launch(
            self.gpu,
            Stream::Main,
            &pack(matrix.any_format(), sizes, order, self.staging.address, to),
            &|_| 0,
        )
    }

    pub fn tiles(&mut self, kernels: &Kernels, mut to: u64, matrix: &Matrix, order: Order) -> Result<()> {
        for transfer in self.divide(matrix, order) {
            self.pack(kernels, to, matrix, order, &transfer)?;
            to += (transfer.slices.len() * transfer.packed_bytes) as u64;
        }
        Ok(())
    }

    /// For tiles that do not stay together on the card. `deliver` queues the copies that take each piece to its home.
    pub fn tiles_in_pieces(
        &mut self,
        kernels: &Kernels,
        matrix: &Matrix,
        order: Order,
        mut deliver: impl FnMut(Piece) -> Result<()>,
    ) -> Result<()> {
        let matrix_bytes = order.packed_bytes(matrix.any_format(), matrix.rows(), matrix.columns());
        let transfers = self.divide(matrix, order);
        // The first transfer is the largest.
        let packed = self.gpu.allocate(transfers[0].slices.len() * transfers[0].packed_bytes)?;
        let mut done = 0;
        for transfer in transfers {
            self.pack(kernels, packed.address, matrix, order, &transfer)?;
            let bytes = transfer.packed_bytes;
            for address in (packed.address..).step_by(bytes).take(transfer.slices.len()) {
                deliver(Piece { matrix: done / matrix_bytes, offset: done % matrix_bytes, address, bytes })?;
                done += bytes;
            }
        }
        self.gpu.finish()
    }
}

impl Drop for Uploader<'_> {
    fn drop(&mut self) {
        self.gpu.finish().ok();
    }
}
