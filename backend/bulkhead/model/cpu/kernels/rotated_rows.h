// Products with the weights that `int8` rounds at load. Both sides first go through a Hadamard rotation of each group,
// which leaves their product as it is but spreads an outlier over its neighbours. One scale then serves a whole span
// with less error than it would serve one group without that, and the kernel does little else than multiply integers.
#pragma once

#include "integer_dot.h"
#include "matrix.h"

// Rows of two sums each, beside the operands. Without a dot product of bytes, the operands need more registers.
constexpr int ROTATED_TILE_ROWS = DOT_ADDS_NARROW_PAIRS ? TILE_ROWS - 1 : TILE_ROWS;

// Doing this twice multiplies by GROUP.
INLINE void hadamard(const float* in, float* out) {
  constexpr int VECTORS = GROUP / LANES;
  Floats vectors[VECTORS];
  UNROLL for (int at = 0; at < VECTORS; at++) vectors[at] = load(in + at * LANES);
  UNROLL for (int step = 1; step < LANES; step *= 2) {
    const Floats signs = (lane_numbers() & step) != 0 ? splat(-1) : splat(1);
    UNROLL for (Floats& vector : vectors) vector = exchanged(vector, step) + vector * signs;
  }
  UNROLL for (int step = 1; step < VECTORS; step *= 2) {
    UNROLL for (int at = 0; at < VECTORS; at++) {
      if (at & step) continue;
      const Floats low = vectors[at], high = vectors[at + step];
      vectors[at] = low + high, vectors[at + step] = low - high;
    }
  }
  UNROLL for (int at = 0; at < VECTORS; at++) store(out + at * LANES, vectors[at]);
}

// Up to SPAN neighbours of one row, rotated and rounded by their own scale.
struct RowSpan {
  int32_t quads[SPAN / 4];
  float scale;
  int32_t correction;  // -128 times the sum of the values

  template <bool LimitsPairs, class Value>
  INLINE void set(const Value* values, int count) {
    alignas(64) float rotated[SPAN];
    for (int at = 0; at < count; at += GROUP) {
      UNROLL for (int part = at; part < at + GROUP; part += LANES) store(rotated + part, load(values + part));
      hadamard(rotated + at, rotated + at);
    }
    round_to_bytes<LimitsPairs>(rotated, count, quads, scale, correction);
  }
};

// Adds `Rows` rows times one span of a panel to `out`. Meanwhile `ahead` is fetched, `pace` bytes for each quad.
template <int Rows>
__attribute__((noinline)) void multiply_span(const RowSpan* left, const char* weights, int quads, const char* ahead,
                                             size_t pace, PanelSums* out) {
  Ints dots[Rows][2];
  UNROLL for (int row = 0; row < Rows; row++) dots[row][0] = dots[row][1] = Ints{} + left[row].correction;
  const int32_t *quad = left->quads, *end = quad + quads;
  _Pragma("GCC unroll 1") do {
    UNROLL for (size_t line = 0; line < 2 * sizeof(Bytes); line += 64) __builtin_prefetch(ahead + line, 0, 2);
    const Bytes low = load_as<Bytes>(weights), high = load_as<Bytes>(weights + sizeof(Bytes));
    UNROLL for (int row = 0; row < Rows; row++) {
      const Ints values = Ints{} + quad[row * (sizeof(RowSpan) / 4)];
      dots[row][0] = add_offset_dot(dots[row][0], low, values);
      dots[row][1] = add_offset_dot(dots[row][1], high, values);
    }
    weights += 2 * sizeof(Bytes), ahead += pace;
  } while (++quad < end);
  UNROLL for (int half = 0; half < 2; half++) {
    const Floats scales = load_as<Floats>(weights + half * sizeof(Floats));
    UNROLL for (int row = 0; row < Rows; row++) {
      out[row][half] += __builtin_convertvector(dots[row][half], Floats) * (scales * left[row].scale);
    }
  }
}

// [span][rows], and then the outliers as [rows][MOST_OUTLIERS]. Its functions are those of FloatRows.
class RotatedRows {
 public:
  static constexpr int DEPTH_STEP = SPAN;

  static size_t bytes(int rows, int depth) {
    return size_t(rows) * (ceil_div(depth, SPAN) * sizeof(RowSpan) + MOST_OUTLIERS * sizeof(float));
  }

