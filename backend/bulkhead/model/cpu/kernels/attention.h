// Paged attention that reads the cache in place. Neighbouring queries that attend to the same block, whether of one
// sequence or of several with a common prefix, load it once.
#pragma once

#include "float_products.h"
#include "integer_products.h"
#include "pool.h"

// The context is taken in segments of this many blocks, whose scores stay in the cache. Their results are merged in order, on
// one thread or from several, so a row does not depend on how the work was split.
constexpr int SEGMENT = 16;
constexpr int RUN_BLOCKS = 4;  // their keys or values stay in L1 while every row passes over them
constexpr int SOFTMAX_ROWS = 8;  // their scores stay in L1 from pass to pass

struct Batch {
  const int32_t *tokens, *positions, *last_seen, *slots, *sequences;  // one for each token
  const int32_t* block_tables;                                        // [sequence][table_width]
  int32_t size, table_width;

  // What attention needs of some of its tokens. `memory` has room for three values of each.
  Batch subset(const int32_t* chosen, int count, int32_t* memory) const {
    for (int at = 0; at < count; at++) {
      memory[at] = positions[chosen[at]], memory[count + at] = last_seen[chosen[at]], memory[2 * count + at] = sequences[chosen[at]];
    }
    return {nullptr, memory, memory + count, nullptr, memory + 2 * count, block_tables, count, table_width};
  }
};

template <class Products>
void write_cache(const Attention& layer, int slot, const float* keys, const float* values) {
  for (int head = 0; head < layer.kv_heads; head++) {
    Products{layer, head, 0}.write(slot, keys + head * layer.head_size, values + head * layer.head_size);
  }
}

// A row's softmax over some of its positions: their weights are e^(score - top), and add up to `total`.
struct Softmax {
  float top, total;
};

// Caps one row's scores for the positions [first, last], hides the rest of their blocks, and returns the largest.
INLINE float top_score(const Scores& row, int first, int last, float soft_cap) {
  if (soft_cap > 0) {
    row.each_vector([=](float* place, int) {  // tanh
      store(place, soft_cap - 2 * soft_cap / (exponential(load(place) * (2 / soft_cap)) + 1.f));
    });
  }
  float* last_block = row.begin + (row.blocks - 1) * row.stride;
  UNROLL for (int at = 0; at < BLOCK; at += LANES) {
    store(row.begin + at, lane_numbers() + at < first % BLOCK ? splat(-INFINITY) : load(row.begin + at));
    store(last_block + at, lane_numbers() + at > last % BLOCK ? splat(-INFINITY) : load(last_block + at));
  }
  Floats tops = splat(-INFINITY);
  row.each_vector([&](float* place, int) { tops = larger(tops, load(place)); });
  return maximum(tops);
}

