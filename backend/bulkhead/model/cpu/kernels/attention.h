// Paged attention that reads the cache in place. Neighbouring queries that attend to the same block, whether of one
// sequence or of several with a common prefix, load it once.
#pragma once

#include "pool.h"

constexpr int BLOCK = 16;  // tokens

struct Batch {
  const int32_t *tokens, *positions, *slots, *sequences;  // one for each token
  const int32_t* block_tables;                            // [sequence][table_width]
  int32_t size, table_width;
};

struct Attention {
  void* keys;          // [block][kv_head][head_size / 2][2 * BLOCK]: a vector holds one dimension of many tokens
  void* values;        // [block][kv_head][BLOCK][head_size]
  const float* sinks;  // [heads], or null
  int32_t heads, kv_heads, head_size, window;  // window 0 is unlimited
  float scale, soft_cap;                       // soft_cap 0 is none

  size_t offset(int block, int kv_head) const { return (size_t(block) * kv_heads + kv_head) * BLOCK * head_size; }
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
      store(value_block + token * size + at, load(values + head * size + at));
    }
  }
}

// queries: [head_size / CHUNK][height][CHUNK]; scores: [Rows][BLOCK]
template <int Rows, class Cached>
void score_block(const float* queries, int height, const Cached* keys, int head_size, float* scores) {
  for (int token = 0; token < BLOCK; token += LANES) {
    Floats even[Rows] = {}, odd[Rows] = {};
    const Cached* pair = keys;
    for (const float* chunk = queries; chunk < queries + head_size * height; chunk += height * CHUNK) {
      _Pragma("GCC unroll 2") for (int at = 0; at < CHUNK; at += 2, pair += 2 * BLOCK) {
        Floats even_keys = load_pair<0>(pair, BLOCK, token), odd_keys = load_pair<1>(pair, BLOCK, token);
        UNROLL for (int row = 0; row < Rows; row++) {
          even[row] += chunk[row * CHUNK + at] * even_keys;
          odd[row] += chunk[row * CHUNK + at + 1] * odd_keys;
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; row++) store(scores + row * BLOCK + token, even[row] + odd[row]);
  }
}

// weights: [Rows][BLOCK]; values and sums have rows of head_size, of which Vectors * LANES columns are used.
template <int Rows, int Vectors, class Cached>
INLINE void mix_columns(const float* weights, const Cached* values, int tokens, int head_size, float* sums) {
  Floats mixed[Rows][Vectors];
  UNROLL for (int row = 0; row < Rows; row++) {
    UNROLL for (int at = 0; at < Vectors; at++) mixed[row][at] = load(sums + row * head_size + at * LANES);
  }
  for (int token = 0; token < tokens; token++, values += head_size) {
    Floats value[Vectors];
    UNROLL for (int at = 0; at < Vectors; at++) value[at] = load(values + at * LANES);
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int at = 0; at < Vectors; at++) mixed[row][at] += weights[row * BLOCK + token] * value[at];
    }
  }
  UNROLL for (int row = 0; row < Rows; row++) {
    UNROLL for (int at = 0; at < Vectors; at++) store(sums + row * head_size + at * LANES, mixed[row][at]);
  }
}

template <int Rows, class Cached>
void mix_block(const float* weights, const Cached* values, int tokens, int head_size, float* sums) {
  constexpr int VECTORS = TILE_ROWS / 3;
  int at = 0;
  for (; at + VECTORS * LANES <= head_size; at += VECTORS * LANES) {
    mix_columns<Rows, VECTORS>(weights, values + at, tokens, head_size, sums + at);
  }
  for (; at < head_size; at += LANES) mix_columns<Rows, 1>(weights, values + at, tokens, head_size, sums + at);
}

// Turns one row's scores for the positions [first, last] into weights, zero elsewhere, and returns their sum.
// The scores of block b are at scores[b * stride].
inline float soften(float* scores, size_t stride, int first, int last, float soft_cap, float sink) {
  const int begin = first / BLOCK * BLOCK, end = (last / BLOCK + 1) * BLOCK;
  Floats tops = splat(sink), total = {};
  for (int at = begin; at < end; at += LANES) {
    float* place = scores + at / BLOCK * stride + at % BLOCK;
    Floats score = load(place);
    if (soft_cap > 0) score = soft_cap - 2 * soft_cap / (exponential(score * (2 / soft_cap)) + 1.f);  // tanh
    if (at < first) score = lane_numbers() + at >= first ? score : splat(-INFINITY);
    if (at + LANES > last) score = lane_numbers() + at <= last ? score : splat(-INFINITY);
    store(place, score);
    tops = larger(tops, score);
  }
  const float top = maximum(tops);
  for (int at = begin; at < end; at += LANES) {
    float* place = scores + at / BLOCK * stride + at % BLOCK;
    Floats weight = exponential(load(place) - top);
    store(place, weight);
    total += weight;
  }
  return sum(total) + (sink > -INFINITY ? std::exp(sink - top) : 0);
}

