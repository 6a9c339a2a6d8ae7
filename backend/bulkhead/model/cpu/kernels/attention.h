// Paged attention that reads the cache in place. Neighbouring queries that attend to the same block, whether of one
// sequence or of several with a common prefix, load it once.
#pragma once

#include "pool.h"

constexpr int BLOCK = 16;  // tokens
// The context is taken in segments of this many blocks, whose scores stay in the cache. Their results are merged in order, on
// one thread or from several, so a row does not depend on how the work was split.
constexpr int SEGMENT = 16;
constexpr int RUN_BLOCKS = 4;  // their keys or values stay in L1 while every row passes over them

struct Batch {
  const int32_t *tokens, *positions, *last_seen, *slots, *sequences;  // one for each token
  const int32_t* block_tables;                                        // [sequence][table_width]
  int32_t size, table_width;
};

struct Attention {
  void* keys;          // [block][kv_head][head_size / 2][2 * BLOCK]: a vector holds one dimension of many tokens
  void* values;        // [block][kv_head][BLOCK][head_size], in pairs of vectors as far as those are whole
  const float* sinks;  // [heads], or null
  int32_t heads, kv_heads, head_size;
  int32_t width;          // a block has room for this many elements of each token, at least kv_heads * head_size
  int32_t window, chunk;  // 0 is unlimited
  float scale, soft_cap;  // soft_cap 0 is none

  size_t offset(int block, int kv_head) const { return (size_t(block) * width + kv_head * head_size) * BLOCK; }
};

template <class Cached>
void write_cache(const Attention& layer, int slot, const float* keys, const float* values) {
  const int size = layer.head_size, token = slot % BLOCK;
  for (int head = 0; head < layer.kv_heads; head++) {
    Cached* key_block = static_cast<Cached*>(layer.keys) + layer.offset(slot / BLOCK, head);
    Cached* value_block = static_cast<Cached*>(layer.values) + layer.offset(slot / BLOCK, head);
    for (int at = 0; at < size; at += LANES) {
      Cached key[LANES];
      store(key, load(keys + head * size + at));
      UNROLL for (int lane = 0; lane < LANES; lane++) {
        key_block[(at + lane) / 2 * 2 * BLOCK + pair_offset<Cached>(BLOCK, token, lane % 2)] = key[lane];
      }
      Cached value[LANES];
      store(value, load(values + head * size + at));
      const int pair = at / (2 * LANES) * (2 * LANES);
      UNROLL for (int lane = 0; lane < LANES; lane++) {
        const int place = pair + 2 * LANES > size ? lane : pair_offset<Cached>(LANES, lane, at > pair);
        value_block[token * size + pair + place] = value[lane];
      }
    }
  }
}

// Rows of queries, [head_size / CHUNK][height][CHUNK], times vectors of tokens. A row's scores are BLOCK apart.
template <int Rows, int Vectors, class Cached>
INLINE void score_vectors(const float* queries, int height, int head_size, const Cached* (&keys)[Vectors],
                          float* (&scores)[Vectors]) {
  Floats sums[Rows][Vectors] = {};
  size_t pair = 0;
  for (const float* chunk = queries; chunk < queries + head_size * height; chunk += height * CHUNK) {
    _Pragma("GCC unroll 1") for (int at = 0; at < CHUNK; at += 2, pair += 2 * BLOCK) {
      UNROLL for (int odd = 0; odd < 2; odd++) {
        Floats key[Vectors];
        UNROLL for (int each = 0; each < Vectors; each++) {
          key[each] = odd ? load_pair<1>(keys[each] + pair, BLOCK, 0) : load_pair<0>(keys[each] + pair, BLOCK, 0);
        }
        UNROLL for (int row = 0; row < Rows; row++) {
          const Floats query = splat(chunk[row * CHUNK + at + odd]);
          UNROLL for (int each = 0; each < Vectors; each++) sums[row][each] += query * key[each];
        }
      }
    }
  }
  UNROLL for (int row = 0; row < Rows; row++) {
    UNROLL for (int each = 0; each < Vectors; each++) store(scores[each] + row * BLOCK, sums[row][each]);
  }
}