// The tokens [begin, end) of a batch, for the query heads of one KV head: a row is a token's head.
template <class Products>
class QueryTile {
 public:
  QueryTile(const Attention& layer, const Batch& batch, int kv_head, int begin, int end)
      : layer(layer), batch(batch), kv_head(kv_head), begin(begin), end(end), group(layer.heads / layer.kv_heads),
        height((end - begin) * group), products{layer, kv_head, height} {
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
  // The positions that a row attends to.
  struct Seen {
    int first, last;
    const int32_t* table;
  };

  struct Space {
    Seen* seen;
    float *queries, *scores, *result;  // scores: [SEGMENT][height][BLOCK]
  };

  Space prepare(const float* all_queries, size_t stride) const {
    static thread_local Scratch scratch, seen_scratch;
    const int size = layer.head_size;
    Seen* seen = seen_scratch.get<Seen>(height);
    float* queries = scratch.get<float>(height * (size + SEGMENT * BLOCK) + result_floats(height, size));
    for (int row = 0; row < height; row++) {
      const int token = token_of(row);
      seen[row] = {first_seen(token), batch.last_seen[token], table_of(token)};
      products.set_query(all_queries + token * stride + head_of(row) * size, queries + row * CHUNK);
    }
    return {seen, queries, queries + height * size, queries + height * (size + SEGMENT * BLOCK)};
  }

  const float* attend_segment(const Space& space, int segment, float* sums) const {
    const int size = layer.head_size, start = segment * SEGMENT, stop = std::min(blocks, start + SEGMENT);
    auto scores = [&](int index, int row) { return space.scores + ((index - start) * height + row) * BLOCK; };
    static thread_local std::vector<Run> runs;
    static thread_local Scratch scratch;
    Scores* const rows = scratch.get<Scores>(height);
    find_runs(start, stop, runs);
    for (const Run& run : runs) {
      prefetch(run);
      in_tiles<TILE_ROWS>(run, [&](auto count, int row) {
        products.template score<count()>(space.queries + row * CHUNK, run, scores(run.first, row));
      });
    }
    // Each pass takes several rows, so that one row's work fills the time in which another waits for its reductions.
    auto* softmax = reinterpret_cast<Softmax*>(sums + height * size);
    for (int from = 0; from < height; from += SOFTMAX_ROWS) {
      const int to = std::min(height, from + SOFTMAX_ROWS);
      for (int row = from; row < to; row++) {
        const Seen& own = space.seen[row];
        const int first = std::max(own.first, start * BLOCK), last = std::min(own.last, stop * BLOCK - 1), index = first / BLOCK;
        rows[row] = {};
        softmax[row] = {};
        if (first > last) continue;
        rows[row] = {scores(index, row), size_t(height) * BLOCK, own.table + index, last / BLOCK + 1 - index};
        softmax[row].top = top_score(rows[row], first, last, layer.soft_cap);
      }
      for (int row = from; row < to; row++) softmax[row].total = products.weigh(rows[row], softmax[row].top);
      for (int row = from; row < to; row++) products.round_weights(rows[row]);
    }
    std::fill_n(sums, height * size, 0.f);
    for (const Run& run : runs) {
      in_tiles<6>(run, [&](auto count, int row) {
        products.template mix<count()>(scores(run.first, row), run, sums + row * size);
      });
    }
    for (int row = 0; row < height; row++) products.finish_sums(sums + row * size, rows[row].scale);
    return sums;
  }

  // The run's values, and the next run's keys.
  void prefetch(const Run& run) const {
    using Cached = typename Products::Cached;
    const Cached *keys = static_cast<const Cached*>(layer.keys), *values = static_cast<const Cached*>(layer.values);
    for (int index = run.first; index < run.end; index++) {
      const size_t offset = layer.offset(run.table[index], kv_head);
      const size_t next = layer.offset(run.table[std::min(index + RUN_BLOCKS, batch.table_width - 1)], kv_head);
      for (size_t at = 0; at < BLOCK * layer.head_size; at += 64 / sizeof(Cached)) {
        __builtin_prefetch(values + offset + at, 0, 2);
        __builtin_prefetch(keys + next + at, 0, 2);
      }
      products.prefetch_scales(run.table[index]);
    }
  }

  const int32_t* table_of(int token) const { return batch.block_tables + size_t(batch.sequences[token]) * batch.table_width; }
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
    return table_of(token)[index];
  }

  template <int MostRows, class Visit>
  static void in_tiles(const Run& run, Visit visit) {
    for (int row = run.first_row; row < run.end_row; row += MostRows) {
      with_constant<MostRows>(std::min(MostRows, run.end_row - row), [&](auto rows) { visit(rows, row); });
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
      for (int index = start; index < limit; index += RUN_BLOCKS) {
        runs.push_back({0, height, table_of(begin), index, std::min(limit, index + RUN_BLOCKS), limit * BLOCK - 1});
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
        if (block >= 0) runs.push_back({(token - begin) * group, (next - begin) * group, table_of(token), index, stop, last});
      }
    }
  }

  const Attention& layer;
  const Batch& batch;
  const int kv_head, begin, end, group, height;
  const Products products;
  int blocks = 0;
};

// Calls emit(token, column, vector) for the whole output, [batch.size][heads * head_size].
template <class Products, class Emit>
void attend(Pool& pool, const Attention& layer, const Batch& batch, const float* queries, size_t stride, Emit emit) {
  const int group = layer.heads / layer.kv_heads, most_tokens = std::max(1, 48 / group);
  const int segments = *std::max_element(batch.last_seen, batch.last_seen + batch.size) / (SEGMENT * BLOCK) + 1;
  const int for_all_threads = ceil_div(2 * pool.threads(), layer.kv_heads * segments);
  const int tokens = std::min(most_tokens, ceil_div(batch.size, for_all_threads)), tiles = ceil_div(batch.size, tokens);
  const int tasks = layer.kv_heads * tiles;
  auto tile = [&](int task) {
    const int begin = task % tiles * tokens;
    return QueryTile<Products>(layer, batch, task / tiles, begin, std::min(begin + tokens, batch.size));
  };
  if (segments == 1 || tasks >= 4 * pool.threads()) {
    return pool.run(tasks, [&](int task) { tile(task).attend(queries, stride, emit); });
  }
  static Scratch scratch;  // too few tiles for the threads, so each segment is a task
  const size_t floats = QueryTile<Products>::result_floats(tokens * group, layer.head_size);
  float* results = scratch.get<float>(floats * tasks * segments);
  pool.run(tasks * segments, [&](int part) {
    const auto own = tile(part / segments);
    if (part % segments < own.segments()) own.attend_segment(queries, stride, part % segments, results + part * floats);
  });
  pool.run(tasks, [&](int task) {
    tile(task).merge([&](int segment) { return results + (task * segments + segment) * floats; }, emit);
  });
}
