// torchao's tensor subclasses, as it flattens them into safetensors. The file's metadata has each one's attributes.
#include <algorithm>
#include <cstring>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/layer.hpp"

namespace bitlathe::checkpoints {
namespace {

constexpr std::string_view codes_name = "_weight_qdata";
constexpr std::string_view scales_name = "_weight_scale";
constexpr std::string_view zeros_name = "_weight_zero_point";

// All but the first line tell how activations are rounded, or which kernel runs.
constexpr std::string_view attributes =
    "block_size shape target_dtype elem_dtype is_swizzled_scales "
    "dtype orig_dtype reduce_range act_quant_kwargs activation_quantization activation_dtype mm_config "
    "kernel_preference use_triton_kernel";

Settings unwrapped(const Settings& value) { return value.is_object() ? value["_data"] : value; }

Shape extents_of(const Settings& list) {
  const Shape extents = unwrapped(list).integers();
  if (extents.size() != 2 || std::ranges::min(extents) < 1) throw list.refusal("it must be two positive numbers");
  check_weight_shape(extents);
  return extents;
}

// One code in each byte, of which `Intx` may use fewer bits.
WeightSource read_bytes(const Layer& layer, const Settings& data) {
  const Array& codes = layer.tensor(codes_name);
  const Shape& shape = codes.view.shape;
  const std::string& stored = layer.tensors.find(codes_name)->second.kind;
  if (shape.size() != 2 || (stored != "int8" && stored != "e4m3" && stored != "e5m2"))
    throw value_error("{} is {} of shape {}, but must be a matrix of bytes", codes_name, stored, bracketed(shape));
  const Settings target = unwrapped(data["target_dtype"]);
  const std::string name =
      target ? target.one_of({"int1", "int2", "int3", "int4", "int5", "int6", "int7", "int8"}) : stored;
  const Format format = format_named(name == "int1" ? "int2" : name);
  const Shape block = extents_of(data["block_size"]);
  Array scales = layer.floats(scales_name);
  const Grid grid = layer.grid_of(scales_name, scales, shape, {{block[0], block[1]}});
  CodeTables tables{{scales}, grid.rows};
  if (layer.has(zeros_name)) tables.tables[zero_table] = zeros_like_scales(layer.tensor(zeros_name), scales);
  const auto read = [bytes = rows_of_fields(codes, shape[1], shape[1], 8), format](std::int64_t row,
                                                                                   std::span<Code> out) {
    bytes(row, out);
    const Code negative = 256 - (1 << (format.bits - 1));  // the least code that stays whole in fewer bits
    for (Code& code : out) {
      if (code > 255 - negative && code < negative)
        throw value_error("{} holds a number beyond {}", codes_name, format.name);
      code &= (1 << format.bits) - 1;
    }
  };
  return coded_source(shape, make_stored_scheme(format, shape, grid.columns), tables, read);
}

// Two's complement nibbles. The tables are [groups, N], and its zero points are our offsets.
WeightSource read_nibbles(const Layer& layer, const Settings& data) {
  const Shape shape = extents_of(data["shape"]);
  const Array& codes = layer.tensor(codes_name);
  if (size_of(codes.view.dtype) != 1 || codes.view.shape != Shape{shape[0], ceil_div(shape[1], 2)})
    throw data["shape"].refusal(text("{} has shape {}", codes_name, bracketed(codes.view.shape)));
  return coded_source(shape, make_stored_scheme(format_named("int4"), shape, extents_of(data["block_size"])[1]),
                      {{transposed(layer.floats(scales_name)), {}, transposed(layer.floats(zeros_name))}},
                      rows_of_fields(codes, codes.view.shape[1], shape[1], 4));
}

// tinygemm's tiles, [N / 8, K / 128, lane, word], as `mma` wants its second operand. A lane has one row, and each of
// its words eight of 32 columns: a pair in each run of eight. A pair's codes lie 16 bits apart, and are 8 too high.
WeightSource read_tiles(const Layer& layer, const Settings& data) {
  const Shape shape = extents_of(data["shape"]);
  const Shape padded{round_up(shape[0], 8), round_up(shape[1], 1024)};
  const Scheme scheme = make_stored_scheme(format_named("int4"), shape, extents_of(data["block_size"])[1]);
  const Array& words = layer.shaped(codes_name, DType::int32, {padded[0] / 8, padded[1] / 128, 32, 4});
  const Array& pairs = layer.shaped("_weight_scale_and_zero", layer.floats("_weight_scale_and_zero").view.dtype,
                                    {ceil_div(padded[1], extents_of(data["block_size"])[1]), padded[0], 2});
  const auto table = [&](std::int64_t which) {
    void* first = static_cast<std::byte*>(pairs.view.data) + which * size_of(pairs.view.dtype);
    return Array{{first, pairs.view.dtype, {shape[0], scheme.groups}, {2, 2 * padded[0]}}, pairs.memory};
  };
  const auto read = [words, columns = shape[1], tiles = padded[1] / 128](std::int64_t first_row,
                                                                         std::span<Code> codes) {
    for (std::int64_t row = first_row; !codes.empty(); ++row, codes = codes.subspan(columns)) {
      for (std::int64_t k = 0; k < columns; ++k) {
        const std::int64_t lane = row % 8 * 4 + k % 8 / 2;
        const std::int64_t place = ((row / 8 * tiles + k / 128) * 32 + lane) * 4 + k % 128 / 32;
        std::uint32_t word = 0;
        std::memcpy(&word, static_cast<const std::byte*>(words.view.data) + 4 * place, 4);
        codes[k] = (word >> (k % 2 * 16 + k % 32 / 8 * 4) & 15) ^ 8;
      }
    }
  };
  return coded_source(shape, scheme, {{table(0), {}, table(1)}}, read);
}

// Blackwell's order: tiles of 128 rows by 4 groups, each as [row % 32, row / 32, group].
Array unswizzled(const Array& given, const Shape& shape) {
  const std::int64_t tiles = ceil_div(shape[1], 4);
  if (bytes_of(given.view) != ceil_div(shape[0], 128) * tiles * 512)
    throw value_error("{} has shape {}, which does not suit {} scales", scales_name, bracketed(given.view.shape),
                      bracketed(shape));
  Array plain = host_array(DType::uint8, shape);
  auto* next = static_cast<std::byte*>(plain.view.data);
  for (std::int64_t row = 0; row < shape[0]; ++row) {
    for (std::int64_t group = 0; group < shape[1]; ++group) {
      const std::int64_t place = (row / 128 * tiles + group / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + group % 4;
      *next++ = static_cast<const std::byte*>(given.view.data)[place];
    }
  }
  return plain;
}

WeightSource read_blocks(const Layer& layer, const Settings& data, bool is_nvfp4) {
  const bool is_fp8 =
      !is_nvfp4 && unwrapped(data["elem_dtype"]).one_of({"float8_e4m3fn", "float4_e2m1fn_x2"}) == "float8_e4m3fn";
  const Format format = format_named(is_nvfp4 ? "nvfp4" : is_fp8 ? "mxfp8" : "mxfp4");
  const Array& codes = layer.tensor(codes_name, is_fp8 ? DType::e4m3 : DType::uint8, 2);
  const Shape shape{codes.view.shape[0], codes.view.shape[1] * 8 / format.bits};
  const Scheme scheme = make_scheme(format, shape, data["block_size"].integer());
  const Array& scales = layer.tensor(scales_name);
  if (size_of(scales.view.dtype) != 1)
    throw value_error("{} is {} but must hold bytes", scales_name, name_of(scales.view.dtype));
  CodeTables tables{{data["is_swizzled_scales"].flag(false) ? unswizzled(scales, {shape[0], scheme.groups}) : scales}};
  if (layer.has("_weight_per_tensor_scale")) tables.global_scale = scalar(layer.number("_weight_per_tensor_scale"));
  return coded_source(shape, scheme, tables, rows_of_fields(codes, codes.view.shape[1], shape[1], format.bits));
}

}  // namespace

WeightSource read_torchao(const Layer& layer) {
  const Settings note = layer.metadata[layer.name + ".weight"];
  if (!note) throw value_error("the metadata of its file does not say which of torchao's tensors it is");
  const Settings tensor = Settings::parse(note.string(), "its metadata");
  const Settings data = tensor["_data"];
  layer.audit.check_keys(data, attributes);
  const std::string type =
      tensor["_type"].one_of({"int8tensor", "intxunpackedtoint8tensor", "float8tensor", "int4tensor",
                              "int4tilepackedto4dtensor", "nvfp4tensor", "mxtensor"});
  if (type == "int4tensor") return read_nibbles(layer, data);
  if (type == "int4tilepackedto4dtensor") return read_tiles(layer, data);
  return type == "nvfp4tensor" || type == "mxtensor" ? read_blocks(layer, data, type == "nvfp4tensor")
                                                     : read_bytes(layer, data);
}

}  // namespace bitlathe::checkpoints
