"""Triton kernels of the Qwen2 decoder. Matrix operands are float16; the residual stream and accumulators are float32.

A matrix product leaves one partial sum for each split of its inner dimension, and the kernel that consumes the product
adds them. That needs no atomic operation, so results are deterministic.

The KV cache is token-major: [index, layer, key and value heads, head size]. The prompt's prefix and each slot are
separate allocations, and a row's `slot_offsets` entry is the distance from the first to its slot.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

WEIGHT_TILE_ROWS = tl.constexpr(16)
"""This many outputs by one quantisation group are contiguous in memory."""
SLOT_OFFSET_UNIT = tl.constexpr(32)
"""In float16 elements. Allocations are aligned to it, and the multiplication lets the compiler vectorise loads."""
SWIGLU_SCALE = tl.constexpr(1 / 16)
"""Extends float16's range to 1e6 for SwiGLU's outliers. The next matrix's scales are divided by it."""
ATTENTION_TILE_ROWS = tl.constexpr(8)


@triton.jit
def _unpack_with_ptx(words: Block) -> Block:
    # 0x6400 is 1024 in float16, so OR-ing a nibble into its mantissa converts it without a cvt instruction.
    w0, w1, w2, w3, w4, w5, w6, w7 = tl.inline_asm_elementwise(
        """{
        .reg .b32 high, p0, p1, p2, p3, low_bias, high_scale, high_bias;
        mov.b32 low_bias, 0x64086408; mov.b32 high_scale, 0x2c002c00; mov.b32 high_bias, 0xd480d480;
        shr.u32 high, $8, 8;
        lop3.b32 p0, $8, 0x000f000f, 0x64006400, 0xea;
        lop3.b32 p1, $8, 0x00f000f0, 0x64006400, 0xea;
        lop3.b32 p2, high, 0x000f000f, 0x64006400, 0xea;
        lop3.b32 p3, high, 0x00f000f0, 0x64006400, 0xea;
        sub.f16x2 p0, p0, low_bias; fma.rn.f16x2 p1, p1, high_scale, high_bias;
        sub.f16x2 p2, p2, low_bias; fma.rn.f16x2 p3, p3, high_scale, high_bias;
        mov.b32 {$0, $1}, p0; mov.b32 {$2, $3}, p1; mov.b32 {$4, $5}, p2; mov.b32 {$6, $7}, p3;
        }""",
        "=h,=h,=h,=h,=h,=h,=h,=h,r",
        [words],
        dtype=(tl.float16,) * 8,
        is_pure=True,
        pack=1,
    )
    return tl.join(tl.join(tl.join(w0, w4), tl.join(w2, w6)), tl.join(tl.join(w1, w5), tl.join(w3, w7)))


@triton.jit
def _unpack_portably(words: Block) -> Block:
    """The same values without inline PTX, which Triton's interpreter cannot run."""
    element = tl.arange(0, 8)
    shifts = element // 2 * 4 + element % 2 * 16
    return (((words[:, :, None] >> shifts[None, None, :]) & 15) - 8).to(tl.float16)


