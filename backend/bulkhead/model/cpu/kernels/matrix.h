// A prepacked weight matrix, in panels of columns.
#pragma once

#include "simd.h"

constexpr int PANEL = 2 * LANES;
constexpr int GROUP = 32;  // this many neighbours along the depth share a scale
constexpr int SPAN = 256;  // in ROTATED_INT8, this many do
constexpr int MOST_OUTLIERS = 4;

enum WeightFormat { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, ROTATED_INT8 };  // as in linear.py

// It is padded with zeros to whole panels and groups. A panel of floats is [depth / 2][2 * PANEL]. A quantised one holds,
// for each group: its codes as [2 halves][quads][LANES][4], then float16 scales [PANEL], then any zeros [PANEL].
// A weight is scale * (code - 128 - zero). In INT4 a byte holds two quads' indices into `codes`.
// In ROTATED_INT8 a panel holds, for each span: its codes as [quads][PANEL][4], then float32 scales [PANEL].
// The weights of its few outlier inputs are 0 there, and lie apart as float32.
struct Matrix {
  const char* weights;
  const float* bias;     // or null
  const int32_t* order;  // the input that stands at each place of the depth, or null
  const int32_t* outliers;       // [outlier_count]
  const float* outlier_weights;  // [outlier_count][columns]
  int32_t columns, depth, format, has_zeros, outlier_count;
  uint8_t codes[16];

  int code_bytes() const { return PANEL * GROUP / (format == INT4 ? 2 : 1); }

  int group_bytes() const {
    if (format < INT8) return PANEL * GROUP * (format == FLOAT32 ? 4 : 2);
    return code_bytes() + PANEL * 2 * (1 + has_zeros);
  }

  // Of a panel, up to that depth.
  size_t bytes_before(int from) const {
    return format == ROTATED_INT8 ? size_t(from + 4 * ceil_div(from, SPAN)) * PANEL : size_t(from / GROUP) * group_bytes();
  }

  size_t panel_bytes() const { return bytes_before(depth); }
  const char* at(int panel, int from) const { return weights + panel * panel_bytes() + bytes_before(from); }

  // Of several that lie end to end, from this one on.
  Matrix of_group(size_t group) const {
    Matrix other = *this;
    other.weights += group * (columns / PANEL) * panel_bytes();
    if (bias) other.bias += group * columns;
    other.outliers += group * outlier_count;
    other.outlier_weights += group * outlier_count * columns;
    return other;
  }
};

using PanelSums = Floats[2];  // one row's results
