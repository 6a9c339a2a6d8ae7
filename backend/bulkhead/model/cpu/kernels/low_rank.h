// LoRA: each row of a batch adds the low-rank update of its own adapter to a product's result.
#pragma once

#include <vector>

#include "pool.h"

constexpr int MAX_RANK = 512;  // as in adapters/checkpoint.py
constexpr int UP_BLOCK = 32;
constexpr int ADAPTER_ROWS = 4;

// The rank is even, and 0 where an adapter leaves the projection alone.
struct LowRank {
  const void* down;  // [rank][depth]
  const void* up;    // [columns / UP_BLOCK][rank][UP_BLOCK], times the adapter's scale
  int32_t rank, depth, columns, first_column, is_float32;
};

// Rows that share an adapter, and so read its weights once.
struct AdapterTile {
  const LowRank* updates;
  int count;
  int rows[ADAPTER_ROWS];
};

// `adapters` is null, or has each token's updates or null. A token whose row is negative is left out.
inline std::vector<AdapterTile> adapter_tiles(const LowRank* const* adapters, const std::vector<int>& row_of) {
  std::vector<std::pair<const LowRank*, int>> rows;
  for (size_t token = 0; adapters && token < row_of.size(); token++) {
    if (adapters[token] && row_of[token] >= 0) rows.emplace_back(adapters[token], row_of[token]);
  }
  std::sort(rows.begin(), rows.end());
  std::vector<AdapterTile> tiles;
  for (auto [updates, row] : rows) {
    if (tiles.empty() || tiles.back().updates != updates || tiles.back().count == ADAPTER_ROWS) tiles.push_back({updates});
    tiles.back().rows[tiles.back().count++] = row;
  }
  return tiles;
}

template <int Rows, class Weight>
__attribute__((noinline)) void add_update(const LowRank& update, const float* const* in, float* const* out) {
  const auto *down = static_cast<const Weight*>(update.down), *up = static_cast<const Weight*>(update.up);
  float narrow[Rows][MAX_RANK];
  for (int rank = 0; rank < update.rank; rank += 2, down += 2 * update.depth) {
    Floats sums[Rows][2] = {};
    for (int at = 0; at < update.depth; at += LANES) {
      __builtin_prefetch(down + 2 * (update.depth + at), 0, 2);
      const Floats even = load(down + at), odd = load(down + update.depth + at);
      UNROLL for (int row = 0; row < Rows; row++) {
        const Floats values = load(in[row] + at);
        sums[row][0] += values * even;
        sums[row][1] += values * odd;
      }
    }
    UNROLL for (int row = 0; row < Rows; row++) {
      narrow[row][rank] = sum(sums[row][0]);
      narrow[row][rank + 1] = sum(sums[row][1]);
    }
  }
  for (int column = 0; column < update.columns; column += 2 * LANES) {
    const Weight* weights = up + column / UP_BLOCK * update.rank * UP_BLOCK + column % UP_BLOCK;
    Floats sums[Rows][2] = {};
    for (int rank = 0; rank < update.rank; rank++, weights += UP_BLOCK) {
      __builtin_prefetch(weights + 32 * UP_BLOCK, 0, 2);
      const Floats low = load(weights), high = load(weights + LANES);
      UNROLL for (int row = 0; row < Rows; row++) {
        sums[row][0] += splat(narrow[row][rank]) * low;
        sums[row][1] += splat(narrow[row][rank]) * high;
      }
    }
    UNROLL for (int row = 0; row < Rows; row++) {
      float* to = out[row] + update.first_column + column;
      store(to, load(to) + sums[row][0]);
      store(to + LANES, load(to + LANES) + sums[row][1]);
    }
  }
}

// Adds each tile's updates [first, first + count), which have one input and write to different columns, to its rows
// of `out`. `values` is as for `multiply`.
template <class Values>
void add_updates(Pool& pool, const std::vector<AdapterTile>& tiles, int first, int count, Values values, float* out,
                 size_t stride) {
  pool.run(tiles.size() * count, [&](int task) {
    static thread_local Scratch scratch;
    const AdapterTile& tile = tiles[task / count];
    const LowRank& update = tile.updates[first + task % count];
    if (!update.rank) return;
    float* spare = scratch.get<float>(ADAPTER_ROWS * update.depth);
    const float* inputs[ADAPTER_ROWS];
    float* outputs[ADAPTER_ROWS];
    for (int row = 0; row < tile.count; row++) {
      inputs[row] = values(tile.rows[row], spare + row * update.depth);
      outputs[row] = out + tile.rows[row] * stride;
    }
    with_constant<ADAPTER_ROWS>(tile.count, [&](auto rows) {
      if (update.is_float32) return add_update<rows(), float>(update, inputs, outputs);
      add_update<rows(), bf16>(update, inputs, outputs);
    });
  });
}
