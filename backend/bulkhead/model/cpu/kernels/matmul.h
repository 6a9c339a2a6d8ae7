// Products with prepacked weights. Each output is summed in one order, so a row does not depend on its batch.
#pragma once

#include "float_rows.h"
#include "pool.h"
#include "quantised_rows.h"
#include "rotated_rows.h"

constexpr int SLAB_ROWS = 192;  // their sums for one panel stay in L1

// Calls body with a null pointer to the type of left side that suits the matrix.
template <class Body>
INLINE void with_rows_for(const Matrix& matrix, Body body) {
  if (matrix.format == FLOAT32) return body((FloatRows<float>*)nullptr);
  if (matrix.format == BFLOAT16) return body((FloatRows<bf16>*)nullptr);
  if (matrix.format == ROTATED_INT8) return body((RotatedRows*)nullptr);
  body((QuantisedRows*)nullptr);
}

// The embedding is packed like any matrix, so that a tied head shares its memory.
inline void embed(const Matrix& embedding, int token, float* out) {
  with_rows_for(embedding, [&](auto* kind) { std::remove_pointer_t<decltype(kind)>::column(embedding, token, out); });
}

template <class Body>
void each_token(Pool& pool, int tokens, Body body) {
  constexpr int STRIDE = 8;
  pool.run(ceil_div(tokens, STRIDE), [&](int task) {
    for (int token = task * STRIDE; token < std::min(tokens, (task + 1) * STRIDE); token++) body(token);
  });
}

// One panel over the depth [from, to). At the depth's end, it calls emit(row, column, low, high) for each row.
// `sums` carries the rows' results from one part of the depth to the next.
template <class Rows, class Emit>
INLINE void multiply_panel(const Rows& left, const Matrix& right, int panel, int from, int to, PanelSums* sums,
                           int first_row, Emit& emit) {
  if (from == 0) std::memset(sums, 0, left.rows * sizeof *sums);
  left.accumulate(right, panel, from, to, sums);
  if (to < right.depth) return;
  const int column = panel * PANEL;
  const Floats low_bias = right.bias ? load(right.bias + column) : Floats{};
  const Floats high_bias = right.bias ? load(right.bias + column + LANES) : Floats{};
  for (int row = 0; row < left.rows; row++) {
    emit(first_row + row, column, sums[row][0] + low_bias, sums[row][1] + high_bias);
  }
}

inline Scratch left_scratch, sums_scratch;
inline thread_local Scratch row_scratch;

// The depth is taken in blocks whose part of the left side stays in a core's L2 beside two panels.
template <class Rows, class Emit>
void multiply_slab(Pool& pool, const Rows& left, const Matrix& right, int first_row, Emit& emit) {
  constexpr size_t CACHED_BYTES = 512 << 10;
  const int panels = right.columns / PANEL, blocks = (Rows::bytes(left.rows, right.depth) - 1) / CACHED_BYTES + 1;
  const int step = ceil_div(right.depth, blocks * Rows::DEPTH_STEP) * Rows::DEPTH_STEP;
  auto* carried = blocks > 1 ? sums_scratch.get<PanelSums>(size_t(panels) * left.rows) : nullptr;
  for (int from = 0; from < right.depth; from += step) {
    pool.run(panels, [&](int panel) {
      PanelSums own[SLAB_ROWS];
      PanelSums* sums = carried ? carried + size_t(panel) * left.rows : own;
      multiply_panel(left, right, panel, from, std::min(from + step, right.depth), sums, first_row, emit);
    });
  }
}

// values(row, spare) returns a row of the left side. It may write that to `spare`.
template <class Values, class Emit>
void multiply(Pool& pool, int rows, Values values, const Matrix& right, Emit emit) {
  with_rows_for(right, [&](auto* kind) {
    using Rows = std::remove_pointer_t<decltype(kind)>;
    const int height = ceil_div(rows, ceil_div(rows, SLAB_ROWS));
    for (int first = 0; first < rows; first += height) {
      const int count = std::min(height, rows - first);
      const Rows left(left_scratch.get<char>(Rows::bytes(count, right.depth)), count, right.depth);
      each_token(pool, count, [&](int row) { left.set(row, values(first + row, row_scratch.get<float>(right.depth)), right); });
      multiply_slab(pool, left, right, first, emit);
    }
  });
}

// Values and emitters for `multiply`.
inline auto read_from(const float* in, size_t stride) {
  return [=](int row, float*) { return in + row * stride; };
}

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

// As `multiply`: the rows from starts[g] to starts[g + 1] times the g-th matrix. Those without rows are never read.
template <class Values, class Emit>
void multiply_groups(Pool& pool, const int32_t* starts, int groups, Values values, const Matrix& first, Emit emit) {
  with_rows_for(first, [&](auto* kind) {
    using Rows = std::remove_pointer_t<decltype(kind)>;
    struct Slab {
      Rows left;
      Matrix right;
      int first_row;
    };
    const int depth = first.depth, panels = first.columns / PANEL;
    char* free = left_scratch.get<char>(2 * starts[groups] * Rows::bytes(1, depth));  // tiles pad less than they hold
    std::vector<Slab> slabs;
    for (int group = 0; group < groups; group++) {
      for (int row = starts[group]; row < starts[group + 1]; row += SLAB_ROWS) {
        const int count = std::min(SLAB_ROWS, starts[group + 1] - row);
        slabs.push_back({Rows(free, count, depth), first.of_group(group), row});
        free += Rows::bytes(count, depth);
      }
    }
    pool.run(slabs.size(), [&](int task) {
      const Slab& slab = slabs[task];
      for (int row = 0; row < slab.left.rows; row++) {
        slab.left.set(row, values(slab.first_row + row, row_scratch.get<float>(depth)), slab.right);
      }
    });
    pool.run(slabs.size() * panels, [&](int task) {
      const Slab& slab = slabs[task / panels];
      PanelSums sums[SLAB_ROWS];
      multiply_panel(slab.left, slab.right, task % panels, 0, depth, sums, slab.first_row, emit);
    });
  });
}