// `scores` is [count][height][BLOCK]. Where the last vectors are too few for a pass, the very last is repeated.
template <int Rows, class Cached>
void score_blocks(const float* queries, int height, int head_size, const Cached* const* blocks, int count, float* scores) {
  constexpr int VECTORS = Rows * 2 <= TILE_ROWS ? 4 : 2;
  for (int first = 0; first < count * BLOCK; first += VECTORS * LANES) {
    const Cached* keys[VECTORS];
    float* places[VECTORS];
    UNROLL for (int each = 0; each < VECTORS; each++) {
      const int token = std::min(first + each * LANES, count * BLOCK - LANES);
      keys[each] = blocks[token / BLOCK] + pair_offset<Cached>(BLOCK, token % BLOCK, 0);
      places[each] = scores + token / BLOCK * height * BLOCK + token % BLOCK;
    }
    score_vectors<Rows>(queries, height, head_size, keys, places);
  }
}

// Some blocks in a row of one table. The weights of the block at `index` are at weights + (index - first) * stride.
template <class Cached>
struct ValueRun {
  const Cached* values;  // of one KV head in block 0
  size_t block_stride, stride;
  const int32_t* table;
  int first, end, last_position;
};

// Weights and sums are those of Rows rows. Of a row's head_size columns, Vectors * LANES are used, from `column` on.
template <int Rows, int Vectors, class Cached>
INLINE void mix_columns(const float* weights, const ValueRun<Cached>& run, int head_size, int column, float* sums) {
  Floats mixed[Rows][Vectors];
  UNROLL for (int row = 0; row < Rows; row++) {
    UNROLL for (int at = 0; at < Vectors; at++) mixed[row][at] = load(sums + row * head_size + column + at * LANES);
  }
  for (int index = run.first; index < run.end; index++) {
    const Cached* values = run.values + run.table[index] * run.block_stride + column;
    const float* weight = weights + (index - run.first) * run.stride;
    const float* end = weight + std::min(BLOCK, run.last_position + 1 - index * BLOCK);
    _Pragma("GCC unroll 1") for (; weight < end; weight++, values += head_size) {
      Floats value[Vectors];
      if constexpr (Vectors == 1) value[0] = load(values);
      UNROLL for (int at = 0; at + 1 < Vectors; at += 2) {
        value[at] = load_pair<0>(values + at * LANES, LANES, 0);
        value[at + 1] = load_pair<1>(values + at * LANES, LANES, 0);
      }
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int at = 0; at < Vectors; at++) mixed[row][at] += weight[row * BLOCK] * value[at];
      }
    }
  }
  UNROLL for (int row = 0; row < Rows; row++) {
    UNROLL for (int at = 0; at < Vectors; at++) store(sums + row * head_size + column + at * LANES, mixed[row][at]);
  }
}

template <int Rows, class Cached>
void mix_blocks(const float* weights, const ValueRun<Cached>& run, int head_size, float* sums) {
  constexpr int VECTORS = Rows * 2 <= TILE_ROWS ? 4 : 2;
  int at = 0;
  for (; at + VECTORS * LANES <= head_size; at += VECTORS * LANES) {
    mix_columns<Rows, VECTORS>(weights, run, head_size, at, sums);
  }
  for (; at + 2 * LANES <= head_size; at += 2 * LANES) mix_columns<Rows, 2>(weights, run, head_size, at, sums);
  if (at < head_size) mix_columns<Rows, 1>(weights, run, head_size, at, sums);
}

// A row's softmax over some of its positions: their weights are e^(score - top), and add up to `total`.
struct Softmax {
  float top, total;
};

