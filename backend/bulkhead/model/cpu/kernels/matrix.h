// A prepacked weight matrix, in panels of columns.
#pragma once

#include "simd.h"

constexpr int PANEL = 2 * LANES;
constexpr int GROUP = 32;  // this many neighbours along the depth share a scale

enum WeightFormat { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 };  // as in linear.py

// It is padded with zeros to whole panels and groups. A panel of floats is [depth / 2][2 * PANEL]. A quantised one holds,
// for each group: its codes as [2 halves][quads][LANES][4], then float16 scales [PANEL], then any zeros [PANEL].
// A weight is scale * (code - 128 - zero). In INT4 a byte holds two quads' indices into `codes`.
struct Matrix {
  const char* weights;
  const float* bias;     // or null
  const int32_t* order;  // the input that stands at each place of the depth, or null
  int32_t columns, depth, format, has_zeros;
  uint8_t codes[16];

  int code_bytes() const { return PANEL * GROUP / (format == INT4 ? 2 : 1); }

  int group_bytes() const {
    if (format < INT8) return PANEL * GROUP * (format == FLOAT32 ? 4 : 2);
    return code_bytes() + PANEL * 2 * (1 + has_zeros);
  }

  size_t panel_bytes() const { return size_t(depth / GROUP) * group_bytes(); }
  const char* at(int panel, int from) const { return weights + panel * panel_bytes() + from / GROUP * group_bytes(); }
};

using PanelSums = Floats[2];  // one row's results
