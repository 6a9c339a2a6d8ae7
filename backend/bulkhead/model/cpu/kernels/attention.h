// Paged attention that reads the cache in place. Neighbouring queries that attend to the same block, whether of one
// sequence or of several with a common prefix, load it once.
#pragma once

#include "pool.h"

constexpr int BLOCK = 16;  // tokens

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

// queries: [head_size / CHUNK][height][CHUNK]; scores: [Rows][BLOCK]
template <int Rows, class Cached>
void score_block(const float* queries, int height, const Cached* keys, int head_size, float* scores) {
  // Each row has two sums: of two vectors of tokens, or where one vector holds the block, of even and odd dimensions.
  constexpr int SECOND = LANES < BLOCK ? LANES : 0;
  for (int token = 0; token < BLOCK; token += 2 * LANES) {
    Floats first[Rows] = {}, second[Rows] = {};
    const Cached* pair = keys;
    for (const float* chunk = queries; chunk < queries + head_size * height; chunk += height * CHUNK) {
      _Pragma("GCC unroll 1") for (int at = 0; at < CHUNK; at += 2, pair += 2 * BLOCK) {
        Floats low = load_pair<0>(pair, BLOCK, token), high = load_pair<!SECOND>(pair, BLOCK, token + SECOND);
        UNROLL for (int row = 0; row < Rows; row++) {
          first[row] += chunk[row * CHUNK + at] * low;
          second[row] += chunk[row * CHUNK + at + !SECOND] * high;
        }
        if constexpr (SECOND) {
          low = load_pair<1>(pair, BLOCK, token), high = load_pair<1>(pair, BLOCK, token + SECOND);
          UNROLL for (int row = 0; row < Rows; row++) {
            first[row] += chunk[row * CHUNK + at + 1] * low;
            second[row] += chunk[row * CHUNK + at + 1] * high;
          }
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; row++) {
      store(scores + row * BLOCK + token, SECOND ? first[row] : first[row] + second[row]);
      if constexpr (SECOND) store(scores + row * BLOCK + token + SECOND, second[row]);
    }
  }
}

// Some blocks in a row of one table. The weights of the block at `index` are at weights + index * stride.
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
    const float* weight = weights + index * run.stride;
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

// Turns one row's scores for the positions [first, last] into weights, zero elsewhere, and returns their sum.
// The scores of block b are at scores[b * stride].
inline float soften(float* scores, size_t stride, int first, int last, float soft_cap, float sink) {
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
  Floats tops = splat(sink), total = {};
  each_vector([&](float* place) { tops = larger(tops, load(place)); });
  const float top = maximum(tops);
  each_vector([&](float* place) {
    Floats weight = exponential_below_overflow(load(place) - top);
    store(place, weight);
    total += weight;
  });
  return sum(total) + (sink > -INFINITY ? std::exp(sink - top) : 0);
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
    const Cached *keys = static_cast<const Cached*>(layer.keys), *values = static_cast<const Cached*>(layer.values);
    each_run([&](int first_row, int end_row, const int32_t* table, int first, int end, int) {
      for (int index = first; index < end; index++) {
        const size_t offset = layer.offset(table[index], kv_head);
        for (size_t at = 0; at < BLOCK * size; at += 64 / sizeof(Cached)) {
          __builtin_prefetch(values + offset + at, 0, 2);
        }
        in_tiles<TILE_ROWS>(first_row, end_row, [&](auto rows, int row) {
          float* out = scores + (size_t(index) * height + row) * BLOCK;
          score_block<rows()>(queries + row * CHUNK, height, keys + offset, size, out);
        });
      }
    });
    for (int row = 0; row < height; row++) {
      const int token = token_of(row);
      totals[row] = soften(scores + row * BLOCK, height * BLOCK, first_seen(token), batch.last_seen[token],
                           layer.soft_cap, layer.sinks ? layer.sinks[head_of(row)] : -INFINITY);
    }
    each_run([&](int first_row, int end_row, const int32_t* table, int first, int end, int last_position) {
      const ValueRun<Cached> run{values + layer.offset(0, kv_head), layer.offset(1, 0), size_t(height) * BLOCK,
                                 table, first, end, last_position};
      in_tiles<6>(first_row, end_row,
                  [&](auto rows, int row) { mix_blocks<rows()>(scores + row * BLOCK, run, size, sums + row * size); });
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

  // Visits each run of rows that share some blocks in a row, in the order of the blocks. Only the tokens up to the
  // last position are theirs: the rest may hold another request's NaN, which even a weight of zero would spread.
  template <class Visit>
  void each_run(Visit visit) const {
    constexpr int MOST_BLOCKS = 4;  // their values stay in L1 while every row passes over them
    for (int index = 0, stop; index < blocks; index = stop) {
      for (stop = index + 1; stop < std::min(blocks, index + MOST_BLOCKS) && shared_alike(stop);) stop++;
      for (int token = begin, next; token < end; token = next) {
        const int block = block_of(token, index);
        int last = batch.last_seen[token];
        for (next = token + 1; next < end && block_of(next, index) == block; next++) {
          last = std::max(last, batch.last_seen[next]);
        }
        const int32_t* table = batch.block_tables + size_t(batch.sequences[token]) * batch.table_width;
        if (block >= 0) visit((token - begin) * group, (next - begin) * group, table, index, stop, last);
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
