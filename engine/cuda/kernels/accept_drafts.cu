// Finds how much of each proposal's draft the sampler confirmed, and so where its next draft starts. The host has
// written a descriptor for each of the DEPTH passes through the draft block, and this completes their positions and
// seeds. A thread is a proposal.
#include "step.cuh"

KERNEL(accept_drafts) {
    const Step* step = args.step;
    begin(args.stamp);
    for (int i = threadIdx.x; i < args.counter_count.number(); i += THREADS) {
        ((int*)args.counters)[i] = 0;
    }
    const int row = threadIdx.x;
    if (row >= step->proposals.count) {
        return;
    }

    const Proposal proposal = step->at(step->proposals, row);
    const int* sampled = (const int*)args.sampled_tokens + proposal.output;
    const Token* tokens = step->items(step->tokens) + proposal.token;
    int accepted = proposal.accepted;
    if (accepted < 0) {
        accepted = 0;
        while (accepted < proposal.guesses && tokens[accepted + 1].id == sampled[accepted]) {
            accepted++;
        }
    }
    ((int*)args.draft_tokens)[row] = sampled[accepted];
    const int first_position = tokens[0].position + accepted + 1;
    UNROLL for (int depth = 0; depth < DEPTH; depth++) {
        const Step* pass = step + 1 + depth;
        pass->items(pass->tokens)[row].position = first_position + depth;
        pass->items(pass->pieces)[row].position = first_position + depth;
        pass->items(pass->outputs)[row].seed = step->at(proposal.seeds, accepted + depth);
    }
}
