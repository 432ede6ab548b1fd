// Float32 matmuls that are so small that the way into a library would cost as much as the sums.
// They take the place of ATen's in Inductor's code, and leave all other matmuls to it.
#pragma once

#include <torch/csrc/inductor/cpp_prefix.h>

#include "entry.h"

#if defined(CPU_CAPABILITY_AVX512) || defined(CPU_CAPABILITY_AVX2)

namespace braidflow {

using Vector = at::vec::Vectorized<float>;
using Register [[gnu::vector_size(sizeof(Vector))]] = float;

// A tile of the result stays in registers, and a panel of the right operand in the cache.
constexpr int64_t LANES = Vector::size(), TILE_ROWS = 4, TILE_VECTORS = LANES / 4;
constexpr int64_t PANEL_WIDTH = TILE_VECTORS * LANES, MOST_TERMS = 256, MOST_WORK = 1 << 20;
constexpr int64_t MOST_UNCOPIED = 1 << 12;

inline bool is_small(const View& out, const View& a, const View& b) {
  int64_t rows = a.sizes[0], terms = a.sizes[1], columns = b.sizes[1];
  // Filling a panel costs about as much as eight rows, and a narrow one as much as a full one.
  int64_t work = (rows + 8) * terms * ((columns + PANEL_WIDTH - 1) / PANEL_WIDTH * PANEL_WIDTH);
  bool wastes_little = work <= 2 * rows * terms * columns + MOST_WORK / 16;
  bool is_dense = out.strides[1] == 1 && (b.strides[0] == 1 || b.strides[1] == 1);
  return out.dtype == aoti_torch_dtype_float32() && is_dense && terms <= MOST_TERMS &&
         work <= MOST_WORK && wastes_little;
}

inline void fill_panel(float* panel, const View& b, int64_t first, int64_t width) {
  const float* source = reinterpret_cast<float*>(b.data) + first * b.strides[1];
  int64_t terms = b.sizes[0];
  if (width < PANEL_WIDTH) std::fill_n(panel, terms * PANEL_WIDTH, 0.f);
  if (b.strides[1] == 1) {
    for (int64_t k = 0; k < terms; ++k, source += b.strides[0], panel += PANEL_WIDTH) {
      for (int64_t at = 0; at < width; at += LANES) {
        Vector::loadu(source + at, std::min(LANES, width - at)).store(panel + at);
      }
    }
    return;
  }
  for (int64_t at = 0; at < width; at += LANES) {
    for (int64_t k = 0; k < terms; k += LANES) {
      const float* from = source + at * b.strides[1] + k;
      float* to = panel + k * PANEL_WIDTH + at;
      int across = std::min(LANES, width - at), down = std::min(LANES, terms - k);
      if (across == LANES && down == LANES) {
        at::vec::transpose_mxn<float, LANES, LANES>(from, b.strides[1], to, PANEL_WIDTH);
      } else {
        for (int n = 0; n < across * down; ++n) {
          to[n % down * PANEL_WIDTH + n / down] = from[n / down * b.strides[1] + n % down];
        }
      }
    }
  }
}

struct Strip {
  float* data;
  int64_t stride;  // From one row to the next. Each has `PANEL_WIDTH` adjacent elements.
};

// Multiplies rows of the left operand, whose elements lie `step` apart, by a panel.
inline void fill_tile(Strip tile, const float* const* left, int64_t step, Strip panel,
                      int64_t terms, const float* bias) {
  Vector sums[TILE_ROWS * TILE_VECTORS];
  for (Vector& sum : sums) sum = Vector(0.f);
#pragma GCC unroll 4
  for (int64_t k = 0; k < terms; ++k, panel.data += panel.stride) {
    for (int64_t v = 0; v < TILE_VECTORS; ++v) {
      Register right = Vector::loadu(panel.data + v * LANES);
      asm("" : "+v"(right));  // Or the compiler loads it again for each row.
      for (int64_t r = 0; r < TILE_ROWS; ++r) {
        Vector& sum = sums[r * TILE_VECTORS + v];
        sum = at::vec::fmadd(Vector(left[r][k * step]), Vector(right), sum);
      }
    }
  }
  for (int64_t r = 0; r < TILE_ROWS; ++r) {
    for (int64_t v = 0; v < TILE_VECTORS; ++v) {
      Vector sum = sums[r * TILE_VECTORS + v];
      if (bias) sum = sum + Vector::loadu(bias + v * LANES);
      sum.store(tile.data + r * tile.stride + v * LANES);
    }
  }
}

[[gnu::noinline]] inline void multiply(const View& out, const View& a, const View& b,
                                       const float* bias) {
  alignas(64) float copy[MOST_TERMS * PANEL_WIDTH], edge[TILE_ROWS * PANEL_WIDTH];
  alignas(64) float padded[PANEL_WIDTH] = {};
  int64_t rows = a.sizes[0], terms = a.sizes[1], columns = b.sizes[1], stride = out.strides[0];
  // Rows that lie far apart would compete for a few sets of the cache.
  bool is_compact = b.strides[1] == 1 && b.strides[0] * terms <= MOST_UNCOPIED;
  for (int64_t first = 0; first < columns; first += PANEL_WIDTH) {
    int64_t width = std::min(PANEL_WIDTH, columns - first);
    Strip panel{copy, PANEL_WIDTH};
    if (is_compact && width == PANEL_WIDTH) {
      panel = {reinterpret_cast<float*>(b.data) + first, b.strides[0]};
    } else {
      fill_panel(copy, b, first, width);
    }
    const float* added = bias ? bias + first : nullptr;
    if (bias && width < PANEL_WIDTH) std::copy_n(added, width, padded), added = padded;
    for (int64_t top = 0; top < rows; top += TILE_ROWS) {
      const float* left[TILE_ROWS];
      for (int64_t r = 0; r < TILE_ROWS; ++r) {  // Past the last row, a tile repeats that one.
        left[r] = reinterpret_cast<float*>(a.data) + std::min(top + r, rows - 1) * a.strides[0];
      }
      float* corner = reinterpret_cast<float*>(out.data) + top * stride + first;
      bool is_inside = width == PANEL_WIDTH && top + TILE_ROWS <= rows;
      Strip tile = is_inside ? Strip{corner, stride} : Strip{edge, PANEL_WIDTH};
      fill_tile(tile, left, a.strides[1], panel, terms, added);
      for (int64_t r = 0; !is_inside && r < std::min(TILE_ROWS, rows - top); ++r) {
        std::copy_n(edge + r * PANEL_WIDTH, width, corner + r * stride);
      }
    }
  }
}

inline AOTITorchError mm(AtenTensorHandle out, AtenTensorHandle a, AtenTensorHandle b) {
  View result(out), left(a), right(b);
  if (!is_small(result, left, right)) return aoti_torch_cpu_mm_out(out, a, b);
  multiply(result, left, right, nullptr);
  return AOTI_TORCH_SUCCESS;
}

inline AOTITorchError addmm(AtenTensorHandle out, AtenTensorHandle bias, AtenTensorHandle a,
                            AtenTensorHandle b, double beta, double alpha) {
  View result(out), added(bias), left(a), right(b);
  bool is_row = added.ndim == 1 && added.sizes[0] == right.sizes[1] && added.strides[0] == 1;
  if (!is_row || beta != 1 || alpha != 1 || !is_small(result, left, right)) {
    return aoti_torch_cpu_addmm_out(out, bias, a, b, beta, alpha);
  }
  multiply(result, left, right, reinterpret_cast<float*>(added.data));
  return AOTI_TORCH_SUCCESS;
}

}  // namespace braidflow

#define aoti_torch_cpu_mm_out braidflow::mm
#define aoti_torch_cpu_addmm_out braidflow::addmm

#endif
