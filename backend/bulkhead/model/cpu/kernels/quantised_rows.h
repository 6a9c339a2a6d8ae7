// The left side of a product with quantised weights. Each group of a row is rounded to 8 bits by its own scale, so no
// row changes another's rounding.
#pragma once

#include "integer_dot.h"
#include "matrix.h"

constexpr int QUADS = GROUP / 4;

struct RowGroup {
  int32_t quads[QUADS];
  float scale;
  int32_t correction;  // -128 times the sum of the values

  INLINE void set(const float* values) { round_to_bytes<false>(values, GROUP, quads, scale, correction); }
};

// One group of Vectors * LANES columns, unpacked into registers.
template <int Vectors, int Format, bool HasZeros>
struct WeightGroup {
  static constexpr int CODE_BYTES = PANEL * GROUP / (Format == INT4 ? 2 : 1);
  static constexpr int BYTES = CODE_BYTES + PANEL * 2 * (1 + HasZeros);
  Quads quads[Vectors][QUADS];
  Floats scales[Vectors], zeros[Vectors];

  INLINE WeightGroup(const char* group, int first, Bytes table) {
    UNROLL for (int half = 0; half < Vectors; half++) {
      const char* codes = group + (first + half) * CODE_BYTES / 2;
      UNROLL for (int at = 0; at < QUADS; at++) {
        const Bytes bytes = load_as<Bytes>(codes + (Format == INT4 ? at / 2 : at) * sizeof(Bytes));
        const Bytes indices = (Bytes)(((Words)bytes >> at % 2 * 4) & 0x0f0f0f0f);
        quads[half][at] = quads_of(Format == INT4 ? look_up(table, indices) : bytes);
      }
      scales[half] = load_float16(group + CODE_BYTES + (first + half) * LANES * 2);
      if (HasZeros) zeros[half] = load_float16(group + CODE_BYTES + (PANEL + (first + half) * LANES) * 2) * (1.f / 128);
    }
  }

  template <int Rows>
  INLINE void accumulate(const RowGroup* left, PanelSums* sums, int first) const {
    Ints dots[Rows][Vectors];
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int half = 0; half < Vectors; half++) dots[row][half] = Ints{} + DOT_KEEPS_OFFSET * left[row].correction;
    }
    UNROLL for (int at = 0; at < QUADS; at++) {
      UNROLL for (int row = 0; row < Rows; row++) {
        UNROLL for (int half = 0; half < Vectors; half++) {
          dots[row][half] = quads[half][at].add_dot(dots[row][half], Ints{} + left[row].quads[at]);
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; row++) {
      UNROLL for (int half = 0; half < Vectors; half++) {
        Floats dot = __builtin_convertvector(dots[row][half], Floats);
        if (HasZeros) dot += zeros[half] * float(left[row].correction);
        sums[row][first + half] += dot * (scales[half] * left[row].scale);
      }
    }
  }
};

// The weights stay in registers while the rows pass, so they are unpacked once however many rows there are.
template <int Format, bool HasZeros>
__attribute__((noinline)) void multiply_quantised(const RowGroup* __restrict left, int rows, const char* weights,
                                                  int groups, const char* ahead, Bytes table,
                                                  PanelSums* __restrict sums) {
  constexpr int VECTORS = LANES == 16 ? 2 : 1;  // what the register file holds
  using Group = WeightGroup<VECTORS, Format, HasZeros>;
  for (; groups--; left += rows, weights += Group::BYTES, ahead += Group::BYTES) {
    _Pragma("GCC unroll 32") for (int line = 0; line < Group::BYTES; line += 64) __builtin_prefetch(ahead + line, 0, 2);
    UNROLL for (int first = 0; first < 2; first += VECTORS) {
      const Group group(weights, first, table);
      int row = 0;
      for (; row + 3 <= rows; row += 3) group.template accumulate<3>(left + row, sums + row, first);
      for (; row < rows; row++) group.template accumulate<1>(left + row, sums + row, first);
    }
  }
}

// [depth / GROUP][rows]. Its functions are those of FloatRows.
class QuantisedRows {
 public:
  static constexpr int DEPTH_STEP = GROUP;

  static size_t bytes(int rows, int depth) { return size_t(rows) * (depth / GROUP) * sizeof(RowGroup); }

  QuantisedRows(char* memory, int rows, int) : rows(rows), data_(reinterpret_cast<RowGroup*>(memory)) {}

  void set(int row, const float* values, const Matrix& right) const {
    for (int at = 0; at < right.depth; at += GROUP) {
      float gathered[GROUP];
      for (int index = 0; right.order && index < GROUP; index++) gathered[index] = values[right.order[at + index]];
      data_[at / GROUP * rows + row].set(right.order ? gathered : values + at);
    }
  }

  void accumulate(const Matrix& right, int panel, int from, int to, PanelSums* sums) const {
    const auto kernel = right.format == INT4
                            ? (right.has_zeros ? multiply_quantised<INT4, true> : multiply_quantised<INT4, false>)
                            : (right.has_zeros ? multiply_quantised<INT8, true> : multiply_quantised<INT8, false>);
    Bytes table;
    UNROLL for (size_t at = 0; at < sizeof table; at += 16) std::memcpy((char*)&table + at, right.codes, 16);
    kernel(data_ + from / GROUP * rows, rows, right.at(panel, from), (to - from) / GROUP, right.at(panel + 1, from),
           table, sums);
  }

  static void column(const Matrix& matrix, int index, float* out) {
    const int half = index % PANEL / LANES, lane = index % LANES;
    for (int from = 0; from < matrix.depth; from += GROUP) {
      const char *group = matrix.at(index / PANEL, from), *scales = group + matrix.code_bytes() + half * LANES * 2;
      const auto* codes = reinterpret_cast<const uint8_t*>(group) + half * matrix.code_bytes() / 2 + lane * 4;
      const float scale = load_float16(scales)[lane], zero = matrix.has_zeros ? load_float16(scales + PANEL * 2)[lane] : 0;
      for (int at = 0; at < GROUP; at++) {
        const int quad = at / 4, byte = codes[(matrix.format == INT4 ? quad / 2 : quad) * LANES * 4 + at % 4];
        const int code = matrix.format == INT4 ? matrix.codes[byte >> quad % 2 * 4 & 15] : byte;
        out[matrix.order ? matrix.order[from + at] : from + at] = scale * (code - 128 - zero);
      }
    }
  }

  const int rows;

 private:
  RowGroup* const data_;
};
