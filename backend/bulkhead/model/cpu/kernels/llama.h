// A whole forward pass of a Llama-shaped decoder, so that a step costs Python one call.
#pragma once

#include <numeric>

#include "attention.h"
#include "matmul.h"

struct LlamaLayer {
  Matrix qkv, output, gate_up, down;  // a panel of gate_up holds LANES gate columns, then their up columns
  Attention attention;
  const float *attention_norm, *mlp_norm, *query_norm, *key_norm;  // the last two may be null
  int32_t rotates;
};

struct Llama {
  Matrix embedding, head;
  const LlamaLayer* layers;
  const float* final_norm;
  const float* rotations;  // [position][head_size]: the cosines, then the sines
  int32_t layer_count;
  float epsilon;
};

template <class Emit>
INLINE void normalise(const float* values, const float* weight, int size, float epsilon, Emit emit) {
  Floats squares = {};
  for (int at = 0; at < size; at += LANES) squares += load(values + at) * load(values + at);
  const float scale = 1 / std::sqrt(sum(squares) / size + epsilon);
  for (int at = 0; at < size; at += LANES) emit(at, load(values + at) * scale * load(weight + at));
}

inline void rotate_head(float* head, int size, const float* norm, float epsilon, const float* rotation) {
  if (norm) normalise(head, norm, size, epsilon, [&](int at, Floats value) { store(head + at, value); });
  for (int at = 0, half = size / 2; rotation && at < half; at += LANES) {
    Floats low = load(head + at), high = load(head + half + at);
    Floats cosine = load(rotation + at), sine = load(rotation + half + at);
    store(head + at, low * cosine - high * sine);
    store(head + half + at, high * cosine + low * sine);
  }
}

// The embedding is packed like any matrix, so that a tied head shares its memory.
template <class Weight>
void embed(const Matrix& embedding, int token, float* out) {
  const Weight* panel = static_cast<const Weight*>(embedding.weights) + size_t(token / PANEL) * PANEL * embedding.depth;
  for (int at = 0; at < embedding.depth; at += LANES) {
    Weight gathered[LANES];
    for (int lane = 0; lane < LANES; lane++) {
      gathered[lane] = panel[(at + lane) / 2 * 2 * PANEL + pair_offset<Weight>(PANEL, token % PANEL, lane % 2)];
    }
    store(out + at, load(gathered));
  }
}

template <class Body>
void each_token(Pool& pool, int tokens, Body body) {
  constexpr int STRIDE = 8;
  pool.run(ceil_div(tokens, STRIDE), [&](int task) {
    for (int token = task * STRIDE; token < std::min(tokens, (task + 1) * STRIDE); token++) body(token);
  });
}

