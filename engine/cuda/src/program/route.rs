//! Launches of kernels/route.cu.

use super::matmul::{Projected, Routing};
use crate::Card;
use crate::launch::{Argument, Launch};

/// One block routes all of a step's tokens if they are at most this many, and their logits at most this many terms.
const ONE_BLOCK_TOKENS: usize = 32;
const ONE_BLOCK_TERMS: usize = 8192;
/// Such a block has at least a warp for so many experts, to store their counters.
const WARP_COUNTERS: usize = 64;

/// For up to `rows` tokens. The experts' `weights` are `[token][routing.experts_per_token]`.
pub fn route(rows: usize, card: &Card, routing: &Routing, logits: &Projected, weights: Argument) -> Launch {
    let experts = routing.experts;
    let shared = routing.experts_per_token - routing.used;
    let alone = rows == 1 || rows <= ONE_BLOCK_TOKENS && rows * experts * logits.parts <= ONE_BLOCK_TERMS;
    let fills_the_card = rows > card.multiprocessors;
    let warps = match (alone, fills_the_card) {
        (true, _) => rows.max(experts.div_ceil(WARP_COUNTERS)),
        (_, true) => 4,
        _ => 1,
    };
    Launch::new("route", [rows.div_ceil(warps), 1], 32 * warps)
        .constants([("ALONE", alone.into()), ("GROUP_TOKENS", routing.group_tokens)])
        .constants([("ONLY_WANTED", routing.only_wanted.into())])
        .constants([("ROUTER_EXPERTS", experts), ("ROUTER_USED", routing.used), ("ROUTER_SHARED", shared)])
        .constants([("LOGIT_PARTS", logits.parts), ("LOGIT_STRIDE", logits.stride), ("GATE_COLUMN", logits.columns[1])])
        .argument("logits", logits.values)
        .argument("counters", routing.counters)
        .argument("groups", routing.groups)
        .argument("members", routing.members)
        .argument("member_stride", routing.member_stride)
        .argument("expert_weights", weights)
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use pronghorn_gguf::Random;

    use super::*;
    use crate::Gpu;
    use crate::descriptor::structs::{Header, List, Token};
    use crate::driver::Stream;
    use crate::kernels::Kernels;

    const BUFFER_BYTES: usize = 1 << 20;

    const NOT_ROUTED: usize = usize::MAX;

    fn write_step(gpu: &Gpu, step: u64, rows: usize, wanted: &[usize]) {
        let header = Header { tokens: List::new(size_of::<Header>() / size_of::<u32>(), rows), ..Header::zeroed() };
        let token = |row| Token { is_wanted: wanted.contains(&row).into(), ..Token::zeroed() };
        let tokens: Vec<Token> = (0..rows).map(token).collect();
        gpu.write(step, &[bytemuck::bytes_of(&header), bytemuck::cast_slice(&tokens)].concat()).unwrap();
    }

    /// Each token's experts, the best first.
    fn chosen(gpu: &Gpu, logits: &[Vec<f32>], used: usize, only_wanted: Option<&[usize]>) -> Vec<Vec<usize>> {
        let (rows, experts) = (logits.len(), logits[0].len());
        let stride = experts.next_multiple_of(32);
        let buffers = [(); 7].map(|()| gpu.allocate(BUFFER_BYTES).unwrap());
        let [step, stamp, values, counters, groups, members, weights] = buffers.each_ref().map(|buffer| buffer.address);
        write_step(gpu, step, rows, only_wanted.unwrap_or_default());
        for (row, logits) in logits.iter().enumerate() {
            gpu.write(values + (row * stride * size_of::<f32>()) as u64, bytemuck::cast_slice(logits)).unwrap();
        }
        let routing = Routing {
            experts,
            used,
            experts_per_token: used,
            group_tokens: 8,
            max_groups: rows * used,
            counters: counters.into(),
            groups: groups.into(),
            members: members.into(),
            member_stride: rows,
            only_wanted: only_wanted.is_some(),
            cached: None,
        };
        let projected =
            Projected { values: values.into(), stride, parts: 1, columns: vec![0, stride], are_halves: false };
        let launch = route(rows, gpu.card(), &routing, &projected, weights.into());
        let launch = launch.argument("step", step).argument("stamp", stamp);
        let kernels = Kernels::load(gpu, vec![launch.variant.clone()]).unwrap();
        kernels.launch(gpu, Stream::Main, &launch, &|_| 0).unwrap();

        let counts: Vec<u32> = gpu.read(counters, 1 + experts).unwrap();
        let members: Vec<u32> = gpu.read(members, experts * rows).unwrap();
        let mut chosen = vec![NOT_ROUTED; rows * used];
        for (expert, members) in members.chunks(rows).enumerate() {
            members[..counts[1 + expert] as usize].iter().for_each(|&member| chosen[member as usize] = expert);
        }
        chosen.chunks(used).map(<[usize]>::to_vec).collect()
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn portable_routing_takes_the_best_experts_and_the_earliest_among_equals() {
        let mut gpu = Gpu::open().unwrap();
        gpu.make_portable();
        let mut random = Random::new(7);
        for (rows, experts, used) in [(12, 6, 2), (12, 40, 20), (40, 130, 8), (12, 512, 10)] {
            // With few distinct values there are too many ties for the shortlist.
            let logits_of = |row: usize| {
                let distinct = [1, 3, 40, 1 << 20][row % 4];
                (0..experts).map(|_| random.below(distinct) as f32 - 20.0).collect()
            };
            let logits: Vec<Vec<f32>> = (0..rows).map(logits_of).collect();
            let best = |logits: &Vec<f32>| {
                let mut order: Vec<usize> = (0..experts).collect();
                order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
                order[..used].to_vec()
            };
            assert_eq!(chosen(&gpu, &logits, used, None), logits.iter().map(best).collect::<Vec<_>>(), "{experts}");
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn portable_routing_can_leave_out_the_tokens_that_have_no_output() {
        let mut gpu = Gpu::open().unwrap();
        gpu.make_portable();
        let wanted = [0, 17, 39];
        let logits = vec![vec![0.0, 2.0, 1.0]; 40];
        let expected = |row| if wanted.contains(&row) { vec![1, 2] } else { vec![NOT_ROUTED; 2] };
        assert_eq!(chosen(&gpu, &logits, 2, Some(&wanted)), (0..40).map(expected).collect::<Vec<_>>());
    }
}