// The tokens [begin, end) of a batch, for the query heads of one KV head: a row is a token's head.
template <class Cached>
class QueryTile {
 public:
  QueryTile(const Attention& layer, const Batch& batch, int kv_head, int begin, int end)
      : layer(layer), batch(batch), kv_head(kv_head), begin(begin), end(end), group(layer.heads / layer.kv_heads),
        height((end - begin) * group) {
    for (int token = begin; token < end; token++) blocks = std::max(blocks, batch.positions[token] / BLOCK + 1);
  }

  template <class Emit>
  void attend(const float* all_queries, size_t stride, Emit& emit) const {
    static thread_local Scratch scratch;
    const int size = layer.head_size;
    float* queries = scratch.get<float>(size_t(height) * (2 * size + blocks * BLOCK + 1));
    float *sums = queries + height * size, *scores = sums + height * size;  // scores: [block][height][BLOCK]
    float* totals = scores + size_t(blocks) * height * BLOCK;

    for (int row = 0; row < height; row++) {
      const float* query = all_queries + token_of(row) * stride + head_of(row) * size;
      for (int at = 0; at < size; at += LANES) {
        store(queries + (at / CHUNK * height + row) * CHUNK + at % CHUNK, load(query + at) * layer.scale);
        store(sums + row * size + at, Floats{});
      }
    }
    each_run<TILE_ROWS>([&](auto rows, int row, int index, size_t offset, int) {
      const Cached* keys = static_cast<const Cached*>(layer.keys) + offset;
      const char* values = reinterpret_cast<const char*>(static_cast<const Cached*>(layer.values) + offset);
      for (size_t line = 0; line < BLOCK * size * sizeof(Cached); line += 64) __builtin_prefetch(values + line, 0, 2);
      score_block<rows()>(queries + row * CHUNK, height, keys, size, scores + (size_t(index) * height + row) * BLOCK);
    });
    for (int row = 0; row < height; row++) {
      const int token = token_of(row);
      totals[row] = soften(scores + row * BLOCK, height * BLOCK, first_seen(token), batch.positions[token],
                           layer.soft_cap, layer.sinks ? layer.sinks[head_of(row)] : -INFINITY);
    }
    each_run<6>([&](auto rows, int row, int index, size_t offset, int written) {
      const Cached* values = static_cast<const Cached*>(layer.values) + offset;
      mix_block<rows()>(scores + (size_t(index) * height + row) * BLOCK, values, written, size, sums + row * size);
    });
    for (int row = 0; row < height; row++) {
      const int token = token_of(row), column = head_of(row) * size;
      const float share = 1 / totals[row];
      for (int at = 0; at < size; at += LANES) emit(token, column + at, load(sums + row * size + at) * share);
    }
  }

 private:
  int token_of(int row) const { return begin + row / group; }
  int head_of(int row) const { return kv_head * group + row % group; }
  int first_seen(int token) const { return layer.window ? std::max(0, batch.positions[token] - layer.window + 1) : 0; }

  // The block at `index` of the token's table, or -1 if the token does not attend to it.
  int block_of(int token, int index) const {
    if (index > batch.positions[token] / BLOCK || index < first_seen(token) / BLOCK) return -1;
    return batch.block_tables[size_t(batch.sequences[token]) * batch.table_width + index];
  }

  // Visits each run of at most MostRows rows that share a block. Only the first `written` tokens of the block are
  // theirs: the rest may hold another request's NaN, which even a weight of zero would spread.
  template <int MostRows, class Visit>
  void each_run(Visit visit) const {
    for (int index = 0; index < blocks; index++) {
      for (int token = begin, next; token < end; token = next) {
        const int block = block_of(token, index);
        int last = batch.positions[token];
        for (next = token + 1; next < end && block_of(next, index) == block; next++) {
          last = std::max(last, batch.positions[next]);
        }
        if (block < 0) continue;
        const int written = std::min(BLOCK, last + 1 - index * BLOCK), stop = (next - begin) * group;
        for (int row = (token - begin) * group; row < stop; row += MostRows) {
          with_constant<MostRows>(std::min(MostRows, stop - row),
                                  [&](auto rows) { visit(rows, row, index, layer.offset(block, kv_head), written); });
        }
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
  const int most_tokens = std::max(1, 24 * layer.kv_heads / layer.heads);
  const int for_all_threads = ceil_div(2 * pool.threads(), layer.kv_heads);
  const int tokens = std::min(most_tokens, ceil_div(batch.size, for_all_threads)), tiles = ceil_div(batch.size, tokens);
  pool.run(layer.kv_heads * tiles, [&](int task) {
    const int begin = task % tiles * tokens;
    QueryTile<Cached>(layer, batch, task / tiles, begin, std::min(begin + tokens, batch.size))
        .attend(queries, stride, emit);
  });
}
