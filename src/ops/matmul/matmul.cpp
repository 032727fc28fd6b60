#include "ops/matmul/matmul.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "ops/dispatches.hpp"
#include "ops/matmul/gpu_operands.hpp"
#include "ops/matmul/requests.hpp"
#include "runtime/arrays.hpp"
#include "weights/residency.hpp"

namespace bitlathe {
namespace {

constexpr std::array eight_bit{DType::int8, DType::e4m3};

constexpr std::array<std::string_view, 3> activation_names{"int8", "e4m3", "int4"};

bool is_eight_bit(DType x) { return std::ranges::count(eight_bit, x) > 0; }

void check_activations(const ArrayView& x, std::optional<Activations> activations, const Device::Facts& device) {
  if (!activations) return;
  const std::string_view name = activation_names.at(static_cast<int>(*activations));
  if (activations != Activations::int8 && !device.target.has("warps"))
    throw value_error("activations is '{}', but on {} it must be None or 'int8'", name, device.name);
  if (is_eight_bit(x.dtype) && name_of(x.dtype) != name)
    throw value_error("activations is '{}', but x is already {}", name, name_of(x.dtype));
}

// As one list.
ArrayView scales_of(const ArrayView& x, const ArrayView& given, const Device::Facts& device) {
  ArrayView scales = operand("x_scales", given, device);
  if (!is_eight_bit(x.dtype))
    throw type_error("x_scales goes with an x that is int8 or e4m3, but x is {}", name_of(x.dtype));
  Shape wanted = x.shape;
  wanted.back() = 1;
  const Shape leading(wanted.begin(), wanted.end() - 1);
  if (scales.shape != wanted && scales.shape != leading) {
    throw value_error("x_scales has shape {}, but x of shape {} needs {}", bracketed(scales.shape), bracketed(x.shape),
                      bracketed(leading));
  }
  scales.shape = wanted;
  scales.strides.resize(wanted.size());
  if (element_count(wanted) == 0) return scales;
  const std::vector<ArrayView> runs = as_matrices(scales);
  if (runs.size() > 1)
    throw value_error("x_scales has strides {}, but must be evenly spaced; pass a copy", bracketed(given.strides));
  return {scales.data, scales.dtype, {runs[0].shape[0]}, {runs[0].strides[0]}, scales.device};
}

Shape result_shape(const ArrayView& x, const PackedWeight& weight, bool gated) {
  if (weight.shape.size() != 2)
    throw value_error("matmul takes a weight [N, K], but this one has shape {}; a stack goes to `experts`",
                      bracketed(weight.shape));
  if (x.shape.empty()) throw value_error("x has shape [] but must be [..., {}]", weight.scheme.columns);
  if (x.shape.back() != weight.scheme.columns) {
    throw value_error("x has K = {} but the weight has K = {} (their shapes are {} and {})", x.shape.back(),
                      weight.scheme.columns, bracketed(x.shape), bracketed(weight.shape));
  }
  if (gated && weight.rows() % 2 != 0)
    throw value_error("a gated weight has pairs of rows, a gate and what it multiplies, but N is {}", weight.rows());
  Shape shape = x.shape;
  shape.back() = weight.rows() / (gated ? 2 : 1);
  return shape;
}

bool has_epilogue(const MatmulOptions& options) {
  return options.bias || options.x_scales || options.residual || options.gated || !options.activation.empty();
}

// As a matrix of one row.
ArrayView checked_bias(const ArrayView& given, const ArrayView& y, const PackedWeight& weight) {
  ArrayView bias = operand("bias", given, weight.facts);
  if (bias.shape != Shape{weight.rows()})
    throw value_error("bias has shape {} but the weight has N = {}", bracketed(bias.shape), weight.rows());
  if (extents_overlap(bias, y)) throw value_error("bias lies in the memory of out; pass a copy");
  bias.shape.insert(bias.shape.begin(), 1);
  bias.strides.insert(bias.strides.begin(), 0);
  return bias;
}

ArrayView checked_residual(const ArrayView& given, const ArrayView& y, const Device::Facts& device) {
  ArrayView residual = operand("residual", given, device);
  if (residual.shape != y.shape)
    throw value_error("residual has shape {} but the result has shape {}", bracketed(residual.shape),
                      bracketed(y.shape));
  if (extents_overlap(residual, y) && (residual.data != y.data || !are_alike(residual, y)))
    throw value_error("residual lies in the memory of out, but is not the same array; pass a copy");
  return residual;
}

void check_norm(const FoldedNorm& norm, const ArrayView& y, const MatmulOptions& options) {
  if (!norm.normed && !norm.x_squares) return;
  const bool is_whole =
      !norm.normed || (norm.weight && norm.squares && !options.gated && norm.normed->shape == y.shape &&
                       norm.weight->shape == Shape{1, y.shape.back()} &&
                       norm.squares->shape == Shape{y.shape[0], ceil_div(y.shape.back(), FoldedNorm::squared)});
  if (y.shape.size() != 2 || !is_whole || (norm.x_squares && norm.x_squares->shape[0] != y.shape[0]))
    throw value_error("the arrays of a folded norm do not suit a result of shape {}", bracketed(y.shape));
}

// Each block adds up x's squares for itself only where they are few. The order is then the kernel's own.
void add_squares_first(LaunchList& list, MatmulCall& call) {
  std::optional<ArrayView>& squares = call.epilogues[0].norm.x_squares;
  const Family family = call.weight->facts.target.family;
  const bool are_few = call.tokens() <= FoldedNorm::few_tokens && (family == Family::cuda || family == Family::cpu);
  if (!squares || (are_few && !call.batch_invariant && is_chunked(*squares))) return;
  const ArrayView totals = list.workspace(DType::float32, {call.tokens(), 4});
  list.add(call.weight->kernel(add_squares_request), *std::exchange(squares, totals), totals);
}

}  // namespace

ArrayView operand(std::string_view name, const ArrayView& given, const Device::Facts& device,
                  std::span<const DType> others) {
  ArrayView view = checked(name, given);
  if (view.device != device.memory) {
    const std::string takes = device.memory == device.name ? "" : ", which takes host arrays";
    throw value_error("{} is on {} but the weight is on {}{}; move one of them", name, view.device, device.name, takes);
  }
  if (view.dtype == DType::float32 || view.dtype == DType::float16 || view.dtype == DType::bfloat16) return view;
  if (!device.target.has("warps")) others = {};
  if (std::ranges::count(others, view.dtype) > 0) return view;
  throw type_error("{} is {}, but on {} it must be {}float16, bfloat16 or float32", name, name_of(view.dtype),
                   device.name, join(others, "", [](DType dtype) { return text("{}, ", name_of(dtype)); }));
}

ArrayView checked_indices(std::string_view name, const ArrayView& given, const Device::Facts& device) {
  ArrayView view = checked(name, given);
  if (view.device != device.memory)
    throw value_error("{} is on {} but the weight is on {}; move one of them", name, view.device, device.name);
  if (view.dtype != DType::int32 && view.dtype != DType::int64)
    throw type_error("{} is {} but must be int32 or int64", name, name_of(view.dtype));
  return view;
}

DType result_dtype(DType x, const Scheme& scheme, bool has_epilogue) {
  if (!is_eight_bit(x)) return x;
  const bool whole = scheme.format.kind == Format::Kind::integer && !scheme.tables[scale_table] &&
                     !scheme.has_global_scale && !is_shifted(scheme);
  return x == DType::int8 && whole && !has_epilogue && scheme.columns <= longest_int32_sum ? DType::int32
                                                                                           : DType::float32;
}

Activations activations_named(std::string_view name) {
  const std::string word = normalized(name);
  const std::optional<DType> dtype = find_dtype(word);  // which knows other spellings
  const auto* found = std::ranges::find(activation_names, dtype ? name_of(*dtype) : word);
  if (found != activation_names.end()) return static_cast<Activations>(found - activation_names.begin());
  throw value_error("activations is '{}' but must be None, 'int8', 'e4m3' or 'int4'", name);
}

void add_matmul(LaunchList& list, const MatmulCall& call) {
  const Target& target = call.weight->facts.target;
  (target.has("warps")            ? add_gpu_matmul
   : target.family == Family::cpu ? add_cpu_matmul
                                  : add_portable_matmul)(list, call);
}

LaunchList matmul_launches(const ArrayView& given_x, const Weight& w, const ArrayView& out,
                           const MatmulOptions& options, const InnerOptions& inner) {
  const FoldedNorm& norm = inner.norm;
  const PackedWeight& weight = w.packed();
  const Device::Facts& device = weight.facts;
  const ArrayView x = operand("x", given_x, device, eight_bit);
  const Shape shape = result_shape(x, weight, options.gated);
  const ArrayView y = operand("out", out, device, std::array{DType::int32});
  if (y.dtype == DType::int32 && result_dtype(x.dtype, weight.scheme, has_epilogue(options)) != y.dtype) {
    throw type_error(
        "an int32 result needs an int8 x and integer weights, with no scale, offset, bias, activation or "
        "residual, no zeros but values of the format, and K up to {}",
        longest_int32_sum);
  }
  if (y.shape != shape)
    throw value_error("out has shape {} but the result has shape {}", bracketed(y.shape), bracketed(shape));
  if (!elements_are_distinct(y)) {
    throw value_error("out has shape {} and strides {}, so its elements may overlap", bracketed(y.shape),
                      bracketed(y.strides));
  }
  check_activations(x, options.activations, device);
  check_norm(norm, y, options);
  Epilogue epilogue{.y = {}, .activation = activation_number(options.activation), .gated = options.gated, .norm = norm};
  if (options.bias) epilogue.bias = checked_bias(*options.bias, y, weight);
  const std::optional<ArrayView> residual =
      options.residual ? std::optional(checked_residual(*options.residual, y, device)) : std::nullopt;
  const std::optional<ArrayView> x_scales =
      options.x_scales ? std::optional(scales_of(x, *options.x_scales, device)) : std::nullopt;
  if (element_count(shape) == 0) return {};

  MatmulCall call{&weight,
                  as_matrices(x),
                  {},
                  x_scales,
                  options.activations,
                  options.batch_invariant,
                  extents_overlap(x, y) || (norm.normed && extents_overlap(x, *norm.normed)),
                  0,
                  inner.choose,
                  inner.in_precision_of_x};
  std::vector<ArrayView> ys = as_matrices(y, residual ? as_matrices(*residual)[0].shape[0] : INT64_MAX);
  std::vector<ArrayView> residuals = residual ? as_matrices(*residual, ys[0].shape[0]) : std::vector<ArrayView>{};
  call.epilogues.assign(ys.size(), epilogue);
  for (std::size_t i = 0; i < ys.size(); ++i) {
    call.epilogues[i].y = std::move(ys[i]);
    if (residual) call.epilogues[i].residual = std::move(residuals[i]);
  }
  return while_resident(w, [call = std::move(call)](LaunchList& list) {
    if (!call.epilogues[0].norm.x_squares) return add_matmul(list, call);
    MatmulCall summed = call;
    add_squares_first(list, summed);
    add_matmul(list, summed);
  });
}

void matmul(const ArrayView& x, const Weight& w, const ArrayView& out, const MatmulOptions& options,
            const GpuPlan* plan) {
  LaunchList list = matmul_launches(x, w, out, options, {chooser_of(plan)});
  if (list.launches.empty()) return;
  queue::is_recording() ? record_matmul(x, w, out, options) : run_once(w, std::move(list), options.stream);
}

void matmul(const ArrayView& x, const Weight& w, const ArrayView& out, const MatmulOptions& options) {
  matmul(x, w, out, options, nullptr);
}

Array matmul(const ArrayView& x, const Weight& w, const MatmulOptions& options) {
  Device& device = *w.packed().device;
  Array y = result_array(device, result_dtype(x.dtype, w.packed().scheme, has_epilogue(options)),
                         result_shape(operand("x", x, device.facts, eight_bit), w.packed(), options.gated));
  matmul(x, w, y.view, options);
  return y;
}

}  // namespace bitlathe
