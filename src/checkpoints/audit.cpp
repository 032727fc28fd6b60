#include "checkpoints/audit.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "checkpoints/choice.hpp"

namespace bitlathe::checkpoints {
namespace {

constexpr std::size_t most_named = 30;

using Words = std::vector<std::string>;

Words words_in(std::string_view list) {
  std::istringstream stream{std::string(list)};
  return {std::istream_iterator<std::string>(stream), {}};
}

Words::const_iterator rule_for(const std::string& key, const Words& rules) {
  return std::ranges::find_if(rules, [&](const std::string& rule) {
    return fnmatch(rule.substr(0, rule.find('=')).c_str(), key.c_str(), 0) == 0;
  });
}

bool is_blank(const nlohmann::json& value) {
  return value.empty() || value == false || value == "";  // NOLINT(readability-container-size-empty)
}

// "name=a|b" allows two values, and "name" any. 1 stands for 1.0 too.
bool allows(const std::string& rule, const Settings& setting) {
  const std::size_t sign = rule.find('=');
  if (sign == std::string::npos) return true;
  if (setting.json().is_structured()) return false;
  const std::string value = setting.is_string()                ? setting.word()
                            : setting.json().is_number_float() ? text("{}", setting.number())
                                                               : setting.json().dump();
  return text("|{}|", rule.substr(sign + 1)).find(text("|{}|", value)) != std::string::npos;
}

}  // namespace

void Audit::check_keys(const Settings& object, std::string_view known) const {
  const Words rules = words_in(known);
  std::vector<Settings> unknown;
  for (const Settings& setting : object.items()) {
    if (is_blank(setting.json()) || matches_any(setting.key(), ignored_)) continue;
    const auto rule = rule_for(setting.key(), rules);
    if (rule == rules.end() || !allows(*rule, setting)) unknown.push_back(setting);
  }
  if (unknown.empty()) return;
  const auto others = std::span(unknown).subspan(1, std::min<std::size_t>(unknown.size() - 1, most_named));
  const std::string names = join(others, ", ", [](const Settings& setting) { return setting.key().substr(0, 200); });
  refuse(unknown[0].key(), unknown[0].description() + (others.empty() ? "" : text(" (also unknown there: {})", names)));
}

// One scale for each column of x may also have been divided out of the weight.
bool only_rounds_activations(const std::string& name, const Entry& tensor) {
  static const Words of_cache = words_in("[qkv]_scale [qkv]_zero_point kv_scale prob_scale [kv]_bias");
  static const Words of_x = words_in(
      "input_scale input_scale_ub input_global_scale input_zero_point output_scale output_zero_point activation_scale "
      "input_scale_2 _weight_act_quant_scale _weight_act_quant_zero_point _weight_act_per_tensor_scale "
      "*_quantizer._amax");
  return !tensor.open &&
         (matches_any(name, of_cache) || (matches_any(name, of_x) && element_count(tensor.array.view.shape) <= 1));
}

bool Audit::keeps_side_tensor(const std::string& name, const std::string& suffix, const Entry& tensor) const {
  if ((!tensor.open && (suffix == "bias" || suffix == "expected")) || only_rounds_activations(suffix, tensor))
    return true;
  const Shape& shape = tensor.array.view.shape;
  refuse(suffix, text("the tensor '{}' {} in '{}' belongs to a quantized layer", name, bracketed(shape), tensor.file),
         name);
  return false;
}

void Audit::refuse(const std::string& name, std::string_view what, const std::string& whole_name) const {
  if (matches_any(whole_name.empty() ? name : whole_name, ignored_)) return;
  throw value_error("{0}, but bitlathe does not apply it. If it changes nothing, pass ignore=\"{1}\" or --ignore {1}",
                    what, name.substr(0, 200));
}

}  // namespace bitlathe::checkpoints
