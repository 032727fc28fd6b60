#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "ir/builder.hpp"

namespace bitlathe::passes {

// Builds a kernel's body anew, operation by operation, so that a pass only has to say what it changes.
class Rewriter {
 public:
  // Gets an operation whose operands are already the new ones. Emits what takes its place and returns the result.
  using Rule = std::function<std::optional<ir::Value>(Rewriter&, const ir::Op&)>;

  static void rewrite(ir::Kernel& kernel, Rule rule);

  ir::Builder& builder() { return builder_; }

  // Emits the operation unchanged, but for folding.
  std::optional<ir::Value> keep(const ir::Op& op);

  // Emits an instruction's body in the place of a call.
  std::optional<ir::Value> expand(const ir::Op& call);

 private:
  Rewriter(ir::Kernel& kernel, Rule rule) : builder_(kernel), rule_(std::move(rule)) {}

  [[nodiscard]] ir::Value renamed(ir::Value value) const;
  void emit_all(const ir::Region& region);
  ir::Region copy(const ir::Region& region);

  ir::Builder builder_;
  Rule rule_;
  std::unordered_map<int, ir::Value> renamed_;
  const std::vector<ir::Region>* regions_ = nullptr;  // of the operation that the rule is looking at
};

}  // namespace bitlathe::passes
