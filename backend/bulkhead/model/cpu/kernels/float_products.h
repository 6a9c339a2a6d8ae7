// Attention's two products over a float32 cache, for one KV head and `height` rows of queries.
// Keys lie as [head_size][BLOCK], so that a vector holds one dimension of many tokens, and values as [BLOCK][head_size].
// Queries lie as [head_size / CHUNK][height][CHUNK], and scores and weights as [block][height][BLOCK].
#pragma once

#include "kv_cache.h"

struct FloatProducts {
  using Cached = float;
  const Attention& layer;
  const int kv_head, height;

  void write(int slot, const float* key, const float* value) const {
    const size_t offset = layer.offset(slot / BLOCK, kv_head);
    float* keys = static_cast<float*>(layer.keys) + offset + slot % BLOCK;
    for (int at = 0; at < layer.head_size; at++) keys[at * BLOCK] = key[at];
    std::copy_n(value, layer.head_size, static_cast<float*>(layer.values) + offset + slot % BLOCK * layer.head_size);
  }

  void set_query(const float* query, float* row) const {
    for (int at = 0; at < layer.head_size; at += LANES) {
      store(row + at / CHUNK * height * CHUNK + at % CHUNK, load(query + at) * layer.scale);
    }
  }

  // `scores` begins at the run's first block.
  template <int Rows>
  void score(const float* queries, const Run& run, float* scores) const {
    constexpr int VECTORS = vectors_for(Rows);
    in_token_vectors<VECTORS>(run, [&](const unsigned* tokens) {
      const float* keys[VECTORS];
      UNROLL for (int each = 0; each < VECTORS; each++) {
        const size_t offset = layer.offset(run.table[tokens[each] / BLOCK], kv_head);
        keys[each] = static_cast<const float*>(layer.keys) + offset + tokens[each] % BLOCK;
      }
      Floats sums[Rows][VECTORS] = {};
      size_t place = 0;
      for (const float* chunk = queries; chunk < queries + layer.head_size * height; chunk += height * CHUNK) {
        _Pragma("GCC unroll 2") for (int at = 0; at < CHUNK; at++, place += BLOCK) {
          Floats key[VECTORS];
          UNROLL for (int each = 0; each < VECTORS; each++) key[each] = load(keys[each] + place);
          UNROLL for (int row = 0; row < Rows; row++) {
            const Floats query = splat(chunk[row * CHUNK + at]);
            UNROLL for (int each = 0; each < VECTORS; each++) sums[row][each] += query * key[each];
          }
        }
      }
      UNROLL for (int each = 0; each < VECTORS; each++) {
        float* to = scores + (tokens[each] / BLOCK - run.first) * height * BLOCK + tokens[each] % BLOCK;
        UNROLL for (int row = 0; row < Rows; row++) store(to + row * BLOCK, sums[row][each]);
      }
    });
  }

  // Turns scores into e^(score - top), and returns their total.
  INLINE float weigh(Scores& row, float top) const {
    Floats totals = {};
    row.each_vector([&](float* place, int) {
      const Floats weight = exponential_below_overflow(load(place) - top);
      store(place, weight);
      totals += weight;
    });
    return sum(totals);
  }

  void prefetch_scales(int) const {}
  void round_weights(const Scores&) const {}
  void finish_sums(float*, float) const {}

  // Adds the weighted values to `sums`, which is [Rows][head_size].
  template <int Rows>
  void mix(const float* weights, const Run& run, float* sums) const {
    const int size = layer.head_size;
    in_columns<Rows>(size, [&](auto vectors, int column) {
      constexpr int VECTORS = vectors();
      Floats mixed[Rows][VECTORS];
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int at = 0; at < VECTORS; at++) mixed[row][at] = load(sums + row * size + column + at * LANES);
      }
      for (int index = run.first; index < run.end; index++) {
        const float* values = static_cast<const float*>(layer.values) + layer.offset(run.table[index], kv_head) + column;
        const float* weight = weights + (index - run.first) * height * BLOCK;
        const float* end = weight + std::min(BLOCK, run.last_position + 1 - index * BLOCK);
        _Pragma("GCC unroll 1") for (; weight < end; weight++, values += size) {
          Floats value[VECTORS];
          UNROLL for (int at = 0; at < VECTORS; at++) value[at] = load(values + at * LANES);
          UNROLL for (int row = 0; row < Rows; row++) {
            UNROLL for (int at = 0; at < VECTORS; at++) mixed[row][at] += weight[row * BLOCK] * value[at];
          }
        }
      }
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int at = 0; at < VECTORS; at++) store(sums + row * size + column + at * LANES, mixed[row][at]);
      }
    });
  }
};
