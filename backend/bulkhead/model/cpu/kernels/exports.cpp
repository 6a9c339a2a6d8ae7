// The C interface that `library.py` loads. It is compiled once for each instruction set and needs no Python headers.
// A function returns 0, or 1 when memory ran out.
#include "llama.h"
#include "sampling.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

std::mutex busy;  // the pool and the static scratch serve one call at a time
Pool* pool = nullptr;

enum WeightFormat { FLOAT32, BFLOAT16 };  // as in linear.py

// Calls body(Weight{}) with the element type of weights and cache.
template <class Body>
int guarded(int format, Body body) {
  std::lock_guard lock(busy);
  try {
    format == BFLOAT16 ? body(bf16{}) : body(float{});
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

}  // namespace

EXPORT int panel_width() { return PANEL; }

EXPORT int set_threads(int threads) {
  std::lock_guard lock(busy);
  if (!pool || pool->threads() != threads) pool = new Pool(threads);
  return 0;
}

// in: [rows][matrix.depth]; out: [rows][matrix.columns]
EXPORT int linear(int format, const Matrix* matrix, const float* in, int rows, float* out) {
  return guarded(format, [&](auto weight) {
    static Scratch scratch;
    const Tiles<decltype(weight)> left(scratch, rows, matrix->depth);
    each_token(*pool, rows, [&](int row) { left.set_row(row, in + size_t(row) * matrix->depth); });
    multiply(*pool, left, *matrix, write_to(out, matrix->columns));
  });
}

// As `linear`, with one matrix for each group of rows.
EXPORT int grouped_linear(int format, const Matrix* first, int groups, const int32_t* starts, const float* in,
                          float* out) {
  return guarded(format, [&](auto weight) { multiply_groups<decltype(weight)>(*pool, *first, groups, starts, in, out); });
}

// out: [count][matrix.depth]
EXPORT int embedding(int format, const Matrix* matrix, const int32_t* tokens, int count, float* out) {
  return guarded(format, [&](auto weight) {
    each_token(*pool, count,
               [&](int row) { embed<decltype(weight)>(*matrix, tokens[row], out + size_t(row) * matrix->depth); });
  });
}

// queries and out: [token][heads][head_size]; keys and values: [token][kv_heads][head_size]
// Without keys it only attends, and without queries it only writes to the cache.
EXPORT int attention(int format, const Attention* layer, const Batch* batch, const float* queries, const float* keys,
                     const float* values, float* out) {
  return guarded(format, [&](auto cached) {
    const size_t width = layer->heads * layer->head_size, kv_width = layer->kv_heads * layer->head_size;
    each_token(*pool, keys ? batch->size : 0, [&](int token) {
      write_cache<decltype(cached)>(*layer, batch->slots[token], keys + token * kv_width, values + token * kv_width);
    });
    if (!queries) return;
    attend<decltype(cached)>(*pool, *layer, *batch, queries, width,
                             [&](int token, int column, Floats value) { store(out + token * width + column, value); });
  });
}

EXPORT int forward(int format, const Llama* model, const Batch* batch, const int32_t* sampled, int count, float* stream) {
  return guarded(format,
                 [&](auto weight) { llama_forward<decltype(weight)>(*pool, *model, *batch, sampled, count, stream); });
}

EXPORT int logits(int format, const Llama* model, const float* stream, const SampleRows* rows, float* out) {
  return guarded(format, [&](auto weight) {
    llama_logits<decltype(weight)>(*pool, *model, stream, rows->count, rows->masks, rows->mask_rows, rows->mask_words,
                                   out);
  });
}

// logits: [rows.count][stride], padded to whole panels
EXPORT int sample(const SampleRows* rows, const float* logits, int stride, int vocabulary, int32_t* tokens) {
  return guarded(FLOAT32, [&](auto) {
    pool->run(rows->count,
              [&](int row) { tokens[row] = sample_row(*rows, row, logits + size_t(row) * stride, vocabulary); });
  });
}
