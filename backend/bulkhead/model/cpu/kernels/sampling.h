// Masked sampling, one row a task. `bulkhead.model.sampling` is the reference and explains the rules.
#pragma once

#include "pool.h"

constexpr int32_t NOT_FINITE = -1, NOTHING_ALLOWED = -2;

struct SampleRows {
  const float *temperature, *top_p, *min_p, *uniform;
  const int32_t *top_k, *mask_rows;
  const uint32_t* masks;
  const int32_t *adjust_starts, *adjust_tokens;
  const float *adjust_penalties, *adjust_biases;
  int32_t count, mask_words;
};

// The largest threshold at which `measure` of the weights that reach it is at least `target`. Weights lie in [0, 1],
// where floats are ordered like their bits, so 30 passes find it exactly without a sort. Each of the first passes that
// raises it leaves fewer weights for the next.
template <class Measure>
float find_threshold(const float* weights, int size, float target, Measure measure) {
  static thread_local Scratch scratch;
  float* const kept = scratch.get<float>(size + LANES);
  uint32_t bits = 0;
  for (uint32_t bit = 1u << 29; bit; bit >>= 1) {
    const uint32_t trial = bits | bit;
    const float threshold = load_as<float>(&trial);
    Floats even = {}, odd = {};
    for (int at = 0; at < size; at += 2 * LANES) {
      Floats low = load(weights + at), high = load(weights + at + LANES);
      even += low >= threshold ? measure(low) : Floats{};
      odd += high >= threshold ? measure(high) : Floats{};
    }
    if (sum(even + odd) < target) continue;
    bits = trial;
    if (bit > 1u << 27 || bit < 1u << 22) continue;  // nearly all weights are above 2^-31
    int count = 0;
    for (int at = 0; at < size; at += LANES) {
      const Floats some = load(weights + at);
      store(kept + count, some);
      count += any(some >= threshold) ? LANES : 0;
    }
    store(kept + count, Floats{});
    weights = kept, size = count;
  }
  return load_as<float>(&bits);
}

// Zeroes the weights below `threshold` and returns the sum of the rest.
inline float drop_below(float* weights, int size, float threshold) {
  Floats total = {};
  for (int at = 0; at < size; at += LANES) {
    Floats kept = load(weights + at) >= threshold ? load(weights + at) : Floats{};
    store(weights + at, kept);
    total += kept;
  }
  return sum(total);
}

// The token at which the running sum of the weights passes `target`.
inline int32_t draw(const float* weights, int size, double target) {
  int32_t last = 0;
  for (int at = 0; at < size; at += LANES) {
    if (!any(load(weights + at) > 0)) continue;
    const float mass = sum(load(weights + at));
    last = at;
    if (mass > target) break;
    target -= mass;
  }
  int32_t token = last;
  for (int at = last; at < last + LANES && target >= 0; at++) {
    if (weights[at] > 0) token = at, target -= weights[at];
  }
  return token;
}

// `logits` is readable up to the next multiple of LANES.
inline int32_t sample_row(const SampleRows& rows, int row, const float* logits, int vocabulary) {
  static thread_local Scratch scratch;
  const int size = ceil_div(vocabulary, 32) * 32;
  float* values = scratch.get<float>(size);
  const uint32_t* mask = rows.mask_rows[row] < 0 ? nullptr : rows.masks + size_t(rows.mask_rows[row]) * rows.mask_words;

  Floats poison = {};  // turns NaN at the first allowed logit that is NaN or +infinity
  for (int at = 0; at < size; at += LANES) {
    uint32_t bits = mask ? mask[at / 32] >> at % 32 : ~0u;
    if (at + LANES > vocabulary) bits &= (1u << std::max(0, vocabulary - at)) - 1;
    Floats value = splat(-INFINITY);
    if (bits) value = ((Words{} + bits) >> (Words)lane_numbers() & 1) != 0 ? load(logits + at) : value;
    poison += value < INFINITY ? Floats{} : splat(NAN);
    store(values + at, value);
  }
  if (std::isnan(sum(poison))) return NOT_FINITE;
  for (int at = rows.adjust_starts[row]; at < rows.adjust_starts[row + 1]; at++) {
    float& value = values[rows.adjust_tokens[at]];
    const float penalty = rows.adjust_penalties[at];
    value = (value > 0 ? value / penalty : value * penalty) + rows.adjust_biases[at];
  }

  Floats tops = splat(-INFINITY);
  for (int at = 0; at < size; at += LANES) tops = larger(tops, load(values + at));
  const float top = maximum(tops);
  if (top == -INFINITY) return NOTHING_ALLOWED;
  if (rows.temperature[row] == 0) return std::find(values, values + size, top) - values;

  const float coldness = 1 / rows.temperature[row];
  for (int at = 0; at < size; at += LANES) store(values + at, exponential((load(values + at) - top) * coldness));
  float threshold = rows.min_p[row];
  if (rows.top_k[row] > 0) {
    threshold = std::max(threshold, find_threshold(values, size, rows.top_k[row], [](Floats) { return splat(1); }));
  }
  float total = drop_below(values, size, threshold);
  if (rows.top_p[row] < 1) {
    threshold = find_threshold(values, size, rows.top_p[row] * total, [](Floats weight) { return weight; });
    total = drop_below(values, size, threshold);
  }
  return draw(values, size, double(rows.uniform[row]) * total);
}
