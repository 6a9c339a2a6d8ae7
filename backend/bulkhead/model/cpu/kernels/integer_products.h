// Attention's two products over a cache of 16-bit integers, with a scale for each head of each token. It is as small as
// bf16, rounds less, and multiplies two elements in each lane. Its functions are those of FloatProducts.
// Keys lie as [head_size / 2][BLOCK][2] and values as [BLOCK / 2][head_size][2]. After a block's heads come their
// scales, float32 [kv_head][BLOCK]. Rounded queries and weights take the first half of the floats' places.
#pragma once

#include "integer_dot.h"
#include "kv_cache.h"

struct IntegerProducts {
  using Cached = int16_t;
  const Attention& layer;
  const int kv_head, height;

  void write(int slot, const float* key, const float* value) const {
    const int block = slot / BLOCK, token = slot % BLOCK, size = layer.head_size;
    const float key_scale = norm(key) / LARGEST, value_scale = largest(value) / LARGEST_VALUE;
    scales(layer.keys, block)[token] = key_scale;
    scales(layer.values, block)[token] = value_scale;
    int16_t *keys = head(layer.keys, block) + 2 * token, *values = head(layer.values, block) + token / 2 * 2 * size + token % 2;
    for (int at = 0; at < size; at += LANES) {
      const Halves keys_now = rounded(load(key + at) * inverse(key_scale));
      const Halves values_now = rounded(load(value + at) * inverse(value_scale));
      UNROLL for (int lane = 0; lane < LANES; lane++) {
        keys[(at + lane) / 2 * 2 * BLOCK + lane % 2] = keys_now[lane];
        values[2 * (at + lane)] = values_now[lane];
      }
    }
  }

  void prefetch_scales(int block) const {
    __builtin_prefetch(scales(layer.keys, block));
    __builtin_prefetch(scales(layer.values, block));
  }

  void set_query(const float* query, float* row) const {
    const float scale = norm(query) / LARGEST;
    for (int at = 0; at < layer.head_size; at += LANES) {
      put(row + at / CHUNK * height * CHUNK + at % CHUNK / 2, rounded(load(query + at) * inverse(scale)));
    }
    row[QUERY_SCALE] = scale * layer.scale;
  }

  template <int Rows>
  void score(const float* queries, const Run& run, float* scores) const {
    constexpr int VECTORS = vectors_for(Rows);
    const size_t pair_count = layer.head_size / 2, chunk_stride = height * CHUNK;
    in_token_vectors<VECTORS>(run, [&](const unsigned* tokens) __attribute__((always_inline)) {
      const int16_t* keys[VECTORS];
      UNROLL for (int each = 0; each < VECTORS; each++) {
        keys[each] = head(layer.keys, run.table[tokens[each] / BLOCK]) + tokens[each] % BLOCK * 2;
      }
      Ints sums[Rows][VECTORS] = {};
      size_t pair = 0;  // one loop that runs at least once, or GCC keeps the sums in memory
      _Pragma("GCC unroll 1") do {
        const float* pairs = queries + pair / (CHUNK / 2) * chunk_stride + pair % (CHUNK / 2);
        Ints key[VECTORS];
        UNROLL for (int each = 0; each < VECTORS; each++) key[each] = load_as<Ints>(keys[each] + pair * 2 * BLOCK);
        UNROLL for (int row = 0; row < Rows; row++) {
          const Ints query = Ints{} + load_as<int32_t>(pairs + row * CHUNK);
          UNROLL for (int each = 0; each < VECTORS; each++) sums[row][each] = add_pairs(sums[row][each], query, key[each]);
        }
      } while (++pair < pair_count);
      UNROLL for (int each = 0; each < VECTORS; each++) {
        const Floats scale = load(scales(layer.keys, run.table[tokens[each] / BLOCK]) + tokens[each] % BLOCK);
        float* to = scores + (tokens[each] / BLOCK - run.first) * height * BLOCK + tokens[each] % BLOCK;
        UNROLL for (int row = 0; row < Rows; row++) {
          const Floats dot = __builtin_convertvector(sums[row][each], Floats);
          store(to + row * BLOCK, dot * scale * queries[row * CHUNK + QUERY_SCALE]);
        }
      }
    });
  }

