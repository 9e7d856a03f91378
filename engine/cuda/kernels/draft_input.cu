// The input of the draft block's projection: a token's normalised embedding, and then one stream of the normalised
// hidden state of the token before it. A block is one stream of one token.
//
// `hidden` has what add_norm made of the last residual. A slot keeps a RING of such rows by position, for each piece's
// first token. When FILLING the cache, other tokens take the row before their own. A draft's FIRST pass reads the ring,
// and each later one takes its own row, which the pass before it left.
#include "embedding.cuh"
#include "input.cuh"
#include "step.cuh"

constexpr int PAIRS = WIDTH / 2;
constexpr int EACH = divide_up(PAIRS, THREADS);

// Normalises WIDTH values, of which this thread has EACH pairs in the order of a matmul's input, and stores them.
DEVICE void store_normalised(const Args& args, const float2 (&values)[EACH], const float* norm, u32* out) {
    float squares = 0;
    UNROLL for (const float2 pair : values) {
        squares += pair.x * pair.x + pair.y * pair.y;
    }
    const float factor = rsqrtf(block_reduce(squares, Sum()) / WIDTH + args.epsilon.real());
    ToHalves to_halves{args.saturations};
    UNROLL for (int i = 0; i < EACH; i++) {
        if (const int pair = i * THREADS + threadIdx.x; pair < PAIRS) {
            const float2 weights = *(const float2*)(norm + input_column(2 * pair));
            out[pair] = to_halves(values[i].x * factor * weights.x, values[i].y * factor * weights.y);
        }
    }
}

DEVICE void store_embedding(const Args& args, int id, u32* out) {
    __shared__ u32 embedding[PAIRS];
    decode_embedding(args, id, [&](int column, const u32(&pairs)[4]) {
        UNROLL for (int i = 0; i < 4; i++) {
            embedding[column / 2 + i] = pairs[i];
        }
    });
    __syncthreads();
    float2 values[EACH] = {};
    UNROLL for (int i = 0; i < EACH; i++) {
        if (const int pair = i * THREADS + threadIdx.x; pair < PAIRS) {
            const u32 both = embedding[input_column(2 * pair) / 2];
            values[i] = {low_half(both), high_half(both)};
        }
    }
    store_normalised(args, values, args.embedding_norm, out);
}

KERNEL(draft_input) {
    const Step* step = args.step;
    const int row = blockIdx.x / STREAMS;
    const int stream = blockIdx.x % STREAMS;
    const Token token = step->find(step->tokens, row);
    const Piece piece = step->find(step->pieces, token.piece);
    begin(args.stamp);
    if (row >= step->tokens.count) {
        return;
    }

    u32* ring = (u32*)((u8*)args.state + piece.slot * args.slot_bytes.bits);
    auto kept = [&](int position) { return ring + ((position + RING) % RING * STREAMS + stream) * PAIRS; };
    auto fresh = [&](int row) { return (const u32*)args.hidden + (row * STREAMS + stream) * PAIRS; };
    const bool is_first = FILLING ? row == piece.first : FIRST;
    const u32* previous = is_first ? kept(token.position - 1) : fresh(FILLING ? row - 1 : row);
    // A prompt's last row may take the place that its first token reads, so the same threads read and then write.
    const bool keeps = FILLING && (piece.is_decode || is_first);
    const int ahead = piece.is_decode ? 0 : piece.count - 1;
    u32* out = (u32*)args.input + blockIdx.x * 2 * PAIRS;
    float2 values[EACH] = {};
    UNROLL for (int i = 0; i < EACH; i++) {
        if (const int pair = i * THREADS + threadIdx.x; pair < PAIRS) {
            const u32 both = previous[pair];
            values[i] = {low_half(both), high_half(both)};
            if (!NORMALISE_AGAIN) {
                out[PAIRS + pair] = both;
            }
            if (keeps) {
                kept(token.position + ahead)[pair] = fresh(row + ahead)[pair];
            }
        }
    }
    // embed.cu may have written the id since this kernel started.
    const int id = FILLING ? __ldcg(&step->items(step->tokens)[row].id) : ((const int*)args.draft_tokens)[row];
    store_embedding(args, id, out);
    if (NORMALISE_AGAIN) {
        store_normalised(args, values, args.hidden_norm, out + PAIRS);
    }
}
