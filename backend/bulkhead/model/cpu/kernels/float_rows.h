// The left side of a product with float32 or bf16 weights.
#pragma once

#include "matrix.h"

// What a product's left side is stored as: bf16 where the processor multiplies it directly.
#if defined(__AVX512BF16__)
template <class Weight>
using Activation = Weight;
#else
template <class Weight>
using Activation = float;
#endif

template <int Odd, int Rows, class Weight>
INLINE void accumulate(Floats (&sums)[Rows][2], const float* left, const Weight* pair) {
  Floats low = load_pair<Odd>(pair, PANEL, 0), high = load_pair<Odd>(pair, PANEL, LANES);
  UNROLL for (int row = 0; row < Rows; row++) {
    Floats value = splat(left[row * CHUNK + Odd]);
    sums[row][0] += value * low;
    sums[row][1] += value * high;
  }
}

template <int Rows, class Weight>
INLINE void accumulate_pair(Floats (&sums)[Rows][2], const float* left, const Weight* pair) {
  accumulate<0>(sums, left, pair);
  accumulate<1>(sums, left, pair);
}

#if defined(__AVX512BF16__)
template <int Rows>
INLINE void accumulate_pair(Floats (&sums)[Rows][2], const bf16* left, const bf16* pair) {
  __m512bh low = load_as<__m512bh>(pair), high = load_as<__m512bh>(pair + PANEL);
  UNROLL for (int row = 0; row < Rows; row++) {
    __m512bh values = (__m512bh)_mm512_set1_epi32(load_as<int32_t>(left + row * CHUNK));
    sums[row][0] = _mm512_dpbf16_ps(sums[row][0], values, low);
    sums[row][1] = _mm512_dpbf16_ps(sums[row][1], values, high);
  }
}
#endif

// Adds rows of `left` times one panel to `out`. Meanwhile `ahead` is fetched, `pace` bytes for each pair of the depth.
template <int Rows, class Weight>
__attribute__((noinline)) void multiply_tile(const Activation<Weight>* left, int height, const Weight* panel, int depth,
                                             const char* ahead, int pace, PanelSums* out) {
  Floats sums[Rows][2];
  UNROLL for (int row = 0; row < Rows; row++) sums[row][0] = out[row][0], sums[row][1] = out[row][1];
  for (int chunk = 0; chunk < depth; chunk += CHUNK, left += height * CHUNK) {
    _Pragma("GCC unroll 1") for (int at = 0; at < CHUNK; at += 2, panel += 2 * PANEL, ahead += pace) {
      UNROLL for (size_t line = 0; line < 2 * PANEL * sizeof(Weight); line += 64) {
        __builtin_prefetch(ahead + line, 0, 2);
      }
      if constexpr (Rows > 4) {  // a chunk's rows are all wanted at once, faster than the hardware would fetch them
        const auto* next = left + height * CHUNK + at * TILE_ROWS;
        UNROLL for (size_t line = 0; line < 2 * TILE_ROWS; line += 64 / sizeof *next) __builtin_prefetch(next + line);
      }
      accumulate_pair(sums, left + at, panel);
    }
  }
  UNROLL for (int row = 0; row < Rows; row++) out[row][0] = sums[row][0], out[row][1] = sums[row][1];
}

// [tile][depth / CHUNK][height][CHUNK], in tiles of nearly equal height.
template <class Weight>
class FloatRows {
 public:
  static constexpr int DEPTH_STEP = GROUP;  // `accumulate` begins at a multiple of it

  static size_t bytes(int rows, int depth) {
    const int tiles = ceil_div(rows, TILE_ROWS);
    return size_t(tiles) * ceil_div(rows, tiles) * depth * sizeof(Activation<Weight>);
  }

  FloatRows(char* memory, int rows, int depth)
      : rows(rows), depth_(depth), tiles_(ceil_div(rows, TILE_ROWS)), height_(ceil_div(rows, tiles_)),
        data_(reinterpret_cast<Activation<Weight>*>(memory)) {}

  void set(int row, const float* values, const Matrix&) const {
    Activation<Weight>* to = start(row / height_) + row % height_ * CHUNK;
    for (int at = 0; at < depth_; at += LANES) store(to + at / CHUNK * height_ * CHUNK + at % CHUNK, load(values + at));
  }

  // Adds the products with one panel over the depth [from, to). The next panel arrives from memory meanwhile.
  void accumulate(const Matrix& right, int panel, int from, int to, PanelSums* sums) const {
    const auto* weights = reinterpret_cast<const Weight*>(right.at(panel, from));
    const char* ahead = right.at(panel + 1, from);
    const int pace = 2 * PANEL * sizeof(Weight) / tiles_;
    for (int tile = 0; tile < tiles_; tile++, ahead += pace * (to - from) / 2) {
      with_constant<TILE_ROWS>(std::min(height_, rows - tile * height_), [&](auto count) {
        const Activation<Weight>* left = start(tile) + from * height_;
        multiply_tile<count()>(left, height_, weights, to - from, ahead, pace, sums + tile * height_);
      });
    }
  }

  // One column of a matrix, for an embedding.
  static void column(const Matrix& matrix, int index, float* out) {
    const auto* panel = reinterpret_cast<const Weight*>(matrix.at(index / PANEL, 0));
    for (int at = 0; at < matrix.depth; at += LANES) {
      Weight gathered[LANES];
      for (int lane = 0; lane < LANES; lane++) {
        gathered[lane] = panel[(at + lane) / 2 * 2 * PANEL + pair_offset<Weight>(PANEL, index % PANEL, lane % 2)];
      }
      store(out + at, load(gathered));
    }
  }

  const int rows;

 private:
  Activation<Weight>* start(int tile) const { return data_ + size_t(tile) * height_ * depth_; }

  const int depth_, tiles_, height_;
  Activation<Weight>* const data_;
};
