#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "bitlathe/array.hpp"
#include "bitlathe/weight.hpp"

namespace bitlathe {

// What x can be rounded to on the fly.
enum class Activations : std::uint8_t { int8, e4m3, int4 };

struct MatmulOptions {
  std::optional<ArrayView> bias = {};  // [N]
  std::optional<Activations> activations = {};
  bool batch_invariant = false;  // a row's bits depend neither on the other rows nor on M
  Stream stream = nullptr;
  std::optional<ArrayView> x_scales = {};  // one for each row of an x that is already int8 or e4m3

  std::string activation = {};             // such as "silu"
  bool gated = false;                      // even rows of w go through the activation, and are multiplied by the odd
  std::optional<ArrayView> residual = {};  // of the result's shape; it may be `out` itself
};

// out[..., N] = activation(x[..., K] @ w.T + bias) + residual. On a GPU the work is queued on `options.stream` and the
// call returns at once.
void matmul(const ArrayView& x, const Weight& w, const ArrayView& out, const MatmulOptions& options = {});

// The same, into a new array of x's dtype. For an 8-bit x that is int32 if nothing is scaled or added, else float32.
Array matmul(const ArrayView& x, const Weight& w, const MatmulOptions& options = {});

struct WarmupOptions {
  std::optional<Activations> activations = {};
  bool batch_invariant = false;
  std::optional<DType> out_dtype = {};
  std::string activation = {};
  bool gated = false;
  bool residual = false;  // one of the result's type
};

// Compiles the kernels that an x of these types needs for up to `max_m` rows: with and without a bias of the result's
// type, and for an 8-bit x with and without float32 scales. For a stack, those that `experts` needs.
void warmup(const Weight& w, std::int64_t max_m, std::span<const DType> dtypes, const WarmupOptions& options = {});

}  // namespace bitlathe
