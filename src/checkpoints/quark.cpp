// AMD's Quark. Its 4-bit integers lie eight in a word, in AWQ's order or in plain order: along N if there are groups,
// and else along K.
#include <fnmatch.h>

#include <cstring>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "checkpoints/layer.hpp"

namespace bitlathe::checkpoints {
namespace {

// int4 and uint4 have the same tensors, so here the config's patterns must be matched.
Settings settings_of(const Layer& layer) {
  Settings found;
  for (const Settings& some : layer.config["layer_quant_config"].items()) {
    if (fnmatch(some.key().c_str(), layer.name.c_str(), 0) != 0) continue;
    if (found && found["weight"].text_form() != some["weight"].text_form())
      throw some.refusal(text("the pattern '{}' matches the layer too", found.key()));
    found = some;
  }
  const Settings of_all =
      layer.config["layer_type_quant_config"]["Linear"].otherwise(layer.config["global_quant_config"]);
  return found.otherwise(of_all)["weight"];
}

WeightSource read_integers(const Layer& layer, const Settings& spec) {
  const bool is_reordered = layer.config["export"]["pack_method"].one_of({"reorder", "order"}) == "reorder";
  const bool has_groups = spec["qscheme"].one_of({"per_group", "per_channel"}) == "per_group";
  const Format format = format_named(spec["dtype"].word());
  const Array& words = layer.tensor("weight", DType::int32, 2);
  Array scales = has_groups ? transposed(layer.floats("weight_scale")) : layer.floats("weight_scale");
  const Shape& stored = words.view.shape;
  const Shape shape = has_groups ? Shape{8 * stored[1], stored[0]} : Shape{stored[0], 8 * stored[1]};
  const Grid grid =
      layer.grid_of("weight_scale", scales, shape, {{1, has_groups ? grid_extent(spec["group_size"]) : Grid::all}});

  const Shape zero_words = has_groups ? Shape{scales.view.shape[1], stored[1]} : Shape{ceil_div(shape[0], 8)};
  ArrayView packed_zeros = layer.shaped("weight_zero_point", DType::int32, zero_words).view;
  if (!has_groups) packed_zeros = checked("weight_zero_point", {packed_zeros.data, DType::int32, {1, zero_words[0]}});
  const Array zeros = host_array(DType::int16, scales.view.shape);
  const std::span fields(static_cast<Code*>(zeros.view.data), element_count(scales.view.shape));
  read_nibble_columns(packed_zeros, 0, fields, is_reordered);
  for (Code& field : fields) field = format.lowest < 0 ? (field ^ 8) - 8 : field;

  const auto along_n = [=](std::int64_t row, std::span<Code> codes) {
    read_nibble_columns(words.view, row, codes, is_reordered);
  };
  const auto along_k = [=](std::int64_t row, std::span<Code> codes) {
    const ArrayView one_line{
        const_cast<std::byte*>(row_address(words.view, row)), DType::int32, {1, std::ssize(codes) / 8}};
    read_nibble_columns(one_line, 0, codes, is_reordered);
  };
  return coded_source(shape, make_stored_scheme(format, shape, grid.columns),
                      {{scales, zeros_like_scales(zeros, scales)}}, has_groups ? CodeReader(along_n) : along_k);
}

}  // namespace

WeightSource read_quark(const Layer& layer) {
  const Settings spec = settings_of(layer);
  if (layer.has("weight_scale_2")) return read_nvfp4(layer);
  if (!spec.is_object()) throw spec.refusal("a layer with scales needs settings for exactly one stage of quantization");
  const std::string dtype =
      spec["dtype"].one_of({"int4", "uint4", "int8", "fp8_e4m3", "fp8_e5m2", "fp4", "fp6_e2m3", "fp6_e3m2"});
  const std::string scheme = spec["qscheme"].word();
  if (scheme == "per_channel" && spec["ch_axis"].integer(0) != 0)
    throw spec["ch_axis"].refusal("scales must be by rows");
  if (dtype.ends_with("int4")) return read_integers(layer, spec);
  if (spec["scale_format"].word() == "e8m0" && scheme == "per_group")
    return read_microscaled(layer, "weight", dtype == "fp4" ? "e2m1" : dtype.substr(4));
  spec["dtype"].one_of({"int8", "fp8_e4m3", "fp8_e5m2"});
  spec["qscheme"].one_of({"per_tensor", "per_channel", "per_block"});
  const Grid grid =
      scheme == "per_block" ? block_of(spec["block_size"]) : Grid{scheme == "per_tensor" ? Grid::all : 1, Grid::all};
  return read_bytes_in(layer, {grid});
}

}  // namespace bitlathe::checkpoints
