#include "calibration/ladders.hpp"

#include <algorithm>
#include <cmath>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/rounding.hpp"
#include "checkpoints/gguf.hpp"

namespace bitlathe::calibration {
namespace {

// The codebooks are fixed points of Lloyd's algorithm, on groups of 32 normal numbers with searched scales. They are
// lopsided, so that a scale's sign is worth its bit. Each is 127 steps wide on one side, as the CPU multiplies int8.
// From 5 bits on, a look-up would slow decoding.
constexpr std::array<std::string_view, 8> formats_by_width{
    "binary",
    "codebook:-7.9375,-2.75,1.125,5.625",
    "codebook:-7.9375,-4.8125,-2.8125,-1.125,0.375,2,3.8125,6.25",
    "codebook:-7.9375,-6.1875,-4.8125,-3.75,-2.875,-2.0625,-1.25,-0.5625,0.125,0.8125,1.5625,2.3125,3.125,4,5.125,6."
    "5625",
    "int5",
    "int6",
    "int7",
    "int8"};
constexpr std::array<SubScales, 4> sub_scales_by_width{{{32, 4, 0}, {32, 4, 8}, {32, 5, 16}, {32, 6, 32}}};

// A type, and the one for a K that is no multiple of 256.
constexpr std::array<std::array<std::string_view, 2>, 7> ggml_rungs{{{"Q2_K", "IQ4_NL"},
                                                                     {"Q3_K", "IQ4_NL"},
                                                                     {"IQ4_XS", "IQ4_NL"},
                                                                     {"Q4_K", "Q5_0"},
                                                                     {"Q5_K", "Q5_1"},
                                                                     {"Q6_K", "Q8_0"},
                                                                     {"Q8_0", "Q8_0"}}};
constexpr std::array<std::string_view, 5> small_ggml_types{"Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"};

std::vector<Scheme> fitting(std::span<const std::array<std::string_view, 2>> rungs, const Shape& shape) {
  std::vector<Scheme> schemes;
  for (const auto& names : rungs) {
    for (const std::string_view name : names) {
      const checkpoints::BlockType& type = *checkpoints::block_type_named(name);
      if (shape.back() % type.weights != 0) continue;
      schemes.push_back(scheme_of(type, shape));
      break;
    }
  }
  return schemes;
}

}  // namespace

std::vector<Scheme> all_widths(const Matrix& matrix) {
  const Shape shape = matrix.shape();
  const bool has_two_levels = shape.back() >= SubScales::super_block && shape.back() % 32 == 0;
  std::vector<Scheme> schemes;
  for (std::size_t i = 0; i < formats_by_width.size(); ++i) {
    Scheme& scheme = schemes.emplace_back(
        make_scheme(format_named(formats_by_width.at(i)), shape, has_two_levels ? SubScales::super_block : 64));
    scheme.tables[scale_table] = DType::float16;
    if (has_two_levels) scheme.sub_scales = sub_scales_by_width.at(std::min(i, sub_scales_by_width.size() - 1));
  }
  return schemes;
}

std::vector<Scheme> all_ggml_types(const Matrix& matrix) { return fitting(ggml_rungs, matrix.shape()); }

Ladder one_format(const Format& format, std::optional<std::int64_t> group_size) {
  return [=](const Matrix& matrix) {
    Scheme scheme = make_scheme(format, matrix.shape(), group_size);
    add_tables(scheme, matrix.entry.array.view.dtype == DType::bfloat16 ? DType::bfloat16 : DType::float16);
    return std::vector{scheme};
  };
}

Ladder one_ggml_type(std::string_view name) {
  std::vector<std::array<std::string_view, 2>> known(ggml_rungs.begin(), ggml_rungs.end());
  for (const std::string_view small : small_ggml_types) known.push_back({small, small});
  const auto found = std::ranges::find(known, normalized(name), [](const auto& rung) { return normalized(rung[0]); });
  if (found == known.end()) {
    throw value_error("the format is '{}', but for a GGUF file it must be one of {}", name,
                      join(known, ", ", [](const auto& rung) { return rung[0]; }));
  }
  return [rung = *found](const Matrix& matrix) {
    return fitting({matrix.is_outer && rung[0] != "Q8_0" ? &ggml_rungs.end()[-2] : &rung, 1}, matrix.shape());
  };
}

double stored_bits(const Scheme& scheme) {
  std::int64_t bytes = ceil_div(scheme.columns * scheme.format.bits, 8) + (scheme.has_global_scale ? 4 : 0) +
                       ceil_div(scheme.sub_blocks() * scheme.sub_code_bits(), 8);
  for (const Table table : all_tables) bytes += scheme.groups * scheme.entry_size(table);
  return 8 * static_cast<double>(bytes) / static_cast<double>(scheme.columns);
}

// Each bit quarters the error. The factors were measured on normal numbers, where the least possible one is 1. A model
// suffers more than in proportion once little of its weights is left.
double expected_error(const Scheme& scheme) {
  const double factor = (scheme.format.kind == Format::Kind::integer ? 2.45 : 2.0) * (scheme.sub_scales ? 1 : 1.25);
  const double error = std::min(factor * std::exp2(-2 * stored_bits(scheme)), 0.4);
  return error / (1 - 2 * error);
}

}  // namespace bitlathe::calibration