// Turns one row's scores for the positions [first, last] into weights, and the rest of their blocks into zeros.
// The scores of block b are at scores[b * stride].
inline Softmax soften(float* scores, size_t stride, int first, int last, float soft_cap) {
  float *begin = scores + first / BLOCK * stride, *end = scores + (last / BLOCK + 1) * stride;
  auto each_vector = [&](auto visit) {
    for (float* block = begin; block < end; block += stride) {
      UNROLL for (int at = 0; at < BLOCK; at += LANES) visit(block + at);
    }
  };
  if (soft_cap > 0) {
    each_vector([&](float* place) {  // tanh
      store(place, soft_cap - 2 * soft_cap / (exponential(load(place) * (2 / soft_cap)) + 1.f));
    });
  }
  std::fill(begin, begin + first % BLOCK, -INFINITY);
  std::fill(end - stride + last % BLOCK + 1, end - stride + BLOCK, -INFINITY);
  Floats tops = splat(-INFINITY), total = {};
  each_vector([&](float* place) { tops = larger(tops, load(place)); });
  const float top = maximum(tops);
  each_vector([&](float* place) {
    Floats weight = exponential_below_overflow(load(place) - top);
    store(place, weight);
    total += weight;
  });
  return {top, sum(total)};
}

// The tokens [begin, end) of a batch, for the query heads of one KV head: a row is a token's head.
template <class Cached>
class QueryTile {
 public:
  QueryTile(const Attention& layer, const Batch& batch, int kv_head, int begin, int end)
      : layer(layer), batch(batch), kv_head(kv_head), begin(begin), end(end), group(layer.heads / layer.kv_heads),
        height((end - begin) * group) {
    for (int token = begin; token < end; token++) blocks = std::max(blocks, batch.last_seen[token] / BLOCK + 1);
  }

  int segments() const { return ceil_div(blocks, SEGMENT); }

  // Of one segment's result: the values' weighted sums, [height][head_size], and then [height] Softmax.
  static size_t result_floats(int height, int head_size) { return size_t(height) * (2 + head_size); }

  // Computes each segment and merges it at once.
  template <class Emit>
  void attend(const float* all_queries, size_t stride, Emit& emit) const {
    const Space space = prepare(all_queries, stride);
    merge([&](int segment) { return attend_segment(space, segment, space.result); }, emit);
  }

  void attend_segment(const float* all_queries, size_t stride, int segment, float* result) const {
    attend_segment(prepare(all_queries, stride), segment, result);
  }

  // result_of(segment) gives each in turn.
  template <class ResultOf, class Emit>
  void merge(ResultOf result_of, Emit& emit) const {
    static thread_local Scratch scratch;
    const int size = layer.head_size;
    float* sums = scratch.get<float>(result_floats(height, size));
    auto* merged = reinterpret_cast<Softmax*>(sums + height * size);
    std::fill_n(sums, height * size, 0.f);
    for (int row = 0; row < height; row++) {
      merged[row] = layer.sinks ? Softmax{layer.sinks[head_of(row)], 1} : Softmax{-INFINITY, 0};
    }
    for (int segment = 0; segment < segments(); segment++) {
      const float* result = result_of(segment);
      for (int row = 0; row < height; row++) {
        const Softmax own = reinterpret_cast<const Softmax*>(result + height * size)[row];
        if (own.total == 0) continue;
        const bool rises = own.top > merged[row].top;
        const float ratio = exponential_below_overflow(splat(-std::abs(own.top - merged[row].top)))[0];
        const float kept = rises ? ratio : 1, added = rises ? 1 : ratio;
        merged[row] = {rises ? own.top : merged[row].top, merged[row].total * kept + own.total * added};
        for (int at = row * size; at < (row + 1) * size; at += LANES) {
          store(sums + at, load(sums + at) * kept + load(result + at) * added);
        }
      }
    }
    for (int row = 0; row < height; row++) {
      const int token = token_of(row), column = head_of(row) * size;
      const float share = 1 / merged[row].total;
      for (int at = 0; at < size; at += LANES) emit(token, column + at, load(sums + row * size + at) * share);
    }
  }

 private:
  // Rows that share some blocks in a row. Only the tokens up to the last position are theirs: the rest may hold another
  // request's NaN, which even a weight of zero would spread.
  struct Run {
    int first_row, end_row;
    const int32_t* table;
    int first, end, last_position;
  };