  RotatedRows(char* memory, int rows, int depth)
      : rows(rows), tiles_(ceil_div(rows, ROTATED_TILE_ROWS)), height_(ceil_div(rows, tiles_)),
        data_(reinterpret_cast<RowSpan*>(memory)), outliers_(reinterpret_cast<float*>(data_ + rows * ceil_div(depth, SPAN))) {}

  void set(int row, const float* values, const Matrix& right) const {
    static thread_local Scratch scratch;
    for (int each = 0; each < right.outlier_count; each++) outliers_[row * MOST_OUTLIERS + each] = values[right.outliers[each]];
    if (right.outlier_count) values = without_outliers(values, right, scratch.get<float>(right.depth));
    for (int at = 0; at < right.depth; at += SPAN) {
      data_[at / SPAN * rows + row].set<DOT_ADDS_NARROW_PAIRS>(values + at, std::min(SPAN, right.depth - at));
    }
  }

  // A span of the panel stays in L1 while all the rows pass.
  void accumulate(const Matrix& right, int panel, int from, int to, PanelSums* sums) const {
    for (int each = 0; from == 0 && each < right.outlier_count; each++) {
      const float* weights = right.outlier_weights + each * right.columns + panel * PANEL;
      for (int row = 0; row < rows; row++) {
        UNROLL for (int half = 0; half < 2; half++) sums[row][half] += outliers_[row * MOST_OUTLIERS + each] * load(weights + half * LANES);
      }
    }
    const size_t pace = 2 * sizeof(Bytes) / tiles_;
    for (; from < to; from += SPAN) {
      const char *weights = right.at(panel, from), *ahead = right.at(panel + 1, from);
      const int quads = std::min(SPAN, to - from) / 4;
      UNROLL for (size_t line = 0; line < sizeof(PanelSums); line += 64) __builtin_prefetch(ahead + quads * 4 * PANEL + line, 0, 2);
      for (int row = 0; row < rows; row += height_, ahead += pace * quads) {
        with_constant<ROTATED_TILE_ROWS>(std::min(height_, rows - row), [&](auto count) {
          multiply_span<count()>(data_ + from / SPAN * rows + row, weights, quads, ahead, pace, sums + row);
        });
      }
    }
  }

  static void column(const Matrix& matrix, int index, float* out) {
    for (int from = 0; from < matrix.depth; from += SPAN) {
      const int count = std::min(SPAN, matrix.depth - from);
      const char* place = matrix.at(index / PANEL, from) + index % PANEL * 4;
      const float scale = load_as<float>(place + count * PANEL);
      for (int at = 0; at < count; at++) out[from + at] = scale * (uint8_t(place[at / 4 * 4 * PANEL + at % 4]) - 128);
    }
    for (int at = 0; at < matrix.depth; at += GROUP) hadamard(out + at, out + at);
    for (int each = 0; each < matrix.outlier_count; each++) {
      out[matrix.outliers[each]] = matrix.outlier_weights[each * matrix.columns + index];
    }
  }

  // The inverse of `column`.
  template <class Value>
  static void set_column(const Matrix& matrix, int index, const Value* values) {
    static thread_local Scratch scratch;
    if (matrix.outlier_count) values = without_outliers(values, matrix, scratch.get<Value>(matrix.depth));
    for (int from = 0; from < matrix.depth; from += SPAN) {
      const int count = std::min(SPAN, matrix.depth - from);
      RowSpan span;
      span.set<false>(values + from, count);
      auto* place = reinterpret_cast<uint32_t*>(const_cast<char*>(matrix.at(index / PANEL, from))) + index % PANEL;
      for (int quad = 0; quad < count / 4; quad++) place[quad * PANEL] = span.quads[quad] ^ 0x80808080;
      const float scale = span.scale / GROUP;
      std::memcpy(place + count / 4 * PANEL, &scale, sizeof scale);
    }
  }

  const int rows;

 private:
  template <class Value>
  static const Value* without_outliers(const Value* values, const Matrix& matrix, Value* out) {
    std::copy_n(values, matrix.depth, out);
    for (int each = 0; each < matrix.outlier_count; each++) out[matrix.outliers[each]] = 0;
    return out;
  }

  const int tiles_, height_;
  RowSpan* const data_;
  float* const outliers_;
};
