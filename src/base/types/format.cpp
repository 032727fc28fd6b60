#include "base/types/format.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>
#include <utility>

#include "base/support/error.hpp"
#include "base/types/small_floats.hpp"
#include "bitlathe/weight.hpp"

namespace bitlathe {
namespace {

using Kind = Format::Kind;

constexpr std::string_view codebook_prefix = "codebook:";
constexpr std::size_t largest_codebook = 256;

Format listed(std::string name, Kind kind, std::vector<float> values) {
  Format format{std::move(name), kind, static_cast<int>(std::bit_width(values.size() - 1)), std::move(values)};
  for (const float value : format.values) {
    if (!std::isfinite(value)) continue;
    format.lowest = std::min(format.lowest, value);
    format.highest = std::max(format.highest, value);
  }
  return format;
}

Format integer(std::string name, int bits, int flip, int bias) {
  std::vector<float> values(1U << bits);
  for (int code = 0; code < 1 << bits; ++code) values[code] = static_cast<float>((code ^ flip) - bias);
  Format format = listed(std::move(name), Kind::integer, std::move(values));
  format.flip = flip;
  format.bias = bias;
  return format;
}

// Only the two that OCP gives them to have infinities or NaN.
Format floating(int exponent_bits, int mantissa_bits) {
  const int half = 1 << (exponent_bits + mantissa_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  std::vector<float> values(2 * static_cast<std::size_t>(half));
  for (int code = 0; code < half; ++code) {
    const int exponent = code >> mantissa_bits;
    const int significand = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    values[code] = std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - bias - mantissa_bits);
    if (exponent_bits == 4 && mantissa_bits == 3) values[code] = from_e4m3(code);
    if (exponent_bits == 5 && mantissa_bits == 2) values[code] = from_float16(code << 8);
    values[half + code] = -values[code];
  }
  Format format = listed(text("e{}m{}", exponent_bits, mantissa_bits), Kind::floating, std::move(values));
  format.exponent_bits = exponent_bits;
  return format;
}

Format in_blocks(std::string name, Format element, std::int64_t size, DType scales) {
  element.name = std::move(name);
  element.blocks = {size, scales};
  return element;
}

Format wide(std::string name, int exponent_bits, float highest) {
  return {.name = std::move(name),
          .kind = Kind::wide,
          .bits = 16,
          .lowest = -highest,
          .highest = highest,
          .exponent_bits = exponent_bits};
}

std::vector<Format> list_formats() {
  std::vector<Format> formats;
  for (int bits = 1; bits <= 8; ++bits) formats.push_back(integer(text("uint{}", bits), bits, 0, 0));
  for (int bits = 2; bits <= 8; ++bits)
    formats.push_back(integer(text("int{}", bits), bits, 1 << (bits - 1), 1 << (bits - 1)));
  formats.push_back(listed("binary", Kind::sign, {-1, 1}));
  formats.emplace_back(integer("ternary", 2, 0, 1)).highest = 1;
  for (int exponent = 1; exponent <= 7; ++exponent) {
    for (int mantissa = 0; exponent + mantissa <= 7; ++mantissa) formats.push_back(floating(exponent, mantissa));
  }
  formats.push_back(
      listed("nf4", Kind::table,
             {-1.0F, -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
              0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F, 0.44070983F, 0.562617F, 0.72295684F, 1.0F}));
  formats.push_back(in_blocks("mxfp4", floating(2, 1), 32, DType::e8m0));
  formats.push_back(in_blocks("mxfp6", floating(3, 2), 32, DType::e8m0));
  formats.push_back(in_blocks("mxfp8", floating(4, 3), 32, DType::e8m0));
  formats.push_back(in_blocks("nvfp4", floating(2, 1), 16, DType::e4m3));
  formats.push_back(wide("float16", 5, from_float16(0x7BFF)));
  formats.push_back(wide("bfloat16", 8, from_bfloat16(0x7F7F)));
  return formats;
}

Format parse_codebook(std::string_view list) {
  std::vector<float> values;
  for (const char* next = list.begin(); values.size() <= largest_codebook; ++next) {
    const auto [stop, status] = std::from_chars(next, list.end(), values.emplace_back());
    if (status != std::errc() || (stop != list.end() && *stop != ',')) {
      throw value_error("a codebook's name lists numbers between commas, but entry {} is none", values.size() - 1);
    }
    next = stop;
    if (next == list.end()) break;
  }
  return listed(codebook(values), Kind::table, values);
}

}  // namespace

std::string codebook(std::span<const float> values) {
  if (values.size() < 2 || values.size() > largest_codebook) {
    throw value_error("a codebook has 2 to {} values, not {}", largest_codebook, values.size());
  }
  const auto bad = std::ranges::find_if(values, [](float value) { return !std::isfinite(value); });
  if (bad != values.end())
    throw value_error("entry {} of the codebook is {}, but must be finite", bad - values.begin(), *bad);
  return std::string(codebook_prefix) + join(values, ",", [](float value) { return text("{}", value); });
}

float Format::decode(Code code) const {
  if (kind != Kind::wide) return values[code];
  return wide_dtype() == DType::float16 ? from_float16(code) : from_bfloat16(code);
}

std::span<const Format> all_formats() {
  static const std::vector<Format> formats = list_formats();
  return formats;
}

Format format_named(std::string_view name) {
  const std::string wanted = normalized(name);
  if (wanted.starts_with(codebook_prefix))
    return parse_codebook(std::string_view(wanted).substr(codebook_prefix.size()));
  const auto found = std::ranges::find(all_formats(), wanted, &Format::name);
  if (found != all_formats().end()) return *found;
  throw value_error(
      "there is no weight format '{}'; the formats are uint1 to uint8, int2 to int8, binary, ternary, eXmY with "
      "X >= 1 and X + Y <= 7, nf4, mxfp4, mxfp6, mxfp8, nvfp4, float16, bfloat16 and codebooks",
      name);
}

}  // namespace bitlathe
