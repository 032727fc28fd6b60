#include "checkpoints/own.hpp"

#include <cstring>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/bit_stream.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/layer.hpp"

namespace bitlathe::checkpoints {
namespace {

Shape codes_shape(Shape shape, const Format& format) {
  shape.back() = ceil_div(shape.back() * format.bits, 8);
  return shape;
}

Shape sub_scales_shape(Shape shape, const Scheme& scheme) {
  shape.back() = ceil_div(scheme.sub_blocks() * scheme.sub_code_bits(), 8);
  return shape;
}

WeightSource with_sub_scales(WeightSource source, const Layer& layer, const Settings& given) {
  Scheme& scheme = source.scheme;
  const std::array numbers{given["size"].integer(), given["bits"].integer(), given["bias"].integer()};
  const auto [size, bits, bias] = numbers;
  if ((size != 16 && size != 32) || bits < 1 || bits > 8 || bias < 0 || bias >= 1 << bits)
    throw given.refusal("the size must be 16 or 32, the bits 1 to 8, and the bias a number of so many bits");
  const auto& [scales, zeros, offsets] = scheme.tables;
  if (scheme.group_size != SubScales::super_block || scheme.columns % size != 0 || scales != DType::float16 || zeros ||
      offsets.value_or(DType::float16) != DType::float16 || scheme.has_global_scale || !scheme.g_idx.empty())
    throw given.refusal(
        "they need whole sub-blocks in groups of 256 with float16 scales, and no zeros, global scale or g_idx");
  scheme.sub_scales = {static_cast<int>(size), static_cast<int>(bits), static_cast<int>(bias)};
  const Array& stored = layer.shaped(sub_scales_part, DType::uint8, sub_scales_shape(source.shape, scheme));
  const CodeReader read = rows_of_fields(stored, stored.view.shape.back(), scheme.sub_blocks(), scheme.sub_code_bits());
  source.slab = [upper = source.slab, read, count = scheme.sub_blocks()](std::int64_t first_row, std::int64_t rows) {
    Slab slab = upper(first_row, rows);
    slab.sub_codes.resize(rows * count);
    read(first_row, slab.sub_codes);
    return slab;
  };
  return source;
}

// Not every library has the 8-bit floats.
DType container_of(DType dtype) { return is_float(dtype) && size_of(dtype) == 1 ? DType::uint8 : dtype; }

std::byte* writable_row(const Array& array, std::int64_t row) {
  return const_cast<std::byte*>(row_address(array.view, row));
}

}  // namespace

void check_version(const Settings& setting, std::int64_t version, int newest) {
  if (version < 1 || version > newest)
    throw setting.refusal(text("this release reads up to version {} of the format; a newer one may read it", newest));
}

OwnParts::OwnParts(const Shape& shape, Scheme scheme) : rows_(shape.end()[-2]), scheme_(std::move(scheme)) {
  std::string description =
      text(R"({{"version":{},"format":"{}","shape":{},"group_size":{},"groups":{},"block_rows":{})",
           scheme_.sub_scales ? two_level_version : own_version, scheme_.format.name, bracketed(shape),
           scheme_.group_size, scheme_.groups, scheme_.block_rows);
  arrays["codes"] = host_array(DType::uint8, codes_shape(shape, scheme_.format));
  Shape table_shape = shape;
  table_shape.end()[-2] = ceil_div(rows_, scheme_.block_rows);
  table_shape.back() = scheme_.groups;
  for (const Table table : all_tables) {
    if (const std::optional<DType> dtype = scheme_.tables[table]) {
      arrays[std::string(table_names[table])] = host_array(container_of(*dtype), table_shape);
      description += text(R"(,"{}":"{}")", table_names[table], name_of(*dtype));
    }
  }
  if (scheme_.has_global_scale) {
    arrays["global_scale"] = host_array(DType::float32, {shape.begin(), shape.end() - 1});
    description += R"(,"global_scale":"float32")";
  }
  if (!scheme_.g_idx.empty()) {
    arrays["g_idx"] = dense_copy({scheme_.g_idx.data(), DType::int32, {scheme_.columns}, {1}});
    description += R"(,"g_idx":"int32")";
  }
  if (const auto [size, bits, bias] = scheme_.sub_scales; size > 0) {
    arrays[std::string(sub_scales_part)] = host_array(DType::uint8, sub_scales_shape(shape, scheme_));
    description += text(R"(,"sub_scales":{{"size":{},"bits":{},"bias":{}}})", size, bits, bias);
  }
  if (scheme_.grid != nullptr) description += text(R"(,"grid":"{}")", scheme_.grid->name);
  description += '}';
  description.resize(round_up(std::ssize(description), 8), ' ');
  arrays["bitlathe"] = dense_copy({description.data(), DType::uint8, {std::ssize(description)}, {1}});
}

void OwnParts::put(std::int64_t first_row, const Slab& slab) const {
  const std::int64_t blocks = ceil_div(rows_, scheme_.block_rows);
  for (std::int64_t i = 0; i < slab.rows; ++i) {
    const std::int64_t row = first_row + i;
    write_fields(writable_row(arrays.at("codes"), row), scheme_.format.bits,
                 std::span(slab.codes).subspan(i * scheme_.columns, scheme_.columns));
    for (const Table table : all_tables) {
      const std::int64_t size = scheme_.groups * scheme_.entry_size(table);
      if (size == 0 || row % rows_ % scheme_.block_rows != 0) continue;
      const std::int64_t block = row / rows_ * blocks + row % rows_ / scheme_.block_rows;
      std::memcpy(writable_row(arrays.find(table_names[table])->second, block), &slab.tables[table][i * size], size);
    }
    if (const std::int64_t count = scheme_.sub_blocks(); count > 0)
      write_fields(writable_row(arrays.find(sub_scales_part)->second, row), scheme_.sub_code_bits(),
                   std::span(slab.sub_codes).subspan(i * count, count));
    if (scheme_.has_global_scale) static_cast<float*>(arrays.at("global_scale").view.data)[row] = slab.global_scales[i];
  }
}

WeightSource read_own(const Layer& layer) {
  const Settings description = layer.json("bitlathe");
  check_version(description["version"], description["version"].integer(), two_level_version);
  Shape shape = description["shape"].integers();
  if (layer.is_one_expert) shape.at(0) = 1;
  const Format format = format_named(description["format"].string());
  Scheme scheme = make_stored_scheme(format, shape, grid_extent(description["group_size"]));
  const Array& codes = layer.shaped("codes", DType::uint8, codes_shape(shape, format));

  const auto part = [&](std::string_view name) -> std::optional<Array> {
    if (!description[name] && !layer.has(name)) return std::nullopt;
    Array array = layer.tensor(name);
    const std::optional<DType> dtype = find_dtype(description[name].word());
    if (!dtype || container_of(*dtype) != array.view.dtype)
      throw description[name].refusal(text("the tensor is {}", name_of(array.view.dtype)));
    array.view.dtype = *dtype;
    return array;
  };
  const CodeTables tables{{part("scales"), part("zeros"), part("offsets")},
                          description["block_rows"].integer(),
                          part("global_scale"),
                          part("g_idx")};
  const std::int64_t groups = description["groups"].integer();
  if (tables.g_idx ? groups < 1 || groups > scheme.columns : groups != scheme.groups)
    throw description["groups"].refusal(text("K is {} and group_size is {}", scheme.columns, scheme.group_size));
  scheme.groups = groups;
  const WeightSource source =
      coded_source(shape, scheme, tables, rows_of_fields(codes, codes.view.shape.back(), shape.back(), format.bits));
  const Settings sub_scales = description["sub_scales"];
  WeightSource whole = sub_scales || layer.has(sub_scales_part) ? with_sub_scales(source, layer, sub_scales) : source;
  if (const Settings grid = description["grid"]) {
    whole.scheme.grid = grid_named(grid.word());
    if (whole.scheme.grid == nullptr || whole.scheme.grid->format != format.name || !whole.scheme.sub_scales ||
        tables.tables[offset_table] || scheme.columns % scheme.group_size != 0)
      throw grid.refusal(
          "it must be the grid of one of GGUF's types, with that type's format, two levels of scales, whole groups and "
          "no offsets");
    whole.slab = [read = whole.slab, points = whole.scheme.grid, columns = scheme.columns](std::int64_t first_row,
                                                                                           std::int64_t rows) {
      Slab slab = read(first_row, rows);
      points->check(slab.codes, first_row, columns);
      return slab;
    };
  }
  return whole;
}

}  // namespace bitlathe::checkpoints
