// qweight [K * bits / 32, N] has a bit stream in each column, and qzeros [groups, N * bits / 32] one in each row.
#include <algorithm>
#include <cstring>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/bit_stream.hpp"
#include "checkpoints/layer.hpp"

namespace bitlathe::checkpoints {
namespace {

std::string format_of(const Settings& config) { return config["checkpoint_format"].otherwise(config["format"]).word(); }

// In GPTQModel's `gptq_p`, each 32 fields of an odd width are planes of 4, 2 and 1 bits, from the lowest bits up.
void read_words(const std::uint32_t* words, int bits, bool is_planar, std::span<Code> fields) {
  if (!is_planar || is_power_of_two(bits)) return read_fields(reinterpret_cast<const std::byte*>(words), bits, fields);
  if (fields.size() % 32 != 0) throw value_error("in gptq_p, N and K must be multiples of 32");
  std::ranges::fill(fields, 0);
  for (std::size_t first = 0; first < fields.size(); first += 32) {
    for (int low = 0; const int width : {4, 2, 1}) {
      if ((bits & width) == 0) continue;
      for (int i = 0; i < 32; ++i)
        fields[first + i] |= (words[i * width / 32] >> i * width % 32 & ((1 << width) - 1)) << low;
      words += width;
      low += width;
    }
  }
}

int bits_of(const Layer& layer, std::int64_t rows) {
  const Shape& shape = layer.tensor("qzeros", DType::int32, 2).view.shape;
  const std::vector<Settings> stated = layer.values_of("bits");
  for (const int bits : {2, 3, 4, 8, 5, 6, 7}) {
    if (bits > 4 && bits < 8 && format_of(layer.config) != "gptq_p") break;
    const bool is_stated =
        stated.empty() || std::ranges::count(stated, bits, [](const Settings& value) { return value.integer(); }) > 0;
    if (is_stated && ceil_div(rows * bits, 32) == shape[1]) return bits;
  }
  const std::string reason = text("qzeros of shape {} beside N = {} needs {} bits, and 2, 3, 4 and 8 are supported",
                                  bracketed(shape), rows, shape[1] * 32 / rows);
  throw stated.empty() ? value_error("{}", reason) : stated[0].refusal(reason);
}

// From 0.9.0 on, GPTQModel writes a zero point of 0 in a way that can be undone.
bool is_by_gptqmodel(const Settings& config) {
  const Settings writers = config["meta"]["quantizer"];
  const auto is_new = [](const Settings& writer) {
    const std::string name = writer.word();
    constexpr std::string_view early = "gptqmodel:0.";
    return name.starts_with("gptqmodel:") &&
           (!name.starts_with(early) ||
            parse_integer(name.substr(early.size(), name.find('.', early.size()) - early.size())).value_or(0) >= 9);
  };
  return writers.is_string() ? is_new(writers) : std::ranges::any_of(writers.items(), is_new);
}

// [groups, N]. The first version stores each less one, and GPTQModel subtracts those ones from a whole word at once.
std::vector<Code> zeros_of(const Layer& layer, const ArrayView& packed, int bits, std::int64_t rows) {
  const Settings& config = layer.config;
  const auto fields = [&](std::uint32_t added) {
    std::vector<Code> all(packed.shape[0] * rows);
    std::vector<std::uint32_t> words(packed.shape[1]);
    for (std::int64_t group = 0; group < packed.shape[0]; ++group) {
      std::memcpy(words.data(), row_address(packed, group), 4 * words.size());
      for (std::uint32_t& word : words) word += added;
      read_words(words.data(), bits, format_of(config) == "gptq_p", std::span(all).subspan(group * rows, rows));
    }
    return all;
  };
  std::vector<Code> zeros = fields(0);
  // Published symmetric files hold one format's zeros under the other's label. Constant ones leave only one reading.
  const auto middle = static_cast<Code>(1 << (bits - 1));
  const bool is_constant = std::ranges::count(zeros, zeros[0]) == std::ssize(zeros);
  if (config["sym"].flag(true) && is_constant && (zeros[0] == middle || zeros[0] == middle - 1))
    return std::vector(zeros.size(), middle);
  if (format_of(config) == "gptq_v2" || format_of(config) == "gptq_p") return zeros;
  const unsigned ones = (1U << bits) - 1;
  if (std::ranges::count(zeros, ones) > 0) {
    if (!is_by_gptqmodel(config)) {
      throw value_error(
          "qzeros holds a zero point of 0 in GPTQ's first format, which only GPTQModel 0.9.0 and later write without "
          "harm, and the config's meta.quantizer names none of those");
    }
    if (bits != 3) return fields(0xFFFFFFFFU / ones);
  }
  for (Code& zero : zeros) zero = (zero + 1) & ones;
  return zeros;
}

}  // namespace

WeightSource read_gptq(const Layer& layer) {
  const Settings& config = layer.config;
  const Shape& words = layer.tensor("qweight", DType::int32, 2).view.shape;
  const std::int64_t rows = words[1];
  if (layer.floats("scales").view.shape.size() != 2 || layer.floats("scales").view.shape[1] != rows) {
    throw value_error("scales has shape {}, but in GPTQ a qweight of shape {} needs [groups, {}]",
                      bracketed(layer.floats("scales").view.shape), bracketed(words), rows);
  }
  const int bits = bits_of(layer, rows);
  CodeTables tables;
  if (layer.has("g_idx")) tables.g_idx = layer.tensor("g_idx");
  if (!tables.g_idx && config["desc_act"].flag(false) && !config["static_groups"].flag(false) && !config["dynamic"])
    throw config["desc_act"].refusal("the layer has no g_idx");
  const Shape shape{rows, tables.g_idx ? element_count(tables.g_idx->view.shape) : words[0] * 32 / bits};
  if (shape[1] * bits % 32 != 0) throw value_error("K is {}, which does not fill whole words of qweight", shape[1]);
  const Array& qweight = layer.shaped("qweight", DType::int32, {shape[1] * bits / 32, rows});

  std::vector<Grid> candidates;
  for (const Settings& size : layer.values_of("group_size")) candidates.push_back({1, grid_extent(size)});
  Array& scales = tables.tables[scale_table].emplace(transposed(layer.floats("scales")));
  const Grid grid = layer.grid_of("scales", scales, shape, candidates);
  if (tables.g_idx) checked_g_idx(*tables.g_idx, grid.columns);

  const Shape zeros_shape{scales.view.shape[1], ceil_div(rows * bits, 32)};
  std::vector<Code> zeros = zeros_of(layer, layer.shaped("qzeros", DType::int32, zeros_shape).view, bits, rows);
  const int middle = 1 << (bits - 1);
  const bool is_centred = std::ranges::count(zeros, middle) == std::ssize(zeros);
  if (!config && !is_centred)
    throw value_error(
        "GPTQ's two formats store zero points one apart, and there is no config.json to say which this is");
  if (!is_centred)
    tables.tables[zero_table] =
        transposed(dense_copy(checked("zeros", {zeros.data(), DType::uint16, {zeros_shape[0], rows}})));

  const Code flip = is_centred ? middle : 0;  // signed integers need no zeros
  const Format format = format_named(text("{}int{}", is_centred ? "" : "u", bits));
  return coded_source(shape, make_stored_scheme(format, shape, grid.columns), tables,
                      [qweight, columns = shape[1], bits, flip, is_planar = format_of(config) == "gptq_p"](
                          std::int64_t first_row, std::span<Code> codes) {
                        const auto words = word_columns(qweight.view, first_row, std::ssize(codes) / columns);
                        read_words(words.data(), bits, is_planar, codes);
                        for (Code& code : codes) code ^= flip;
                      });
}

}  // namespace bitlathe::checkpoints
