// A setting or a tensor that no reader applies may change what a checkpoint means. So each one is either known, or
// refused by name unless the user has said to ignore it.
#pragma once

#include <string>
#include <vector>

#include "checkpoints/entry.hpp"
#include "checkpoints/settings.hpp"

namespace bitlathe::checkpoints {

class Audit {
 public:
  Audit() = default;
  explicit Audit(std::vector<std::string> ignored) : ignored_(std::move(ignored)) {}  // names or shell patterns

  // `known` lists an object's keys, as patterns, and for some the values that are allowed: "bits llm_int8_* fmt=a|b".
  // A key whose value is null, false or empty always passes.
  void check_keys(const Settings& object, std::string_view known) const;

  // A tensor of a quantized layer that its reader does not apply, by what follows the layer's name. False if it is to
  // be left out.
  [[nodiscard]] bool keeps_side_tensor(const std::string& name, const std::string& suffix, const Entry& tensor) const;

  // Throws unless the user ignores it. `what` says what it is and where. A tensor's name is the end of its whole name.
  void refuse(const std::string& name, std::string_view what, const std::string& whole_name = {}) const;

 private:
  std::vector<std::string> ignored_;
};

// Whether it is a scale or a zero for rounding x or the cache, which bitlathe does by scales of its own.
bool only_rounds_activations(const std::string& name, const Entry& tensor);

}  // namespace bitlathe::checkpoints
