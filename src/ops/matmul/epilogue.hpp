// The host's side of kernels/matmul/epilogue.py, which explains it.
#pragma once

#include <array>
#include <optional>

#include "ops/matmul/requests.hpp"
#include "runtime/executable.hpp"

namespace bitlathe {

// The two halves of an RMS norm that is folded into the matmuls on either side of it.
struct FoldedNorm {
  static constexpr std::int64_t squared = 8;  // neighbours in y whose squares make one sum

  // Up to so many, the matmul after the norm adds up the squares itself. Otherwise a kernel does that first.
  static constexpr std::int64_t few_tokens = 16;

  // The matmul before the norm reads the first, [1, N], and writes the others: [tokens, N], and float32 [tokens, N /
  // 8].
  std::optional<ArrayView> weight = {};
  std::optional<ArrayView> normed = {};
  std::optional<ArrayView> squares = {};

  // The one after it has `normed` for its x, and these are that one's `squares`.
  std::optional<ArrayView> x_squares = {};
  double epsilon = 0;
  double weight_scale = 1;  // what `weight` was multiplied by, to keep `normed` in range
};

// For some of a matmul's tokens.
struct Epilogue {
  ArrayView y;                             // [tokens, N], or with `gated` half as wide
  std::optional<ArrayView> bias = {};      // [experts, N]
  std::optional<ArrayView> residual = {};  // as y
  std::optional<ArrayView> x_scales = {};  // [tokens]
  int activation = 0;
  bool gated = false;
  FoldedNorm norm = {};

  [[nodiscard]] std::int64_t tokens() const { return y.shape[0]; }
  [[nodiscard]] Epilogue of_tokens(std::int64_t first, std::int64_t count) const;
  [[nodiscard]] EpilogueForm form() const;
  [[nodiscard]] std::array<Argument, 12> fields(std::int64_t k) const;
};

// Its place among the functions of kernels/matmul/activation_functions.py. An empty name is the identity's.
int activation_number(std::string_view name);

}  // namespace bitlathe
