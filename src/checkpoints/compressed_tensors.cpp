// compressed-tensors' integers, and the 8-bit weights that it shares with DeepSeek's FP8 and with ModelOpt.
#include <algorithm>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/bit_stream.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/layer.hpp"
#include "checkpoints/safetensors.hpp"

namespace bitlathe::checkpoints {
namespace {

Grid grid_in(const Settings& weights) {
  const std::int64_t size = weights["group_size"].integer(0);
  const std::string strategy =
      weights["strategy"].one_of({"tensor", "channel", "group", "tensor_group", "block"}, size > 0    ? "group"
                                                                                          : size == 0 ? "tensor"
                                                                                                      : "channel");
  if (strategy == "block") return block_of(weights["block_structure"]);
  if (strategy == "tensor") return {Grid::all, Grid::all};
  return {1, strategy == "channel" ? Grid::all : grid_extent(weights["group_size"])};
}

// The settings of each of the config's groups that `fits` a layer's codes. That spares us matching its targets.
template <typename Fits>
std::vector<Settings> groups_for(const Layer& layer, std::string_view type, std::string_view codes, const Fits& fits) {
  std::vector<Settings> found;
  for (const Settings& group : layer.config["config_groups"].items()) {
    const Settings weights = group["weights"];
    if (weights && weights["type"].word("int") == type && fits(weights["num_bits"].integer(8)))
      found.push_back(weights);
  }
  if (!found.empty()) return found;
  const ArrayView& view = layer.tensor(codes).view;
  throw value_error("{} is {} of shape {}, which suits the type and num_bits of none of the config's config_groups",
                    codes, name_of(view.dtype), bracketed(view.shape));
}

std::vector<Grid> grids_for(const Layer& layer, const std::vector<Settings>& groups) {
  const auto is_asymmetric = [](const Settings& weights) { return !weights["symmetric"].flag(true); };
  const auto is_reordered = [](const Settings& weights) {
    const std::string order = weights["actorder"].is_string() ? weights["actorder"].word() : "";
    return order == "group" || order == "dynamic";
  };
  if (!layer.has("weight_zero_point") && std::ranges::all_of(groups, is_asymmetric))
    throw groups[0]["symmetric"].refusal("the layer has no weight_zero_point");
  if (!layer.has("weight_g_idx") && std::ranges::all_of(groups, is_reordered))
    throw groups[0]["actorder"].refusal("the layer has no weight_g_idx");
  std::vector<Grid> grids(groups.size());
  std::ranges::transform(groups, grids.begin(), grid_in);
  return grids;
}

// One that holds a -1 was never filled in.
std::optional<Array> g_idx_of(const Layer& layer, Grid grid) {
  if (!layer.has("weight_g_idx")) return std::nullopt;
  const Array& g_idx = layer.tensor("weight_g_idx");
  return load_number(g_idx.view.data, g_idx.view.dtype) == -1 ? std::nullopt
                                                              : std::optional(checked_g_idx(g_idx, grid.columns));
}

// Before release 0.18, no field straddled two words.
struct PackedWords {
  int bits;
  bool is_dense;

  [[nodiscard]] std::int64_t count_for(std::int64_t fields) const {
    return is_dense ? ceil_div(fields * bits, 32) : ceil_div(fields, 32 / bits);
  }

