// A whole forward pass of a Llama-shaped decoder, so that a step costs Python one call.
#pragma once

#include <numeric>

#include "attention.h"
#include "low_rank.h"
#include "matmul.h"
#include "mixture.h"

// An adapter has these updates for each layer in turn.
enum Projection { QUERY, KEY, VALUE, OUTPUT, GATE, UP, DOWN, PROJECTIONS };

struct LlamaLayer {
  Matrix qkv, output, gate_up, down;  // a panel of gate_up holds LANES gate columns, then their up columns
  Router router;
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
  float epsilon, embedding_scale;
};

inline const float* normalise(const float* values, const float* weight, int size, float epsilon, float* out) {
  Floats squares = {};
  for (int at = 0; at < size; at += LANES) squares += load(values + at) * load(values + at);
  const float scale = 1 / std::sqrt(sum(squares) / size + epsilon);
  for (int at = 0; at < size; at += LANES) store(out + at, load(values + at) * scale * load(weight + at));
  return out;
}

inline void rotate_head(float* head, int size, const float* norm, float epsilon, const float* rotation) {
  if (norm) normalise(head, norm, size, epsilon, head);
  for (int at = 0, half = size / 2; rotation && at < half; at += LANES) {
    Floats low = load(head + at), high = load(head + half + at);
    Floats cosine = load(rotation + at), sine = load(rotation + half + at);
    store(head + at, low * cosine - high * sine);
    store(head + half + at, high * cosine + low * sine);
  }
}

// `stream` has room for [batch.size][hidden]. The final residuals of the `sampled` tokens end up in its first rows.
// The row of a negative token holds its embedding already. `adapters` is as for `adapter_tiles`.
template <class Products>
void llama_forward(Pool& pool, const Llama& model, const Batch& batch, const int32_t* sampled, int count,
                   const LowRank* const* adapters, float* stream) {
  static Scratch scratch[5];
  const size_t hidden = model.embedding.depth, qkv_width = model.layers->qkv.columns;
  float* qkv = scratch[0].get<float>(batch.size * qkv_width);
  int rows = batch.size;
  Batch queries = batch;
  std::vector<int> row_of(rows);  // by token; -1 once it is dropped
  std::iota(row_of.begin(), row_of.end(), 0);
  std::vector<AdapterTile> tiles = adapter_tiles(adapters, row_of);

  auto normalised = [&](const float* weight) {
    return [=, &model](int row, float* out) { return normalise(stream + row * hidden, weight, hidden, model.epsilon, out); };
  };

  each_token(pool, rows, [&](int token) {
    if (batch.tokens[token] < 0) return;
    float* row = stream + token * hidden;
    embed(model.embedding, batch.tokens[token], row);
    for (size_t at = 0; at < hidden; at += LANES) store(row + at, load(row + at) * model.embedding_scale);
  });
  for (const LlamaLayer *layer = model.layers, *last = layer + model.layer_count - 1; layer <= last; layer++) {
    const Attention& attention = layer->attention;
    const int updates = (layer - model.layers) * PROJECTIONS;
    multiply(pool, rows, normalised(layer->attention_norm), layer->qkv, write_to(qkv, qkv_width));
    add_updates(pool, tiles, updates + QUERY, 3, normalised(layer->attention_norm), qkv, qkv_width);
    each_token(pool, rows, [&](int token) {
      const int size = attention.head_size;
      float *queries = qkv + token * qkv_width, *keys = queries + attention.heads * size;
      const float* rotation = layer->rotates ? model.rotations + size_t(batch.positions[token]) * size : nullptr;
      for (int head = 0; head < attention.heads + attention.kv_heads; head++) {
        const float* norm = head < attention.heads ? layer->query_norm : layer->key_norm;
        rotate_head(queries + head * size, size, norm, model.epsilon, rotation);
      }
      write_cache<Products>(attention, batch.slots[token], keys, keys + attention.kv_heads * size);
    });
    if (layer == last) {  // the cache is complete, so only the tokens that need logits go on
      if ((rows = count) == 0) return;
      std::fill(row_of.begin(), row_of.end(), -1);
      for (int row = 0; row < rows; row++) {
        row_of[sampled[row]] = row;
        std::memmove(stream + row * hidden, stream + sampled[row] * hidden, hidden * sizeof(float));
      }
      tiles = adapter_tiles(adapters, row_of);
      for (int row = 0; row < rows; row++) std::memmove(qkv + row * qkv_width, qkv + sampled[row] * qkv_width, qkv_width * sizeof(float));
      queries = batch.subset(sampled, rows, scratch[4].get<int32_t>(3 * rows));
    }

    const size_t width = layer->output.depth, inner = layer->down.depth;
    float *attended = scratch[1].get<float>(rows * width), *activations = scratch[2].get<float>(rows * inner);
    attend<Products>(pool, attention, queries, qkv, qkv_width,
                     [&](int row, int column, Floats value) { store(attended + row * width + column, value); });
    multiply(pool, rows, read_from(attended, width), layer->output, add_to(stream, hidden));
    add_updates(pool, tiles, updates + OUTPUT, 1, read_from(attended, width), stream, hidden);

    if (layer->router.experts) {
      add_experts(pool, rows, normalised(layer->mlp_norm), layer->router, layer->gate_up, layer->down, stream);
      continue;
    }
    float* added = tiles.empty() ? nullptr : scratch[3].get<float>(rows * 2 * inner);  // to the gates, then to the ups
    if (added) each_token(pool, rows, [&](int row) { std::fill_n(added + row * 2 * inner, 2 * inner, 0.f); });
    add_updates(pool, tiles, updates + GATE, 2, normalised(layer->mlp_norm), added, 2 * inner);
    multiply(pool, rows, normalised(layer->mlp_norm), layer->gate_up, [=](int row, int column, Floats gate, Floats up) {
      if (added) {
        gate += load(added + row * 2 * inner + column / 2);
        up += load(added + row * 2 * inner + inner + column / 2);
      }
      store(activations + row * inner + column / 2, gated(gate, up));
    });
    multiply(pool, rows, read_from(activations, inner), layer->down, add_to(stream, hidden));
    add_updates(pool, tiles, updates + DOWN, 1, read_from(activations, inner), stream, hidden);
  }
}

