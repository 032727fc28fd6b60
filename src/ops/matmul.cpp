#include "ops/matmul.hpp"

#include "ops/arrays.hpp"
#include "support/error.hpp"
#include "types/array_view.hpp"
#include "types/dtype.hpp"

namespace bitlathe {
namespace {

ArrayView operand(std::string_view name, const ArrayView& given, const Device& device) {
  ArrayView view = checked(name, given);
  if (view.device != device.facts.memory) {
    const std::string takes = device.facts.memory == device.facts.name ? "" : ", which takes host arrays";
    throw value_error("{} is on {} but the weight is on {}{}; move one of them", name, view.device, device.facts.name,
                      takes);
  }
  if (view.dtype != DType::float32 && view.dtype != DType::float16 && view.dtype != DType::bfloat16) {
    throw type_error("{} is {} but must be float16, bfloat16 or float32", name, name_of(view.dtype));
  }
  return view;
}

Shape result_shape(const ArrayView& x, const PackedWeight& weight) {
  if (weight.shape.size() != 2)
    throw value_error("matmul takes a weight [N, K], but this one has shape {}", bracketed(weight.shape));
  if (x.shape.empty()) throw value_error("x has shape [] but must be [..., {}]", weight.scheme.columns);
  if (x.shape.back() != weight.scheme.columns) {
    throw value_error("x has K = {} but the weight has K = {} (their shapes are {} and {})", x.shape.back(),
                      weight.scheme.columns, bracketed(x.shape), bracketed(weight.shape));
  }
  Shape shape = x.shape;
  shape.back() = weight.rows();
  return shape;
}

}  // namespace

DType activations_named(std::string_view name) {
  if (const std::optional<DType> dtype = find_dtype(normalized(name))) return *dtype;
  throw value_error("activations is '{}' but must be None or 'int8'", name);
}

void matmul(const ArrayView& given_x, const Weight& w, const ArrayView& out, const MatmulOptions& options,
            const GpuPlan* plan) {
  const PackedWeight& weight = w.packed();
  const Device& device = *weight.device;
  const ArrayView x = operand("x", given_x, device);
  const Shape shape = result_shape(x, weight);
  const ArrayView y = operand("out", out, device);
  if (y.shape != shape)
    throw value_error("out has shape {} but the result has shape {}", bracketed(y.shape), bracketed(shape));
  if (!elements_are_distinct(y)) {
    throw value_error("out has shape {} and strides {}, so its elements may overlap", bracketed(y.shape),
                      bracketed(y.strides));
  }
  std::optional<ArrayView> bias;
  if (options.bias) {
    bias = operand("bias", *options.bias, device);
    if (bias->shape != Shape{weight.rows()})
      throw value_error("bias has shape {} but the weight has N = {}", bracketed(bias->shape), weight.rows());
    if (extents_overlap(*bias, y)) throw value_error("bias lies in the memory of out; pass a copy");
  }
  const bool on_gpu = device.facts.target.family == Family::cuda;
  if (options.activations && (on_gpu || options.activations != DType::int8)) {
    throw value_error("activations is '{}', but on {} it must be None{}", name_of(*options.activations),
                      device.facts.name, on_gpu ? "" : " or 'int8'");
  }
  const std::int64_t tokens = element_count(shape) / weight.rows();
  if (tokens == 0) return;
  const std::vector<ArrayView> xs = as_matrices(x);
  const std::vector<ArrayView> ys = as_matrices(y);
  const MatmulCall call{xs, ys, tokens, &weight, std::move(bias), &options, extents_overlap(x, y)};
  on_gpu ? matmul_on_gpu(call, plan) : matmul_on_cpu(call);
}

void matmul(const ArrayView& x, const Weight& w, const ArrayView& out, const MatmulOptions& options) {
  matmul(x, w, out, options, nullptr);
}

Array matmul(const ArrayView& x, const Weight& w, const MatmulOptions& options) {
  Device& device = *w.packed().device;
  Array y = new_array(device, x.dtype, result_shape(operand("x", x, device), w.packed()));
  matmul(x, w, y.view, options);
  return y;
}

}  // namespace bitlathe
