#include "checkpoints/choice.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "base/support/error.hpp"

namespace bitlathe::checkpoints {
namespace {

bool matches(const std::string& module, const std::string& pattern) {
  return module == pattern || fnmatch(pattern.c_str(), module.c_str(), 0) == 0 ||
         fnmatch(("*." + pattern).c_str(), module.c_str(), 0) == 0;
}

bool is_kept_in_floats(const std::string& module) {
  static const std::vector<std::string> patterns{
      "*embed*", "*embd*",  "wte",         "wpe",          "shared",    "*attention_bias",  // embeddings
      "lm_head", "gate",    "gate.*",      "*expert_gate", "*gate_inp", "*router*",         // the output, and routers
      "head",    "dt_proj", "weights_proj"};  // their models read the weight directly
  return module == "output" || matches_any(module, patterns);
}

}  // namespace

bool matches_any(const std::string& name, const std::vector<std::string>& patterns) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches(name, pattern); });
}

std::vector<std::string> chosen_modules(std::vector<std::string> modules, const std::vector<std::string>& only,
                                        const std::vector<std::string>& skip) {
  for (const std::vector<std::string>& patterns : {only, skip}) {
    for (const std::string& pattern : patterns) {
      if (std::ranges::none_of(modules, [&](const std::string& module) { return matches(module, pattern); }))
        throw value_error("the pattern '{}' matches no layer{}", pattern,
                          modules.empty() ? "" : text("; their names are like '{}'", modules[modules.size() / 2]));
    }
  }
  std::erase_if(modules, [&](const std::string& module) {
    return matches_any(module, skip) || (only.empty() ? is_kept_in_floats(module) : !matches_any(module, only));
  });
  return modules;
}

}  // namespace bitlathe::checkpoints
