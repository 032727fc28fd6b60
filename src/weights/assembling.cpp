#include "weights/assembling.hpp"

#include <algorithm>
#include <map>

#include "base/support/error.hpp"
#include "weights/packed_weight.hpp"

namespace bitlathe {
namespace {

WeightSource window_of(WeightSource whole, const Cut& cut) {
  const auto fits = [](std::int64_t first, std::int64_t count, std::int64_t extent) {
    return first >= 0 && count > 0 && count <= extent - first;
  };
  const bool is_stack = whole.shape.size() == 3;
  if (!fits(cut.expert, 1, is_stack ? whole.shape[0] : 1) || !fits(cut.first_row, cut.rows, whole.rows()) ||
      !fits(cut.first_column, cut.columns, whole.scheme.columns))
    throw value_error("a window lies outside its weight, which has shape {}", bracketed(whole.shape));
  if (is_stack) {
    whole = experts_of(std::move(whole), cut.expert, 1);
    whole.shape.erase(whole.shape.begin());
  }
  whole = rows_of(std::move(whole), cut.first_row, cut.rows);
  return cut.columns == whole.scheme.columns ? whole : columns_of(whole, cut.first_column, cut.columns);
}

}  // namespace

WeightSource assembled(std::span<const std::vector<Cut>> experts, bool is_stack, bool interleave) {
  std::map<const Layer*, WeightSource> opened;  // a stack is read once for all its experts
  const auto open = [&](const Cut& cut) {
    if (const auto* weight = std::get_if<Weight>(&cut.whole)) return source_of(*weight);
    const Layer* layer = std::get<const Layer*>(cut.whole);
    if (!opened.contains(layer)) opened[layer] = open_weight(layer->first, layer->second);
    return opened[layer];
  };
  std::vector<WeightSource> matrices;
  for (const std::vector<Cut>& cuts : experts) {
    std::vector<WeightSource> parts;
    for (const Cut& cut : cuts) parts.push_back(window_of(open(cut), cut));
    matrices.push_back(parts.size() == 1 ? parts[0] : (interleave ? interleaved : joined)(std::move(parts)));
  }
  return is_stack ? stacked(std::move(matrices)) : matrices.at(0);
}

}  // namespace bitlathe
