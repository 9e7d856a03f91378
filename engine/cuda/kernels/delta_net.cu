// Gated DeltaNet for sequences of one token, from projections to gated output. A block is one value head (x) of one
// sequence (y). It reads the state once.
#include "delta.cuh"

KERNEL(delta_net) {
    __shared__ float4 mixed[3][QUADS], results[QUADS];
    __shared__ Update deferred[PERIOD - 1];
    const Step* step = args.step;
    const Sequence sequence = step->find(step->sequences, blockIdx.y);
    if (sequence.count != 1) return begin(args.stamp);

    const int head = blockIdx.x, t = threadIdx.x % 4, quad = threadIdx.x % QUADS, part = min(threadIdx.x / QUADS, 2);
    const bool convolves = threadIdx.x / 32 * 32 < 3 * QUADS, gates = threadIdx.x / 32 == THREADS / 32 - 1;
    float4 *stored = state_of(args, sequence.slot, head), state[2][HELD];
    UNROLL for (int i = 0; i < 2 * HELD; i++) state[i % 2][i / 2] = stored[state_index(threadIdx.x, i % 2, i / 2)];
    const int phase = sequence.position % PERIOD;
    for (int i = threadIdx.x; i < phase * UPDATE_QUADS; i += THREADS)
        copy_async((float4*)deferred + i, stored + UPDATES_START + i);
    commit_copies();
    const float rate = ((const float*)args.decay)[head], bias = ((const float*)args.step_bias)[head];
    float4 norm, z;
    if (convolves) {
        Convolution convolution(args, channel_of(head, part, quad));
        UNROLL for (int age = 0; age < TAPS - 1; age++) convolution.window[age] =
            stored[history_index(age, part, quad)];
        begin(args.stamp);
        const float4 input = quad_at(args, sequence.first, QKV_COLUMN + channel_of(head, part, quad));
        mixed[part][quad] = convolution.next(input, part < 2, args.epsilon.real());
        UNROLL for (int age = 0; age < TAPS - 1; age++) stored[history_index(age, part, quad)] =
            convolution.window[age];
    } else {
        if (gates) norm = ((const float4*)args.norm)[quad];
        begin(args.stamp);
        if (gates) z = quad_at(args, sequence.first, GATE_COLUMN + head * SIZE + 4 * quad);
    }
    __shared__ float decay_and_beta[2];
    if (threadIdx.x == THREADS - 1) {
        const float* projections = projections_of(args, sequence.first);
        decay_and_beta[0] = expf(log_decay(projections[ALPHA_COLUMN + head], rate, bias));
        decay_and_beta[1] = sigmoid(projections[BETA_COLUMN + head]);
    }
    await_copies<0>();
    __syncthreads();

    for (int earlier = 0; earlier < phase; earlier++) {
        UNROLL for (int i = 0; i < 2 * HELD; i++) {
            state[i % 2][i / 2] = deferred[earlier].applied(state[i % 2][i / 2], threadIdx.x, i % 2, i / 2);
        }
    }
    const float decay = decay_and_beta[0], beta = decay_and_beta[1];
    float recalled[2] = {}, delta[2], result[2] = {};
    UNROLL for (int i = 0; i < 2 * HELD; i++) recalled[i % 2] += dot(state[i % 2][i / 2], mixed[1][i / 2 * 4 + t]);
    UNROLL for (int c = 0; c < 2; c++) {
        delta[c] =
            beta * (((const float*)mixed[2])[threadIdx.x / 4 * 2 + c] - decay * warp_reduce<4>(recalled[c], Sum()));
    }
    UNROLL for (int i = 0; i < 2 * HELD; i++) {
        const float4 updated = state[i % 2][i / 2] * decay + mixed[1][i / 2 * 4 + t] * delta[i % 2];
        if (phase == PERIOD - 1) stored[state_index(threadIdx.x, i % 2, i / 2)] = updated;
        result[i % 2] += dot(updated, mixed[0][i / 2 * 4 + t]);
    }
    if (phase < PERIOD - 1) {
        Update& update = ((Update*)(stored + UPDATES_START))[phase];
        if (threadIdx.x < QUADS) update.key[threadIdx.x] = mixed[1][threadIdx.x];
        if (t == 0) update.columns[threadIdx.x / 4] = {delta[0], delta[1], decay, 0};
    }
    const float2 both = {warp_reduce<4>(result[0], Sum()), warp_reduce<4>(result[1], Sum())};
    if (t == 0) ((float2*)results)[threadIdx.x / 4] = both;
    __syncthreads();
    if (gates)
        store_input_quad(output_of(args, sequence.first), head * QUADS + quad,
                         gated(results[quad], norm, z, args.epsilon.real()));
}
