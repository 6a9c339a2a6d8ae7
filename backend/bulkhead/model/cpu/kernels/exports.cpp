// The C interface that `library.py` loads. It is compiled once for each instruction set and needs no Python headers.
// A function returns 0, or 1 when memory ran out.
#include "llama.h"
#include "sampling.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

std::mutex busy;  // the pool and the static scratch serve one call at a time
Pool* pool = nullptr;

template <class Body>
int guarded(Body body) {
  std::lock_guard lock(busy);
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

// Calls body with a null pointer to the products that suit the cache.
template <class Body>
int guarded(int integer_cache, Body body) {
  return guarded([&] { integer_cache ? body((IntegerProducts*)nullptr) : body((FloatProducts*)nullptr); });
}

}  // namespace

EXPORT int panel_width() { return PANEL; }

EXPORT int set_threads(int threads) {
  std::lock_guard lock(busy);
  if (!pool || pool->threads() != threads) pool = new Pool(threads);
  return 0;
}

// Fills matrices of ROTATED_INT8 that lie end to end. weights: [groups][first.columns][first.depth]
EXPORT int round_rotated(const Matrix* first, int groups, const void* weights, int is_float32) {
  return guarded([&] {
    const int panels = first->columns / PANEL;
    pool->run(groups * panels, [&](int task) {
      const Matrix matrix = first->of_group(task / panels);
      for (size_t row = task * PANEL; row < (task + 1) * PANEL; row++) {
        const size_t column = row % matrix.columns, offset = row * matrix.depth;
        if (is_float32) RotatedRows::set_column(matrix, column, static_cast<const float*>(weights) + offset);
        else RotatedRows::set_column(matrix, column, static_cast<const bf16*>(weights) + offset);
      }
    });
  });
}

// in: [rows][matrix.depth]; out: [rows][matrix.columns]
EXPORT int linear(const Matrix* matrix, const float* in, int rows, float* out) {
  return guarded([&] { multiply(*pool, rows, read_from(in, matrix->depth), *matrix, write_to(out, matrix->columns)); });
}

// As `linear`, with one matrix for each group of rows.
EXPORT int grouped_linear(const Matrix* first, int groups, const int32_t* starts, const float* in, float* out) {
  return guarded([&] {
    multiply_groups(*pool, starts, groups, read_from(in, first->depth), *first, write_to(out, first->columns));
  });
}

// out: [count][matrix.depth]
EXPORT int embedding(const Matrix* matrix, const int32_t* tokens, int count, float* out) {
  return guarded([&] {
    each_token(*pool, count, [&](int row) { embed(*matrix, tokens[row], out + size_t(row) * matrix->depth); });
  });
}

// In place, with tanh written as a logistic function. `count` is a multiple of CHUNK.
EXPORT int gelu(float* values, int rows, int count) {
  return guarded([&] {
    each_token(*pool, rows, [&](int row) {
      for (float *at = values + size_t(row) * count, *end = at + count; at < end; at += LANES) {
        const Floats x = load(at);
        store(at, x / (1.f + exponential(x * (x * x * -0.0713548163f - 1.5957691216f))));
      }
    });
  });
}

// queries and out: [token][heads][head_size]; keys and values: [token][kv_heads][head_size]
// Without keys it only attends, and without queries it only writes to the cache.
EXPORT int attention(int integer_cache, const Attention* layer, const Batch* batch, const float* queries, const float* keys,
                     const float* values, float* out) {
  return guarded(integer_cache, [&](auto* kind) {
    using Products = std::remove_pointer_t<decltype(kind)>;
    const size_t width = layer->heads * layer->head_size, kv_width = layer->kv_heads * layer->head_size;
    each_token(*pool, keys ? batch->size : 0, [&](int token) {
      write_cache<Products>(*layer, batch->slots[token], keys + token * kv_width, values + token * kv_width);
    });
    if (!queries) return;
    attend<Products>(*pool, *layer, *batch, queries, width,
                     [&](int token, int column, Floats value) { store(out + token * width + column, value); });
  });
}

EXPORT int forward(int integer_cache, const Llama* model, const Batch* batch, const int32_t* sampled, int count,
                   const LowRank* const* adapters, float* stream) {
  return guarded(integer_cache, [&](auto* kind) {
    llama_forward<std::remove_pointer_t<decltype(kind)>>(*pool, *model, *batch, sampled, count, adapters, stream);
  });
}

EXPORT int logits(const Llama* model, const float* stream, const SampleRows* rows, float* out) {
  return guarded([&] { llama_logits(*pool, *model, stream, rows->count, rows->masks, rows->mask_rows, rows->mask_words, out); });
}

// logits: [rows.count][stride], padded to whole panels
EXPORT int sample(const SampleRows* rows, const float* logits, int stride, int vocabulary, int32_t* tokens) {
  return guarded([&] {
    pool->run(rows->count,
              [&](int row) { tokens[row] = sample_row(*rows, row, logits + size_t(row) * stride, vocabulary); });
  });
}
