// The paged cache, and what the two forms of attention's products share.
#pragma once

#include "simd.h"

constexpr int BLOCK = 16;  // tokens

// A block holds each KV head in turn. FloatProducts and IntegerProducts say how a head's tokens lie in it.
struct Attention {
  void *keys, *values;
  const float* sinks;  // [heads], or null
  int32_t heads, kv_heads, head_size;
  int32_t width;          // a block has room for this many elements of each token
  int32_t window, chunk;  // 0 is unlimited
  float scale, soft_cap;  // soft_cap 0 is none

  size_t offset(int block, int kv_head) const { return (size_t(block) * width + kv_head * head_size) * BLOCK; }
};

// The blocks [first, end) of one table, for some rows that all attend to them. Only the tokens up to the last position
// are theirs: the rest may hold another request's NaN, which even a weight of zero would spread.
struct Run {
  int first_row, end_row;
  const int32_t* table;
  int first, end, last_position;
};

// One row's scores over some blocks, which become its weights.
struct Scores {
  float* begin;
  size_t stride;         // from block to block
  const int32_t* table;  // from the first of these blocks on
  int blocks;
  float scale;  // of the weights, once they are rounded

  // Calls visit(place, token), which counts from the first block.
  template <class Visit>
  INLINE void each_vector(Visit visit) const {
    const Scores own = *this;  // a store might alias the members
    for (int block = 0; block < own.blocks; block++) {
      UNROLL for (int at = 0; at < BLOCK; at += LANES) visit(own.begin + block * own.stride + at, block * BLOCK + at);
    }
  }
};

// The vectors that a tile of this many rows has registers for.
constexpr int vectors_for(int rows) { return rows * 2 <= TILE_ROWS ? 4 : 2; }

// Calls visit(vectors, column) until the columns [0, size) are covered.
template <int Rows, class Visit>
INLINE void in_columns(int size, Visit visit) {
  constexpr int MOST = vectors_for(Rows);
  int at = 0;
  for (; at + MOST * LANES <= size; at += MOST * LANES) visit(std::integral_constant<int, MOST>{}, at);
  for (; at < size; at += LANES) visit(std::integral_constant<int, 1>{}, at);
}

// Calls visit(tokens) with the first token of each vector. Where too few are left for a pass, the last is repeated.
template <int Vectors, class Visit>
INLINE void in_token_vectors(const Run& run, Visit visit) {
  for (int first = run.first * BLOCK; first < run.end * BLOCK; first += Vectors * LANES) {
    unsigned tokens[Vectors];
    UNROLL for (int each = 0; each < Vectors; each++) tokens[each] = std::min(first + each * LANES, run.end * BLOCK - LANES);
    visit(tokens);
  }
}