// `stream` has room for [batch.size][hidden]. The final residuals of the `sampled` tokens end up in its first rows.
// The row of a negative token holds its embedding already.
template <class Weight>
void llama_forward(Pool& pool, const Llama& model, const Batch& batch, const int32_t* sampled, int count,
                   float* stream) {
  static Scratch scratch[4];
  const size_t hidden = model.embedding.depth, qkv_width = model.layers->qkv.columns;
  float* qkv = scratch[0].get<float>(batch.size * qkv_width);
  int rows = batch.size;
  std::vector<int> row_of(rows);  // by token; -1 once it is dropped
  std::iota(row_of.begin(), row_of.end(), 0);

  auto normalised = [&](const float* weight) {
    const Tiles<Weight> tiles(scratch[1], rows, hidden);
    each_token(pool, rows, [&](int row) {
      auto* to = tiles.row(row);
      normalise(stream + row * hidden, weight, hidden, model.epsilon,
                [&](int at, Floats value) { store(to + tiles.offset(at), value); });
    });
    return tiles;
  };

  each_token(pool, rows, [&](int token) {
    if (batch.tokens[token] >= 0) embed<Weight>(model.embedding, batch.tokens[token], stream + token * hidden);
  });
  for (const LlamaLayer *layer = model.layers, *last = layer + model.layer_count - 1; layer <= last; layer++) {
    const Attention& attention = layer->attention;
    multiply(pool, normalised(layer->attention_norm), layer->qkv, write_to(qkv, qkv_width));
    each_token(pool, rows, [&](int token) {
      const int size = attention.head_size;
      float *queries = qkv + token * qkv_width, *keys = queries + attention.heads * size;
      const float* rotation = layer->rotates ? model.rotations + size_t(batch.positions[token]) * size : nullptr;
      for (int head = 0; head < attention.heads + attention.kv_heads; head++) {
        const float* norm = head < attention.heads ? layer->query_norm : layer->key_norm;
        rotate_head(queries + head * size, size, norm, model.epsilon, rotation);
      }
      write_cache<Weight>(attention, batch.slots[token], keys, keys + attention.kv_heads * size);
    });
    if (layer == last) {  // the cache is complete, so only the tokens that need logits go on
      if ((rows = count) == 0) return;
      std::fill(row_of.begin(), row_of.end(), -1);
      for (int row = 0; row < rows; row++) {
        row_of[sampled[row]] = row;
        std::memmove(stream + row * hidden, stream + sampled[row] * hidden, hidden * sizeof(float));
      }
    }

    const Tiles<Weight> attended(scratch[2], rows, layer->output.depth), gated(scratch[3], rows, layer->down.depth);
    attend<Weight>(pool, attention, batch, qkv, qkv_width, [&](int token, int column, Floats value) {
      if (row_of[token] >= 0) store(attended.row(row_of[token]) + attended.offset(column), value);
    });
    multiply(pool, attended, layer->output, add_to(stream, hidden));
    multiply(pool, normalised(layer->mlp_norm), layer->gate_up, [&](int row, int column, Floats gate, Floats up) {
      store(gated.row(row) + gated.offset(column / 2), gate / (1.f + exponential(-gate)) * up);
    });
    multiply(pool, gated, layer->down, add_to(stream, hidden));
  }
}

// Logits, [count][head.columns], for the first rows of the stream. Where a row's mask allows only a few tokens, as it
// does for the keys and punctuation of JSON, only their panels are computed and the rest is left unwritten.
template <class Weight>
void llama_logits(Pool& pool, const Llama& model, const float* stream, int count, const uint32_t* masks,
                  const int32_t* mask_rows, int mask_words, float* logits) {
  const size_t hidden = model.head.depth, width = model.head.columns;
  const int panels = width / PANEL;
  auto allows = [&](int index, int panel) {
    uint32_t word = masks[size_t(mask_rows[index]) * mask_words + panel * PANEL / 32];
    return (word >> panel * PANEL % 32 & ~0u >> (32 - PANEL)) != 0;
  };
  auto set_row = [&](const Tiles<Weight>& tiles, int row, int index) {
    normalise(stream + index * hidden, model.final_norm, hidden, model.epsilon,
              [&](int at, Floats value) { store(tiles.row(row) + tiles.offset(at), value); });
  };

  std::vector<int> dense, sparse;
  for (int index = 0; index < count; index++) {
    int needed = mask_rows[index] < 0 ? panels : 0;
    for (int panel = 0; panel < panels && needed <= panels / 16; panel++) needed += allows(index, panel);
    (needed > panels / 16 ? dense : sparse).push_back(index);
  }
  if (!dense.empty()) {
    static Scratch scratch;
    const Tiles<Weight> normed(scratch, dense.size(), hidden);
    for (size_t row = 0; row < dense.size(); row++) set_row(normed, row, dense[row]);
    multiply(pool, normed, model.head, [&](int row, int column, Floats low, Floats high) {
      write_to(logits, width)(dense[row], column, low, high);
    });
  }
  pool.run(sparse.size(), [&](int task) {
    static thread_local Scratch scratch;
    const Tiles<Weight> normed(scratch, 1, hidden);
    set_row(normed, 0, sparse[task]);
    auto emit = write_to(logits + sparse[task] * width, width);
    for (int panel = 0; panel < panels; panel++) {
      if (allows(sparse[task], panel)) multiply_panel(normed, 0, 1, model.head, panel, emit);
    }
  });
}