// Logits, [count][head.columns], for the first rows of the stream. Where a row's mask allows only a few tokens, as it
// does for the keys and punctuation of JSON, only their panels are computed and the rest is left unwritten.
inline void llama_logits(Pool& pool, const Llama& model, const float* stream, int count, const uint32_t* masks,
                         const int32_t* mask_rows, int mask_words, float* logits) {
  const size_t hidden = model.head.depth, width = model.head.columns;
  const int panels = width / PANEL;
  auto allows = [&](int index, int panel) {
    uint32_t word = masks[size_t(mask_rows[index]) * mask_words + panel * PANEL / 32];
    return (word >> panel * PANEL % 32 & ~0u >> (32 - PANEL)) != 0;
  };
  auto normalised = [&](int index, float* out) {
    return normalise(stream + index * hidden, model.final_norm, hidden, model.epsilon, out);
  };

  std::vector<int> dense, sparse;
  for (int index = 0; index < count; index++) {
    int needed = mask_rows[index] < 0 ? panels : 0;
    for (int panel = 0; panel < panels && needed <= panels / 16; panel++) needed += allows(index, panel);
    (needed > panels / 16 ? dense : sparse).push_back(index);
  }
  if (!dense.empty()) {
    multiply(
        pool, dense.size(), [&](int row, float* out) { return normalised(dense[row], out); }, model.head,
        [&](int row, int column, Floats low, Floats high) { write_to(logits, width)(dense[row], column, low, high); });
  }
  with_rows_for(model.head, [&](auto* kind) {
    using Rows = std::remove_pointer_t<decltype(kind)>;
    pool.run(sparse.size(), [&](int task) {
      static thread_local Scratch scratch;
      const Rows left(scratch.get<char>(Rows::bytes(1, hidden)), 1, hidden);
      left.set(0, normalised(sparse[task], row_scratch.get<float>(hidden)), model.head);
      auto emit = write_to(logits, width);
      for (int panel = 0; panel < panels; panel++) {
        PanelSums sums[1];
        if (allows(sparse[task], panel)) multiply_panel(left, model.head, panel, 0, hidden, sums, sparse[task], emit);
      }
    });
  });
}
