#include "jit/weight_parameters.hpp"

#include <algorithm>
#include <cmath>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe {
namespace {

// For each column of K, where it is packed. This is the inverse of the weight's `columns`.
Array places_of(const PackedWeight& weight) {
  const std::vector<std::int32_t> sources = weight.packing.source_columns(weight.scheme);
  std::vector<std::int32_t> places(weight.scheme.columns);
  for (std::int32_t place = 0; place < std::ssize(sources); ++place) {
    if (sources[place] >= 0) places[sources[place]] = place;
  }
  Array array = new_array(*weight.device, DType::int32, {std::ssize(places)});
  weight.device->upload(array.view.data, places.data(), bytes_of(array.view), nullptr);
  weight.device->synchronize(nullptr);
  return array;
}

// Whether a code's value, before it is scaled, is a float16 with all the precision of one.
bool fits_float16(const Format& format) {
  const double least = format.kind == Format::Kind::floating ? 0x1p-24 : 0x1p-14;
  return format.exponent_bits <= 5 && std::ranges::none_of(format.values, [&](float value) {
           return std::isfinite(value) && value != 0 && (std::abs(value) < least || std::abs(value) > 65504);
         });
}

}  // namespace

std::vector<Argument> weight_fields(const std::string& parameter, const PackedWeight& weight) {
  if (weight.shape.size() != 2)
    throw value_error("{} is a stack of shape {}, but a kernel takes one matrix", parameter, bracketed(weight.shape));
  if (!weight.blocks.empty())
    throw value_error("{} moves between tiers, so a kernel of your own cannot take it", parameter);
  std::vector<Argument> fields;
  std::ranges::move(weight.fields(weight.all_experts()), std::back_inserter(fields));
  fields.insert(fields.end(), {weight.packing.reordered ? weight.cached(places_of).view : weight.columns,
                               weight.shape[0], weight.shape[1]});
  return fields;
}

lang::Constants weight_constants(const std::string& parameter, const PackedWeight& weight, const Target& target) {
  const Scheme& scheme = weight.scheme;
  std::optional<Packing> elsewhere;
  if (target.name != weight.facts.target.name) elsewhere.emplace(scheme, target);
  const Packing& packing = elsewhere ? *elsewhere : weight.packing;
  lang::Constants own = scheme_constants(scheme, packing);
  own.merge(lang::Constants{{"scheme.decoder", decoder_of(scheme.format, weight.magnitudes.finite, DType::float32)},
                            {"scheme.term", {}},
                            {"scheme.rounded_scales", false},
                            {"scheme.float_zeros", has_float_zeros(scheme)},
                            {"scheme.early_global", scheme.has_global_scale},
                            {"scheme.reordered", packing.reordered},
                            {"scheme.fits_float16", fits_float16(scheme.format)}});
  lang::Constants constants;
  for (auto& [name, value] : own) constants[text("{}.{}", parameter, name)] = std::move(value);
  return constants;
}

lang::Constants with_described_weights(lang::Constants constants, const lang::Signature& signature,
                                       const Target& target) {
  for (const auto& [place, parameter] : signature.weights) {
    const auto given = constants.extract(parameter);
    const auto* dtype = given ? std::get_if<DType>(&given.mapped()) : nullptr;
    const auto* format = given ? std::get_if<std::string>(&given.mapped()) : nullptr;
    if (dtype == nullptr && format == nullptr)
      throw value_error("{0} is a T.Weight, so name its format, as in -D {0}=int4", parameter);
    std::vector<float> ones(1024, 1);
    const Weight weight =
        quantize({ones.data(), DType::float32, {1, std::ssize(ones)}}, format != nullptr ? *format : name_of(*dtype));
    constants.merge(weight_constants(parameter, weight.packed(), target));
  }
  return constants;
}

}  // namespace bitlathe