@triton.jit(do_not_specialize=["row_count", "group_count"])
def multiply_int4(
    inputs: Pointer, weights: Pointer, scales: Pointer, partial_sums: Pointer, row_count: Scalar, output_width: Scalar,
    group_count: Scalar,
    GROUP_SIZE: tl.constexpr, RUN_LENGTH: tl.constexpr, USE_PTX: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """partial_sums[split, row, output] = inputs[row, groups of split] @ weights[output, groups of split].

    The weights are the left operand, and `cuda_int4.pack_weights` gives each thread the words of its own MMA fragments,
    so they stay in registers after dequantisation.
    """
    WORDS: tl.constexpr = GROUP_SIZE // 8
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    outputs = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split, step_count = tl.program_id(2), group_count // tl.num_programs(2)
    first_group = split * step_count
    tiles = outputs // WEIGHT_TILE_ROWS * group_count + first_group
    tile_rows = tiles * WEIGHT_TILE_ROWS + outputs % WEIGHT_TILE_ROWS
    weight_pointers = weights + tile_rows[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    input_pointers = (
        inputs + (rows[None, :] * group_count + first_group) * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[:, None]
    )
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(step_count):
        words = tl.load(weight_pointers + step * (WEIGHT_TILE_ROWS * WORDS))
        scale = tl.load(scales + tile_rows + step * WEIGHT_TILE_ROWS).to(tl.float16)[:, None]
        levels = _unpack_with_ptx(words) if USE_PTX else _unpack_portably(words)
        by_lane = tl.reshape(levels, (BLOCK_N, 4, GROUP_SIZE // 4 // RUN_LENGTH, RUN_LENGTH))
        tile = tl.reshape(tl.permute(by_lane, (0, 2, 1, 3)), (BLOCK_N, GROUP_SIZE)) * scale
        total = tl.dot(tile, tl.load(input_pointers + step * GROUP_SIZE, rows[None, :] < row_count, 0.0), total)
    mask = (rows[None, :] < row_count) & (outputs[:, None] < output_width)
    tl.store(partial_sums + (split * row_count + rows[None, :]) * output_width + outputs[:, None], total, mask)


@triton.jit
def _sum_splits(
    partial_sums: Pointer, offsets: Block, mask: Block, row_width: Scalar,
    SPLIT_COUNT: tl.constexpr,
) -> Block:  # fmt: skip
    """The caller's grid must have one program for each row along axis 0."""
    total = tl.load(partial_sums + offsets, mask, 0.0)
    for split in tl.static_range(1, SPLIT_COUNT):
        total += tl.load(partial_sums + split * tl.num_programs(0) * row_width + offsets, mask, 0.0)
    return total


@triton.jit
def load_embeddings(
    tokens: Pointer, table: Pointer, embeddings: Pointer, residual: Pointer,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """residual[row] = table[tokens[row]], or embeddings[row] where the token is negative. Both are in host memory."""
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    token, mask = tl.load(tokens + row), columns < WIDTH
    if token < 0:
        states = tl.load(embeddings + row * WIDTH + columns, mask)
    else:
        states = tl.load(table + token * WIDTH + columns, mask).to(tl.float32)
    tl.store(residual + row * WIDTH + columns, states, mask)


@triton.jit
def add_rms_norm(
    residual: Pointer, partial_sums: Pointer, norm_weight: Pointer, output: Pointer, epsilon: Scalar,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLIT_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """residual += the sum of the splits, if there are any; output = RMSNorm(residual)."""
    columns = tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    states, weight = tl.load(residual + offsets, mask, 0.0), tl.load(norm_weight + columns, mask, 0.0)
    if SPLIT_COUNT > 0:
        states += _sum_splits(partial_sums, offsets, mask, WIDTH, SPLIT_COUNT)
        tl.store(residual + offsets, states, mask)
    tl.store(output + offsets, states * tl.rsqrt(tl.sum(states * states) / WIDTH + epsilon) * weight, mask)


@triton.jit
def apply_swiglu(
    partial_sums: Pointer, output: Pointer,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLIT_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, row * 2 * WIDTH + columns
    gate = _sum_splits(partial_sums, offsets, mask, 2 * WIDTH, SPLIT_COUNT)
    up = _sum_splits(partial_sums, offsets + WIDTH, mask, 2 * WIDTH, SPLIT_COUNT)
    tl.store(output + row * WIDTH + columns, gate * tl.sigmoid(gate) * up * SWIGLU_SCALE, mask)


@triton.jit
def apply_rope_and_cache(
    partial_sums: Pointer, bias: Pointer, cosines: Pointer, sines: Pointer, slot_offsets: Pointer,
    cache_indices: Pointer, queries: Pointer, cache: Pointer,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, CACHE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, SPLIT_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Write rotated queries to `queries`, and rotated keys and values to the cache unless the cache index is -1."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD_SIZE
    row, frequencies = tl.program_id(0), tl.arange(0, HALF)[None, :]
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns, mask = heads * HEAD_SIZE + frequencies, heads < HEADS + 2 * KV_HEADS
    first = _sum_splits(partial_sums, row * WIDTH + columns, mask, WIDTH, SPLIT_COUNT) + tl.load(bias + columns, mask)
    second = _sum_splits(partial_sums, row * WIDTH + columns + HALF, mask, WIDTH, SPLIT_COUNT)
    second += tl.load(bias + columns + HALF, mask)
    cosine = tl.where(heads < HEADS + KV_HEADS, tl.load(cosines + row * HALF + frequencies), 1.0)
    sine = tl.where(heads < HEADS + KV_HEADS, tl.load(sines + row * HALF + frequencies), 0.0)
    first, second = first * cosine - second * sine, second * cosine + first * sine
    query_pointers = queries + row * HEADS * HEAD_SIZE + columns
    tl.store(query_pointers, first, heads < HEADS)
    tl.store(query_pointers + HALF, second, heads < HEADS)
    cache_index = tl.load(cache_indices + row)
    entry = cache + tl.load(slot_offsets + row) * SLOT_OFFSET_UNIT + cache_index * CACHE_STRIDE - HEADS * HEAD_SIZE
    is_cached = mask & (heads >= HEADS) & (cache_index >= 0)
    tl.store(entry + columns, first, is_cached)
    tl.store(entry + columns + HALF, second, is_cached)


@triton.jit(do_not_specialize=["prefix_length"])
def attend_split(
    queries: Pointer, cache: Pointer, tile_starts: Pointer, tile_sizes: Pointer, slot_offsets: Pointer,
    cache_indices: Pointer, causal_lengths: Pointer, ancestor_masks: Pointer, partial_outputs: Pointer,
    partial_log_sums: Pointer, prefix_length: Scalar,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, CACHE_STRIDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Flash decoding for a tile of consecutive rows of one sequence, over one split of its cache.

    A row attends to the indices below its causal length, and to index `causal length + i` if bit i of its ancestor
    mask is set: a draft token attends only to its own branch of the tree.
    """
    split, kv_head, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row, tile_size = tl.load(tile_starts + tile), tl.load(tile_sizes + tile)
    if tile_size == 0:
        return
    GROUP: tl.constexpr = HEADS // KV_HEADS
    members, columns = tl.arange(0, ATTENTION_TILE_ROWS * BLOCK_HEADS), tl.arange(0, HEAD_SIZE)
    rows = first_row + tl.minimum(members // BLOCK_HEADS, tile_size - 1)
    heads = rows * HEADS + kv_head * GROUP + members % BLOCK_HEADS
    is_query = (members // BLOCK_HEADS < tile_size) & (members % BLOCK_HEADS < GROUP)
    query = tl.load(queries + heads[:, None] * HEAD_SIZE + columns[None, :], is_query[:, None], 0.0)
    causal_length = tl.load(causal_lengths + rows).to(tl.int32)[:, None]
    ancestors = tl.load(ancestor_masks + rows).to(tl.int32)[:, None]
    length = tl.load(cache_indices + first_row + tile_size - 1).to(tl.int32) + 1
    slot_offset = tl.load(slot_offsets + first_row)

    maximum = tl.full((ATTENTION_TILE_ROWS * BLOCK_HEADS,), -1e30, tl.float32)
    weight_sum = tl.full((ATTENTION_TILE_ROWS * BLOCK_HEADS,), 1e-30, tl.float32)
    total = tl.zeros((ATTENTION_TILE_ROWS * BLOCK_HEADS, HEAD_SIZE), tl.float32)
    for start in range(split * BLOCK_KEYS, length, tl.num_programs(0) * BLOCK_KEYS):
        indices = start + tl.arange(0, BLOCK_KEYS)
        entries = tl.where(indices < prefix_length, 0, slot_offset) * SLOT_OFFSET_UNIT + indices * CACHE_STRIDE
        key_pointers = cache + entries[:, None] + kv_head * HEAD_SIZE + columns[None, :]
        keys = tl.load(key_pointers, indices[:, None] < length, 0.0)
        values = tl.load(key_pointers + KV_HEADS * HEAD_SIZE, indices[:, None] < length, 0.0)
        bits = indices[None, :] - causal_length
        is_visible = (bits < 0) | (((ancestors >> tl.minimum(tl.maximum(bits, 0), 31)) & 1) == 1)
        scores = tl.where(is_visible, tl.dot(query, tl.trans(keys)) * HEAD_SIZE**-0.5, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        total = tl.dot(weights.to(tl.float16), values, total * decay[:, None])
        maximum, weight_sum = new_maximum, weight_sum * decay + tl.sum(weights, 1)
    offsets = heads * tl.num_programs(0) + split
    tl.store(partial_log_sums + offsets, maximum + tl.log(weight_sum), is_query)
    output_pointers = partial_outputs + offsets[:, None] * HEAD_SIZE + columns[None, :]
    tl.store(output_pointers, total / weight_sum[:, None], is_query[:, None])


@triton.jit
def merge_attention(
    partial_outputs: Pointer, partial_log_sums: Pointer, output: Pointer,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_HEADS: tl.constexpr, SPLIT_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """Combine the splits of `attend_split`, each weighted by its fraction of the softmax denominator."""
    head_indices, columns = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), tl.arange(0, HEAD_SIZE)
    heads, mask = tl.program_id(0) * HEADS + head_indices, head_indices[:, None] < HEADS
    offsets = heads[:, None] * SPLIT_COUNT + tl.arange(0, SPLIT_COUNT)[None, :]
    log_sums = tl.load(partial_log_sums + offsets, mask, 0.0)
    outputs = tl.load(partial_outputs + offsets[:, :, None] * HEAD_SIZE + columns[None, None, :], mask[:, :, None], 0.0)
    weights = tl.exp(log_sums - tl.max(log_sums, 1)[:, None])
    merged = tl.sum(outputs.to(tl.float32) * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(output + heads[:, None] * HEAD_SIZE + columns[None, :], merged, mask)


@triton.jit
def move_cache_entries(
    cache: Pointer, move_counts: Pointer, slot_offsets: Pointer, sources: Pointer, targets: Pointer,
    CACHE_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Make each sequence's accepted draft tokens contiguous. A sequence's first move holds its number of moves.

    One program makes a sequence's moves in order, because one move's source can be a later move's target.
    """
    first_move, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    for move in range(first_move, first_move + tl.load(move_counts + first_move).to(tl.int32)):
        slot = cache + tl.load(slot_offsets + move) * SLOT_OFFSET_UNIT + columns
        entry = tl.load(slot + tl.load(sources + move) * CACHE_STRIDE, columns < CACHE_STRIDE)
        tl.store(slot + tl.load(targets + move) * CACHE_STRIDE, entry, columns < CACHE_STRIDE)


@triton.jit
def score_tokens(
    states: Pointer, tokens: Pointer, is_scored: Pointer, table: Pointer, logits: Pointer,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, TOKEN_COUNT: tl.constexpr,
) -> None:  # fmt: skip
    """logits[row, i] = states[row] @ table[tokens[row, i]]. `table` is in host memory, so padding rows are skipped."""
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    if tl.load(is_scored + row) != 0:
        offsets, mask = row * TOKEN_COUNT + tl.arange(0, TOKEN_COUNT), columns < WIDTH
        weights = tl.load(table + tl.load(tokens + offsets)[:, None] * WIDTH + columns, mask, 0.0).to(tl.float32)
        tl.store(logits + offsets, tl.sum(weights * tl.load(states + row * WIDTH + columns, mask, 0.0), 1))
