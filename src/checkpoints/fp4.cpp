// NVFP4 and the microscaling formats: each row is a bit stream of small floats, with a scale for each block.
#include "base/support/error.hpp"
#include "checkpoints/layer.hpp"

namespace bitlathe::checkpoints {

// compressed-tensors divides by its global scale, and ModelOpt multiplies.
WeightSource read_nvfp4(const Layer& layer) {
  const bool divides = layer.has("weight_global_scale");
  const Array& codes = layer.tensor(divides ? "weight_packed" : "weight", DType::uint8, 2);
  const Shape shape{codes.view.shape[0], 2 * codes.view.shape[1]};
  const Scheme scheme = make_scheme(format_named("nvfp4"), shape, std::nullopt);
  if (layer.config["group_size"].integer(16) != 16) throw layer.config["group_size"].refusal("NVFP4 has groups of 16");
  if (shape[1] % 16 != 0) throw value_error("K is {}, but NVFP4 has whole groups of 16", shape[1]);
  if (layer.has("weight_shape")) layer.used.emplace("weight_shape");  // which the codes' own shape repeats
  const float global = divides ? 1 / layer.number("weight_global_scale") : layer.number("weight_scale_2");
  return coded_source(shape, scheme,
                      {{layer.shaped("weight_scale", DType::e4m3, {shape[0], scheme.groups})}, 1, scalar(global)},
                      rows_of_fields(codes, shape[1] / 2, shape[1], 4));
}

WeightSource read_microscaled(const Layer& layer, std::string_view codes, const std::string& element) {
  const Format format = format_named(element == "e2m1"   ? "mxfp4"
                                     : element == "e3m2" ? "mxfp6"
                                     : element == "e4m3" ? "mxfp8"
                                                         : element);
  Array scales = layer.tensor("weight_scale", DType::uint8, 2);
  scales.view.dtype = DType::e8m0;
  const Shape shape{scales.view.shape[0], 32 * scales.view.shape[1]};
  const std::int64_t row_size = shape[1] * format.bits / 8;
  const Array& bytes = layer.shaped(codes, element == "e4m3" ? DType::e4m3 : DType::uint8, {shape[0], row_size});
  return coded_source(shape, make_scheme(format, shape, 32), {{scales}},
                      rows_of_fields(bytes, row_size, shape[1], format.bits));
}

// gpt-oss: blocks [E, N, K / 32, 16].
WeightSource read_mxfp4(const Layer& layer) {
  const Array& blocks = layer.tensor("blocks");
  Shape shape = blocks.view.shape;
  if (shape.size() < 3 || shape.back() != 16)
    throw value_error("blocks has shape {}, but must be [E, N, K / 32, 16]", bracketed(shape));
  shape.pop_back();
  const Array& scales = layer.shaped("scales", DType::uint8, shape);
  shape.back() *= 32;
  return coded_source(shape, make_scheme(format_named("mxfp4"), shape, std::nullopt), {{scales}},
                      rows_of_fields(blocks, shape.back() / 2, shape.back(), 4));
}

}  // namespace bitlathe::checkpoints
