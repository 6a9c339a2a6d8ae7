// Products with prepacked weights. Each output is summed in one order, so a row does not depend on its batch.
#pragma once

#include "pool.h"

constexpr int PANEL = 2 * LANES;

// [columns / PANEL][depth / 2][2 * PANEL], padded with zeros to whole panels and chunks.
struct Matrix {
  const void* weights;
  const float* bias;  // or null
  int32_t columns, depth;
};

// What a product's left side is stored as: bf16 where the processor multiplies it directly.
#if defined(__AVX512BF16__)
template <class Weight>
using Activation = Weight;
#else
template <class Weight>
using Activation = float;
#endif

// The left side of a product: [tile][depth / CHUNK][height][CHUNK], in tiles of nearly equal height.
template <class Weight>
struct Tiles {
  int rows, depth, count, height;
  Activation<Weight>* data;

  Tiles(Activation<Weight>* data, int rows, int depth)
      : rows(rows), depth(depth), count(ceil_div(rows, TILE_ROWS)), height(ceil_div(rows, count)), data(data) {}

  Tiles(Scratch& scratch, int rows, int depth) : Tiles(nullptr, rows, depth) {
    data = scratch.get<Activation<Weight>>(size());
  }

  size_t size() const { return size_t(count) * height * depth; }
  int rows_in(int tile) const { return std::min(height, rows - tile * height); }
  Activation<Weight>* start(int tile) const { return data + size_t(tile) * height * depth; }
  Activation<Weight>* row(int row) const { return start(row / height) + row % height * CHUNK; }
  int offset(int column) const { return column / CHUNK * height * CHUNK + column % CHUNK; }

  void set_row(int index, const float* values) const {
    Activation<Weight>* to = row(index);
    for (int column = 0; column < depth; column += LANES) store(to + offset(column), load(values + column));
  }
};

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

// Rows of `left` times one panel. Meanwhile `ahead` is fetched, `pace` bytes for each pair of the depth.
template <int Rows, class Weight>
__attribute__((noinline)) void multiply_tile(const Activation<Weight>* left, int height, const Weight* panel, int depth,
                                             const char* ahead, int pace, Floats (*out)[2]) {
  Floats sums[Rows][2] = {};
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

// Calls emit(row, column, low, high) with each row's PANEL results for the tiles [first, end).
template <class Weight, class Emit>
INLINE void multiply_panel(const Tiles<Weight>& left, int first, int end, const Matrix& right, int panel, Emit& emit) {
  const int column = panel * PANEL, pace = 2 * PANEL * sizeof(Weight) / (end - first);
  const Weight* weights = static_cast<const Weight*>(right.weights) + size_t(column) * right.depth;
  // The next panel arrives from memory while all the tiles work on this one.
  const char* ahead = reinterpret_cast<const char*>(weights + size_t(PANEL) * right.depth);
  Floats low_bias = right.bias ? load(right.bias + column) : Floats{};
  Floats high_bias = right.bias ? load(right.bias + column + LANES) : Floats{};
  for (int tile = first; tile < end; tile++, ahead += pace * right.depth / 2) {
    Floats sums[TILE_ROWS][2];
    with_constant<TILE_ROWS>(left.rows_in(tile), [&](auto rows) {
      multiply_tile<rows()>(left.start(tile), left.height, weights, right.depth, ahead, pace, sums);
    });
    for (int row = 0; row < left.rows_in(tile); row++) {
      emit(tile * left.height + row, column, sums[row][0] + low_bias, sums[row][1] + high_bias);
    }
  }
}

template <class Weight, class Emit>
void multiply(Pool& pool, const Tiles<Weight>& left, const Matrix& right, Emit emit) {
  constexpr size_t CACHED_BYTES = 512 << 10;  // of the left side: it must stay in a core's L2 beside two panels
  const size_t tile_bytes = size_t(left.height) * left.depth * sizeof(Activation<Weight>);
  const int groups = ceil_div(left.count, std::max<int>(4, CACHED_BYTES / tile_bytes));
  const int panels = right.columns / PANEL;
  pool.run(groups * panels, [&](int task) {
    int group = task / panels;
    multiply_panel(left, left.count * group / groups, left.count * (group + 1) / groups, right, task % panels, emit);
  });
}

// Emitters for `multiply`.
inline auto write_to(float* out, size_t stride) {
  return [=](int row, int column, Floats low, Floats high) {
    store(out + row * stride + column, low);
    store(out + row * stride + column + LANES, high);
  };
}

inline auto add_to(float* out, size_t stride) {
  return [=](int row, int column, Floats low, Floats high) {
    float* to = out + row * stride + column;
    store(to, load(to) + low);
    store(to + LANES, load(to + LANES) + high);
  };
}

// The rows from starts[g] to starts[g + 1] times the g-th matrix. The matrices lie end to end from `first` on, and those
// without rows are never read.
template <class Weight>
void multiply_groups(Pool& pool, const Matrix& first, int groups, const int32_t* starts, const float* in, float* out) {
  struct Group {
    Tiles<Weight> left;
    Matrix right;
    size_t first_row;
  };
  static Scratch scratch;
  const size_t depth = first.depth, columns = first.columns;
  auto* free = scratch.get<Activation<Weight>>(2 * starts[groups] * depth);  // tiles pad less than they hold
  std::vector<Group> active;
  for (size_t group = 0; group < groups; group++) {
    if (starts[group] == starts[group + 1]) continue;
    Matrix right = first;
    right.weights = static_cast<const Weight*>(first.weights) + group * columns * depth;
    if (first.bias) right.bias += group * columns;
    active.push_back({Tiles<Weight>(free, starts[group + 1] - starts[group], depth), right, size_t(starts[group])});
    free += active.back().left.size();
  }
  pool.run(active.size(), [&](int task) {
    const Group& group = active[task];
    for (int row = 0; row < group.left.rows; row++) group.left.set_row(row, in + (group.first_row + row) * depth);
  });
  const int panels = columns / PANEL;
  pool.run(active.size() * panels, [&](int task) {
    const Group& group = active[task / panels];
    auto emit = write_to(out + group.first_row * columns, columns);
    multiply_panel(group.left, 0, group.left.count, group.right, task % panels, emit);
  });
}