  // Each weight takes on its value's scale. The row's scale is as fine as the sums' 32 bits allow.
  INLINE float weigh(Scores& row, float top) const {
    const float* value_scales = scales(layer.values, 0);
    const size_t block_floats = layer.offset(1, 0) / 2;
    const int32_t* table = row.table;
    Floats totals = {}, scaled_tops = {}, scaled_totals = {};
    row.each_vector([&](float* place, unsigned token) {
      const Floats exponent = (load(place) - top) * LOG2_E;
      const Ints counts = ~(exponent < -60);  // a hidden token does not, and its scale may be NaN
      const Floats weight = counts ? rough_power_of_two(exponent) : Floats{};
      const Floats scale = load(value_scales + table[token / BLOCK] * block_floats + token % BLOCK);
      const Floats scaled = counts ? weight * scale : Floats{};
      store(place, scaled);
      totals += weight;
      scaled_tops = larger(scaled_tops, scaled);
      scaled_totals += scaled;
    });
    row.scale = larger(maximum(scaled_tops) / LARGEST, sum(scaled_totals) / LARGEST_TOTAL);  // a NaN total is kept
    return sum(totals);
  }

  INLINE void round_weights(const Scores& row) const {
    const float factor = inverse(row.scale);
    row.each_vector([=](float* place, unsigned token) { put(place - token % BLOCK / 2, rounded(load(place) * factor)); });
  }

  void finish_sums(float* sums, float scale) const {
    for (int at = 0; at < layer.head_size; at += LANES) {
      store(sums + at, __builtin_convertvector(load_as<Ints>(sums + at), Floats) * scale);
    }
  }

  // The sums are integers until `finish_sums`.
  template <int Rows>
  void mix(const float* weights, const Run& run, float* sums) const {
    const int size = layer.head_size;
    in_columns<Rows>(size, [&](auto vectors, int column) {
      constexpr int VECTORS = vectors();
      Ints mixed[Rows][VECTORS];
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int at = 0; at < VECTORS; at++) mixed[row][at] = load_as<Ints>(sums + row * size + column + at * LANES);
      }
      int index = run.first;
      do {
        const int16_t* values = head(layer.values, run.table[index]) + 2 * column;
        const float* pair = weights + (index - run.first) * height * BLOCK;
        UNROLL for (int count = 0; count < BLOCK / 2; count++, pair++, values += 2 * size) {
          Ints value[VECTORS];
          UNROLL for (int at = 0; at < VECTORS; at++) value[at] = load_as<Ints>(values + 2 * at * LANES);
          UNROLL for (int row = 0; row < Rows; row++) {
            const Ints weight = Ints{} + load_as<int32_t>(pair + row * BLOCK);
            UNROLL for (int at = 0; at < VECTORS; at++) mixed[row][at] = add_pairs(mixed[row][at], weight, value[at]);
          }
        }
      } while (++index < run.end);
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int at = 0; at < VECTORS; at++) store(sums + row * size + column + at * LANES, (Floats)mixed[row][at]);
      }
    });
  }

 private:
  // No sum overflows: queries and keys have norms of LARGEST, and the weights add up to at most LARGEST_TOTAL.
  static constexpr float LARGEST = 32767, LARGEST_VALUE = 4095, LARGEST_TOTAL = 520000;
  static constexpr int QUERY_SCALE = CHUNK / 2;

  int16_t* head(void* cache, int block) const { return static_cast<int16_t*>(cache) + layer.offset(block, kv_head); }

  float* scales(void* cache, int block) const {
    return reinterpret_cast<float*>(static_cast<int16_t*>(cache) + layer.offset(block, layer.kv_heads)) + kv_head * BLOCK;
  }

  float norm(const float* values) const {
    Floats squares = {};
    for (int at = 0; at < layer.head_size; at += LANES) squares += load(values + at) * load(values + at);
    return std::sqrt(sum(squares));
  }

  float largest(const float* values) const {
    Ints magnitudes = {};  // as integers, among which a NaN is the largest
    for (int at = 0; at < layer.head_size; at += LANES) magnitudes = larger(magnitudes, (Ints)load(values + at) & INT32_MAX);
    const int32_t bits = maximum(magnitudes);
    return load_as<float>(&bits);
  }

  static float inverse(float scale) { return scale > 1e-35f ? 1 / scale : 0; }
  static INLINE Halves rounded(Floats values) { return __builtin_convertvector((Words)(values + ROUNDER), Halves); }
  static INLINE void put(float* to, Halves values) { std::memcpy(to, &values, sizeof values); }
};
