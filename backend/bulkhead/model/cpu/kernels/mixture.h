// A mixture's layer of experts, whose router takes a softmax and then the likeliest few.
#pragma once

#include <numeric>

#include "matmul.h"

struct Router {
  Matrix matrix;
  int32_t experts, chosen;  // a dense layer has no experts
  int32_t normalises;       // whether the shares of the chosen ones add up to 1
};

INLINE Floats gated(Floats gate, Floats up) { return gate / (1.f + exponential(-gate)) * up; }

struct Choice {
  int expert, place;  // the place among all the choices, once they are sorted by expert
  float share;
};

// A NaN among the logits reaches the shares.
inline void choose_experts(const Router& router, float* logits, Choice* choices) {
  const float top = *std::max_element(logits, logits + router.experts);
  for (int at = 0; at < router.experts; at += LANES) store(logits + at, exponential(load(logits + at) - top));
  const float total = std::accumulate(logits, logits + router.experts, 0.f);
  float of_chosen = 0 * total;
  for (Choice* choice = choices; choice < choices + router.chosen; choice++) {
    float* best = std::max_element(logits, logits + router.experts);
    *choice = {int(best - logits), 0, *best};
    of_chosen += std::exchange(*best, -1);
  }
  for (int at = 0; at < router.chosen; at++) choices[at].share /= router.normalises ? of_chosen : total;
}

// Adds the experts' results to `stream`. `values` is as for `multiply`, and the matrices are those of the first expert.
template <class Values>
void add_experts(Pool& pool, int rows, Values values, const Router& router, const Matrix& gate_up, const Matrix& down,
                 float* stream) {
  static Scratch scratch[5];
  const size_t hidden = gate_up.depth, inner = down.depth, width = router.matrix.columns, count = rows * router.chosen;
  float *inputs = scratch[0].get<float>(rows * hidden), *logits = scratch[1].get<float>(rows * width);
  Choice* choices = scratch[2].get<Choice>(count);
  multiply(pool, rows, [&](int row, float*) { return values(row, inputs + row * hidden); }, router.matrix, write_to(logits, width));
  each_token(pool, rows, [&](int row) { choose_experts(router, logits + row * width, choices + row * router.chosen); });

  std::vector<int32_t> starts(router.experts + 1), row_at(count);
  for (size_t at = 0; at < count; at++) choices[at].place = starts[choices[at].expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (size_t at = 0; at < count; at++) row_at[choices[at].place += starts[choices[at].expert]] = at / router.chosen;

  float *activations = scratch[3].get<float>(count * inner), *results = scratch[4].get<float>(count * hidden);
  multiply_groups(
      pool, starts.data(), router.experts, [&](int place, float*) { return inputs + row_at[place] * hidden; }, gate_up,
      [=](int place, int column, Floats gate, Floats up) { store(activations + place * inner + column / 2, gated(gate, up)); });
  multiply_groups(pool, starts.data(), router.experts, read_from(activations, inner), down, write_to(results, hidden));
  each_token(pool, rows, [&](int row) {
    for (const Choice *choice = choices + row * router.chosen, *end = choice + router.chosen; choice < end; choice++) {
      for (size_t at = 0; at < hidden; at += LANES) {
        float* to = stream + row * hidden + at;
        store(to, load(to) + choice->share * load(results + choice->place * hidden + at));
      }
    }
  });
}