  struct Space {
    float *queries, *scores, *result;  // scores: [SEGMENT][height][BLOCK]
  };

  Space prepare(const float* all_queries, size_t stride) const {
    static thread_local Scratch scratch;
    const int size = layer.head_size;
    float* queries = scratch.get<float>(height * (size + SEGMENT * BLOCK) + result_floats(height, size));
    for (int row = 0; row < height; row++) {
      const float* query = all_queries + token_of(row) * stride + head_of(row) * size;
      for (int at = 0; at < size; at += LANES) {
        store(queries + (at / CHUNK * height + row) * CHUNK + at % CHUNK, load(query + at) * layer.scale);
      }
    }
    return {queries, queries + height * size, queries + height * (size + SEGMENT * BLOCK)};
  }

  const float* attend_segment(const Space& space, int segment, float* sums) const {
    const int size = layer.head_size, start = segment * SEGMENT, stop = std::min(blocks, start + SEGMENT);
    auto scores = [&](int index, int row) { return space.scores + ((index - start) * height + row) * BLOCK; };
    const Cached *keys = static_cast<const Cached*>(layer.keys), *values = static_cast<const Cached*>(layer.values);
    static thread_local std::vector<Run> runs;
    find_runs(start, stop, runs);
    for (const Run& run : runs) {
      const Cached* own[RUN_BLOCKS];
      for (int index = run.first; index < run.end; index++) {
        const size_t offset = layer.offset(run.table[index], kv_head);
        const size_t next = layer.offset(run.table[std::min(index + RUN_BLOCKS, batch.table_width - 1)], kv_head);
        for (size_t at = 0; at < BLOCK * size; at += 64 / sizeof(Cached)) {
          __builtin_prefetch(values + offset + at, 0, 2);
          __builtin_prefetch(keys + next + at, 0, 2);
        }
        own[index - run.first] = keys + offset;
      }
      in_tiles<TILE_ROWS>(run.first_row, run.end_row, [&](auto rows, int row) {
        score_blocks<rows()>(space.queries + row * CHUNK, height, size, own, run.end - run.first, scores(run.first, row));
      });
    }
    auto* softmax = reinterpret_cast<Softmax*>(sums + height * size);
    for (int row = 0; row < height; row++) {
      const int first = std::max(first_seen(token_of(row)) - start * BLOCK, 0);
      const int last = std::min(batch.last_seen[token_of(row)], stop * BLOCK - 1) - start * BLOCK;
      softmax[row] = first <= last ? soften(scores(start, row), height * BLOCK, first, last, layer.soft_cap) : Softmax{};
    }
    std::fill_n(sums, height * size, 0.f);
    for (const Run& run : runs) {
      const ValueRun<Cached> blocks{values + layer.offset(0, kv_head), layer.offset(1, 0), size_t(height) * BLOCK,
                                    run.table, run.first, run.end, run.last_position};
      in_tiles<6>(run.first_row, run.end_row, [&](auto rows, int row) {
        mix_blocks<rows()>(scores(run.first, row), blocks, size, sums + row * size);
      });
    }
    return sums;
  }

  int token_of(int row) const { return begin + row / group; }
  int head_of(int row) const { return kv_head * group + row % group; }

  int first_seen(int token) const {
    const int position = batch.positions[token];
    if (layer.chunk) return position - position % layer.chunk;
    return layer.window ? std::max(0, position - layer.window + 1) : 0;
  }

  // The block at `index` of the token's table, or -1 if the token does not attend to it.
  int block_of(int token, int index) const {
    if (index > batch.last_seen[token] / BLOCK || index < first_seen(token) / BLOCK) return -1;
    return batch.block_tables[size_t(batch.sequences[token]) * batch.table_width + index];
  }

  template <int MostRows, class Visit>
  static void in_tiles(int first_row, int end_row, Visit visit) {
    for (int row = first_row; row < end_row; row += MostRows) {
      with_constant<MostRows>(std::min(MostRows, end_row - row), [&](auto rows) { visit(rows, row); });
    }
  }