  // Fields hold value + 2^(bits - 1). These are two's complement.
  void read(const std::byte* words, std::span<Code> fields) const {
    const std::size_t run = is_dense ? fields.size() : 32 / bits;
    for (std::size_t first = 0; first < fields.size(); first += run, words += 4)
      read_fields(words, bits, fields.subspan(first, std::min(run, fields.size() - first)));
    const Code sign = 1 << (bits - 1);
    for (Code& field : fields) field ^= sign;
  }
};

PackedWords words_of(const std::vector<Settings>& groups, std::int64_t columns, std::int64_t width) {
  const auto bits = static_cast<int>(groups[0]["num_bits"].integer(8));
  const PackedWords dense{bits, true};
  const bool is_ambiguous =
      32 % bits != 0 && columns > 32 / bits && dense.count_for(columns) == PackedWords{bits, false}.count_for(columns);
  if (is_ambiguous ||
      std::ranges::any_of(groups, [&](const Settings& group) { return group["num_bits"].integer(8) != bits; }))
    throw value_error("the rows of weight_packed are so short that they could be packed in several ways");
  return {bits, dense.count_for(columns) == width};
}

Array unpacked_zeros(const Layer& layer, PackedWords words, const Shape& shape) {
  const Array& given = layer.tensor("weight_zero_point");
  if (given.view.dtype != DType::int32) return given;
  const std::int64_t word_rows = words.count_for(shape[0]);
  const std::vector<std::uint32_t> columns =
      word_columns(layer.shaped("weight_zero_point", DType::int32, {word_rows, shape[1]}).view, 0, shape[1]);
  std::vector<Code> fields(shape[0]);
  const Array zeros = host_array(DType::int8, {shape[1], shape[0]});
  auto* next = static_cast<std::int8_t*>(zeros.view.data);
  const int sign = 1 << (words.bits - 1);
  for (std::int64_t group = 0; group < shape[1]; ++group) {
    words.read(reinterpret_cast<const std::byte*>(&columns[group * word_rows]), fields);
    for (const Code field : fields) *next++ = static_cast<std::int8_t>((field ^ sign) - sign);
  }
  return transposed(zeros);
}

Array reciprocals(const Array& given) {
  const ArrayView& view = given.view;
  Array result = host_array(DType::float32, view.shape);
  for (std::int64_t i = 0; i < element_count(view.shape); ++i) {
    const double value = load_number(static_cast<const std::byte*>(view.data) + i * size_of(view.dtype), view.dtype);
    static_cast<float*>(result.view.data)[i] = 1 / static_cast<float>(value);
  }
  return result;
}

}  // namespace

WeightSource read_packed_integers(const Layer& layer) {
  if (!layer.config) throw value_error("its num_bits are in a config.json, and there is none beside it");
  if (const Array& bytes = layer.tensor("weight_packed"); bytes.view.dtype == DType::uint8) {
    const bool has_6_bits =
        element_count(bytes.view.shape) == 24 * element_count(layer.tensor("weight_scale").view.shape);
    groups_for(layer, "float", "weight_packed", [&](std::int64_t bits) { return bits == (has_6_bits ? 6 : 4); });
    return read_microscaled(layer, "weight_packed", has_6_bits ? "e2m3" : "e2m1");
  }
  const Array& packed = layer.tensor("weight_packed", DType::int32, 2);
  const ArrayView& extents = layer.tensor("weight_shape").view;
  if (!is_integer(extents.dtype) || extents.shape != Shape{2}) throw value_error("weight_shape must be two integers");
  const auto extent = [&](std::int64_t axis) {
    const double value =
        load_number(static_cast<const std::byte*>(extents.data) + axis * size_of(extents.dtype), extents.dtype);
    return static_cast<std::int64_t>(std::clamp(value, -0x1p62, 0x1p62));
  };
  const Shape shape{extent(0), extent(1)};
  check_weight_shape(shape);
  const std::int64_t width = packed.view.shape[1];
  if (packed.view.shape[0] != shape[0])
    throw value_error("weight_packed has {} rows, but weight_shape is {}", packed.view.shape[0], bracketed(shape));
  const std::vector<Settings> groups = groups_for(layer, "int", "weight_packed", [&](std::int64_t bits) {
    const auto fits = [&](bool is_dense) {
      return PackedWords{static_cast<int>(bits), is_dense}.count_for(shape[1]) == width;
    };
    return bits >= 2 && bits <= 8 && (fits(true) || fits(false));
  });
  const PackedWords words = words_of(groups, shape[1], width);
  Array scales = layer.floats("weight_scale");
  const Grid grid = layer.grid_of("weight_scale", scales, shape, grids_for(layer, groups));
  CodeTables tables{{scales}, grid.rows, {}, g_idx_of(layer, grid)};
  if (layer.has("weight_zero_point"))
    tables.tables[zero_table] = zeros_like_scales(unpacked_zeros(layer, words, scales.view.shape), scales);
  return coded_source(shape, make_stored_scheme(format_named(text("int{}", words.bits)), shape, grid.columns), tables,
                      [packed, words, columns = shape[1]](std::int64_t first_row, std::span<Code> codes) {
                        for (std::int64_t row = 0; row * columns < std::ssize(codes); ++row)
                          words.read(row_address(packed.view, first_row + row), codes.subspan(row * columns, columns));
                      });
}

WeightSource read_bytes_in(const Layer& layer, const std::vector<Grid>& candidates) {
  const Array& weight = layer.tensor("weight");
  const std::string& format = layer.tensors.at("weight").kind;
  const Shape& shape = weight.view.shape;
  if ((format != "e4m3" && format != e5m2_kind && format != "int8") || shape.size() != 2) {
    throw value_error("weight is {} of shape {}, but beside its scale it must be an e4m3, e5m2 or int8 matrix{}",
                      format, bracketed(shape), layer.config ? "" : "; other kinds need a config.json");
  }
  // DeepSeek's weight_scale_inv multiplies, in spite of its name. GPTQModel's divides, and its config says so.
  const char* name = layer.has("weight_scale") ? "weight_scale" : "weight_scale_inv";
  const Settings semantics = layer.config["weight_scale_semantics"];
  if (semantics) semantics.one_of({"inverse"});
  Array scales =
      semantics || layer.config["weight_scale_method"] ? reciprocals(layer.floats(name)) : layer.floats(name);
  const Grid grid = layer.grid_of(name, scales, shape, candidates);
  CodeTables tables{{scales}, grid.rows, {}, g_idx_of(layer, grid)};
  if (layer.has("weight_zero_point"))
    tables.tables[zero_table] = zeros_like_scales(layer.tensor("weight_zero_point"), scales);
  return coded_source(shape, make_stored_scheme(format_named(format), shape, grid.columns), tables,
                      rows_of_fields(weight, shape[1], shape[1], 8));
}

WeightSource read_scaled_bytes(const Layer& layer) {
  std::vector<Grid> candidates{{Grid::all, Grid::all}, {1, Grid::all}};
  if (!layer.config || layer.method == "fp8") candidates.push_back({128, 128});  // transformers' default
  if (layer.config["weight_block_size"]) candidates = {block_of(layer.config["weight_block_size"])};
  if (layer.method == "compressed-tensors") {
    const std::string format = layer.has("weight") ? layer.tensors.at("weight").kind : "";
    if (format == "e4m3" && layer.tensor("weight_scale").view.dtype == DType::uint8)
      return read_microscaled(layer, "weight", format);
    const auto is_byte = [&](std::int64_t bits) { return bits == 8 || (format == "int8" && bits < 8); };
    candidates = grids_for(layer, groups_for(layer, format == "int8" ? "int" : "float", "weight", is_byte));
  }
  return read_bytes_in(layer, candidates);
}

}  // namespace bitlathe::checkpoints
