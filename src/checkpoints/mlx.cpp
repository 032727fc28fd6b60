// MLX: each row of `weight` is a bit stream in uint32. Its affine mode has `biases`, which are our offsets.
#include "base/support/error.hpp"
#include "checkpoints/layer.hpp"

namespace bitlathe::checkpoints {

// The shapes give only the product of the width and the group size, so a layer's own settings are found by its name.
WeightSource read_mlx(const Layer& layer) {
  if (!layer.config) throw value_error("its bits are in a config.json, and there is none beside it");
  const Settings own = layer.config[layer.name].is_object() ? layer.config[layer.name] : layer.config;
  const std::string mode = own["mode"].one_of({"affine", "mxfp4", "mxfp8", "nvfp4"}, "affine");
  const bool is_affine = mode == "affine";
  const std::int64_t bits = own["bits"].integer(mode == "mxfp8" ? 8 : 4);
  if (bits < 1 || bits > 8) throw own["bits"].refusal("it must be from 1 to 8");
  const Format format = format_named(is_affine ? text("uint{}", bits) : mode);
  if (format.bits != bits) throw own["bits"].refusal(text("{} has {}", mode, format.bits));

  const Array& words = layer.tensor("weight");
  Shape shape = words.view.shape;
  check_weight_shape(shape);
  if (shape.back() * 32 % bits != 0) throw own["bits"].refusal("the rows of weight hold no whole number of such codes");
  shape.back() = shape.back() * 32 / bits;
  const Scheme scheme =
      make_scheme(format, shape, is_affine ? std::optional(own["group_size"].integer(64)) : std::nullopt);
  CodeTables tables;
  tables.tables[scale_table] = is_affine ? layer.floats("scales") : layer.tensor("scales", DType::uint8, shape.size());
  if (is_affine) tables.tables[offset_table] = layer.floats("biases");
  return coded_source(shape, scheme, tables,
                      rows_of_fields(words, 4 * words.view.shape.back(), shape.back(), format.bits));
}

}  // namespace bitlathe::checkpoints