  // Whether the tokens that share a block at `index` are those that share one at the index before it.
  bool shared_alike(int index) const {
    for (int token = begin; token < end; token++) {
      const int block = block_of(token, index), before = block_of(token, index - 1);
      if ((block < 0) != (before < 0)) return false;
      if (token == begin || batch.sequences[token] == batch.sequences[token - 1]) continue;
      if ((block == block_of(token - 1, index)) != (before == block_of(token - 1, index - 1))) return false;
    }
    return true;
  }

  // Whether the tokens are of one sequence, and each attends to all of the blocks [start, limit).
  bool all_share(int start, int limit) const {
    for (int token = begin; token < end; token++) {
      if (batch.sequences[token] != batch.sequences[begin]) return false;
      if (first_seen(token) > start * BLOCK || batch.last_seen[token] < limit * BLOCK - 1) return false;
    }
    return true;
  }

  // In the order of the blocks [start, limit).
  void find_runs(int start, int limit, std::vector<Run>& runs) const {
    runs.clear();
    if (all_share(start, limit)) {  // as most of a long prompt does
      const int32_t* table = batch.block_tables + size_t(batch.sequences[begin]) * batch.table_width;
      for (int index = start; index < limit; index += RUN_BLOCKS) {
        runs.push_back({0, height, table, index, std::min(limit, index + RUN_BLOCKS), limit * BLOCK - 1});
      }
      return;
    }
    for (int index = start, stop; index < limit; index = stop) {
      for (stop = index + 1; stop < std::min(limit, index + RUN_BLOCKS) && shared_alike(stop);) stop++;
      for (int token = begin, next; token < end; token = next) {
        const int block = block_of(token, index);
        int last = batch.last_seen[token];
        for (next = token + 1; next < end && block_of(next, index) == block; next++) {
          last = std::max(last, batch.last_seen[next]);
        }
        const int32_t* table = batch.block_tables + size_t(batch.sequences[token]) * batch.table_width;
        if (block >= 0) runs.push_back({(token - begin) * group, (next - begin) * group, table, index, stop, last});
      }
    }
  }

  const Attention& layer;
  const Batch& batch;
  const int kv_head, begin, end, group, height;
  int blocks = 0;
};

// Calls emit(token, column, vector) for the whole output, [batch.size][heads * head_size].
template <class Cached, class Emit>
void attend(Pool& pool, const Attention& layer, const Batch& batch, const float* queries, size_t stride, Emit emit) {
  const int group = layer.heads / layer.kv_heads, most_tokens = std::max(1, 48 / group);
  const int segments = *std::max_element(batch.last_seen, batch.last_seen + batch.size) / (SEGMENT * BLOCK) + 1;
  const int for_all_threads = ceil_div(2 * pool.threads(), layer.kv_heads * segments);
  const int tokens = std::min(most_tokens, ceil_div(batch.size, for_all_threads)), tiles = ceil_div(batch.size, tokens);
  const int tasks = layer.kv_heads * tiles;
  auto tile = [&](int task) {
    const int begin = task % tiles * tokens;
    return QueryTile<Cached>(layer, batch, task / tiles, begin, std::min(begin + tokens, batch.size));
  };
  if (segments == 1 || tasks >= 4 * pool.threads()) {
    return pool.run(tasks, [&](int task) { tile(task).attend(queries, stride, emit); });
  }
  static Scratch scratch;  // too few tiles for the threads, so each segment is a task
  const size_t floats = QueryTile<Cached>::result_floats(tokens * group, layer.head_size);
  float* results = scratch.get<float>(floats * tasks * segments);
  pool.run(tasks * segments, [&](int part) {
    const auto own = tile(part / segments);
    if (part % segments < own.segments()) own.attend_segment(queries, stride, part % segments, results + part * floats);
  });
  pool.run(tasks, [&](int task) {
    tile(task).merge([&](int segment) { return results + (task * segments + segment) * floats; }, emit);
  });
}
