// Repacks rows as the file has them into tiles. A block makes one unit; y is the matrix, when there are several.
#include "input.cuh"
#include "tile.cuh"

static_assert(Format::HEAD == HEAD && Format::BODY == BODY && Format::TABLE == TABLE, "src/formats.rs disagrees");

// As in src/layout.rs.
enum Order { NATURAL, AS_INPUT, BY_STREAMS };

// The file's row, or one past its last for padding.
DEVICE int source_of(int row, int rows, Order order) {
    if (order != BY_STREAMS) {
        return order == AS_INPUT ? input_column(row) : row;
    }
    // The gated residual's rows are stream after stream. Here a lane's four rows are one column of the four streams.
    const int column = input_column(row / 32 * 8 + row % 16 / 2);
    return column < rows / 4 ? (row % 32 / 16 * 2 + row % 2) * (rows / 4) + column : rows;
}

// A RAGGED row, which must be of floats, ends within a run. The rest of that run is zeros.
DEVICE Run<Format> read_run(const Args& args, u64 row, int run) {
    const u64 row_bytes = (u64)args.columns.number() * Format::BLOCK_BYTES / (32 * Format::BLOCK_RUNS);
    const u8* stored = (const u8*)args.file + row * row_bytes;
    if constexpr (RAGGED) {
        alignas(4) u8 filled[Format::BLOCK_BYTES];
        for (int i = 0; i < Format::BLOCK_BYTES; i++) {
            const int at = run * Format::BLOCK_BYTES + i;
            filled[i] = at < row_bytes ? stored[at] : 0;
        }
        return Run<Format>::from_file(filled, 0);
    } else {
        return Run<Format>::from_file(stored, run);
    }
}

KERNEL(pack) {
    constexpr int RUNS = UNIT_COLUMNS<Format> / 32;
    const int rows = args.rows.number();
    const int runs = divide_up(args.columns.number(), 32);
    const int units = divide_up(runs, RUNS);
    const int row = blockIdx.x / units * 16 + threadIdx.x / RUNS;
    const int run = blockIdx.x % units * RUNS + threadIdx.x % RUNS;
    const int source = source_of(row, rows, (Order)args.order.number());

    Run<Format> packed;
    if (source < rows && run < runs) {
        packed = read_run(args, (u64)blockIdx.y * rows + source, run);
    }
    packed.index = run % RUNS;
    packed.store((u8*)args.tiles + ((u64)blockIdx.y * gridDim.x + blockIdx.x) * TILE_BYTES<Format>, row % 16);
}
